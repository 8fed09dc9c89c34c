"""Partly manual and nested shard_maps, and a workspace on a second mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from global_arrays.rig import (
    CONTEXTS,
    assert_close,
    grid,
    logits_arguments,
    logits_ops,
    normal,
    on_one_device,
    partly_manual,
    without_collectives,
    workspace,
)
from helpers import put
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_ext as jx

ARGUMENTS, WEIGHT = logits_arguments(4, 64), np.linspace(1, 2, 32, dtype=np.float32)
X = np.round(ARGUMENTS[0] * 4)  # Two ranks' partial sums, side by side.
TOTAL = X[..., :32] + X[..., 32:]


@pytest.fixture(scope="module")
def want():
    return on_one_device(logits_ops, *ARGUMENTS)


def placed(mesh, rows="dp", columns="tp"):
    return put(ARGUMENTS[0], mesh, P(rows, None, columns)), *put(ARGUMENTS[1:], mesh, P(rows))


def over(axis, f, mesh=None, **options):
    """`f` of the arguments of `logits_ops`, with only `axis` manual."""
    rows = P("dp") if axis == "dp" else P()
    logits = rows if axis == "dp" else P(None, None, "tp")
    specs = {"in_specs": (logits, rows, rows), "out_specs": rows}
    return jax.shard_map(f, mesh=mesh, axis_names={axis}, **specs, **options)


@pytest.mark.parametrize(
    ("manual", "kinds", "context", "check_vma"),
    [
        ("tp", "AA", "none", True),
        ("tp", "EE", "set", False),
        ("dp", "AA", "set", False),
        ("dp", "EE", "none", True),
        ("tp dp", "EE", "set", True),
        ("dp tp", "AA", "none", False),
    ],
)
def test_the_logits_ops(want, manual, kinds, context, check_vma):
    mesh = grid(kinds)
    with workspace(mesh, batch_axes="dp") as ws, CONTEXTS[context](mesh):
        outer, *inner = manual.split()

        def ops(*arguments):
            return logits_ops(ws, *arguments)

        f = over(*inner, ops, check_vma=check_vma) if inner else ops
        got = partly_manual(over(outer, f, mesh, check_vma=check_vma), *placed(mesh))
        # Where "dp" is manual, a single key is split over that shard's rows.
        names = [name for name in want if name != "one key" or manual == "tp"]
        assert_close(*([results[name] for name in names] for results in (got, want)))


def test_an_explicit_axis_that_splits_nothing(want):
    mesh = grid("EE")
    with workspace(mesh) as ws:
        f = over("tp", lambda *arguments: logits_ops(ws, *arguments), mesh)
        assert_close(without_collectives(f, *placed(mesh, None))[0], want)


def reductions(ws, x, gates, rows, cast=lambda x: x):
    experts = jnp.broadcast_to(WEIGHT * (lax.axis_index("tp") == 0), (2, 32))
    x, rows, gates = cast(x), rows[..., None] % 2, gates[..., None]
    return (
        jx.all_reduce(x, ws),
        jx.all_reduce_norm(x, WEIGHT, ws),
        jx.all_reduce_norm_quant(x, WEIGHT, ws, format="int8").residual,
        jx.moe_all_reduce_norm(experts, rows, gates, WEIGHT, ws, shared=x),
    )


@pytest.mark.parametrize(
    ("kinds", "unreduced", "transport"),
    [
        ("AA", False, "peer"),
        ("EE", False, "peer"),
        ("EE", True, "peer"),
        ("AE", True, "peer"),
        pytest.param("EE", True, "xla", marks=pytest.mark.xla_collectives),
    ],
)
def test_the_all_reduces_are_per_rank(kinds, unreduced, transport):
    mesh = grid(kinds)
    want = on_one_device(reductions, TOTAL, *ARGUMENTS[1:])

    def cast(x):
        return lax.pcast(x, "tp", to="unreduced") if unreduced else x

    with workspace(mesh, batch_axes="dp", transport=transport) as ws:
        f = over("tp", lambda *a: reductions(ws, *a, cast), mesh)
        arguments = put(X, mesh, P("dp", None, "tp")), *placed(mesh)[1:]
        got = partly_manual(f, *arguments) if transport == "peer" else jax.jit(f)(*arguments)
        assert_close(got, want)


@pytest.mark.parametrize(
    ("kinds", "unreduced", "check_vma"),
    [
        ("AA", False, True),
        ("EE", True, True),
        pytest.param("AA", False, False, marks=pytest.mark.xla_collectives),
    ],
)
def test_a_gradient_counts_each_term_once(kinds, unreduced, check_vma):
    mesh = grid(kinds)

    def squared(x):
        return jx.all_reduce(lax.pcast(x, "tp", to="unreduced") if unreduced else x, ws) ** 2

    specs = {"in_specs": P(None, None, "tp"), "out_specs": P(), "check_vma": check_vma}
    with workspace(mesh, batch_axes="dp") as ws, jax.set_mesh(mesh):
        f = jax.shard_map(squared, axis_names={"tp"}, **specs)
        got = jax.jit(jax.grad(lambda x: f(x).sum()))(put(X, mesh, P("dp", None, "tp")))
        np.testing.assert_array_equal(got, np.tile(2 * TOTAL, 2))


@pytest.mark.parametrize(
    ("kinds", "second", "context"),
    [("AAA", "AA", "none"), ("AAA", "EE", "set"), ("EEE", "EE", "set"), ("EEE", "AA", "none")],
)
def test_global_arrays_and_a_second_mesh(want, kinds, second, context):
    own = grid(second)
    mesh = grid(kinds, (own.shape["dp"], 1, 2), ("data", "spare", "tensor"))
    with workspace(own, batch_axes="dp") as ws, CONTEXTS[context](mesh):

        def step(logits, temperature, targets):
            results = logits_ops(ws, logits, temperature, targets)
            return results, results["log_probs"] + temperature

        got, _ = without_collectives(step, *placed(mesh, "data", "tensor"))
        assert_close(got, (want, want["log_probs"] + ARGUMENTS[1]))


@pytest.mark.parametrize("context", ["set", "none"])
@pytest.mark.parametrize("partly", [False, True])
def test_a_program_with_a_workspace_on_each_of_two_meshes(context, partly):
    mesh = grid("AA")
    experts = grid("AA", (1, mesh.size), ("spare", "expert"))
    x = np.round(normal(mesh.size, 8) * 4)

    def step(x):
        x = jax.shard_map(
            lambda x: x + jx.all_reduce(x, ws), mesh=mesh, in_specs=rows, out_specs=rows
        )(x)
        with jax.sharding.use_abstract_mesh(experts.abstract_mesh):
            return jax.shard_map(
                lambda x: jx.all_reduce(x, other),
                mesh=experts,
                in_specs=P("expert"),
                out_specs=P(),
                axis_names={"expert"} if partly else set(),
            )(x)

    rows = P(("dp", "tp"))
    with workspace(mesh) as ws, workspace(experts, "expert") as other, CONTEXTS[context](mesh):
        got, _ = without_collectives(step, put(x, mesh, rows))
        np.testing.assert_array_equal(got, 3 * x.sum(0, keepdims=True))


def test_the_same_names_for_other_groups():
    own, x = grid("AA", (2, 2), ("tp", "dp")), normal(4, 8)
    mesh = grid("AA", (2, 2))
    with workspace(own, batch_axes="dp") as ws, jax.set_mesh(mesh):
        got, _ = without_collectives(jx.merge_logits, put(x, mesh, P("tp", "dp")), ws)
        np.testing.assert_array_equal(got, x)


def test_one_program_serves_each_group_under_its_own_mesh():
    whole, x = grid("AA", (2, 2)), normal(2, 8)
    with workspace(whole) as ws:
        merge = jax.jit(lambda x: jx.merge_logits(x, ws))
        for devices in whole.devices:
            with jax.set_mesh(mesh := jax.sharding.Mesh(devices, ("tp",))):
                np.testing.assert_array_equal(merge(put(x, mesh, P(None, "tp"))), x)
