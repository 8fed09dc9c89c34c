"""Plain JAX models that know nothing of jax_ext, and a check of what `jx.jit` makes of them."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from helpers import mesh_of
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ext as jx

BF16, F32 = jnp.bfloat16, jnp.float32
B, D, F, V, EPS = 4, 48, 32, 64, 0.05
WHOLE = P()
_EXCHANGES = re.compile(
    r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
    r'|custom_call_target="jax_ext_(\w+)"'
)


def wide(x):
    return x.astype(F32)


def mean(x):
    return wide(x).mean(-1, keepdims=True)


def _flax_layer_norm(x, g, b):
    variance = jnp.maximum(0.0, mean(lax.square(wide(x))) - lax.square(mean(x)))
    return (x - mean(x)) * (lax.rsqrt(variance + EPS) * g.reshape((1,) * (x.ndim - 1) + (-1,))) + b


def _folded_layer_norm(x, g, b):
    factor = g / jnp.sqrt(wide(x).var(-1, keepdims=True) + EPS)
    return x * factor + (b - mean(x) * factor)


def _by_einsum(x, g, b):
    squares = jnp.einsum("...d,...d->...", wide(x), wide(x))[..., None]
    return x * lax.rsqrt(squares * (1 / x.shape[-1]) + EPS) * g


def _by_length(x, g, b):
    length = jnp.linalg.norm(wide(x), axis=-1, keepdims=True)
    return wide(x) * x.shape[-1] ** 0.5 / jnp.sqrt(length**2 + EPS * x.shape[-1]) * g


NORMS = {
    "llama": lambda x, g, b: (x * lax.rsqrt(mean(wide(x) ** 2) + EPS)).astype(x.dtype) * g,
    "gemma": lambda x, g, b: x * lax.rsqrt(mean(jnp.square(x)) + EPS) * (1 + g),
    "divided": lambda x, g, b: (
        g * (x / jnp.sqrt((wide(x) * x).sum(-1)[..., None] / x.shape[-1] + EPS))
    ),
    "power": lambda x, g, b: x * (EPS + mean(wide(x) ** 2.0)) ** -0.5 * g,
    "reciprocal": lambda x, g, b: (g * x) * jnp.reciprocal(jnp.sqrt(mean(wide(x) ** 2) + EPS)),
    "no weight": lambda x, g, b: x * lax.rsqrt(mean(wide(x) ** 2) + EPS),
    "einsum": _by_einsum,
    "length": _by_length,
    "gpt2": lambda x, g, b: (x - mean(x)) / jnp.sqrt(mean((x - mean(x)) ** 2) + EPS) * g + b,
    "flax layer": _flax_layer_norm,
    "folded layer": _folded_layer_norm,
    "standardize": lambda x, g, b: jax.nn.standardize(wide(x), epsilon=EPS) * g + b,
}
LOOK_ALIKES = {
    "eps outside": lambda x, g, b: x / (jnp.sqrt(mean(wide(x) ** 2)) + EPS) * g,
    "over rows": lambda x, g, b: x * lax.rsqrt((wide(x) ** 2).mean(0, keepdims=True) + EPS) * g,
    "over all": lambda x, g, b: x * lax.rsqrt((wide(x) ** 2).mean() + EPS) * g,
    "sum for mean": lambda x, g, b: x * lax.rsqrt((wide(x) ** 2).sum(-1, keepdims=True) + EPS) * g,
    "eps as floor": lambda x, g, b: x * lax.rsqrt(jnp.maximum(mean(wide(x) ** 2), 2.0)) * g,
    "no root": lambda x, g, b: x / (mean(wide(x) ** 2) + EPS) * g,
    "weight inside": lambda x, g, b: x * lax.rsqrt(mean((wide(x) * g) ** 2) + EPS),
    "of a part": lambda x, g, b: x * lax.rsqrt(mean(wide(x)[..., :8] ** 2) + EPS) * g,
    "uncentred": lambda x, g, b: x * lax.rsqrt(wide(x).var(-1, keepdims=True) + EPS) * g,
    "half centred": lambda x, g, b: (x - mean(x)) * lax.rsqrt(mean(wide(x) ** 2) + EPS) * g,
    "unbiased": lambda x, g, b: (x - mean(x)) / jnp.sqrt(wide(x).var(-1, ddof=1)[..., None] + EPS),
}


def rms(x, g):
    return NORMS["llama"](x, g, None)


def mesh_with(style="auto", shape=(1, 2), names=("dp", "tp")):
    kind = AxisType.Explicit if style == "explicit" else AxisType.Auto
    return Mesh(mesh_of(shape, names).devices, names, axis_types=(kind,) * len(names))


@functools.cache
def workspace(mesh, axes="tp"):
    return jx.Workspace(mesh, axes, nbytes=2 << 20, timeout=30, transport="peer")


def array(mesh, shape, spec=WHOLE, dtype=F32, *, scale=None, seed=0):
    """Random, and the same on any mesh. A matrix keeps its input's size."""
    scale = scale or (shape[-2] ** -0.5 if len(shape) > 1 else 1)
    values = np.random.default_rng([seed, *shape]).standard_normal(shape) * scale
    return jax.device_put(values.astype(dtype), NamedSharding(mesh, spec))


def census(compiled):
    """XLA's collectives, which have a hyphen, and our calls that exchange with other ranks."""
    names = (a or b for a, b in _EXCHANGES.findall(compiled.as_text()))
    return dict(collections.Counter(name for name in names if name != "mark_failed"))


def assert_close(got, want, tolerance=None):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    narrow = any(leaf.dtype.itemsize == 2 for leaf in jax.tree.leaves(want))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype, jax.typeof(a).weak_type) == (
            b.shape,
            b.dtype,
            jax.typeof(b).weak_type,
        )
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert np.linalg.norm(a - b) <= (tolerance or (3e-2 if narrow else 1e-5)) * np.linalg.norm(
            b
        )


