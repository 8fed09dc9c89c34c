"""An array that is another one transposed, reshaped and sliced, with no element changed."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jax_ext._rewrite.analysis.patterns import PLACEMENTS, is_reshape
from jax_ext._rewrite.ir.graph import Node, Value
from jax_ext._rewrite.ops.chain import Transpose

_KEEP_ORDER = PLACEMENTS | {"Carry", "PsumOperand", "convert_element_type", "pvary"}


@dataclass(frozen=True)
class Factor:
    """One of the axes into which reshapes have cut an axis of the source, and a slice of it."""

    axis: int
    stride: int  # In elements of the source's axis.
    size: int
    start: int
    length: int

    @property
    def order(self) -> tuple[int, int]:
        return self.axis, -self.stride

    @property
    def is_whole(self) -> bool:
        return self.length == self.size

    def cut(self, outer: int) -> tuple["Factor", "Factor"] | None:
        """Two factors, of which the first has the length `outer`."""
        inner = self.length // outer
        if self.length % outer or self.size % inner or self.start % inner:
            return None
        first = Factor(
            self.axis, self.stride * inner, self.size // inner, self.start // inner, outer
        )
        return first, Factor(self.axis, self.stride, inner, 0, inner)


@dataclass(frozen=True)
class View:
    """Each dimension is a run of factors, the outermost first. One of size 1 has none."""

    dims: tuple[tuple[Factor, ...], ...]
    fixed: tuple[Factor, ...] = ()  # Those of which a slice has kept one entry.
    layer: Factor | None = None  # The one of which a traced index picks an entry.

    @classmethod
    def of(cls, shape: Sequence[int]) -> "View":
        return cls(tuple((Factor(i, 1, n, 0, n),) * (n != 1) for i, n in enumerate(shape)))

    def factors(self, dims: Iterable[int] | None = None) -> list[Factor]:
        return [f for i in (range(len(self.dims)) if dims is None else dims) for f in self.dims[i]]

    @property
    def keeps_order(self) -> bool:
        """Whether it has all of the source's elements, in their order."""
        factors = self.factors()
        is_whole = not self.fixed and not self.layer and all(f.is_whole for f in factors)
        return is_whole and in_source_order(factors)

    def transposed(self, permutation: Sequence[int]) -> "View":
        return dataclasses.replace(self, dims=tuple(self.dims[i] for i in permutation))

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        pending, dims = self.factors(), []
        for size in shape:
            dim = []
            while size != 1:
                if not size or not pending or not (factor := pending.pop(0)).length:
                    return None
                if size % factor.length:
                    if not (parts := factor.cut(size)):
                        return None
                    factor, pending = parts[0], [parts[1], *pending]
                dim.append(factor)
                size //= factor.length
            dims.append(tuple(dim))
        return dataclasses.replace(self, dims=tuple(dims))

    def sliced(self, dim: int, start: int, length: int) -> "View | None":
        if length == math.prod(f.length for f in self.dims[dim]):
            return self
        if not length:
            return None
        outer, *inner = self.dims[dim]
        step = math.prod(f.length for f in inner)
        if start % step or length % step:
            return None
        outer = dataclasses.replace(outer, start=outer.start + start // step, length=length // step)
        if outer.length == 1:
            return self._with(dim, inner, fixed=(*self.fixed, outer))
        return self._with(dim, [outer, *inner])

    def indexed(self, dim: int) -> "View | None":
        """With a traced index along `dim`, which then has size 1."""
        if not self.dims[dim]:
            return self
        if self.layer or len(self.dims[dim]) > 1 or not self.dims[dim][0].is_whole:
            return None
        return self._with(dim, [], layer=self.dims[dim][0])

    def _with(self, dim: int, factors: list[Factor], **changes: object) -> "View":
        dims = (*self.dims[:dim], tuple(factors), *self.dims[dim + 1 :])
        return dataclasses.replace(self, dims=dims, **changes)  # type: ignore[arg-type]

    def after(self, node: Node, result: Value) -> "View | None":
        """The view that `result` is, if this one is the node's first input. Casts are ignored."""
        view: View | None = self
        if (permutation := permutation_of(node)) is not None:
            return self.transposed(permutation).reshaped(result.shape)
        if node.name == "slice" and set(node.params["strides"] or [1]) == {1}:
            for dim, start in enumerate(node.params["start_indices"]):
                view = view and view.sliced(dim, start, result.shape[dim])
        elif node.name == "split":
            dim, before = node.params["axis"], node.outputs[: node.outputs.index(result)]
            view = self.sliced(dim, sum(part.shape[dim] for part in before), result.shape[dim])
        elif node.name == "unstack":
            view = self.sliced(node.params["axis"], node.outputs.index(result), 1)
        elif not keeps_order(node):
            return None
        return view and view.reshaped(result.shape)


def in_source_order(factors: Sequence[Factor]) -> bool:
    return list(factors) == sorted(factors, key=lambda factor: factor.order)


def permutation_of(node: Node) -> Sequence[int] | None:
    if node.name == "transpose":
        return tuple(node.params["permutation"])
    if node.name == "Rearrange" and not (op := vars(node.op))["summed_axes"]:
        rest = op["permutation"] or range(len(node.inputs[0].shape) - 1)
        return 0, *(i + 1 for i in rest)
    return node.op.permutation if isinstance(node.op, Transpose) else None


def keeps_order(node: Node) -> bool:
    """Whether its result is its one input, but for the shape, the dtype and the placement."""
    if len(node.inputs) != 1 or len(node.outputs) != 1:
        return False
    return (node.name in _KEEP_ORDER or is_reshape(node)) and node.inputs[
        0
    ].size == node.output.size


def same_elements(value: Value) -> Value:
    """The earliest value that has the same elements in the same order, on every rank."""
    found, steps = value, []
    while (node := value.node) and (keeps_order(node) or permutation_of(node) is not None):
        earlier = node.inputs[0]
        if value.dtype not in (earlier.dtype, "float32") and value.dtype != _narrowest(earlier):
            break
        steps.append((node, value))
        view: View | None = View.of(earlier.shape)
        for step, result in reversed(steps):
            view = view and view.after(step, result)
        value = earlier
        if view and view.keeps_order and value.dtype == found.dtype:
            found = value
    return found


def _narrowest(value: Value) -> object:
    """The dtype from which it was widened."""
    while (node := value.node) and keeps_order(node) and value.dtype == "float32":
        value = node.inputs[0]
    return value.dtype
