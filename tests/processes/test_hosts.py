"""Two "hosts" that are told that they cannot share memory, and so use XLA's collectives."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_bits, on_gpu
from jax import lax
from jax.sharding import PartitionSpec as P
from processes import ops, steps
from processes.jobs import Job, mesh_of, put, shards, state

import jax_ext as jx

pytestmark = pytest.mark.xla_collectives(between_processes=True)


@pytest.fixture(scope="module")
def hosts():
    """Devices 0 and 1 are on one host, and 2 and 3 on another. On CPU, 0 and 1 share a process."""
    counts, names = ([1, 1, 1, 1], "aabb") if on_gpu() else ([2, 1, 1], "abb")
    with Job(counts, hosts=names, collectives=True) as job:
        transport, _ = job.run(make)[0]
        job.run(steps.close)
        if on_gpu() and transport == "peer":
            pytest.skip("fabric handles work here, so all hosts can share memory")
        yield job


def everywhere(job, result):
    return [result] * len(job.processes)


def make(order=None):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return steps.make({}, order), [str(warning.message) for warning in caught]


def total(values, dtype):
    x = put(np.array(values, dtype), state.mesh, P("tp"))
    return shards(steps.mapped(lambda x: jx.all_reduce(x[0], state.ws))(x))


@pytest.fixture
def made(hosts):
    hosts.run(make)
    yield hosts
    hosts.run(steps.close)


def test_auto_says_once_what_it_chose_and_why(hosts):
    for transport, (warning,) in hosts.run(make):
        assert transport == "hierarchical"
        assert 'transport="hierarchical"' in warning
        assert "different hosts" in warning
    hosts.run(steps.close)


def test_peer_says_why_not(hosts):
    for message in hosts.errors(steps.make, {"transport": "peer"}, kind="RuntimeError"):
        assert "different hosts" in message
        assert "fabric" in message


def test_sums_with_the_hosts_interleaved(hosts):
    assert {transport for transport, _ in hosts.run(make, [2, 0, 1, 3])} == {"hierarchical"}
    ops.check_sums(hosts, 3)
    hosts.run(steps.close)


def test_global_arrays(made):
    def step():
        mesh = jax.sharding.Mesh(state.mesh.devices, ("tp",), (jax.sharding.AxisType.Explicit,))

        def f(x):
            total = jx.all_reduce(jnp.dot(x, x.T, out_sharding=P(unreduced={"tp"})), state.ws)
            return total, jx.top_k(x, 1, state.ws).ids

        with jax.set_mesh(mesh):
            results = jax.jit(f)(put(np.float32([[1, 2, 4, 3]]), mesh, P(None, "tp")))
        return [result.addressable_data(0).item() for result in results]

    assert made.run(step) == everywhere(made, [30, 2])


def test_our_kernels_run_inside_hosts_and_logits_use_the_reference(made):
    def lowered():
        x = jax.ShapeDtypeStruct((4, 64), jnp.float32)
        summed = steps.mapped(lambda x: jx.all_reduce(x, state.ws)).lower(x).as_text()
        merge = steps.mapped(lambda x: jx.merge_logits(x, state.ws), P(None, "tp"))
        whole = np.arange(8, dtype=np.float32)[None]
        return summed, shards(merge(put(whole, state.mesh, P(None, "tp"))))

    for summed, merged in made.run(lowered):
        assert "jax_ext_all_reduce" in summed
        assert "all_gather" in summed
        assert merged[0].tolist() == [list(range(8))]


def test_the_sum_goes_host_by_host_and_is_rounded_once(made):
    # In rank order the first would be 0. Rounding a host's sum would make the third 256.
    for process in made.run(total, [2**24, 1, 1, -(2**24)], np.float32):
        assert_same_bits(process[0], np.float32(1))
    columns = [[256, -0.0, np.inf], [1, -0.0, 1], [1, -0.0, 1], [0, -0.0, 1]]
    for process in made.run(total, columns, jnp.bfloat16):
        assert_same_bits(process[0], np.array([258, -0.0, np.inf], jnp.bfloat16))


@pytest.mark.parametrize("check_vma", [True, False])
def test_gradient_and_vmap(made, check_vma):
    def gradients(check_vma):
        summed = jax.vmap(lambda x: jx.all_reduce(x, state.ws))
        loss = steps.mapped(lambda x, w: summed(x * w).sum(), (P("tp"), P()), check_vma=check_vma)
        x = put(np.repeat(np.float32([1, 2, 3, 4]), 3), state.mesh, P("tp"))
        value, (dx, dw) = jax.jit(jax.value_and_grad(loss, (0, 1)))(x, 2.0)
        return [shards(each)[0].tolist() for each in (value, dx, dw)]

    assert made.run(gradients, check_vma) == everywhere(made, [60, [2, 2, 2], 30])


def test_two_axes_of_a_larger_mesh(hosts):
    def over_both():
        state.mesh = mesh_of([[[0, 2], [3, 1]]], ("dp", "x", "y"))
        with pytest.warns(match="hierarchical"):
            ws = jx.Workspace(state.mesh, ("y", "x"), nbytes=1)
        with ws:
            x = put(np.float32([[1, 2], [4, 8]]), state.mesh, P("x", "y"))
            return shards(steps.mapped(lambda x: jx.all_reduce(x, ws), P("x", "y"))(x))[0].item()

    assert hosts.run(over_both) == everywhere(hosts, 15)


def test_uneven_hosts_use_the_reference(hosts):
    on = range(len(hosts.processes) - 1)
    for transport, (warning,) in hosts.run(make, [0, 1, 2], on=on):
        assert transport == "xla"
        assert 'transport="xla"' in warning
    totals = hosts.run(total, [1, 2, 4], np.float32, on=on)
    assert [each for process in totals for each in process] == [7, 7, 7]


def test_groups_that_stay_inside_hosts_are_peers(hosts):
    def transport():
        with jx.Workspace(mesh_of([[0, 1], [2, 3]], ("dp", "tp")), "tp", nbytes=1) as ws:
            ws.reset()
            return ws.transport

    assert hosts.run(transport) == everywhere(hosts, "peer")


def test_every_op_on_the_xla_transport(hosts):
    assert hosts.run(steps.make, {"transport": "xla"}) == everywhere(hosts, "xla")
    ops.check_sums(hosts, 3)
    ops.check_logits(hosts)
    hosts.run(steps.close)


def test_a_hierarchical_program_runs_again_on_new_data(made):
    """On a GPU, the second run builds graphs and the later ones replay them."""

    def runs():
        def layer(x, _):
            return x + jx.all_reduce(x, state.ws), None

        program = steps.mapped(lambda x: lax.scan(layer, x, length=3)[0], out_specs=P("tp"))
        for run in range(4):
            x = np.arange(4 * 2048, dtype=np.float32).reshape(4, -1) + run
            got = program(put(x, state.mesh, P("tp")))
            for _ in range(3):
                x = x + x.sum(0)
            for shard in got.addressable_shards:
                np.testing.assert_array_equal(shard.data, x[shard.index])
        state.ws.check()

    made.run(runs)


def test_our_kernels_beside_xlas_collectives(hosts):
    """Ours run inside each host. XLA's cross the hosts, and also join the same ranks as ours."""

    def runs():
        state.mesh, both = mesh_of([[0, 1], [2, 3]], ("dp", "tp")), P("dp", "tp")

        def body(x):
            chained = x
            for _ in range(3):
                chained = x + lax.psum(jx.all_reduce(chained, ws), "dp")
            apart = [jx.all_reduce(x + i, ws) - lax.psum(x - i, "tp") for i in range(3)]
            swapped = lax.ppermute(jx.merge_logits(x, ws), "dp", [(0, 1), (1, 0)])
            return chained, sum(apart), swapped

        with jx.Workspace(state.mesh, "tp", nbytes=1, timeout=30, transport="peer") as ws:
            program = steps.mapped(body, both, (both, P("dp"), P("dp")))
            for run in range(4):
                x = chained = np.arange(2 * 1024, dtype=np.float32).reshape(2, -1) + run
                for _ in range(3):
                    chained = x + np.tile(chained.reshape(4, -1).sum(0), 2)
                wanted = chained, np.full((2, 512), 12), x[::-1]
                for got, want in zip(program(put(x, state.mesh, both)), wanted, strict=True):
                    for shard in got.addressable_shards:
                        np.testing.assert_array_equal(shard.data, want[shard.index])
            ws.check()

    hosts.run(runs)
