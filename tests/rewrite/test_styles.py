"""Models in the styles of other code bases."""

import functools

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import put
from jax import lax
from jax.sharding import PartitionSpec as P
from rewrite_model import B, D, F, V, array, assert_close, block, check, decoder, mesh_with, rms

import jax_ext as jx


def test_a_linen_scan_with_logical_axes_as_maxtext_has():
    nn = pytest.importorskip("flax.linen", exc_type=ImportError)
    rules = [("batch", ("dp", "fsdp")), ("embed", "fsdp"), ("mlp", ("tp", "spare"))]
    rules += [("stream", "tp"), ("norm", "tp"), ("vocab", "tp")]

    def named(*axes):
        return nn.with_logical_partitioning(nn.initializers.normal(0.2), axes)

    def pin(x):
        return nn.with_logical_constraint(x, ("batch", None, "stream"))

    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x = jax.ad_checkpoint.checkpoint_name(pin(x), "input")
            for _ in range(2):
                y = pin(nn.RMSNorm(scale_init=named("norm"))(x))
                y = nn.gelu(nn.Dense(F, use_bias=False, kernel_init=named("embed", "mlp"))(y))
                y = nn.Dense(D, kernel_init=named("mlp", "embed"))(y)
                x = pin(x + pin(y))
            return x, None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            embed = nn.Embed(V, D, embedding_init=named("vocab", "embed"))
            options = {"variable_axes": {"params": 1}, "split_rngs": {"params": True}, "length": 3}
            layers = nn.scan(nn.remat(Layer), metadata_params={nn.PARTITION_NAME: None}, **options)
            x = layers()(pin(embed(tokens)), None)[0]
            logits = embed.attend(nn.LayerNorm(scale_init=named("norm"))(x))
            return logits, logits.argmax(-1)

    tokens = np.arange(2 * B).reshape(B, 2)
    boxed = jax.jit(Model().init)(jax.random.key(0), tokens)

    def make(mesh):
        shardings = nn.logical_to_mesh_sharding(nn.get_partition_spec(boxed), mesh, rules)
        weights = jax.device_put(jax.device_get(nn.unbox(boxed)), shardings)
        return nn.logical_axis_rules(rules)(Model().apply), (weights, put(tokens, mesh, P("dp")))

    found = check(make, mesh_with(shape=(2, 1, 2, 1), names=("dp", "fsdp", "tp", "spare")))
    assert found == {"all_gather": 1, "all_reduce_norm": 3, "top_k": 1}


def test_an_equinox_model_mapped_over_tokens():
    eqx = pytest.importorskip("equinox", exc_type=ImportError)
    keys = jax.random.split(jax.random.key(0), 4)
    layers = [
        (eqx.nn.Linear(D, F, key=up), eqx.nn.Linear(F, D, key=down), eqx.nn.LayerNorm(D))
        for up, down in zip(keys[:2], keys[2:], strict=True)
    ]
    specs = {(F, D): P("tp"), (F,): P("tp"), (D, F): P(None, "tp"), (D,): P()}

    def one_token(layers, x):
        for up, down, norm in layers:
            x = norm(x + down(jax.nn.gelu(up(x))))
        return x

    def make(mesh):
        placed = jax.tree.map(lambda w: put(np.asarray(w), mesh, specs[w.shape]), layers)
        mapped = jax.vmap(jax.vmap(one_token, (None, 0)), (None, 0))
        return mapped, (placed, array(mesh, (B, 3, D), P("dp")))

    assert check(make, mesh_with(shape=(2, 2))) == {"all_reduce_norm": 2}


ONE, TWO = {"all_reduce_norm": 1}, {"all_reduce": 1, "all_reduce_norm": 1}
PARALLEL = {
    "gpt-j": (lambda a, b, r, g: a() + b() + r, ONE),
    "biases and scales": (lambda a, b, r, g: r + (a() * g + g) + (b() / 3 + g[::-1]), ONE),
    "three": (lambda a, b, r, g: a() + (r + (b() + 2 * a())), ONE),
    "a scaled bias": (lambda a, b, r, g: a() + 2 * (b() + g), TWO),
    "used twice": (lambda a, b, r, g: a() + (s := b()) + jnp.tanh(s), TWO),
    "broadcast": (lambda a, b, r, g: a() + b().reshape(B, 1, D)[:1, 0], TWO),
}


@pytest.mark.parametrize("name", PARALLEL)
def test_parallel_blocks_share_an_all_reduce(name):
    def make(mesh):
        def function(x, w, r, g):
            return rms(PARALLEL[name][0](lambda: jnp.tanh(x) @ w, lambda: x @ w, r, g), g)

        return function, block(mesh)[1]

    assert check(make, mesh_with()) == PARALLEL[name][1]


