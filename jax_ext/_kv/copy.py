"""Copies from page to page inside one cache."""

from collections import defaultdict
from typing import Any

import jax

from jax_ext._kv.copy_descriptors import encode
from jax_ext._kv.description import DEFAULT_DIMS, describe_leaves
from jax_ext._kv.indices import never_empty, page_list, scratch
from jax_ext._kv.plan import plan_copy
from jax_ext._primitive.axes import varying_axes
from jax_ext._primitive.call import Named
from jax_ext._primitive.op import Op
from jax_ext._spec.modes import default_modes


@default_modes()
def copy_pages(
    cache: Any, source_pages: Any, target_pages: Any, *, dims: Any = DEFAULT_DIMS
) -> tuple[Any, jax.Array]:
    """Copies page `source_pages[i]` onto page `target_pages[i]`, in every leaf.

    It is in place if the cache is donated. It works on one device's arrays: use it inside
    `shard_map` for a sharded cache.

    Args:
      cache: any pytree of arrays.
      source_pages, target_pages: `[n]` integers. Sources may repeat, and a -1 in either list
        skips the entry.
      dims: names the axes of the leaves, as in `KVLayout`. Only `page` matters here.

    Returns:
      The cache and a `Status`. It is `BAD_INDEX`, and nothing is written, if a page is out of
      range, is a target twice, or is a source and another entry's target.

    Example:
      cache, status = jx.copy_pages(cache, jnp.array([3, 3]), jnp.array([8, 9]))
    """
    leaves = describe_leaves(cache, dims)
    sources = page_list("copy_pages", "source_pages", source_pages)
    targets = page_list("copy_pages", "target_pages", target_pages)
    if sources.shape != targets.shape:
        raise ValueError(
            f"copy_pages: source_pages has {len(sources)} entries and target_pages {len(targets)}. "
            "Give them the same length, padding with -1."
        )
    lists = {"source_pages": never_empty(sources), "target_pages": never_empty(targets)}
    paired = _pair(None, lists, pool=leaves[0]["shape"]["page"])

    # A result varies over the axes that any operand does. Apart, the status and each leaf keep
    # their own type.
    arrays, tree = jax.tree.flatten(cache)
    alike = defaultdict(list)
    for i, array in enumerate(arrays):
        alike[varying_axes(array)].append(i)
    for positions in alike.values():
        operands = {"cache": [arrays[i] for i in positions], "work": paired["work"]}
        copies = encode(plan_copy([leaves[i] for i in positions]))
        for i, array in zip(positions, _copy(None, operands, copies=copies)["cache"], strict=True):
            arrays[i] = array
    return jax.tree.unflatten(tree, arrays), paired["status"]


def _pair_results(operands: Named, **settings: Any) -> Named:
    (length,) = operands["source_pages"].shape
    return scratch(listed=length, pieces=length)


_pair = Op("pair_pages", _pair_results)
_copy = Op("copy_pages", lambda operands, copies: {})
