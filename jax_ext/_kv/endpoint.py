"""One side of a link: the calls of its ranks, and programs of them for use outside jit.

Those programs only copy contiguous ranges, for which XLA builds no kernel. Loading or freeing a
kernel waits for all that runs on the GPU, and so for any receive that is waiting.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jax_ext._kv.config import LinkConfig
from jax_ext._kv.copy_descriptors import encode
from jax_ext._kv.directory import SOURCE, Directory
from jax_ext._kv.indices import Entries, entries_of
from jax_ext._kv.layout import KVLayout, checked_leaves, replica_axes, require_placed, specs_of
from jax_ext._kv.plan import Plan
from jax_ext._kv.receipts import Receipts
from jax_ext._kv.status import Status
from jax_ext._kv.transfers import RECEIVE, RELEASE, SEND_ONLY, sizes_of
from jax_ext._primitive.axes import require_bound, varying_axes
from jax_ext._primitive.op import Op
from jax_ext._setup.failures import fingerprint
from jax_ext._setup.group import Group

_OTHER_CALL = fingerprint("the same with other pages or another request")
_LEAST_PADDED = 256

_Program = Callable[..., tuple[Any, Any, Any]]
_Form = tuple[tuple[int, ...] | None, ...]
"""One replica's shape of each array of `Entries` after the pages, or None where it is absent."""


