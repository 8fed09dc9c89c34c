"""vmap of a shard_map, over a batch that is split on an Explicit axis."""

import contextlib
import re

import jax
import numpy as np
import pytest
from helpers import devices_of, put, raises_at_start
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jax_ext as jx

X = np.random.default_rng(0).standard_normal((4, 2, 64), np.float32)  # [batch, rows, tp * 32]
WEIGHT = np.linspace(1, 2, 32, dtype=np.float32)
ROWS, GATES = np.int32([[1, 0], [-1, 1]]), np.float32([[1, 2], [3, 4]])


def explicit_mesh(devices):
    return Mesh(np.reshape(devices, (2, 2)), ("dp", "tp"), (AxisType.Explicit,) * 2)


def every_op(ws, x):
    slope = jax.grad(lambda x: jx.all_reduce_norm(x, WEIGHT, ws).normed.sum())(x)
    return (
        jx.all_reduce(x, ws),
        jx.all_reduce(WEIGHT, ws),  # It is not mapped.
        jx.all_reduce_norm_quant(x, WEIGHT, ws, format="int8"),
        jx.moe_all_reduce_norm(x, ROWS, GATES, WEIGHT, ws),
        jx.merge_logits(slope, ws),
        jx.top_k(x, 3, ws),
        jx.log_probs(x, [5, 40], ws),
        jx.sample(x, np.uint32([[1, 2], [3, 4]]), ws, top_k=[5, 0], num_logprobs=2),
        jx.beam_step(x[None], np.zeros((1, 2)), ws),
    )


@pytest.mark.parametrize(
    ("transport", "check_vma", "ambient"),
    [
        ("peer", True, False),
        ("peer", False, True),
        pytest.param("xla", True, True, marks=pytest.mark.xla_collectives),
    ],
)
def test_each_device_runs_its_part_of_the_batch(transport, check_vma, ambient):
    mesh = explicit_mesh(devices_of(4))
    with (
        jx.Workspace(mesh, "tp", nbytes=1, timeout=20, transport=transport) as ws,
        jax.set_mesh(mesh) if ambient else contextlib.nullcontext(),
    ):
        specs = {"in_specs": P(None, "tp"), "out_specs": P(), "check_vma": check_vma}

        def mapped():  # A shard_map remembers which axes the first vmap took from it.
            return jax.jit(jax.vmap(jax.shard_map(lambda x: every_op(ws, x), mesh=mesh, **specs)))

        split = put(X, mesh, P("dp", None, "tp"))
        compiled = mapped().lower(split).compile()
        got, want = compiled(split), mapped()(put(X, mesh, P(None, None, "tp")))
        assert got[0].sharding.spec[0] == "dp"
        sums = re.findall(r'f32\[([\d,]+)\].*_target="jax_ext_all_reduce"', compiled.as_text())
        assert set(sums) == ({"2,2,32", "32"} if transport == "peer" else set())
        np.testing.assert_array_equal(got[0], X[..., :32] + X[..., 32:])
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), got, want)


def test_the_gradient_of_the_mapped_program():
    mesh = explicit_mesh(devices_of(4))
    with jx.Workspace(mesh, "tp", nbytes=1, timeout=20) as ws, jax.set_mesh(mesh):
        f = jax.shard_map(
            lambda x: jx.all_reduce(x, ws) ** 2, in_specs=P(None, "tp"), out_specs=P()
        )
        slope = jax.jit(lambda x: jax.vjp(jax.vmap(f), x)[1](jax.vmap(f)(x) * 0 + 1)[0])
        got = np.asarray(slope(put(X, mesh, P("dp", None, "tp"))))
    np.testing.assert_array_equal(got, np.tile(2 * (X[..., :32] + X[..., 32:]), 2))


def test_another_mesh_is_still_refused():
    mesh, other = explicit_mesh(devices_of(4)), explicit_mesh(devices_of(4)[::-1])
    with (
        jx.Workspace(mesh, "tp", nbytes=1) as ws,
        raises_at_start("Use the mesh that"),
    ):
        specs = {"in_specs": P(None, "tp"), "out_specs": P()}
        f = jax.vmap(jax.shard_map(lambda x: jx.all_reduce(x, ws), mesh=other, **specs))
        jax.jit(f)(put(X, other, P("dp", None, "tp"))).block_until_ready()