def one_device_of(mesh):
    return Mesh(mesh.devices[(slice(1),) * mesh.devices.ndim], mesh.axis_names, mesh.axis_types)


def check(make, mesh, axes="tp", *, tolerance=None, **options):
    """Holds `jx.jit` to `jax.jit` on one device, and returns the census.

    `make(mesh)` gives a function and its arguments.
    """
    with jax.set_mesh(alone := one_device_of(mesh)):
        function, args = make(alone)
        want = jax.jit(function)(*args)
    with jax.set_mesh(mesh):
        function, args = make(mesh)
        compiled = jx.jit(function, workspace(mesh, axes), **options).lower(*args).compile()
        got = compiled(*args)
    assert_close(got, want, tolerance)
    workspace(mesh, axes).check()
    return census(compiled)


def block(mesh, dtype=F32):
    """A split product, a residual and a norm."""

    def function(x, w, residual, norm_weight):
        h = x @ w + residual
        return rms(h, norm_weight), h

    x, w = array(mesh, (B, F), P("dp", "tp"), dtype), array(mesh, (F, D), P("tp"), dtype)
    return function, (x, w, array(mesh, (B, D), P("dp"), dtype), array(mesh, (D,), P(), dtype))


def decoder(
    mesh,
    style="auto",
    *,
    tp="tp",
    loop="unrolled",
    layers=2,
    norm="llama",
    dtype=F32,
    stream_dtype=None,
    rows=(B, 3),
    bias=False,
    post=False,
    int8=False,
    shard_norms=False,
    split_stream=False,
    split_rows=None,
    wrap=lambda layer: layer,
):
    """An embedding, layers of two MLPs and a final norm. `style` is auto, explicit or manual."""
    lead = ("dp", *[None] * (len(rows) - 1))
    stream = P(*lead, tp if split_stream else None)
    if split_rows is not None:
        stream = P(*[("dp", tp) if split_rows == 0 else "dp"], *[tp][: split_rows == 1])
    norm_weights = tp if shard_norms else None

    is_pinned = style == "auto" and (split_stream or split_rows is not None)

    def pin(x):
        return lax.with_sharding_constraint(x, stream) if is_pinned else x

    def whole(g):
        if style == "manual" and shard_norms:
            return lax.all_gather(g, tp, tiled=True, to="invarying")
        return jax.reshard(g, P()) if style == "explicit" and not split_stream else g

    def normed(x, w, name):
        return pin((NORMS | LOOK_ALIKES)[norm](x, whole(w[name]), whole(w["shift"])).astype(dtype))

    def mlp(x, w):
        hidden = jax.nn.silu(
            jnp.dot(normed(x, w, "norm_weight"), w["up"], out_sharding=typed(*lead, tp))
        )
        y = jnp.dot(hidden, w["down"].astype(dtype), out_sharding=typed(*stream))
        y = lax.psum(y, tp) if style == "manual" else y
        y = y * whole(w["scale"]) if int8 else y
        y = y + whole(w["bias"]) if bias else y
        return pin(x + (normed(y, w, "post") if post else pin(y)))

    def typed(*spec):
        return P(*spec) if style == "explicit" else None

    @wrap
    def layer(x, w):
        return mlp(mlp(x, w[0]), w[1])

    def forward(weights, tokens):
        if style == "manual":
            x = weights["table"][tokens]
        else:
            x = weights["table"].at[tokens].get(out_sharding=typed(*stream))
        x = pin(x.astype(stream_dtype or dtype))
        if loop == "scan":
            x, _ = lax.scan(lambda x, w: (layer(x, w), None), x, weights["layers"])
        else:
            x = functools.reduce(layer, weights["layers"], x)
        return normed(x, weights, "norm_weight")

    def weights_of(seed, *stack):
        def make(i, shape, *spec, scale=None):
            spec = P(*[None] * len(stack), *spec)
            scale = scale or (shape[0] ** -0.5 if len(shape) > 1 else 1)
            return array(mesh, (*stack, *shape), spec, dtype, scale=scale, seed=10 * seed + i)

        w = {
            name: make(i, (D,), norm_weights)
            for i, name in enumerate(["norm_weight", "shift", "post", "bias"])
        }
        w |= {"up": make(4, (D, F), None, tp), "down": make(5, (F, D), tp, scale=int8 * 20)}
        w["down"] = w["down"].astype(jnp.int8) if int8 else w["down"]
        return w | {"scale": make(6, (D,), norm_weights, scale=0.01)}

    if loop == "scan":
        stacked = [weights_of(i, layers) for i in range(2)]
    else:
        stacked = [[weights_of(2 * i + j) for j in range(2)] for i in range(layers)]
    weights = {
        name: array(mesh, (D,), P(norm_weights), dtype, seed=len(name))
        for name in ("norm_weight", "shift")
    }
    table = array(mesh, (V, D), P() if style == "manual" else P(tp), dtype, scale=1)
    weights |= {"table": table, "layers": stacked}
    tokens = np.random.default_rng(0).integers(0, V, rows, np.int32)
    args = weights, jax.device_put(tokens, NamedSharding(mesh, P("dp")))
    if style != "manual":
        return forward, args
    specs = jax.tree.map(lambda x: x.sharding.spec, args)
    return jax.shard_map(forward, mesh=mesh, in_specs=specs, out_specs=P("dp")), args


def check_decoder(style="auto", shape=(1, 2), *, tolerance=None, **settings):
    mesh = mesh_with(style, shape)
    return check(lambda mesh: decoder(mesh, style, **settings), mesh, tolerance=tolerance)