@pytest.mark.parametrize("style", ["auto", "explicit", "manual"])
def test_parallel_blocks_in_a_scan(style):
    def make(mesh):
        def down(y, w):
            y = jnp.dot(y, w, out_sharding=P("dp") if style == "explicit" else None)
            return lax.psum(y, "tp") if style == "manual" else y

        def function(x, up, w, g):
            def layer(x, _):
                y = rms(x, g) @ up
                return down(jnp.tanh(y), w) + g + down(y, w) + x, None

            return rms(lax.scan(layer, x, length=2)[0], g)

        specs = P("dp"), P(None, "tp"), P("tp"), P()
        args = map(functools.partial(array, mesh), [(B, D), (D, F), (F, D), (D,)], specs)
        mapped = jax.shard_map(function, in_specs=specs, out_specs=specs[0])
        return mapped if style == "manual" else function, tuple(args)

    assert check(make, mesh_with(style, (2, 2))) == {"all_reduce_norm": 2}


def test_a_residual_split_along_the_sequence():
    def make(mesh):
        def function(x, up, down):
            for _ in range(2):
                x = lax.with_sharding_constraint(x + jnp.tanh(rms(x, 1) @ up) @ down, P("dp", "tp"))
            return rms(x, 1)

        weights = array(mesh, (D, F), P(None, "tp")), array(mesh, (F, D), P("tp"))
        return function, (array(mesh, (B, 2, D), P("dp", "tp")), *weights)

    found = check(make, mesh_with())
    assert found.pop("all_reduce_norm_scattered") == 2
    assert set(found) == {"all_gather"}


@pytest.mark.parametrize("style", ["auto", "explicit"])
def test_a_loop_over_tokens_round_a_scan_over_layers(style):
    def make(mesh):
        forward, args = decoder(mesh, style, loop="scan", shard_norms=True, rows=(B,))

        def generate(weights, tokens):
            def turn(tokens, _):
                return [(forward(weights, tokens) @ weights["table"].T).argmax(-1)] * 2

            return lax.scan(turn, tokens, length=3)[1]

        return generate, args

    assert check(make, mesh_with(style, (2, 2))) == {
        "all_gather": 1,
        "all_reduce_norm": 3,
        "top_k": 1,
    }


def test_layers_that_a_loop_indexes():
    def make(mesh):
        def function(x, up, down, norm_weights):
            def layer(i, x):
                return x + jnp.tanh(rms(x, norm_weights[i]) @ up[i]) @ down[i]

            return lax.fori_loop(0, 3, layer, x)

        up, down = (
            array(mesh, (3, D, F), P(None, None, "tp")),
            array(mesh, (3, F, D), P(None, "tp")),
        )
        return function, (array(mesh, (B, D)), up, down, array(mesh, (3, D), P(None, "tp")))

    assert check(make, mesh_with()) == {"all_gather": 1, "all_reduce_norm": 1, "all_reduce": 1}


@pytest.mark.xla_collectives
def test_weights_split_over_a_data_axis_too():
    def make(mesh):
        function, (x, w, r, g) = block(mesh)
        return function, (x, put(np.asarray(w), mesh, P("tp", "dp")), r, g)

    assert check(make, mesh_with(shape=(2, 2))) == {"all-gather": 1, "all_reduce_norm": 1}


@pytest.mark.xla_collectives
def test_the_xla_transport():
    mesh = mesh_with()
    function, args = decoder(mesh, loop="scan", post=True, shard_norms=True)
    step = jx.jit(function, jx.Workspace(mesh, "tp", transport="xla"))
    assert "post-norm" in step.explain(*args)
    assert_close(step(*args), jax.jit(function)(*args))


@pytest.mark.parametrize("order", [1, -1])
def test_a_shared_expert_joins_those_in_a_shard_map(order):
    def make(mesh):
        @jax.shard_map(in_specs=(P(None, "tp"), P("tp")), out_specs=P())
        def routed(x, w):
            return lax.psum(jnp.tanh(x) @ w, "tp")

        def function(x, w, r, g):
            def layer(h, _):
                first, second = (f(x * rms(h, g)[:, :1], w) for f in [routed, jnp.dot][::order])
                return h + (first + second), None

            return rms(lax.scan(layer, r, length=2)[0], g)

        return function, block(mesh)[1]

    assert check(make, mesh_with()) == {"all_reduce_norm": 2}


@pytest.mark.parametrize(
    ("style", "down"), [("auto", P("tp")), ("auto", P(None, "tp")), ("explicit", P(None, "tp"))]
)
def test_experts_that_are_weighted_and_added_up(style, down):
    def make(mesh):
        def function(x, gates, up, down):
            def layer(x, _):
                y = jnp.tanh(jnp.einsum("bd,edf->bef", rms(x, 1), up))
                y = jnp.einsum("bef,efd->bed", y, down, out_sharding=typed)
                return x + (y * gates[..., None]).sum(1), None

            return rms(lax.scan(layer, x, length=2)[0], 1)

        typed, up = P("dp") if style == "explicit" else None, P(down[0], None, *down[1:])
        rows = array(mesh, (B, D), P("dp")), array(mesh, (B, 2), P("dp"))
        return function, (*rows, array(mesh, (2, D, F), up), array(mesh, (2, F, D), down))

    assert check(make, mesh_with(style, (2, 2))) == {"all_reduce_norm": 2}
