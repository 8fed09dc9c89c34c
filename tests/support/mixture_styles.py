"""A mixture of experts in plain JAX, in the many ways in which models spell it."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P
from rewrite_model import BF16, F32, array, rms

D, F, E = 32, 64, 8

# Each gives the rows in the order of their experts.
ROWS = {
    "divided": lambda x, order, k: x[order // k],
    "repeated": lambda x, order, k: jnp.take(jnp.repeat(x, k, 0), order, 0),
    "along axis": lambda x, order, k: jnp.take_along_axis(x, order[:, None] // k, 0),
    "by a table": lambda x, order, k: x[jnp.asarray(np.repeat(np.arange(len(x)), k))[order]],
}
SIZES = {
    "bincount": lambda ids, order, n: jnp.bincount(ids, length=n),
    "sorted": lambda ids, order, n: jnp.bincount(ids[order], length=n + 1)[:n],
    "one-hot": lambda ids, order, n: jax.nn.one_hot(ids, n).sum(0).astype(jnp.int32),
    "compared": lambda ids, order, n: (jnp.arange(n)[:, None] == jnp.sort(ids)).sum(1),
    "segments": lambda ids, order, n: jax.ops.segment_sum(jnp.ones_like(ids), ids, n),
}


def _inverse(order):
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))


def _in_float32(y, order, gates):
    y = y[_inverse(order)].reshape(*gates.shape, -1)
    return jnp.einsum("tkd,tk->td", y.astype(F32), gates.astype(F32)).astype(y.dtype)


def _choice_major(y, order, gates):
    y = y[jnp.argsort(order).reshape(gates.shape).T.ravel()]
    return jnp.einsum("ktd,kt->td", y.reshape(*gates.T.shape, -1), gates.T)


def _weighted(y, order, gates):
    return y * gates.ravel()[order, None]


# Each unsorts the experts' results, and gives their weighted sum.
SUMS = {
    "argsort": lambda y, order, gates: (
        y[jnp.argsort(order)].reshape(*gates.shape, -1) * gates[..., None]
    ).sum(1),
    "float32": _in_float32,
    "choice-major": _choice_major,
    "scattered": lambda y, order, gates: (
        jnp.zeros_like(y).at[order].set(_weighted(y, order, gates)).reshape(*gates.shape, -1).sum(1)
    ),
    "averaged": lambda y, order, gates: (
        _weighted(y, order, gates)[jnp.argsort(order)].reshape(*gates.shape, -1).mean(1)
    ),
    "added": lambda y, order, gates: jax.ops.segment_sum(
        _weighted(y, order, gates), order // gates.shape[1], len(gates)
    ),
}
# Each gives the expert of each sorted row.
EXPERTS = {
    "gathered": lambda ids, order, sizes: ids[order],
    "sorted": lambda ids, order, sizes: jnp.sort(ids),
    "repeated": lambda ids, order, sizes: jnp.repeat(
        jnp.arange(len(sizes)), sizes, total_repeat_length=len(ids)
    ),
}


def _at(ids, gates, n):
    return jnp.zeros((len(ids), n), gates.dtype).at[jnp.arange(len(ids))[:, None], ids]


# Each gives a gate for each row and each expert.
DENSE_GATES = {
    "set": lambda ids, gates, n: _at(ids, gates, n).set(gates),
    "added": lambda ids, gates, n: _at(ids, gates, n).add(gates),
    "one-hot": lambda ids, gates, n: (
        jax.nn.one_hot(ids, n, dtype=gates.dtype) * gates[..., None]
    ).sum(1),
    "einsum": lambda ids, gates, n: jnp.einsum(
        "tke,tk->te", jax.nn.one_hot(ids, n, dtype=gates.dtype), gates
    ),
}


def clamped_swiglu(gate, up):
    gate = jnp.clip(gate, max=1.5)
    return (jnp.clip(up, -1.5, 1.5) + 1) * (gate * jax.nn.sigmoid(1.702 * gate))


ACTIVATIONS = {
    "silu": lambda gate, up: jax.nn.silu(gate) * up,
    "gelu": lambda gate, up: up * jax.nn.gelu(gate),
    "clamped": clamped_swiglu,
}


@dataclass(frozen=True)
class Style:
    """A field that names an entry of a table above may be such a function itself."""

    tokens: int = 4
    k: int = 2
    rows: object = "divided"
    sizes: object = "bincount"
    sums: object = "argsort"
    experts: object = "gathered"
    activation: object = "silu"
    sorts: bool = True  # Otherwise it gathers each pair's weights,
    dense: object = None  # or runs every expert, with these gates.
    gate_and_up: str = "apart"  # Or "halves", "interleaved", or "no gate".
    stored: str = "as used"  # Or "float32", "scaled results" or "scaled weights", both of int8.
    bias: bool | str = False  # Down's is on a shard_map's first rank, or "divided" among all.
    shared: bool = False
    manual: bool = False
    collective: str = "psum"  # Or "psum_scatter", and either with "early " before it.
    by_expert: tuple[str, ...] = ()
    by_neuron: tuple[str, ...] = ("tp",)
    layer_axis: int | None = None  # Of the stacks that a scan takes.
    layers: int = 1
    dtype: object = BF16
    seed: int = 0

    def step(self, name, table):
        return table.get(getattr(self, name), getattr(self, name))


def _mlp(style, x, w, multiply, of_experts):
    def affine(x, name):
        matrices = w[name].astype(style.dtype)
        if style.stored == "scaled weights":
            matrices *= w[f"{name} scale"][:, None]
        y = multiply(x, matrices)
        if style.stored == "scaled results":
            y *= of_experts(w[f"{name} scale"])
        if not style.bias:
            return y
        is_once = name != "down" or not style.manual or not style.by_neuron
        bias = of_experts(w[f"{name} bias"])
        if is_once or style.bias == "divided":
            return y + (bias if is_once else bias / lax.axis_size(style.by_neuron))
        return y + (lax.axis_index(style.by_neuron) == 0) * bias

    up, activation = affine(x, "up"), style.step("activation", ACTIVATIONS)
    if style.gate_and_up == "no gate":
        return affine(jax.nn.relu(up), "down")
    if style.gate_and_up == "apart":
        return affine(activation(affine(x, "gate"), up), "down")
    halves = style.gate_and_up == "halves"
    return affine(
        activation(*jnp.split(up, 2, -1) if halves else (up[..., ::2], up[..., 1::2])), "down"
    )


def _summed(style, y):
    axes = style.by_expert + style.by_neuron
    if style.collective.endswith("psum"):
        return lax.psum(y, axes)
    return lax.psum_scatter(y, axes, scatter_dimension=1, tiled=True)


def experts(style, x, ids, gates, w):
    """On global arrays, or with `style.manual` on a rank's shards."""
    held, is_held = len(w["down"]), True
    if style.manual and style.by_expert:
        ids = ids - held * lax.axis_index(style.by_expert)
        is_held = (ids >= 0) & (ids < held)
        ids = jnp.where(is_held, ids, held)
    is_early = style.collective.startswith("early")
    if style.dense:

        def multiply(x, w):
            return jnp.einsum("td,edf->tef" if x.ndim == 2 else "ted,edf->tef", x, w)

        gates = style.step("dense", DENSE_GATES)(ids, gates, held)
        y = jnp.einsum("ted,te->td", _mlp(style, x, w, multiply, lambda v: v), gates)
    elif style.sorts:
        ids = ids.ravel()
        order = jnp.argsort(ids)
        sizes = style.step("sizes", SIZES)(ids, order, held)
        chosen = style.step("experts", EXPERTS)(ids, order, sizes)
        rows = style.step("rows", ROWS)(x, order, style.k)
        y = _mlp(style, rows, w, lambda x, w: lax.ragged_dot(x, w, sizes), lambda v: v[chosen])
        if is_held is not True:
            y = jnp.where((jnp.arange(len(y)) < sizes.sum())[:, None], y, 0)
        y = style.step("sums", SUMS)(_summed(style, y) if is_early else y, order, gates)
    else:

        def multiply(x, w):
            return jnp.einsum("td,tkdf->tkf" if x.ndim == 2 else "tkd,tkdf->tkf", x, w[ids])

        y = jnp.einsum("tkd,tk->td", _mlp(style, x, w, multiply, lambda v: v[ids]), gates * is_held)
    if style.shared:
        y = 0.5 * y + jax.nn.silu(x @ w["shared up"]) @ w["shared down"]
    return _summed(style, y) if style.manual and not is_early else y


