"""The primitives that take the traced settings of sampling."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jax_ext._primitive.call import CallParams
from jax_ext._primitive.op import Op
from jax_ext._spec.logits_arguments import SamplingSettings


class SettingsOp(Op):
    """A setting stays a scalar, which costs no launch, unless vmap makes it differ between rows.

    There is then one for each vector of the operand `drafts`, or else of `logits`.
    """

    def _batch(self, operands: Sequence[Any], dims: Sequence[Any], *, static: CallParams) -> Any:
        names = sorted(static.named(operands))
        like = names.index("drafts" if "drafts" in names else "logits")
        shape = (len(operands[dims.index(0)]), *operands[like].shape[dims[like] == 0 : -1])
        operands, dims = list(operands), list(dims)
        for i in map(names.index, SamplingSettings._fields):
            if dims[i] is not None:
                operands[i] = lax.broadcast_in_dim(operands[i], shape, range(operands[i].ndim))
            elif operands[i].ndim:
                operands[i], dims[i] = jnp.broadcast_to(operands[i], shape), 0
        return super()._batch(operands, dims, static=static)
