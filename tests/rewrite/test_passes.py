"""What each pass does to a graph, and the driver round the passes. Nothing here is compiled."""

import collections
import functools
import itertools
import re
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import mixture_styles
import pytest
import samplers
from jax import lax
from jax.sharding import PartitionSpec as P
from rewrite_model import BF16, B, D, F, V, array, block, decoder, mesh_with, rms, workspace

import jax_ext as jx
from jax_ext._rewrite import pipeline
from jax_ext._rewrite.ir.graph import add, replace
from jax_ext._rewrite.ir.op import Global
from jax_ext._rewrite.ir.printer import show
from jax_ext._rewrite.ir.verify import MalformedGraph, verify


@pytest.fixture
def around(tmp_path, monkeypatch):
    """Gives the dumps from before and after the first run of a pass that changes the graph."""

    def around(name, make):
        monkeypatch.setenv("JAX_EXT_DUMP_PASSES", str(tmp_path))
        mesh = mesh_with()
        with jax.set_mesh(mesh):
            function, args = make(mesh)
            jx.jit(function, workspace(mesh)).explain(*args)
        files = sorted(tmp_path.glob("*/*.txt"))
        pairs = [(a.read_text(), b.read_text()) for a, b in itertools.pairwise(files)]
        named = [pair for pair, f in zip(pairs, files[1:], strict=True) if f".{name}." in f.name]
        return next(pair for pair in named if pair[0] != pair[1])

    return around


def ops(text):
    return collections.Counter(re.findall(r" = (\w+)", text))


def parallel_blocks(mesh):
    x, w, *_ = block(mesh)[1]
    return lambda x, w, v: x @ w + (2 * x) @ v, (x, w, w)


def psum_then_norm(mesh):
    x, w, *_ = block(mesh)[1]
    specs = {"in_specs": (P(None, "tp"), P("tp")), "out_specs": P()}
    summed = jax.shard_map(lambda x, w: lax.psum(x @ w, "tp"), **specs)
    return lambda x, w: rms(summed(x, w), 1), (x, w)


def top_p(x):
    return samplers.by_threshold()(x, 0.9, None)


def rows_sharded(mesh):
    return lambda x, w: lax.with_sharding_constraint(x @ w, P("tp")), block(mesh)[1][:2]


def residual_sharded(mesh):
    function, args = block(mesh)
    return function, (*args[:2], array(mesh, (B, D), P(None, "tp")), args[3])


def joined_then_added(mesh):
    x, w, residual, _ = block(mesh, BF16)[1]
    return lambda x, w, v, r: r + x @ w + (2 * x) @ v, (x, w, w, residual)


def siblings(mesh):
    x, w, *_ = block(mesh)[1]
    return lambda x, w, v: (x @ w) * (x @ v), (x, w, w)


def weight_by_einsum(mesh):
    x, w, _, weight = block(mesh)[1]
    return lambda x, w, weight: jnp.einsum("bd,d->bd", x @ w, weight), (x, w, weight)


def scatter_then_norm(mesh):
    scatter = functools.partial(lax.psum_scatter, axis_name="tp", scatter_dimension=1, tiled=True)
    scattered = jax.shard_map(scatter, in_specs=P("tp"), out_specs=P(None, "tp"))
    return lambda x: rms(scattered(x), 1), (array(mesh, (B, D), P("tp")),)


def cast_then_mapped(mesh):
    x, w, *_ = block(mesh)[1]
    specs = {"in_specs": (P(None, "tp"), P("tp")), "out_specs": P()}
    summed = jax.shard_map(lambda x, w: lax.psum(x @ w, "tp"), **specs)
    return lambda x, w: summed(x, w.astype(BF16)), (x.astype(BF16), w)


def mixture(**style):
    return lambda mesh: mixture_styles.model(mesh, mixture_styles.Style(**style))


def logits(function):
    return lambda mesh: (function, (array(mesh, (B, V), P(None, "tp")),))


@pytest.mark.parametrize(
    ("name", "make", "made"),
    [
        ("replicate_residual", residual_sharded, {"Constrain": 1}),
        ("infer_shardings", lambda m: decoder(m, layers=1, shard_norms=True), {"AllGather": 3}),
        ("split_sums_early", block, {"LocalMatmul": 1, "AllReduce": 1}),
        ("join_sums", parallel_blocks, {"AddPartials": 1, "AllReduce": -1}),
        ("rotate_scans", lambda m: decoder(m, loop="scan"), {"Carry": 4, "Constrain": -1}),
        ("split_sums", logits(lambda x: x.sum(-1)), {"LocalSum": 1, "AllReduce": 1}),
        ("replace_sorts", logits(top_p), {"Cutoff": 1}),
        ("gather_for_sorts", logits(lambda x: jnp.sort(x).argmax(-1)), {"AllGather": 1}),
        (
            "shard_samplers",
            logits(lambda x: (lax.with_sharding_constraint(x, P()) / 2).argmax(-1)),
            {"OnShards": 1},
        ),
        ("reduce_shards", logits(lambda x: x.max(-1)), {"Reduce": 1}),
        ("fuse_top_k", logits(lambda x: x.argmax(-1)), {"ArgMax": 1}),
        (
            "insert_gathers",
            logits(lambda x: lax.with_sharding_constraint(x, P())),
            {"AllGather": 1},
        ),
        ("batch_gathers", lambda m: decoder(m, layers=1, shard_norms=True), {"AllGather": -2}),
        ("mark_failures", logits(lambda x: x.argmax(-1) + 1), {"MarkIfFailed": 1}),
        ("batch_sums", siblings, {"AllReduce": -2, "AllReduceTogether": 1}),
        ("find_mixtures", mixture(), {"LocalExperts": 1, "AllReduce": 1}),
        ("find_mixtures_early", mixture(manual=True), {"LocalExperts": 1}),
        (
            "fuse_ragged_matmuls",
            mixture(rows=lambda x, order, k: x[order % 2]),
            {"Chain": 3, "AllReduce": 1},
        ),
        ("lift_experts", mixture(manual=True), {"ShardMap": -1, "PsumOperand": -1}),
        ("fuse_experts", mixture(), {"LocalExperts": -1, "AllReduce": -1, "Chain": 1}),
        ("restore_results", residual_sharded, {"Constrain": 2}),
    ],
)
def test_the_ops_that_a_pass_makes(around, name, make, made):
    before, after = map(ops, around(name, make))
    changes = {op: after[op] - before[op] for op in before | after if op[0].isupper()}
    assert {op: n for op, n in changes.items() if n} == made


