"""Where prefill and decode run: in one process, over a job's processes, or as two jobs."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

import jax_ext as jx
from jax_ext.examples._options import DEFAULT_DEGREE

_DAY = 24 * 60 * 60
_HOST_AND_PORT = re.compile(r"\[?(.+?)\]?:(\d+)")


def asked_degrees(options: argparse.Namespace) -> dict[str, int | None]:
    """For each side that this job runs."""
    degrees = {"prefill": options.prefill_tp, "decode": options.decode_tp}
    return {side: degrees[side] for side in degrees if options.role in (None, side)}


def start_jax(options: argparse.Namespace) -> None:
    if options.role:
        _check_address(options)  # A mistake shows before the model is loaded.
    needed = sum(asked or DEFAULT_DEGREE for asked in asked_degrees(options).values())
    # Used only where there is no GPU.
    jax.config.update("jax_num_cpu_devices", -(-needed // (options.processes or 1)))
    if options.coordinator:
        # Otherwise XLA waits for every process to compile each side's programs.
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {flags}"
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=options.coordinator,
            shutdown_timeout_seconds=_DAY,  # A process that only prefills waits there for decode.
        )


def choose_devices(options: argparse.Namespace) -> dict[str, Sequence[Any]]:
    """Prefill takes the first devices and decode the last, so with few they share."""
    devices = jax.devices()
    chosen: dict[str, Sequence[Any]] = {}
    for side, asked in asked_degrees(options).items():
        degree = asked or min(DEFAULT_DEGREE, len(devices))
        if degree > len(devices):
            raise ValueError(f"--{side}-tp is {asked}, but there are only {len(devices)} devices")
        chosen[side] = devices[:degree] if side == "prefill" else devices[-degree:]
    return chosen


def meeting_place(options: argparse.Namespace) -> dict[str, Any]:
    """The address and key of two jobs. The key is no argument, which other users could read."""
    key = os.environb.get(b"JAX_EXT_AUTHKEY", b"").strip()
    if options.authkey_file:
        key = Path(options.authkey_file).read_bytes().strip()
    found = _HOST_AND_PORT.fullmatch(options.address)
    if found and key:
        return {"address": (found[1], int(found[2])), "authkey": key}
    if options.authkey_file:
        raise ValueError(
            "jobs on two hosts need --address HOST:PORT, and the same secret in JAX_EXT_AUTHKEY or "
            "in the file that --authkey-file names"
        )
    return {"address": options.address}


def _check_address(options: argparse.Namespace) -> None:
    if "authkey" not in meeting_place(options) and _HOST_AND_PORT.fullmatch(options.address):
        print(
            f"With no key, {options.address} is a name on this host. For jobs on two hosts, set "
            "JAX_EXT_AUTHKEY or pass --authkey-file.",
            file=sys.stderr,
        )


def link_sides(
    options: argparse.Namespace, layouts: dict[str, jx.KVLayout], capacity: int
) -> jx.KVLink:
    if not options.role:
        return jx.KVLink(layouts["prefill"], layouts["decode"], capacity=capacity)
    place = meeting_place(options)
    try:
        if options.role == "prefill":
            return jx.connect_kv(**place, source=layouts["prefill"])
        with jx.KVListener(**place, target=layouts["decode"], capacity=capacity) as listener:
            return listener.accept()
    except ImportError as error:  # Of NIXL. The message says how to get it.
        raise ValueError(error) from None
