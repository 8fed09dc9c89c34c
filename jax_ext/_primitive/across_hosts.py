"""The sum over hosts that share no memory: our kernel inside each, and XLA between them."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ext._primitive.axes import varying_axes
from jax_ext._setup.mesh import Axes
from jax_ext._spec.epilogue import rounded, wide


def sum_across_hosts(
    x: Array, axes: Axes, hosts: Sequence[Sequence[int]], sum_in_host: Callable[[Array], Array]
) -> Array:
    """Adds up each host's ranks in order and then the hosts in order, in float32, and rounds once.

    A host's ranks split its sum between them, so that it crosses the network only once.
    """
    ranks = np.array(hosts)
    per_host = ranks.shape[1]
    position = jnp.asarray(np.argsort(ranks, axis=None) % per_host)[lax.axis_index(axes)]

    shards = jnp.pad(wide(x).ravel(), (0, -x.size % per_host)).reshape(per_host, -1)
    shards = sum_in_host(shards)
    shards = lax.pcast(shards, tuple(varying_axes(position) - varying_axes(shards)), to="varying")
    first, *others = lax.all_gather(shards[position], axes, axis_index_groups=ranks.T.tolist())
    shard = rounded(sum(others, first), x.dtype)
    # Adding -0.0 changes no number, so this sum is a gather.
    mine = (jnp.arange(per_host) == position)[:, None]
    return sum_in_host(jnp.where(mine, shard, -0.0)).ravel()[: x.size].reshape(x.shape)