def _specs(style):
    """Each weight's shape, and how it is sharded."""
    e, f, both = style.by_expert or None, style.by_neuron or None, style.by_expert + style.by_neuron
    up = F * (1 + (style.gate_and_up in ("halves", "interleaved")))
    found = {"up": ((E, D, up), (e, None, f)), "down": ((E, F, D), (e, f, None))}
    if style.gate_and_up == "apart":
        found["gate"] = found["up"]
    for name, (shape, spec) in list(found.items()):
        for role in ["bias"] * bool(style.bias) + ["scale"] * style.stored.startswith("scaled"):
            found[f"{name} {role}"] = shape[::2], spec[::2]
    if style.shared:
        found |= {"shared up": ((D, F), (None, both)), "shared down": ((F, D), (both, None))}
    return found


def _weights(style, mesh, seed):
    def make(i, name, shape, spec):
        is_matrix, scale = len(shape) == 3, 0.5 if name.endswith("bias") else shape[-2] ** -0.5
        dtype = F32 if is_matrix and style.stored == "float32" else style.dtype
        if style.stored.startswith("scaled"):
            dtype, scale = (
                (jnp.int8, 20) if is_matrix else (dtype, 0.01 if "scale" in name else scale)
            )
        if (axis := style.layer_axis) is not None:
            shape, spec = (
                (*shape[:axis], style.layers, *shape[axis:]),
                (*spec[:axis], None, *spec[axis:]),
            )
        return array(mesh, shape, P(*spec), dtype, scale=scale, seed=20 * seed + i)

    return {name: make(i, name, *each) for i, (name, each) in enumerate(_specs(style).items())}


