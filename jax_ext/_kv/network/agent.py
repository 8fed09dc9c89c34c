"""The only user of NIXL, which moves slots from one job's buffers into the other's.

It calls the bindings of NIXL's C++ API. The Python class over them prints to stdout, and its
progress thread spins on a core even while nothing moves.
"""

import base64
import contextlib
import importlib
import os
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jax_ext._kv.network.staging import Memory, Region
from jax_ext._runtime import machine_of, native, ordinal_of
from jax_ext._setup.processes import Deadline

INSTALL = "pip install --no-deps nixl nixl-cu13"
POLL_SECONDS = 0.001

_PROGRESS_MICROSECONDS = 100_000  # The longest sleep of NIXL's thread. Traffic wakes it.
# Otherwise UCX takes over SIGHUP, and the signals of a crash, when it is loaded.
_NO_SIGNALS = {"UCX_DEBUG_SIGNO": "0", "UCX_ERROR_SIGNALS": ""}
_loading = threading.RLock()


@contextlib.contextmanager
def _sparing_signals() -> Iterator[None]:
    with _loading:
        added = {name: value for name, value in _NO_SIGNALS.items() if name not in os.environ}
        os.environ.update(added)
        try:
            yield
        finally:
            for name in added:
                del os.environ[name]


def import_nixl() -> Any:
    try:
        with _sparing_signals():
            return importlib.import_module("nixl")
    except ImportError as error:
        raise ImportError(
            f"a KV link to another host needs NIXL ({error}). Install it, without torch, by: "
            f"{INSTALL} (or nixl-cu12, for CUDA 12)"
        ) from error


class Agent:
    """Registers regions of memory, and keeps them alive. One thread makes it and moves bytes."""

    def __init__(self, memory: Memory, ucx: dict[str, str], *, is_staged: bool) -> None:
        self._nixl = nixl = import_nixl()
        self.regions, self._device = memory.regions, memory.device
        self._is_staged = is_staged
        self._use_devices()
        self._kind = nixl.VRAM_SEG if machine_of(self._device) and not is_staged else nixl.DRAM_SEG
        self._moved = memory.staging() if is_staged else memory.regions
        self._own = [(segment.address, segment.nbytes, ordinal) for segment, ordinal in self._moved]
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _PROGRESS_MICROSECONDS
        with _sparing_signals():
            self._agent = nixl.nixlAgent(f"jax_ext-{secrets.token_hex(8)}", config)
            self._agent.createBackend("UCX", ucx)
        self._registered = nixl.nixlRegDList(self._kind, [(*each, "") for each in self._own])
        self._agent.registerMem(self._registered)
        self._transfers: set[int] = set()
        self._peer = b""

    def introduction(self) -> Any:
        """What another agent needs to write here, as JSON."""
        metadata = base64.b64encode(self._agent.getLocalMD()).decode()
        return {"metadata": metadata, "regions": self._own}

    def meet(self, introduction: Any) -> None:
        self._peer = self._agent.loadRemoteMD(base64.b64decode(introduction["metadata"]))
        self._theirs = introduction["regions"]

    def write(self, regions: range, spans: np.ndarray) -> int:
        """Starts a transfer from each of these regions to the other job's region of that number.

        A row of `spans` has an offset here, an offset there, and a length, in bytes.
        """
        self._stage(self._moved, self.regions, regions, spans)
        return self._post(self._nixl.NIXL_WRITE, regions, spans)

    def take(self, regions: range, spans: np.ndarray) -> None:
        """After the other job's `write` has ended, puts its bytes in the regions."""
        self._stage(self.regions, self._moved, regions, spans)

    def read(self, regions: range, spans: np.ndarray) -> int:
        """As `write`, in the other direction, and only with RDMA."""
        return self._post(self._nixl.NIXL_READ, regions, spans)

    def has_ended(self, transfer: int) -> bool:
        """Whether all its bytes have arrived. It raises if the transfer failed."""
        if self._agent.getXferStatus(transfer) != self._nixl.NIXL_SUCCESS:
            return False
        self._transfers.remove(transfer)
        self._agent.releaseXferReq(transfer)
        return True

    def drain(self, deadline: Deadline) -> None:
        """Waits until each transfer has ended or failed."""
        for transfer in list(self._transfers):
            with contextlib.suppress(Exception):  # NIXL's errors have no narrower base.
                while not self.has_ended(transfer) and not deadline.passed:
                    time.sleep(POLL_SECONDS)

    def close(self) -> None:
        """After this nothing touches the regions, even if a transfer was stuck.

        UCX frees pinned memory as it ends, which may wait for every kernel, with the GIL held.
        """
        self._use_devices()
        is_stuck = bool(self._transfers)
        while self._transfers:
            with contextlib.suppress(Exception):
                self._agent.releaseXferReq(self._transfers.pop())
        if self._peer:
            with contextlib.suppress(Exception):  # NIXL drops a peer that has gone by itself.
                self._agent.invalidateRemoteMD(self._peer)
        # The destructor deregisters too, but keeps the GIL. It is left to do so after a stuck
        # transfer, once the connection has been dropped.
        if not is_stuck:
            with contextlib.suppress(Exception):
                self._agent.deregisterMem(self._registered)
        del self._agent
        self.regions, self._moved = [], []

    def _stage(
        self, to: list[Region], source: list[Region], regions: range, spans: np.ndarray
    ) -> None:
        """A row of `spans` starts with an offset and ends with a length."""
        for index in regions if self._is_staged else ():
            for offset, *_, nbytes in spans.tolist():
                native(self._device).copy(to[index].segment, source[index].segment, offset, nbytes)

    def _post(self, operation: Any, regions: range, spans: np.ndarray) -> int:
        def listed(described: Sequence[Any], offsets: np.ndarray) -> Any:
            rows = np.empty((len(regions), len(spans), 3), np.uint64)
            for own, index in zip(rows, regions, strict=True):
                address, _, device = described[index]
                own[:, 0], own[:, 1], own[:, 2] = address + offsets, spans[:, 2], device
            return self._nixl.nixlXferDList(self._kind, rows.reshape(-1, 3))

        lists = listed(self._own, spans[:, 0]), listed(self._theirs, spans[:, 1])
        transfer: int = self._agent.createXferReq(operation, *lists, self._peer)
        self._transfers.add(transfer)
        self._agent.postXferReq(transfer)
        return transfer

    def _use_devices(self) -> None:
        """UCX needs an active primary context on each GPU whose memory it touches, which with a
        process for each GPU is not so by itself. This process's own device ends up current."""
        if machine := machine_of(self._device):
            own = ordinal_of(self._device)
            for ordinal in *sorted({region.ordinal for region in self.regions} - {own}), own:
                machine.make_current(ordinal)


def spans_of(own: Sequence[int], theirs: Sequence[int], slot_bytes: int) -> np.ndarray:
    """For `Agent.write`. Slots that follow each other at both ends go as one."""
    slots = np.array([own, theirs], np.int64)
    starts = np.flatnonzero(np.append(True, (np.diff(slots) != 1).any(axis=0)))
    lengths = np.diff(starts, append=len(own))
    spans: np.ndarray = np.vstack([slots[:, starts], lengths]).T * slot_bytes
    return spans
