"""A cache is split as its layout says, however its spec is spelled, or it is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import devices_of, mesh_of, put
from jax import lax
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jax_ext as jx

CACHE = np.arange(4 * 2 * 4, dtype=np.float32).reshape(4, 2, 4)
DIMS = {"keys": "page head dim", "latent": "page token dim"}


@pytest.mark.parametrize("op", [jx.send_kv, jx.recv_kv])
def test_a_leaf_without_heads_must_not_vary(op):
    mesh = mesh_of(2)
    layout = jx.KVLayout(CACHE, mesh, "tp", dims=DIMS["latent"])
    with jx.KVLink(layout, layout, capacity=4) as link:
        specs = {"in_specs": P(None, None, "tp"), "out_specs": (P(None, None, "tp"), P())}
        f = jax.shard_map(lambda cache: op(cache, [0], link, request=0), mesh=mesh, **specs)
        with pytest.raises(TypeError, match=r"cache varies over \('tp',\), but has no 'head'"):
            jax.eval_shape(f, np.tile(CACHE, 2))


def test_outside_jit_a_split_or_unreduced_leaf_is_refused():
    mesh = Mesh(devices_of(2), ("tp",), (AxisType.Explicit,))
    layout = jx.KVLayout(CACHE, mesh, "tp", dims=DIMS["latent"])
    split = put(CACHE, mesh, P(None, None, "tp"))
    specs = {"in_specs": P(None, None, "tp"), "out_specs": P(unreduced={"tp"})}
    as_terms = jax.shard_map(lambda x: lax.pcast(x, "tp", to="unreduced"), mesh=mesh, **specs)
    terms = jax.jit(as_terms)(put(np.tile(CACHE, 2), mesh, P(None, None, "tp")))
    with jx.KVLink(layout, layout, capacity=4, timeout=20) as link:
        assert link.send(put(CACHE, mesh, P()), [0], request=0) == jx.Status.OK
        for call in link.send, link.recv:
            with pytest.raises(ValueError, match="but this side's layout has"):
                call(split, [0], request=0)
            with pytest.raises(TypeError, match="cache is unreduced"):
                call(terms, [0], request=0)
    with pytest.raises(ValueError, match=r"inside jax\.shard_map"):
        jx.copy_pages(split, [0], [1], dims=DIMS["latent"])


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_spec_may_name_axes_of_size_one(kind, ranks):
    mesh = Mesh(np.reshape(devices_of(ranks), (1, ranks)), ("dp", "tp"), (kind, kind))
    named = {"keys": P("dp", "tp"), "latent": P("dp") if ranks > 1 else P("tp")}
    plain = {"keys": P(None, "tp"), "latent": P()}

    def cache(values, specs):
        return {name: put(values, mesh, spec) for name, spec in specs.items()}

    layout = jx.KVLayout(cache(CACHE, named), mesh, "tp", dims=DIMS)
    with jx.KVLink(layout, layout, capacity=4, timeout=20) as link:
        for specs in named, plain:
            assert link.send(cache(CACHE, specs), [3], request=0) == jx.Status.OK
            before = cache(0 * CACHE, specs)
            types = jax.tree.map(jax.typeof, before)
            after, status = link.recv(before, [1], request=0)
            assert status == jx.Status.OK
            assert jax.tree.map(jax.typeof, after) == types
            for leaf in after.values():
                np.testing.assert_array_equal(leaf, CACHE[3] * (np.arange(4) == 1)[:, None, None])

        specs = named | {"latent": P()}
        send = jax.shard_map(
            lambda cache: jx.send_kv(cache, [0], link, request=1),
            mesh=mesh,
            in_specs=(specs,),
            out_specs=(specs, P()),
        )
        assert jax.jit(send)(cache(CACHE, specs))[1] == jx.Status.OK


def test_page_lists_that_are_rows_of_a_table_are_sent_once():
    """On CUDA, XLA would fuse such a slice of 256 bytes with a copy of the call."""
    mesh, spec = mesh_of(2), P(None, "tp")
    layout = jx.KVLayout(CACHE, mesh, "tp", dims=DIMS["keys"])
    tables = np.full((3, 64), -1, np.int32)
    tables[:, 0] = range(3)

    def run(op, cache):
        def body(cache, tables):
            cache, first = op(cache, tables[0], link, request=0)
            rest = tables[1:], jnp.arange(1, 3)
            cache, others = lax.scan(lambda c, r: op(c, r[0], link, request=r[1]), cache, rest)
            return cache, jnp.append(first, others)

        f = jax.shard_map(body, mesh=mesh, in_specs=(spec, P()), out_specs=(spec, P()))
        cache, statuses = jax.jit(f)(put(cache, mesh, spec), tables)
        assert statuses.tolist() == [jx.Status.OK] * 3
        return np.asarray(cache)

    with jx.KVLink(layout, layout, capacity=4, timeout=5) as link:
        run(jx.send_kv, CACHE)
        np.testing.assert_array_equal(run(jx.recv_kv, 0 * CACHE)[:3], CACHE[:3])
