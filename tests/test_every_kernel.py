"""A short tour of every kernel, for `tests/sanitize`.

Each program is one call, whose operands and results are allocations of their own: XLA packs a
program's temporaries into one, where an overrun would not show.
"""

import functools
import re
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from experts_model import choose, experts_call, sparse_experts
from helpers import assert_same_bits, mesh_of, put
from jax.sharding import PartitionSpec as P
from matmul_model import Call, assert_equal, expected, layer_call, on_each_rank

import jax_ext as jx
from jax_ext._logits.cutoff import argmax, cutoff
from jax_ext._spec.stages import Ragged

pytestmark = pytest.mark.slow


def call(op, mesh, specs, *arrays):
    placed = [put(array, mesh, spec) for array, spec in zip(arrays, specs, strict=True)]
    mapped = jax.shard_map(op, mesh=mesh, in_specs=specs, out_specs=P())
    return jax.device_get(jax.jit(mapped)(*placed))


def all_reduces(ranks, dtype):
    """Shapes for a cluster a row, a block a row, many rows a block, and rows that are unaligned."""
    mesh, random = mesh_of(ranks), np.random.default_rng(0)
    with jx.Workspace(mesh, "tp", timeout=20) as ws:

        def norm(x, weight, residual):
            return jx.all_reduce_norm(x, weight, ws, residual=residual, eps=1e-12)

        def quantise(x, weight, residual):
            options = {"format": "fp8", "residual": residual, "eps": 1e-12}
            return jx.all_reduce_norm_quant(x, weight, ws, **options)

        def sandwich(x, weight, residual):
            options = {"post_weight": weight, "residual": residual, "eps": 1e-12}
            return jx.all_reduce_norm(x, weight, ws, **options)

        for shape in (1, 4096), (3, 264), (8, 8192), (15, 2880), (141, 4104), (3, 4097):
            x = random.integers(0, 8, (ranks, *shape), np.int8)
            signs = random.choice(np.array([-1, 1], np.int8), shape)
            inputs = np.concatenate(x), np.full(shape[1], 3.5), signs - x.sum(0)
            inputs, specs = [array.astype(dtype) for array in inputs], (P("tp"), P(), P())
            normed, residual = call(norm, mesh, specs, *inputs)
            codes = call(quantise, mesh, specs, *inputs).values
            parts = np.concatenate([signs] * ranks).astype(dtype)
            wide = call(sandwich, mesh, specs, parts, inputs[1], signs / np.float32(2))
            gathered = call(lambda x: jx.all_gather(x, ws), mesh, specs[:1], inputs[0])
            ws.check()
            assert_same_bits(gathered, inputs[0])
            assert_same_bits(wide.normed, normed)
            np.testing.assert_allclose(wide.residual, 4 * signs, rtol=1e-6)
            for got, factor in (residual, 1), (normed, 3.5), (codes, 448):
                assert_same_bits(got, (factor * signs.astype(np.float32)).astype(got.dtype))


def check_chains(ranks, makers):
    """Each maker gives one rank's `Call`."""
    mesh = mesh_of(ranks)
    with jx.Workspace(mesh, "tp", timeout=20, one_shot_bytes=20_000) as ws:

        def layer(x, stages, residual):
            return jx.matmul_chain(x, stages, ws, residual=residual)

        for make in makers:
            calls = on_each_rank(ranks, make)
            # A rank's arrays are joined along their first axes. The one scalar is every rank's.
            joined = jax.tree.map(lambda *x: np.concatenate(x) if x[0].ndim else x[0], *calls)
            specs = jax.tree.map(lambda x: P("tp") if x.ndim else P(), tuple(joined))
            mapped = jax.shard_map(
                layer, mesh=mesh, in_specs=specs, out_specs=P("tp"), check_vma=False
            )
            placed = jax.tree.map(lambda x, s: put(x, mesh, s), tuple(joined), specs)
            lowered = jax.jit(mapped).lower(*placed)
            assert "@jax_ext_matmul_chain" in lowered.as_text()
            want = jax.tree.map(lambda *each: np.concatenate(each), *expected(calls))
            jax.tree.map(assert_equal, jax.device_get(lowered.compile()(*placed)), want)
        ws.check()


def chains(ranks, dtype):
    """Each kernel for a number of rows, with tiles and steps that are cut short, and split-K."""
    sizes = (1, 136, 72), (11, 72, 8184), (23, 1160, 264), (64, 8, 1096)
    make = functools.partial(layer_call, dtype=dtype)
    check_chains(ranks, [functools.partial(make, rows=r, k=k, hidden=h) for r, k, h in sizes])


