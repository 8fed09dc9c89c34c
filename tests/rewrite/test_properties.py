"""Random small programs, shardings and norm spellings agree with `jax.jit`."""

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import PartitionSpec as P
from rewrite_model import (
    LOOK_ALIKES,
    NORMS,
    array,
    assert_close,
    census,
    check_decoder,
    mesh_with,
    rms,
    workspace,
)

import jax_ext as jx

SPELLINGS = NORMS | LOOK_ALIKES


@st.composite
def decoders(draw):
    style = draw(st.sampled_from(["auto", "explicit", "manual"]))
    flags = {name: draw(st.booleans()) for name in ("bias", "post", "int8", "shard_norms")}
    return flags | {
        "style": style,
        "shape": draw(st.sampled_from([(1, 2), (2, 2), (1, 4)])),
        "loop": draw(st.sampled_from(["scan", "unrolled"])),
        "layers": draw(st.integers(1, 2)),
        "norm": draw(st.sampled_from(list(NORMS))),
        "rows": draw(st.sampled_from([(2,), (4, 1), (2, 3)])),
        "split_stream": style == "auto" and draw(st.booleans()),
        "wrap": draw(st.sampled_from([lambda layer: layer, jax.jit, jax.checkpoint])),
    }


@settings(max_examples=8)
@given(decoders())
def test_decoders_are_fused_throughout(settings):
    found = check_decoder(tolerance=1e-4, **settings)
    assert found["all_reduce_norm"] >= 2
    assert found.pop("all_gather", 0) <= 1
    assert found.pop("all_reduce", 0) <= 1
    assert set(found) == {"all_reduce_norm"}


# Each step takes two earlier values `[n, n]`, a weight and two vectors. All are square, so that a
# confusion of rows with columns passes every check of shapes.
N = 8
STEPS = {
    "matmul": lambda a, b, w, g, c: a @ w,
    "transposed matmul": lambda a, b, w, g, c: jnp.einsum("bk,dk->db", a, w),
    "residual": lambda a, b, w, g, c: a @ w + b,
    "add": lambda a, b, w, g, c: a + b,
    "bias": lambda a, b, w, g, c: a + c,
    "row bias": lambda a, b, w, g, c: a + c[:, None],
    "scale": lambda a, b, w, g, c: a * g,
    "row scale": lambda a, b, w, g, c: g[:, None] * a / 2,
    "gate": lambda a, b, w, g, c: a * jnp.tanh(b),
    "own weight": lambda a, b, w, g, c: rms(a, jnp.tanh(b[0])),
    "transpose": lambda a, b, w, g, c: a.T,
    "reshape": lambda a, b, w, g, c: a.reshape(N // 2, 2 * N)[::-1].reshape(N, N),
    "lookup": lambda a, b, w, g, c: w[jnp.arange(N)[::-1] // 2],
    "softmax": lambda a, b, w, g, c: jax.nn.softmax(a),
}
MATRIX_SPECS = [P("tp"), P(None, "tp"), P(), P("dp"), P("dp", "tp"), P("tp", "dp"), P(("dp", "tp"))]
steps = st.tuples(
    st.sampled_from(["residual"] * 6 + list(STEPS)),
    st.sampled_from([None] * 12 + list(SPELLINGS)),
    st.sampled_from([0, 0, 0, 1, 2]),
    st.integers(0, 3),
    st.sampled_from([P("tp")] * 4 + MATRIX_SPECS),
    st.sampled_from([P(), P("tp")]),
    st.sampled_from([None] * 12 + MATRIX_SPECS),
)


@pytest.mark.xla_collectives
@settings(max_examples=20)
@given(
    program=st.lists(steps, min_size=2, max_size=6),
    start=st.sampled_from([P(), P(None, "tp"), P("dp"), P("dp", "tp")]),
    returned=st.sets(st.integers(1, 6), max_size=1),
    looped=st.booleans(),
)
def test_any_program(program, start, returned, looped):
    def once(x, weights):
        values = [x @ weights[-1]]  # Every program has a sum, and returns what follows from it.
        for (name, norm, a, b, _, _, pinned), (w, g, c) in zip(program, weights[:-1], strict=True):
            x = STEPS[name](values[-1 - a % len(values)], values[-1 - b % len(values)], w, g, c)
            values.append(x if pinned is None else lax.with_sharding_constraint(x, pinned))
            values += [SPELLINGS[norm](values[-1], g, c)] if norm else []
        return values[-1] + values[0], [values[i % len(values)] for i in returned]

    def function(x, weights):
        if looped:
            return lax.scan(lambda x, _: once(rms(x, 1), weights), x, length=2)
        return once(x, weights)

    mesh = mesh_with(shape=(2, 2))
    weights = [
        [
            array(mesh, (N, N), step[4], seed=i),
            *(array(mesh, (N,), step[5], seed=i + j) for j in (0, 9)),
        ]
        for i, step in enumerate(program)
    ]
    weights.append(array(mesh, (N, N), P("tp"), seed=98))
    args = array(mesh, (N, N), start, scale=1, seed=99), weights
    with jax.set_mesh(mesh):
        compiled = jx.jit(function, workspace(mesh)).lower(*args).compile()
        assert_close(compiled(*args), jax.jit(function)(*args), 1e-4)
    assert "all_reduce" in " ".join(census(compiled))
