"""What follows from an op's declaration in ffi/core/*/signature.h."""

from collections.abc import Iterable
from typing import Any

import jax

from jax_ext._primitive.call import CallParams, Named, flatten
from jax_ext._runtime import signatures


class Signature:
    def __init__(self, name: str) -> None:
        self.name, self._native = name, signatures[name]
        self.operands, self.results = self._native.operands, self._native.results
        self._in_place = {name: str(f.like) for name, f in self.results.items() if f.in_place}

    def check(self, static: CallParams, operands: Named, results: Named | None = None) -> None:
        """Raises `TypeError` for a call that the native handler would refuse."""
        outputs = None if results is None else _described(results)
        settings = static.native_settings()
        self._native.check(bool(static.group), settings, _described(operands), outputs)

    def require_known(self, operands: Iterable[str], results: Iterable[str]) -> None:
        if unknown := (set(operands) - set(self.operands)) | (set(results) - set(self.results)):
            raise TypeError(f"jax_ext.{self.name}: the buffer {min(unknown)} is unknown")

    def result_types(self, operands: Named, shapes: Named) -> Named:
        """Gives each bare shape its declared dtype, and adds the results that are in place."""
        return {name: operands[source] for name, source in self._in_place.items()} | {
            name: self._typed(name, shape, operands) if isinstance(shape, tuple) else shape
            for name, shape in shapes.items()
        }

    def aliases(self, operands: Named, results: Named) -> dict[int, int]:
        """The flat operand that each flat in-place result is."""

        def positions(named: Named, wanted: str) -> list[int]:
            return [i for i, (name, _) in enumerate(flatten(named)) if name == wanted]

        return {
            i: j
            for name, source in self._in_place.items()
            for i, j in zip(positions(results, name), positions(operands, source), strict=True)
        }

    def _typed(self, name: str, shape: tuple[int, ...], operands: Named) -> jax.ShapeDtypeStruct:
        if (form := self.results.get(name)) is None:
            raise TypeError(f"jax_ext.{self.name}: the result {name} is unknown")
        dtypes = form.dtypes + ([operands[form.like].dtype] if form.like else [])
        if len(dtypes) != 1:
            raise TypeError(f"jax_ext.{self.name}: the result {name} needs a choice of dtype")
        return jax.ShapeDtypeStruct(shape, dtypes[0])


def _described(named: Named) -> list[Any]:
    return [(name, x.dtype.name, x.dtype.itemsize, x.shape) for name, x in flatten(named)]
