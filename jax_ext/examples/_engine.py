"""One side of the server: a group of devices with the weights, a page pool and a workspace."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from numpy.typing import NDArray

import jax_ext as jx
from jax_ext.examples._checkpoint import Checkpoint
from jax_ext.examples._model import PAGE_SIZE, Pool, forward
from jax_ext.examples._weights import AXIS, head_map, place, shard, spec_of

CACHE_SPEC = P(None, None, AXIS)
Table = NDArray[np.int32]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def page_table(lengths: Sequence[int]) -> Table:
    """Row r lists pages of its own for `lengths[r]` tokens, then -1. Page 0 is left out."""
    counts = np.array([pages_for(length) for length in lengths])
    used = np.arange(counts.max()) < counts[:, None]
    return np.where(used, used.cumsum().reshape(used.shape), -1).astype(np.int32)


class Engine:
    def __init__(
        self, checkpoint: Checkpoint, devices: Sequence[Any], dtype: DTypeLike, last_page: int
    ):
        self.config = checkpoint.config
        self.mesh = Mesh(np.array(devices), (AXIS,))
        self.workspace = jx.Workspace(self.mesh, AXIS)
        # By default a GPU multiplies float32 with only ten bits of mantissa.
        self._precision = "highest" if jnp.dtype(dtype) == jnp.float32 else "default"

        heads, _ = head_map(self.config, self.mesh.size)
        shape = (last_page + 1, PAGE_SIZE, len(heads), self.config.head_dim)
        part: Any = jax.ShapeDtypeStruct(shape, dtype)
        pools = [Pool(part, part)] * self.config.layers
        self.layout = jx.KVLayout(pools, self.mesh, AXIS, heads=heads.tolist())
        if self.mesh.local_devices:  # Any other process needs only the layout.
            self.weights = shard(checkpoint, self.mesh, dtype)
            sharding = NamedSharding(self.mesh, CACHE_SPEC)
            self.cache = jax.tree.map(lambda _: jnp.zeros(shape, dtype, device=sharding), pools)

    def forward(self, *arguments: Any) -> tuple[jax.Array, list[Pool]]:
        """`_model.forward` from `weights` on."""
        with jax.default_matmul_precision(self._precision):
            return forward(self.config, self.workspace, *arguments)

    def replicate(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: place(np.asarray(leaf), self.mesh, P()), tree)

    def compile(self, step: Callable[..., Any], state: Any) -> jax.stages.Compiled:
        """Compiles one rank's `step(weights, cache, state) -> (cache, state, output)`.

        The state and the output are replicated. Cache and state are donated, so they are updated
        in place.
        """
        specs = jax.tree.map(spec_of, self.weights), CACHE_SPEC, P()
        mapped = jax.shard_map(
            step, mesh=self.mesh, in_specs=specs, out_specs=(CACHE_SPEC, P(), P())
        )
        program = jax.jit(mapped, donate_argnums=(1, 2))
        return program.lower(self.weights, self.cache, state).compile()

    def run(self, program: jax.stages.Compiled, state: Any) -> tuple[Any, Any]:
        """Runs one step, and returns the next state and, on the host, the output."""
        self.cache, state, output = program(self.weights, self.cache, state)
        output = jax.device_get(output)
        self.workspace.check()
        return state, output
