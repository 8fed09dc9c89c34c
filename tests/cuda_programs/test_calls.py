"""What XLA's CUDA compiler makes of our calls: each stays one call, with nothing added round it."""

import re
from collections import Counter

import jax
import jax.numpy as jnp
import pytest
from helpers import mesh_of
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ext as jx
from jax_ext._logits.cutoff import cutoff

pytestmark = pytest.mark.cpu_only

# XLA fuses a slice with a call only if it is a multiple of 256 bytes.
ROWS, WIDTH, TURNS = 64, 256, 3
F32, I32 = jnp.float32, jnp.int32
X, VECTOR, IDS = ((ROWS, WIDTH), F32), ((WIDTH,), F32), ((ROWS,), I32)
KEYS, PAIRS, CACHE = ((ROWS, 2), jnp.uint32), ((ROWS, 2), I32), ((ROWS, 4, 2, 32), F32)
FACTORS = ((4, WIDTH), jnp.bfloat16), ((WIDTH, WIDTH), jnp.bfloat16)
HISTORY, FRAGMENTS = ((ROWS, 1, 2, WIDTH), F32), ((1, ROWS, 1, WIDTH), F32)


@pytest.fixture(scope="module")
def ws():
    with jx.Workspace(mesh_of(2), "tp") as ws:
        yield ws


@pytest.fixture(scope="module")
def link():
    layout = jx.KVLayout(jax.ShapeDtypeStruct((ROWS, 4, 4, 32), F32), mesh_of(2), "tp")
    with jx.KVLink(layout, layout, capacity=ROWS) as link:
        yield link


@pytest.fixture(scope="module")
def calls(ws, link):
    """For each native op, a function that calls it once, and a rank's operands."""
    return {
        "all_reduce": (lambda x: jx.all_reduce(x, ws), X),
        "all_reduce_norm": (lambda x, w, r: jx.all_reduce_norm(x, w, ws, residual=r), X, VECTOR, X),
        "all_reduce_norm_quant": (
            lambda x, w: jx.all_reduce_norm_quant(x, w, ws, format="int8"), X, VECTOR,
        ),
        "moe_all_reduce_norm": (
            lambda x, rows, gates, w: jx.moe_all_reduce_norm(x, rows, gates, w, ws),
            X, PAIRS, ((ROWS, 2), F32), VECTOR,
        ),
        "matmul_chain": (
            lambda x, w, weight: jx.matmul_all_reduce_norm(x, w, weight, ws), *FACTORS, VECTOR,
        ),
        "reduce_scatter": (lambda x: jx.reduce_scatter(x, ws), X),
        "all_reduce_norm_scattered": (
            lambda x, w: jx.all_reduce_norm(x, w, ws, scatter_residual=True), X, VECTOR,
        ),
        "all_gather": (lambda x: jx.all_gather(x, ws), X),
        "merge_logits": (lambda x: jx.merge_logits(x, ws), X),
        "top_k": (lambda x: jx.top_k(x, 4, ws), X),
        "cutoff": (lambda x, k: cutoff(x, k, ws, vocab=x.shape[-1]), X, IDS),
        "log_probs": (lambda x, targets: jx.log_probs(x, targets, ws), X, IDS),
        "sample": (lambda x, keys, k: jx.sample(x, keys, ws, top_k=k), X, KEYS, IDS),
        "sample_greedy": (lambda x, keys: jx.sample(x, keys, ws, temperature=0), X, KEYS),
        "verify": (
            lambda x, keys, ids: jx.verify(x, ids[1:], keys, ws, draft_logits=x[1:]), X, KEYS, IDS,
        ),
        "merge_fragments": (
            lambda history, new, at: jx.merge_fragments(history, new, slots=at, offsets=at),
            HISTORY, FRAGMENTS, IDS,
        ),
        "copy_pages": (jx.copy_pages, CACHE, IDS, IDS),
        "send_kv": (lambda cache, pages: jx.send_kv(cache, pages, link, request=7), CACHE, IDS),
        "recv_kv": (lambda cache, pages: jx.recv_kv(cache, pages, link, request=7), CACHE, IDS),
    }  # fmt: skip


