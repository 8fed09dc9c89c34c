"""What is refused outside a fully manual shard_map."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from global_arrays.rig import grid, normal, workspace
from helpers import devices_of, mesh_of, put, raises_at_start
from jax.sharding import PartitionSpec as P

import jax_ext as jx

X, KEY, WEIGHT = normal(4, 7), np.uint32([0, 1]), np.ones(7, np.float32)
HALF = np.zeros(2, np.int32)  # As many rows as a device has.


def unreduced(x):
    x = jax.reshard(jnp.stack([x, x], -1), P(*[None] * x.ndim, "tp"))
    ones = jax.reshard(jnp.ones(2), P("tp"))
    rows = ["dp"] if x.ndim > 2 else []
    return jnp.dot(x, ones, out_sharding=P(*rows, unreduced={"tp"}))


MISTAKES = {
    "vocab_size=8 must be from 1 to 7": lambda ws, x: jx.top_k(x, 1, ws, vocab_size=8),
    "k=8 must be from 1 to 7": lambda ws, x: jx.top_k(x, 8, ws),
    "must be a Python int": lambda ws, x: jx.top_k(x, jnp.int32(1), ws),
    r"targets has shape \(2,\)": lambda ws, x: jx.log_probs(x, HALF, ws),
    r"top_k has shape \(2,\)": lambda ws, x: jx.sample(x, KEY, ws, top_k=HALF),
    r"keys has shape \(2,\)": lambda ws, x: jx.sample(x, np.stack([KEY] * 2), ws),
    r"scores has shape \(2, 1\)": lambda ws, x: jx.beam_step(x[:, None], HALF[:, None], ws),
    r"residual has shape \(2, 7\)": lambda ws, x: jx.all_reduce_norm(
        unreduced(X), WEIGHT, ws, residual=X[:2]
    ),
    "logits is unreduced": lambda ws, x: jx.merge_logits(unreduced(X), ws),
    "weight is unreduced": lambda ws, x: jx.all_reduce_norm(unreduced(X), unreduced(WEIGHT), ws),
    "all_reduce .* not unreduced": lambda ws, x: jx.all_reduce(x, ws),
    "all_reduce_norm .* not unreduced": lambda ws, x: jx.all_reduce_norm(x, WEIGHT, ws),
    "each rank's own experts": lambda ws, x: jx.moe_all_reduce_norm(
        X, [[0]], X[:1, :1], WEIGHT, ws
    ),
    "Pass a jax_ext.Workspace": lambda ws, x: jx.top_k(x, 1, "tp"),
    "a vmap has taken": lambda ws, x: jax.vmap(jx.merge_logits, (0, None), axis_name="tp")(X, ws),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    mesh = grid("EE")
    with (
        workspace(mesh) as ws,
        jax.set_mesh(mesh),
        pytest.raises((TypeError, ValueError), match=message),
    ):
        jax.eval_shape(MISTAKES[message], ws, put(X, mesh, P("dp")))


@pytest.mark.parametrize("batch_axes", ["tp", "data", ("dp", "dp"), 0])
def test_batch_axes_are_the_meshs_other_axes(batch_axes):
    with pytest.raises(ValueError, match="batch_axes is"):
        workspace(grid("AA"), batch_axes=batch_axes)


def test_a_closed_workspace_is_refused_after_a_call():
    with workspace(mesh_of(2)) as ws:
        jx.merge_logits(X, ws).block_until_ready()
    with pytest.raises(ValueError, match="ws is closed"):
        jx.merge_logits(X, ws)


def test_only_some_of_the_workspaces_axes_are_manual():
    mesh = grid("AA", (2, 2))
    f = jax.shard_map(jx.merge_logits, mesh=mesh, in_specs=P(), out_specs=P(), axis_names={"tp"})
    with workspace(mesh, ("dp", "tp")) as ws, pytest.raises(ValueError, match="over all of them"):
        jax.eval_shape(f, X, ws)


@pytest.mark.parametrize("is_set", [False, True])
@pytest.mark.parametrize("is_first", [False, True])
def test_devices_in_another_order_are_refused(is_set, is_first):
    devices_of(2)
    right, wrong = mesh_of(2), mesh_of(2, order=[1, 0])
    with workspace(right) as ws:
        merge = jax.jit(lambda x: jx.merge_logits(x, ws))

        def run(mesh):
            with jax.set_mesh(mesh if is_set else None):
                return merge(put(X[:, :6], mesh, P(None, "tp")))

        if not is_first:
            np.testing.assert_array_equal(run(right), X[:, :6])
        with pytest.raises(ValueError, match=r"Use the mesh that|incompatible devices"):
            run(wrong)


def test_a_nested_shard_map_on_other_devices_is_refused():
    mesh = grid("AA", (1, 2))
    other = mesh_of((1, 2), ("dp", "tp"), order=[1, 0])
    with workspace(mesh) as ws:
        specs = {"in_specs": P(), "out_specs": P()}
        inner = jax.shard_map(lambda x: jx.merge_logits(x, ws), axis_names={"tp"}, **specs)
        jax.jit(jax.shard_map(inner, mesh=mesh, axis_names={"dp"}, **specs))(X).block_until_ready()
        with raises_at_start("Use the mesh that"):
            jax.jit(jax.shard_map(inner, mesh=other, axis_names={"dp"}, **specs))(X).tolist()