class Endpoint:
    def __init__(
        self,
        side: int,
        layout: KVLayout,
        group: Group,
        config: LinkConfig,
        plan: Plan,
        directory: Directory,
        uses_nixl: bool,
    ) -> None:
        self.layout, self.group, self.replicas = layout, group, config.side(side)["replicas"]
        self._choices = config.queues if side == SOURCE else 1
        self._settings = sizes_of(side, config, plan) | {
            "replicas": (directory.sources, config.queues),
            "metadata_size": config.metadata_size,
            "over_network": uses_nixl,
            "mode": config.mode,
            "timeout": config.timeout,
            "owners": config.owners,
            "copies": encode(plan.send if side == SOURCE else plan.recv),
            "other_call": _OTHER_CALL,
        }
        across = replica_axes(layout._mesh, layout._axes)
        self._by_replica = NamedSharding(layout._mesh, PartitionSpec(*[across] * bool(across)))
        self._programs: dict[tuple[object, ...], _Program] = {}
        # The same programs, by the `_traits` of indices that have passed and need no change.
        self._as_given: dict[tuple[object, ...], _Program] = {}
        self.receipts = Receipts()
        # The shardings of the last cache that passed, and the name of its specs.
        self._placement: tuple[list[Any] | None, str] = None, ""

    def call(
        self, op: Op, cache: Any, entries: Entries, replica: Any = None, **settings: bool
    ) -> tuple[Any, Any, Any]:
        """Binds `op` on one rank. Returns the cache if the op does, the status, and a small array
        of scratch memory, which is ready when the call has run."""
        require_bound(op.name, self.group.axes, self.group.size)
        if self._choices > 1 and entries.to is None:
            raise TypeError(
                f"{op.name}: the target has {self._choices} replicas. Name one with `to`."
            )
        size = self._settings["metadata_size"]
        if entries.metadata is not None and entries.metadata.shape[-1] != size:
            raise ValueError(
                f"{op.name}: metadata has {entries.metadata.shape[-1]} words for each request, but "
                f"the link was made with metadata_size={size}. Make the two equal."
            )
        operands = entries._asdict() | {
            "metadata": entries.metadata if size else None,
            "replica": self._replica(op.name) if replica is None else replica,
        }
        if op is not RELEASE:
            split = {"ranks": self.group.size, "replicas": self.replicas}
            arrays = checked_leaves(op.name, cache, self.layout, **split)
            operands["cache"] = self._split_by_head(arrays) if op is RECEIVE else arrays
        if not entries.request.size:
            return None if op is SEND_ONLY else cache, jnp.asarray(entries.request), None
        results = op(self.group, operands, **{"wait": False} | settings | self._settings)
        cache = self.layout._tree.unflatten(results["cache"]) if "cache" in results else None
        return cache, results["status"], results["tickets"]

    def _replica(self, name: str) -> jax.Array | None:
        """This rank's. Lowering checks that the mesh has the link's replicas in their order."""
        if self.replicas == 1:
            return None
        mesh = jax.sharding.get_abstract_mesh()
        across = replica_axes(mesh, self.group.axes)
        if mesh.size != self.layout._mesh.size or not set(across) <= set(mesh.manual_axes):
            raise ValueError(
                f"{name} was set up for {self.replicas} replicas, but runs under the mesh "
                f"{dict(mesh.shape)} with the manual axes {mesh.manual_axes}. Use the mesh that "
                "the link was made with, and split 'page' over its other axes."
            )
        index: jax.Array = jax.lax.axis_index(across)
        return index

    def _split_by_head(self, arrays: list[Any]) -> list[Any]:
        """Ranks receive different heads, even into a cache that was typed as the same on all."""
        axes = [axis for axis in self.group.axes if self.group.mesh.shape[axis] > 1]
        return [
            jax.lax.pcast(x, tuple(a for a in axes if a not in varying_axes(x)), to="varying")
            if "head" in leaf["shape"]
            else x
            for x, leaf in zip(arrays, self.layout._description["leaves"], strict=True)
        ]

    def send(self, cache: Any, given: Entries) -> Any:
        return self._run("KVLink.send", SEND_ONLY, cache, given)[1]

    def receive(self, cache: Any, given: Entries, wait: bool) -> tuple[Any, Any]:
        return self._run("KVLink.recv", RECEIVE, cache, given, wait=wait)

    def release(self, request: int, queue: int, cancel: bool) -> bool | None:
        """Waits for the call. Whether a replica here dropped a request, or None if it is broken."""
        lead = (self.replicas,) * (self.replicas > 1)
        arrays = np.zeros((*lead, 0), np.int32), np.full(lead, request), queue
        status = self._run("KVLink.release", RELEASE, None, Entries(*arrays), cancel=cancel)[1]
        statuses = np.array(jax.device_get([shard.data for shard in status.addressable_shards]))
        return None if Status.BROKEN in statuses else Status.OK in statuses

    def _run(
        self, name: str, op: Op, cache: Any, given: Entries, **settings: bool
    ) -> tuple[Any, Any]:
        """Dispatches the program for the caller's arguments. Returns the cache and the status."""
        kind = op, *settings.values(), "" if op is RELEASE else self._placed(name, cache)
        traits, ambient = _traits(given), not jax.sharding.get_abstract_mesh().empty
        # Checking and placing the indices can take a third as long as a dispatch.
        program = None if ambient else self._as_given.get((kind, traits))
        if program:
            indices = tuple([x for x in given if x is not None])
            return self._dispatch(name, program, cache, given, indices)
        entries = entries_of(
            name, given.pages, given.request, given.to, self.replicas, given.metadata
        )
        if not entries.request.size:  # XLA can crash on a shard_map with an empty result.
            return cache, jax.device_put(entries.request)
        form = tuple(None if x is None else x.shape[self.replicas > 1 :] for x in entries[1:])
        if (program := self._programs.get((kind, form))) is None:
            specs = None if op is RELEASE else specs_of(cache, self.layout)
            program = self._programs[kind, form] = self._program(op, form, settings, specs)
        with (
            jax.set_mesh(self.layout._mesh) if ambient else contextlib.nullcontext(),
            jax.transfer_guard_host_to_device("allow"),  # For lists on the host.
        ):
            indices = self._indices(*(x for x in entries if x is not None))
            if traits and tuple(filter(None, traits)) == _traits(indices):
                self._as_given[kind, traits] = program
            return self._dispatch(name, program, cache, entries, indices)

    def _dispatch(
        self, name: str, program: _Program, cache: Any, entries: Entries, indices: tuple[Any, ...]
    ) -> tuple[Any, Any]:
        try:
            cache, status, receipt = program(cache, indices, self._replica_numbers)
        except (TypeError, ValueError):
            if cache is not None:
                require_placed(name, cache, self.layout)
            raise
        if receipt is not None:
            self.receipts.add(entries.request, receipt)
        return cache, status

    def _placed(self, name: str, cache: Any) -> str:
        """Checks where the cache lies. Caches whose specs are spelled alike share programs."""
        # Checking hundreds of leaves in full on every call would cost more than the call.
        shardings = [getattr(array, "sharding", None) for array in jax.tree.leaves(cache)]
        placement = self._placement
        if shardings != placement[0]:
            require_placed(name, cache, self.layout)
            placement = self._placement = (
                shardings,
                str(jax.tree.leaves(specs_of(cache, self.layout))),
            )
        return placement[1]

    @functools.cached_property
    def _replica_numbers(self) -> Any:
        return self._place(np.arange(self.replicas, dtype=np.int32)) if self.replicas > 1 else None

    def _indices(self, pages: Any, *numbers: Any) -> tuple[Any, ...]:
        """The pages and then the entries' numbers, in one flat array if all are on the host.

        A list on the host is padded, so that few lengths are ever compiled.
        """
        if isinstance(pages, np.ndarray):
            *lead, used = pages.shape
            length = max(_LEAST_PADDED, 1 << (used - 1).bit_length())
            packs = all(isinstance(x, np.ndarray) for x in numbers)
            listed, pages = pages, np.full((*lead, length), -1, np.int32)
            pages[..., :used] = listed
            if packs:
                rows = [x.reshape(self.replicas, -1) for x in (pages, *numbers)]
                pages, numbers = np.concatenate(rows, axis=1).ravel(), ()
        return tuple(map(self._place, (pages, *numbers)))

    def _place(self, x: Any) -> Any:
        if not isinstance(x, np.ndarray):
            return x if x.sharding == self._by_replica else jax.device_put(x, self._by_replica)
        if self.replicas == 1:
            return x
        return jax.make_array_from_callback(x.shape, self._by_replica, x.__getitem__)

    def _program(self, op: Op, form: _Form, settings: dict[str, bool], specs: Any) -> _Program:
        mesh, by_replica = self.layout._mesh, self._by_replica
        shardings = jax.tree.map(functools.partial(NamedSharding, mesh), specs)

        def on_rank(cache: Any, indices: Any, replica: Any) -> tuple[Any, ...]:
            if len(indices) == 1:
                entries = _unpacked(indices[0], form)
            else:
                rows = (x[0] if self.replicas > 1 else x for x in indices)
                entries = Entries(*(None if s is None else next(rows) for s in ((), *form)))
            replica = None if replica is None else replica[0]
            cache, status, scratch = self.call(op, cache, entries, replica, **settings)
            # A second status would take a copy on the device.
            receipt = scratch if returns else None
            return cache, status[None] if self.replicas > 1 else status, receipt

        returns = op is RECEIVE
        mapped = jax.shard_map(
            on_rank,
            mesh=mesh,
            in_specs=(specs, by_replica.spec, by_replica.spec),
            out_specs=(specs if returns else None, by_replica.spec, by_replica.spec),
        )
        return jax.jit(
            mapped,
            in_shardings=(shardings, by_replica, by_replica),
            out_shardings=(shardings if returns else None, by_replica, by_replica),
            donate_argnums=(0,) if returns else (),
        )


def _traits(arrays: tuple[Any, ...]) -> tuple[object, ...] | None:
    """The type and the place of each array that is given, or None if one is on the host."""
    try:
        return tuple([None if x is None else (x.aval, x.sharding) for x in arrays])
    except AttributeError:
        return None


def _unpacked(packed: jax.Array, form: _Form) -> Entries:
    """One replica's lists, which the other arrays follow."""
    numbers: list[Any] = []
    for shape in reversed(form):
        start = packed.size - (0 if shape is None else math.prod(shape))
        numbers.insert(0, None if shape is None else packed[start:].reshape(shape))
        packed = packed[:start]
    return Entries(packed.reshape(*numbers[0].shape, -1), *numbers)