def compiled(body, mesh, arguments, **options):
    """The optimised HLO of `body` on each rank. `arguments` is a tree of shapes and dtypes."""
    mapped = jax.shard_map(body, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    placed = jax.tree.map(
        lambda pair: jax.ShapeDtypeStruct(*pair, sharding=NamedSharding(mesh, P())),
        arguments,
        is_leaf=lambda node: isinstance(node, tuple),
    )
    return jax.jit(mapped, **options).lower(*placed).compile().as_text()


def our_calls(text):
    return Counter(re.findall(r'custom_call_target="jax_ext_(\w+)"', text))


def sliced(call, stacks):
    return call(jax.tree.map(lambda stack: stack[1], stacks))


def scanned(call, stacks):
    """The operands are slices, and the results are carried."""
    start = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: sliced(call, stacks)))
    return lax.scan(lambda _, operands: (call(operands), None), start, stacks)[0]


def stacked(call, stacks):
    """The operands are whole arrays, and the results are written into slices."""

    def turn(operands, _):
        return jax.tree.map(lambda x: x + 1, operands), call(operands)

    return lax.scan(turn, jax.tree.map(lambda stack: stack[0], stacks), length=TURNS)[1]


@pytest.mark.parametrize("form", [sliced, scanned, stacked])
def test_each_op_is_called_once(cuda_mesh, calls, form):
    def call(operands):
        return {name: calls[name][0](*arrays) for name, arrays in operands.items()}

    stacks = {
        name: [((TURNS, *shape), dtype) for shape, dtype in operands]
        for name, (_, *operands) in calls.items()
    }
    text = compiled(lambda stacks: form(call, stacks), cuda_mesh, [stacks])
    assert our_calls(text) == dict.fromkeys([*calls, "pair_pages"], 1)
    # Inside a fusion, a call's result can be given the memory of an operand that it still reads.
    fused = set(re.findall(r" fusion\(.* calls=(%[\w.-]+)", text))
    assert fused
    assert not [part for part in text.split("\n\n") if our_calls(part) and part.split()[0] in fused]


def launches(text):
    """The instructions of the entry computation that do work on the device."""
    entry = re.sub(r'.*"jx_marker".*', "", text[text.index("\nENTRY") :])  # It launches nothing.
    opcodes = Counter(re.findall(r"^  (?:ROOT )?\S+ = .*? ([a-z-]+)\(", entry, re.M))
    free = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast"}
    return {opcode: count for opcode, count in opcodes.items() if opcode not in free}


def test_a_decode_step_launches_our_calls_and_nothing_else(cuda_mesh, ws):
    def step(x, residual, norm_weight, keys):
        for _ in range(3):
            x, residual = jx.all_reduce_norm(x, norm_weight, ws, residual=residual)
        return jx.sample(x, keys, ws, temperature=0.8, top_p=0.9).token, residual

    text = compiled(step, cuda_mesh, [X, X, VECTOR, KEYS])
    assert launches(text) == {"custom-call": 4}


def test_a_donated_cache_is_never_copied(cuda_mesh, link):
    def step(cache, pages, others):
        cache, received = jx.recv_kv(cache, pages, link, request=1)
        cache, copied = jx.copy_pages(cache, pages, others)
        cache, sent = jx.send_kv(cache, others, link, request=2)
        return cache, received, copied, sent

    text = compiled(step, cuda_mesh, [CACHE, IDS, IDS], donate_argnums=0)
    assert launches(text) == {"custom-call": 4}
    assert "input_output_alias={ {0}: (0, {}" in text


@pytest.mark.parametrize("hides_latency", [False, True])
def test_the_devices_meet_once_before_all_else(cuda_mesh, ws, hides_latency):
    def body(x):
        def layer(x, _):
            return jx.all_reduce(jnp.tanh(x), ws), None

        return jx.all_reduce(lax.scan(layer, jnp.sin(x), length=TURNS)[0], ws)

    options = {"xla_gpu_enable_latency_hiding_scheduler": hides_latency}
    text = compiled(body, cuda_mesh, [X], compiler_options=options)
    before, _ = text.split('"jx_marker"')
    launches = re.findall(r"= (\S+) (?:fusion|while|copy|custom-call)\(", before.split("ENTRY")[1])
    assert set(launches) <= {"s8[]", "s32[]"}  # Itself, and a loop's counter.