def experts(ranks, dtype):
    """Tiles of 8, 16, 32 and 64 rows, both wide and narrow, and split-K. Then ragged dots."""

    def mixture(rows, held, hidden, neurons, draw):
        ids = choose(draw, rows, held, 2)
        ids[-1] = held - 1, -1
        return experts_call(draw, ids, held, hidden=hidden, neurons=neurons, dtype=dtype)

    def ragged(sizes, k, n, draw):
        stage = Ragged(sparse_experts(draw, len(sizes), k, n, dtype), np.int32(sizes))
        return Call(draw.integers(sum(sizes) + 1, k, dtype=dtype), [stage])

    mixtures = (1, 5, 72, 80), (13, 5, 1160, 48), (40, 6, 264, 520), (150, 3, 136, 8)
    dots = ((1, 0, 3), 1160, 72), ((0, 150, 1, 17), 72, 264)
    check_chains(ranks, [functools.partial(mixture, *each) for each in mixtures])
    check_chains(ranks, [functools.partial(ragged, *each) for each in dots])


def shares(ranks, dtype):
    """Scattered residuals, with rows that are unaligned too."""
    mesh, random = mesh_of(ranks), np.random.default_rng(0)
    with jx.Workspace(mesh, "tp", timeout=20) as ws:

        def scattered(x, weight, residual):
            options = {"residual": residual, "eps": 1e-12, "scatter_residual": True}
            return jx.all_reduce_norm(x, weight, ws, **options).normed

        for shape in (ranks, 264), (ranks * 70, 4104), (ranks * 2, 4097):
            x, signs = random.integers(0, 8, (ranks, *shape)), random.choice([-1, 1], shape)
            inputs = np.concatenate(x), np.full(shape[1], 3.5), signs - x.sum(0)
            normed = call(
                scattered, mesh, (P("tp"), P(), P("tp")), *(a.astype(dtype) for a in inputs)
            )
            assert_same_bits(normed, (3.5 * signs).astype(dtype))
        ws.check()


def logits(width, dtype):
    mesh, random = mesh_of(2), np.random.default_rng(0)
    whole, peaks = random.integers(0, 8, (3, 2 * width)).astype(dtype), [0, width, 2 * width - 1]
    whole[range(3), peaks] = 128
    with jx.Workspace(mesh, "tp", timeout=20) as ws:

        def run(op):
            result = call(op, mesh, (P(None, "tp"),), whole)
            ws.check()
            return result

        settings = {"top_k": np.array([0, 5, 2000]), "top_p": np.array([0.9, 1, 0.9])}
        drawn = run(lambda x: jx.sample(x, jax.random.key(0), ws, num_logprobs=2, **settings))
        assert drawn.token.tolist() == peaks
        key, drafts = jax.random.key(0), np.array([0, 1])
        drawn = run(lambda x: jx.sample(x, key, ws, logprobs="sampled", **settings))
        assert (drawn.token.tolist(), drawn.logprob.tolist()) == (peaks, [0, 0, 0])
        for one_launch in {}, {"temperature": 0}, {"top_p": 0.9}:
            assert run(lambda x, s=one_launch: jx.sample(x, key, ws, **s).token).tolist() == peaks
        hot = {"temperature": 8.0, "top_p": 0.9999}
        kept = run(lambda x: jx.verify(x, drafts, key, ws, draft_logits=x[::2], **hot))
        assert kept.tokens.tolist() == [*peaks[:2], -1]
        assert run(lambda x: jx.top_k(x, 100, ws)).ids[:, 0].tolist() == peaks
        assert run(lambda x: jx.log_probs(x, np.array(peaks), ws)).tolist() == [0, 0, 0]
        vocab = {"vocab": whole.shape[-1]}
        assert run(lambda x: argmax(x, ws, **vocab)).tolist() == peaks
        for limit in np.ones(3, np.int32), np.full(3, 0.5, np.float32):
            assert run(lambda x, limit=limit: cutoff(x, limit, ws, **vocab)[1]).tolist() == peaks
        assert_same_bits(run(lambda x: jx.merge_logits(x, ws)), whole)

    want, fragments = np.zeros((2, 3, 2, width), dtype), whole[None, None, :, :width]
    last = np.array([1])
    history, status = jx.merge_fragments(jnp.array(want), fragments, slots=last, offsets=last)
    want[1, :, 1] = fragments[0, 0]
    assert status == jx.Status.OK
    assert_same_bits(history, want)


