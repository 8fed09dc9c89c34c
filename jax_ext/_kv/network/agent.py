"""The only user of NIXL, which moves slots from one job's buffers into the other's.

It calls the bindings of NIXL's C++ API. The Python class over them prints to stdout, and its
progress thread spins on a core even while nothing moves.
"""

import base64
import contextlib
import importlib
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_ext._kv.wiring import Buffer
from jax_ext._runtime import JaxDevice, machine_of, ordinal_of
from jax_ext._setup.processes import is_local

INSTALL = "pip install --no-deps nixl nixl-cu13"

_PROGRESS_MICROSECONDS = 100_000  # The longest sleep of NIXL's thread. Traffic wakes it.
# UCX's variables in the environment overrule these. Its own segments are too small for GPU memory.
_TUNING = "TCP_TX_SEG_SIZE=4M,TCP_RX_SEG_SIZE=4M"


def import_nixl() -> Any:
    try:
        return importlib.import_module("nixl")
    except ImportError as error:
        raise ImportError(
            f"a KV link to another host needs NIXL ({error}). Install it, without torch, by: "
            f"{INSTALL} (or nixl-cu12, for CUDA 12)"
        ) from error


class Agent:
    """Registers a link's buffers, and keeps them alive. One thread makes it and moves slots."""

    def __init__(self, buffers: Sequence[Buffer], device: JaxDevice, *, on_loopback: bool) -> None:
        self._nixl = nixl = import_nixl()
        self.buffers, self._device = buffers, device
        self._use_device()
        self._kind = nixl.VRAM_SEG if machine_of(device) else nixl.DRAM_SEG
        self._regions = [
            (segment.address, segment.nbytes, ordinal_of(owner if is_local(owner) else device))
            for segment, owner in buffers
        ]
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _PROGRESS_MICROSECONDS
        self._agent = nixl.nixlAgent(f"jax_ext-{secrets.token_hex(8)}", config)
        # Jobs that have met on loopback open no port on another interface.
        settings = _TUNING + ",NET_DEVICES=lo" * on_loopback
        self._agent.createBackend("UCX", {"engine_config": settings})
        self._registered = nixl.nixlRegDList(self._kind, [(*r, "") for r in self._regions])
        self._agent.registerMem(self._registered)
        self._transfers: set[int] = set()
        self._peer = b""

    def introduction(self) -> Any:
        """What another agent needs to write here, as JSON."""
        metadata = base64.b64encode(self._agent.getLocalMD()).decode()
        return {"metadata": metadata, "regions": self._regions}

    def meet(self, introduction: Any) -> None:
        self._peer = self._agent.loadRemoteMD(base64.b64decode(introduction["metadata"]))
        self._their_regions = introduction["regions"]

    def write(self, buffers: range, spans: np.ndarray) -> int:
        """Starts a transfer from each of these buffers to its twin.

        A row of `spans` has an offset here, an offset there, and a length, in bytes.
        """

        def listed(regions: Sequence[Any], offsets: np.ndarray) -> Any:
            rows = np.empty((len(buffers), len(spans), 3), np.uint64)
            for own, index in zip(rows, buffers, strict=True):
                address, _, device = regions[index]
                own[:, 0], own[:, 1], own[:, 2] = address + offsets, spans[:, 2], device
            return self._nixl.nixlXferDList(self._kind, rows.reshape(-1, 3))

        lists = listed(self._regions, spans[:, 0]), listed(self._their_regions, spans[:, 1])
        transfer: int = self._agent.createXferReq(self._nixl.NIXL_WRITE, *lists, self._peer)
        self._transfers.add(transfer)
        self._agent.postXferReq(transfer)
        return transfer

    def has_landed(self, transfer: int) -> bool:
        """Whether all its bytes are in the other job's memory. It raises if the transfer failed."""
        if self._agent.getXferStatus(transfer) != self._nixl.NIXL_SUCCESS:
            return False
        self._transfers.remove(transfer)
        self._agent.releaseXferReq(transfer)
        return True

    def close(self) -> None:
        """After this nothing touches the buffers, even if a transfer was under way.

        UCX frees pinned memory as it ends, which may wait for every kernel, with the GIL held.
        """
        self._use_device()
        while self._transfers:
            with contextlib.suppress(Exception):  # NIXL's errors have no narrower base.
                self._agent.releaseXferReq(self._transfers.pop())
        if self._peer:
            with contextlib.suppress(Exception):  # NIXL drops a peer that has gone by itself.
                self._agent.invalidateRemoteMD(self._peer)
        with contextlib.suppress(Exception):  # The destructor does it too, but keeps the GIL.
            self._agent.deregisterMem(self._registered)
        del self._agent
        self.buffers = ()

    def _use_device(self) -> None:
        if machine := machine_of(self._device):
            machine.make_current(ordinal_of(self._device))


def spans_of(own: Sequence[int], theirs: Sequence[int], slot_bytes: int) -> np.ndarray:
    """For `Agent.write`. Slots that follow each other at both ends go as one."""
    slots = np.array([own, theirs], np.int64)
    starts = np.flatnonzero(np.append(True, (np.diff(slots) != 1).any(axis=0)))
    lengths = np.diff(starts, append=len(own))
    spans: np.ndarray = np.vstack([slots[:, starts], lengths]).T * slot_bytes
    return spans