@pytest.mark.parametrize("hides_latency", [False, True])
def test_the_check_of_placement_comes_before_all_else(cuda_mesh, ws, hides_latency):
    def body(x):
        def layer(x, _):
            return jx.all_reduce(jnp.tanh(x), ws), None

        return lax.scan(layer, jnp.sin(jx.all_reduce(x, ws)), length=TURNS)[0]

    mapped = jax.shard_map(body, in_specs=P(), out_specs=P())
    options = {"xla_gpu_enable_latency_hiding_scheduler": hides_latency}
    with jax.sharding.use_abstract_mesh(cuda_mesh.abstract_mesh):
        x = jax.ShapeDtypeStruct(*X, sharding=NamedSharding(cuda_mesh, P()))
        text = jax.jit(mapped, compiler_options=options).lower(x).compile().as_text()
    before = text.split("ENTRY")[1].rpartition('"jx_marker"')[0]
    launches = re.findall(r"= (\S+) (?:fusion|while|copy|custom-call)\(", before)
    assert [shape for shape in launches if shape != "s32[]"] == ["s8[]"]  # The marker.


def test_only_a_program_that_may_skip_a_call_counts_its_runs(cuda_mesh, ws):
    total = jax.jit(lambda x: jx.all_reduce(x, ws))

    def counts(body):
        return compiled(body, cuda_mesh, [X]).count('step = "count"')

    assert counts(lambda x: lax.scan(lambda x, _: (total(x), None), x, length=TURNS)[0]) == 0
    assert counts(lambda x: total(lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x))) == 0
    assert counts(lambda x: lax.cond(x[0, 0] > 0, total, jnp.cos, total(x))) == 1
    assert counts(lambda x: lax.while_loop(lambda x: x[0, 0] < 9, total, x)) == 1


@pytest.mark.parametrize("hides_latency", [False, True])
def test_the_barrier_that_ends_a_run_follows_its_loops(cuda_mesh, ws, hides_latency):
    def turn(x, _):
        return lax.cond(x[0, 0] > 0, lambda x: jx.all_reduce(x, ws), jnp.cos, x), None

    def body(*arrays):
        return [lax.scan(turn, x, length=TURNS)[0] for x in arrays]

    options = {"xla_gpu_enable_latency_hiding_scheduler": hides_latency}
    text = compiled(body, cuda_mesh, [X, X], compiler_options=options, donate_argnums=(0, 1))
    order = re.findall(r" (while)\(|target=.(jax_ext_all_reduce)", text.split("ENTRY")[1])
    assert ["".join(each) for each in order] == ["while", "while", "jax_ext_all_reduce"]
    assert "input_output_alias={ {0}: (0, {}" in text


def test_gathered_rows_never_reach_xlas_top_k_kernel_by_columns(cuda_mesh):
    """That kernel ignores its operand's layout."""

    def body(x):
        sampled = jx.reference.sample(x, jax.random.key(0), "tp", num_logprobs=4)
        return jx.reference.merge_logits(x, "tp"), jx.reference.top_k(x, 8, "tp").ids, sampled

    text = compiled(body, cuda_mesh, [((4, 1000), F32)])
    assert "all-gather" in text
    assert not re.search(r"\{0,1\}.*TopK", text)


def test_the_start_marker_runs_before_every_call(cuda_mesh):
    """Left to XLA's latency-hiding scheduler, it follows the all-reduce here."""
    cache = jax.ShapeDtypeStruct((8, 16), "bfloat16", sharding=NamedSharding(cuda_mesh, P("tp")))
    with jx.Workspace(mesh_of(2), "tp") as ws:

        @jax.shard_map(mesh=cuda_mesh, in_specs=P("tp"), out_specs=P("tp"), check_vma=False)
        def step(keys, values):
            return keys.at[0].set(jx.all_reduce(keys[0], ws)), values

        entry = jax.jit(step).lower(cache, cache).compile().as_text().split("ENTRY")[1]
    assert re.findall(r'custom_call_target="(\w+)', entry) == ["jx_marker", "jax_ext_all_reduce"]