def pages(row_bytes, mode):
    """The first and the last page of each pool, in words of `row_bytes`."""
    meshes, spec, ends = (mesh_of(1), mesh_of(2)), P(None, None, "tp"), np.array([4, 0])
    sent, want = np.random.default_rng(0).integers(0, 256, (2, 5, 3, 2, row_bytes), np.uint8)
    source, target = put(sent, meshes[0], spec), put(want.copy(), meshes[1], spec)
    layouts = map(jx.KVLayout, (source, target), meshes, ("tp", "tp"))
    link = jx.KVLink(*layouts, capacity=2, mode=mode, timeout=20)
    assert link.send(source, ends, request=0) == jx.Status.OK
    target, status = link.recv(target, ends[::-1], request=0)
    assert status == jx.Status.OK
    want[ends[::-1]] = sent[ends]
    assert_same_bits(target, want)

    def send(cache):
        return jx.send_kv(cache, ends, link, request=1)[1]

    program = jax.jit(jax.shard_map(send, mesh=meshes[0], in_specs=spec, out_specs=P()))
    assert program(source) == jx.Status.OK
    link.release(1)
    link.close()
    assert program(source) == jx.Status.BROKEN

    copied, status = jx.copy_pages(jnp.array(sent), ends[:1], ends[1:])
    assert status == jx.Status.OK
    assert_same_bits(copied, sent[[4, 1, 2, 3, 4]])


def a_missing_rank(ranks, timeout):
    """On a GPU the others give up on the host, since this is the call's first run."""
    mesh = mesh_of(ranks)
    with pytest.raises(jx.CollectiveError), jx.Workspace(mesh, "tp", timeout=timeout) as ws:

        def op(x):
            return jax.lax.cond(x[0] > 0, lambda x: jnp.zeros(1), lambda x: jx.all_reduce(x, ws), x)

        mapped = jax.shard_map(op, mesh=mesh, in_specs=P("tp"), out_specs=P("tp"), check_vma=False)
        assert np.isnan(jax.device_get(jax.jit(mapped)(np.arange(ranks, dtype=np.float32)))[0])


def a_marked_result(ranks, dtype):
    mesh = mesh_of(ranks)
    with jx.Workspace(mesh, "tp", timeout=20) as ws:
        x = put(np.ones((3, ranks), np.float32), mesh, P(None, "tp"))
        assert jx.jit(lambda x: x.sum(-1).astype(dtype), ws)(x).tolist() == [ranks] * 3


TOUR = [
    (a_marked_result, 2, "int8"),
    (a_missing_rank, 2, 0.2),
    (chains, 2, "float16"),
    (experts, 2, "float16"),
    (shares, 2, "float16"),
    *((logits, *case) for case in [(4104, "bfloat16"), (1001, "float32"), (333, "float16")]),
    *((pages, *case) for case in [(48, "put"), (24, "get"), (12, "put"), (6, "get"), (3, "put")]),
    *((all_reduces, 2, dtype) for dtype in ["bfloat16", "float16", "float32"]),
    *((all_reduces, ranks, "bfloat16") for ranks in [3, 4, 8]),
    *((stop, ranks, "bfloat16") for stop in (chains, experts, shares) for ranks in [2, 3, 4, 8]),
]


@pytest.mark.parametrize("stop", TOUR, ids=lambda s: f"{s[0].__name__}-{s[1]}-{s[2]}")
def test_results(stop):
    stop[0](*stop[1:])


@pytest.mark.gpu_only
def test_a_trace_of_the_tour_names_every_kernel(tmp_path):
    def names(lines):
        return {found[1] for line in lines if (found := re.search(r"jx::.*?(\w+)[<(]", line))}

    with jax.profiler.trace(tmp_path):
        for function, *arguments in TOUR[:14]:
            function(*arguments)
    trace = jax.profiler.ProfileData.from_file(str(max(tmp_path.rglob("*.xplane.pb"))))
    lines = [line for plane in trace.planes if "/device:" in plane.name for line in plane.lines]
    traced = {event.name for line in lines for event in line.events}

    listing = subprocess.check_output(["cuobjdump", "-res-usage", jx._native.__file__], text=True)
    symbols = re.findall(r"Function (.*):", listing)
    built = subprocess.check_output(["c++filt", *symbols], text=True).splitlines()
    assert "KvCopy" in names(built)
    assert names(traced) == names(built)
