"""What XLA's CUDA compiler makes of the ops on global arrays: our calls, and no collective."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cuda_programs.test_calls import launches, our_calls
from global_arrays.rig import KINDS, collectives, grid, logits_arguments, logits_ops, workspace
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ext as jx

pytestmark = pytest.mark.cpu_only


def compiled(f, cuda_mesh, like, *arguments, **options):
    """The optimised HLO, under a mesh that is `like` one. An argument is an array and a spec."""
    mesh = Mesh(cuda_mesh.devices.reshape(like.axis_sizes), like.axis_names, like.axis_types)
    shapes = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))
        for x, spec in arguments
    ]
    with jax.set_mesh(mesh):
        text = jax.jit(f, **options).lower(*shapes).compile().as_text()
    assert collectives(text) == []
    return text


@pytest.mark.parametrize(
    ("kinds", "shape", "vocab"), [("AA", (2, 1), 64), ("EE", (1, 2), 64), ("AA", (1, 2), 63)]
)
def test_the_logits_ops(cuda_mesh, kinds, shape, vocab):
    mesh = grid(kinds, shape)
    logits, *per_row = logits_arguments(4, vocab)

    def ops(logits, temperature, targets):
        results = logits_ops(ws, logits, temperature, targets)
        return [results[name] for name in ("merge_logits", "log_probs", "a key a row", "beam_step")]

    with workspace(mesh, batch_axes="dp") as ws:
        first = logits, P("dp", None, None if vocab % 2 else "tp")
        text = compiled(ops, cuda_mesh, mesh, first, *[(x, P("dp")) for x in per_row])
    assert our_calls(text) == dict.fromkeys(["merge_logits", "log_probs", "sample", "top_k"], 1)


def test_an_unreduced_product_is_summed_by_our_kernel(cuda_mesh):
    mesh = grid("EE", (1, 2))

    def layer(x, w, norm_weight):
        return jx.all_reduce_norm(jnp.dot(x, w, out_sharding=P(unreduced={"tp"})), norm_weight, ws)

    x, w = np.zeros((1, 64), np.float32), np.zeros((64, 64), np.float32)
    with workspace(mesh) as ws:
        text = compiled(layer, cuda_mesh, mesh, (x, P(None, "tp")), (w, P("tp")), (x[0], P()))
    assert our_calls(text) == {"all_reduce_norm": 1}


@pytest.mark.parametrize("kind", KINDS)
def test_a_donated_cache_is_never_copied(cuda_mesh, kind):
    mesh, cache = grid(kind, (2,), ("tp",)), np.zeros((64, 4, 4, 32), np.float32)
    layout = jx.KVLayout(cache, mesh, "tp")

    def step(cache, pages, request):
        cache, received = jx.recv_kv(cache, pages, link, request=request)
        return jx.send_kv(cache, pages, link, request=request), received

    arguments = (cache, P(None, None, "tp")), (np.zeros(8, np.int32), P()), (np.int32(0), P())
    with jx.KVLink(layout, layout, capacity=8) as link:
        text = compiled(step, cuda_mesh, mesh, *arguments, donate_argnums=0)
    assert launches(text) == {"custom-call": 2, "partition-id": 1}  # For the check of placement.
    assert "input_output_alias={ {0}: (0, {}" in text


@pytest.mark.parametrize("kind", KINDS)
def test_replicas_with_many_requests_make_one_call_each_way(cuda_mesh, kind):
    mesh, cache = grid(kind * 2, (2, 1)), np.zeros((64, 4, 4, 32), np.float32)
    layout, ids = jx.KVLayout(cache, mesh, "tp"), (np.zeros((2, 32), np.int32), P("dp"))

    def step(cache, pages, request, to):
        cache, received = jx.recv_kv(cache, pages, link, request=request)
        return jx.send_kv(cache, pages, link, request=request, to=to), received

    arguments = (cache, P("dp", None, "tp")), (np.zeros((2, 32, 8), np.int32), P("dp")), ids, ids
    with jx.KVLink(layout, layout, capacity=8) as link:
        text = compiled(step, cuda_mesh, mesh, *arguments, donate_argnums=0)
    assert our_calls(text) == {"recv_kv": 1, "send_kv": 1}
    assert "input_output_alias={ {0}: (0, {}" in text
    assert not re.search(r"f32\S* copy\(", text)
