"""The CUDA back end's set-up against fake_driver.c, for what our hardware cannot show.

CPU devices stand in for GPUs. No kernel is loaded or run.
"""

import jax
import pytest
from processes import pages, steps
from processes.fakes import DESCRIPTOR, FABRIC, OUT_OF_MEMORY, driver, make

import jax_ext as jx
from jax_ext import _runtime

pytestmark = pytest.mark.cpu_only


def test_hosts_share_by_fabric_handle(fake):
    assert fake.run(make) == [("peer", "", 2), ("peer", "", 3), ("peer", "", 3)]
    fake.run(steps.reset)
    fake.run(steps.close)


def test_one_host_shares_by_descriptor_or_else_by_fabric_handle(fake):
    assert fake.run(make, [2, 3], on=[1, 2]) == [("peer", "", 0)] * 2
    fake.run(steps.close, on=[1, 2])
    fake.run(driver, "refused_import", DESCRIPTOR, on=[2])
    assert fake.run(make, [2, 3], on=[1, 2]) == [("peer", "", 1)] * 2
    fake.run(steps.close, on=[1, 2])


@pytest.mark.parametrize(
    ("refused", "call"), [("creation", "cuMemCreate"), ("import", "cuMemImportFromShareableHandle")]
)
def test_a_refusal_on_one_rank_moves_all_to_another_transport(fake, refused, call):
    fake.run(driver, f"refused_{refused}", FABRIC, on=[2])
    cause = f"cannot share by fabric handle ({call} failed with CUDA_ERROR_NOT_PERMITTED)"
    for transport, warning, _ in fake.run(make):
        assert transport == "hierarchical"
        assert cause in warning
    fake.run(steps.close)
    for message in fake.errors(steps.make, {"transport": "peer"}, kind="RuntimeError"):
        assert cause in message


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [2, 3], [0, 1]])
def test_a_failure_at_any_step_fails_all_and_leaks_nothing(fake, order):
    """The groups share by fabric handle, by descriptor, and inside one process."""
    members = sorted({max(rank - 1, 0) for rank in order})

    def attempt(order, step):
        driver("calls", 0)
        driver("failure", OUT_OF_MEMORY)
        driver("failing_call", step if jax.process_index() == max(max(order) - 1, 0) else 0)
        before = driver("live")
        try:
            steps.make({}, order)
        except RuntimeError as error:
            return str(error), driver("live") - before  # While the traceback is still alive.
        steps.close()
        return driver("calls")

    calls = fake.run(attempt, order, 0, on=members)[-1]
    assert calls > 15
    for step in range(1, calls + 1):
        for message, leaked in fake.run(attempt, order, step, on=members):
            assert "CUDA_ERROR_OUT_OF_MEMORY" in message
            assert leaked == 0


@pytest.mark.parametrize(("order", "members"), [([0, 1], [0]), ([1, 2, 3], [0, 1, 2])])
def test_a_link_that_loses_writes_is_named(fake, order, members):
    def names(order):
        driver("losing_device", jax.devices()[1].id)
        return str(jax.devices()[1]), str(jax.devices()[0 if 0 in order else 2])

    writer, owner = fake.run(names, order)[0]
    for message in fake.errors(steps.make, {}, order, on=members, kind="RuntimeError"):
        assert f"a write from {writer} never reached {owner}" in message


def test_each_device_has_its_own_facts_read_once_and_grids_follow_the_smallest(fake):
    def facts():
        join, least = _runtime.Backend.join, []
        queries = driver("queries")
        _runtime.Backend.join = lambda *given: least.append(given[-1]) or join(*given)
        try:
            steps.make()
        finally:
            _runtime.Backend.join = join
        steps.reset()
        steps.close()
        own = {d.id: _runtime.native(d).sm_count for d in jax.local_devices()}
        return own, least, driver("queries") - queries

    found = fake.run(facts)
    counts = {ordinal: count for own, _, _ in found for ordinal, count in own.items()}
    assert counts == {ordinal: 100 - ordinal % 17 for ordinal in counts}
    assert len(set(counts.values())) == 4
    for own, least, queries in found:
        assert least == [min(counts.values())] * len(own)
        assert queries == 0


def test_a_kv_link_spans_hosts_but_its_host_tier_does_not(fake):
    def link(host_capacity):
        layouts = pages.layout_of([0, 1]), pages.layout_of([2, 3])
        with jx.KVLink(*layouts, capacity=4, host_capacity=host_capacity, timeout=30) as made:
            return made.stats().requests

    assert fake.run(link, 0) == [0] * 3
    assert all("different hosts" in each for each in fake.errors(link, 1, kind="RuntimeError"))
