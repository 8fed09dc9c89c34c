"""Programs that only take a place in the devices' queues.

JAX keeps no list of the programs that it has queued, and forgets one whose results are dropped.
But a device runs its programs in order. So we queue a marker: when it has run, so has all before
it, and what it does to a group falls between the same two calls on every rank.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jax_ext._compat import execution_stream_id, known_threads
from jax_ext._runtime import BUILD, JaxDevice, marker_target, platform_of, thread_hash

MarkerStep = Literal["pass", "reset", "close"]


def enqueue(step: MarkerStep, devices: Sequence[JaxDevice], key: int = 0) -> jax.Array:
    """Queues a marker on local devices. The array is ready when it has run on all of them."""
    mesh = Mesh(devices, ("device",))
    with jax.set_mesh(mesh):
        return (_pass(mesh) if step == "pass" else _compile(step, mesh, key))()


def prepare(devices: Sequence[JaxDevice], lone: Sequence[JaxDevice]) -> None:
    """Compiles ahead of time what waiting for these devices' queues takes."""
    for each in devices, *([device] for device in lone):
        with jax.set_mesh(mesh := Mesh(each, ("device",))):
            _pass(mesh)


def has_run(result: Any) -> bool:
    """For an array of our own. A user may still delete all of `jax.live_arrays()`."""
    return bool(result.is_deleted() or result.is_ready())


def await_lone_programs(device: JaxDevice) -> None:
    """Waits for the programs that have no local device but this one, which a marker may pass.

    XLA:CPU keeps such programs in a queue for each thread. Those of a thread that Python has
    forgotten can be found only by their results.
    """
    pending = [x for x in jax.live_arrays("cpu") if x.sharding.addressable_devices == {device}]
    for thread in known_threads():
        # A queue's id is the hash of its thread, and from jax 0.12 on that is the thread itself.
        for queue in thread, thread_hash(thread):
            with execution_stream_id(queue):
                pending.append(enqueue("pass", [device]))
    for array in pending:
        # It may have been donated since, or hold its program's error.
        with contextlib.suppress(RuntimeError, ValueError):
            array.block_until_ready()


def _compile(step: MarkerStep, mesh: Mesh, key: int) -> Callable[[], jax.Array]:
    target = marker_target(platform_of(mesh.devices[0]))
    call = jax.ffi.ffi_call(target, jax.ShapeDtypeStruct((1,), jnp.int8))
    spec = PartitionSpec("device")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(), out_specs=spec, check_vma=False)
    def jax_ext_marker() -> jax.Array:
        return call(build=BUILD, step=step, key=key, devices=np.array([mesh.size], np.int64))

    return jax_ext_marker.lower().compile()


@functools.lru_cache
def _pass(mesh: Mesh) -> Callable[[], jax.Array]:
    return _compile("pass", mesh, 0)