@pytest.mark.parametrize(
    ("name", "make", "pattern"),
    [
        ("canonicalise", weight_by_einsum, " = mul"),
        ("widen_scatters", scatter_then_norm, " = psum"),
        ("lift_sums", psum_then_norm, r"(?m)^  %\d+: \S+ \S+ = AllReduce"),
        ("fuse_norms_early", block, r"AllReduce.*norm=RMS norm.*'residual', 'weight'"),
        ("fuse_norms", lambda m: decoder(m, loop="scan"), r"(?m)^  %.*AllReduce.*norm=RMS norm"),
        ("finish_joins", joined_then_added, r"AllReduce.*'residual'"),
        ("scatter_sums", rows_sharded, r"AllReduce.*scatter_dim=0"),
        (
            "sink_experts",
            mixture(manual=True, layer_axis=0, layers=2),
            r"(?m)^          %.* = dynamic_slice",
        ),
        ("fuse_routers", mixture(), "LocalExperts.*top_k=2"),
        ("complete_experts", mixture(shared=True), "LocalExperts.*shared=Input"),
        ("sink_weights", cast_then_mapped, r"(?m)^      %.* = convert_element_type"),
        ("fuse_column_matmuls", lambda m: decoder(m, dtype=BF16), r"Chain.*Gated"),
        ("unrotate_scans", lambda m: decoder(m, dtype=BF16, loop="scan"), "LocalNorm"),
        ("fuse_row_matmuls", lambda m: block(m, BF16), r"Chain.*RowParallel"),
        ("merge_chains", lambda m: decoder(m, dtype=BF16), r"Chain.*Gated.*RowParallel"),
    ],
)
def test_the_fields_that_a_pass_sets(around, name, make, pattern):
    assert [bool(re.search(pattern, text)) for text in around(name, make)] == [False, True]


def test_a_graph_as_text(around):
    before, _ = around("split_sums_early", lambda m: (lambda x, w: x @ w * 2, block(m)[1][:2]))
    assert before.splitlines() == [
        f"graph(%0: float32[{B}, {F}@tp], %1: float32[{F}@tp, {D}]):",
        f"  %2: float32[{B}, {D}] = dot_general(%0, %1)",
        f"  %3: float32[{B}, {D}] = mul(%2, 2)",
        "  return %3",
    ]


@dataclass(frozen=True)
class Unlowerable(Global):
    def lower(self, *args):
        raise ZeroDivisionError


def raises_half_way(target, program):
    program.result.inputs.clear()
    raise ZeroDivisionError


def makes_a_bad_op(target, program):
    old = program.result.inputs[0]
    replace(old, add(Unlowerable(), program.result.origin, [old], [old.aval]).output)


@pytest.mark.parametrize("faulty", [raises_half_way, makes_a_bad_op])
def test_a_pass_that_fails_costs_only_its_own_fusions(monkeypatch, faulty):
    monkeypatch.setattr(pipeline, "PASSES", (*pipeline.PASSES, faulty))
    function, args = block(mesh_with())
    with pytest.warns(UserWarning, match=f"(?s)pass {faulty.__name__}.*Traceback.*ZeroDivision"):
        text = jx.jit(function, workspace(mesh_with())).lower(*args).as_text()
    assert "jax_ext_all_reduce_norm" in text


def test_the_verifier_finds_a_broken_graph(monkeypatch):
    graphs = []
    monkeypatch.setattr(pipeline, "checks", [graphs.append])
    x, w, *_ = block(mesh_with())[1]
    jx.jit(lambda x, w: jnp.sin(x @ w), workspace(mesh_with())).explain(x, w)
    graph = graphs[-1]
    verify(graph)
    assert "AllReduce" in show(graph)
    graph.inputs[0].users.clear()
    with pytest.raises(MalformedGraph, match="LocalMatmul is not among the users"):
        verify(graph)
    graph.inputs.clear()
    with pytest.raises(MalformedGraph, match="LocalMatmul uses a value of another graph"):
        verify(graph)
