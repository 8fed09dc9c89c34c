"""One side of a link: the calls of its ranks, and programs of them for use outside jit."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jax_ext._kv.description import pool_size
from jax_ext._kv.directory import SOURCE
from jax_ext._kv.indices import never_empty, page_list, request_id
from jax_ext._kv.layout import KVLayout, checked_leaves, require_placed, specs_of
from jax_ext._kv.moves import encode
from jax_ext._kv.plan import Plan
from jax_ext._kv.status import Status
from jax_ext._kv.terms import Terms
from jax_ext._kv.transfers import RECEIVE, RELEASE, SEND_ONLY
from jax_ext._primitive.axes import require_bound, varying_axes
from jax_ext._primitive.op import Op
from jax_ext._setup.failures import fingerprint
from jax_ext._setup.group import Group

_OTHER_CALL = fingerprint("the same with other pages or another request")
_LEAST_PADDED = 256


class Endpoint:
    def __init__(self, side: int, layout: KVLayout, group: Group, terms: Terms, plan: Plan) -> None:
        self.layout, self.group = layout, group
        self._settings = {
            "side": side,
            "mode": terms.mode,
            "capacity": (terms.capacity, terms.host_capacity),
            "timeout": terms.timeout,
            "holders": terms.side(terms.holder)["ranks"],
            "pool": pool_size(terms.side(side)),
            "parts": plan.parts,
            "moves": encode(plan.send if side == SOURCE else plan.recv),
            "other_call": _OTHER_CALL,
        }
        self._replicated = NamedSharding(layout._mesh, PartitionSpec())
        self._programs: dict[tuple[Op, bool, str], Callable[..., Any]] = {}
        # The shardings of the last cache that passed, and the name of its specs.
        self._placement: tuple[list[Any] | None, str] = None, ""

    def call(self, op: Op, cache: Any, pages: Any, request: Any, wait: bool) -> tuple[Any, Any]:
        """Binds `op` on one rank. Returns the cache, if the op does, and the status."""
        require_bound(op.name, self.group.axes, self.group.size)
        operands = {
            "pages": never_empty(page_list(op.name, "pages", pages)),
            "request": request_id(op.name, request),
        }
        if op is not RELEASE:
            arrays = checked_leaves(op.name, cache, self.layout, local=True)
            operands["cache"] = self._split_by_head(arrays) if op is RECEIVE else arrays
        results = op(self.group, operands, wait=wait, **self._settings)
        cache = self.layout._tree.unflatten(results["cache"]) if "cache" in results else None
        return cache, results["status"]

    def _split_by_head(self, arrays: list[Any]) -> list[Any]:
        """Ranks receive different heads, even into a cache that was typed as the same on all."""
        axes = [axis for axis in self.group.axes if self.group.mesh.shape[axis] > 1]
        return [
            jax.lax.pcast(x, tuple(a for a in axes if a not in varying_axes(x)), to="varying")
            if "head" in leaf["shape"]
            else x
            for x, leaf in zip(arrays, self.layout._description["leaves"], strict=True)
        ]

    def send(self, cache: Any, pages: Any, request: Any) -> Any:
        return self._run("KVLink.send", SEND_ONLY, cache, pages, request, False)[1]

    def receive(self, cache: Any, pages: Any, request: Any, wait: bool) -> Any:
        """The cache, the status, and a second status that the caller need not give away."""
        return self._run("KVLink.recv", RECEIVE, cache, pages, request, wait)

    def release(self, request: Any) -> Status:
        """It waits for the call."""
        status = self._run("KVLink.release", RELEASE, None, [], request, False)[1]
        return Status(int(jax.device_get(status)))

    def _run(self, name: str, op: Op, cache: Any, pages: Any, request: Any, wait: bool) -> Any:
        indices = self._indices(
            never_empty(page_list(name, "pages", pages)), request_id(name, request)
        )
        key = op, wait, "" if op is RELEASE else self._placed(name, cache)
        if key not in self._programs:
            specs = None if op is RELEASE else specs_of(cache, self.layout)
            self._programs[key] = self._program(op, wait, specs)
        ambient = not jax.sharding.get_abstract_mesh().empty
        try:
            with (
                jax.set_mesh(self.layout._mesh) if ambient else contextlib.nullcontext(),
                jax.transfer_guard_host_to_device("allow"),  # For lists on the host.
            ):
                return self._programs[key](cache, indices)
        except (TypeError, ValueError):
            if op is not RELEASE:
                require_placed(name, cache, self.layout)
            raise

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

    def _indices(self, pages: Any, request: Any) -> tuple[Any, ...]:
        """The pages and then the request, in one array if both are on the host.

        A list on the host is padded, so that few lengths are ever compiled.
        """
        if isinstance(pages, np.ndarray):
            length = max(_LEAST_PADDED, 1 << len(pages).bit_length())
            listed, pages = pages, np.full(length, -1, np.int32)
            pages[: len(listed)] = listed
            if isinstance(request, np.ndarray):
                pages[-1] = request
                return (pages,)
        return tuple(
            x
            if getattr(x, "sharding", self._replicated) == self._replicated
            else jax.device_put(x, self._replicated)
            for x in (pages, request)
        )

    def _program(self, op: Op, wait: bool, specs: Any) -> Callable[..., Any]:
        mesh = self.layout._mesh
        shardings = jax.tree.map(functools.partial(NamedSharding, mesh), specs)

        def on_rank(cache: Any, indices: tuple[jax.Array, ...]) -> tuple[Any, ...]:
            pages, request = indices if len(indices) == 2 else (indices[0][:-1], indices[0][-1])
            cache, status = self.call(op, cache, pages, request, wait)
            return cache, *[status] * statuses

        returns = op is RECEIVE
        statuses = 2 if returns else 1
        mapped = jax.shard_map(
            on_rank,
            mesh=mesh,
            in_specs=(specs, PartitionSpec()),
            out_specs=(specs if returns else None, *[PartitionSpec()] * statuses),
        )
        return jax.jit(
            mapped,
            in_shardings=(shardings, self._replicated),
            out_shardings=(shardings if returns else None, *[self._replicated] * statuses),
            donate_argnums=(0,) if returns else (),
        )