def model(mesh, style, route=None):
    """Layers of a norm and a mixture. The scores are arguments, so rounding changes no choice."""
    rows = P("dp") if "dp" in mesh.shape else P()
    mixture = functools.partial(experts, style)
    if style.manual:
        specs = {name: P(*spec) for name, (_, spec) in _specs(style).items()}
        columns = (style.by_expert + style.by_neuron) * style.collective.endswith("scatter")
        out = P(*(rows or [None]), columns or None)
        mixture = jax.shard_map(mixture, mesh=mesh, in_specs=(*[rows] * 3, specs), out_specs=out)

    def forward(h, scores, norm_weight, weights):
        def layer(h, w):
            gates, ids = (route or lax.top_k)(scores, style.k)
            gates = jax.nn.softmax(gates).astype(style.dtype)
            y = mixture(rms(h, norm_weight), ids, gates, w)
            return h + (jax.reshard(y, rows) if mesh.explicit_axes else y), None

        if style.layer_axis is None:
            h = functools.reduce(lambda h, w: layer(h, w)[0], weights, h)
        else:
            h, _ = lax.scan(
                layer, h, jax.tree.map(lambda w: jnp.moveaxis(w, style.layer_axis, 0), weights)
            )
        return rms(h, norm_weight)

    if style.layer_axis is None:
        weights = [_weights(style, mesh, layer) for layer in range(style.layers)]
    else:
        weights = _weights(style, mesh, 0)
    h = array(mesh, (style.tokens, D), rows, style.dtype, scale=0.1)
    scores = array(mesh, (style.tokens, E), rows, scale=1, seed=style.seed)
    return forward, (h, scores, array(mesh, (D,), P(), style.dtype), weights)
