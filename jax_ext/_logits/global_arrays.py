"""The logits ops on global `[..., V]`, and in a partly manual shard_map.

Shapes are checked here, since a rank's part of a wrong one could pass for right.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from jax_ext._primitive.global_arrays import PerRank, run
from jax_ext._primitive.region import dimensions, spec_of
from jax_ext._primitive.workspace import region_for
from jax_ext._setup.workspace import Workspace
from jax_ext._spec.drafts import draft_arguments
from jax_ext._spec.logits_arguments import (
    SamplingSettings,
    beam_arguments,
    known_off,
    one_a_row,
    row_keys,
    sample_settings,
    static_int,
    vocabulary,
)
from jax_ext._spec.values import as_int32


def by_rows(op: PerRank, **arguments: Any) -> Any:
    return _Logits(op, **arguments).run()


def with_targets(op: PerRank, *, targets: Any, **arguments: Any) -> Any:
    call = _Logits(op, **arguments)
    return call.run(targets=one_a_row("targets", as_int32("targets", targets), call.logits))


def with_keys(op: PerRank, *, keys: Any, **arguments: Any) -> Any:
    """A single key is split here, over the rows of all devices."""
    call = _Logits(op, **arguments)
    given = [arguments[name] for name in SamplingSettings._fields]
    settings = _still_traced(sample_settings(call.logits, *given), given)
    return call.run(keys=row_keys(keys, call.logits), **settings)


def with_drafts(op: PerRank, *, drafts: Any, keys: Any, **arguments: Any) -> Any:
    """A request's positions stay on one device."""
    call = _Logits(op, **arguments)
    given = [arguments[name] for name in SamplingSettings._fields]
    drafts, settings = draft_arguments(call.logits, drafts, arguments["draft_logits"], *given)
    keys = row_keys(keys, call.logits)
    return call.run(drafts.ndim - 1, drafts=drafts, keys=keys, **_still_traced(settings, given))


def _still_traced(settings: SamplingSettings, given: list[Any]) -> dict[str, Array]:
    """The others stay constants, which choose the kernel."""
    return {name: x for name, x in settings._asdict().items() if name not in known_off(*given)}


def by_requests(op: PerRank, *, scores: Any, **arguments: Any) -> Any:
    """A request's beams compete, so they stay on one device."""
    call = _Logits(op, **arguments)
    scores, _ = beam_arguments(call.logits, scores, call.vocab, arguments["k"])
    return call.run(1, scores=scores)


class _Logits:
    def __init__(
        self, op: PerRank, *, logits: Array, ws: Workspace, vocab_size: int | None, **settings: Any
    ) -> None:
        columns = vocabulary(logits, 1, None)
        self._region = region_for(op.__name__, ws, logits)
        if not self._region.global_axes:
            self.vocab = vocabulary(logits, ws.size, vocab_size)
        elif vocab_size is None:
            self.vocab = columns
        else:
            self.vocab = static_int("vocab_size", vocab_size, 1, columns, "the columns of logits")
        self.logits, self._op = logits, op
        self._arguments = settings | {"logits": logits, "ws": ws, "vocab_size": self.vocab}

    def run(self, split_ndim: int | None = None, /, **per_row: Array) -> Any:
        """Each of `per_row` is a scalar or has an entry a row."""
        leading = self.logits.ndim - 1
        rows = self._region.rows(self.logits, leading if split_ndim is None else split_ndim)
        specs = {name: rows.spec if jnp.ndim(x) else PartitionSpec() for name, x in per_row.items()}
        specs["logits"] = spec_of([*dimensions(rows.spec, leading), self._region.global_axes])
        if self._arguments.get("draft_logits") is not None:
            specs["draft_logits"] = specs["logits"]
        return run(self._op, self._region, self._arguments | per_row, specs, rows)
