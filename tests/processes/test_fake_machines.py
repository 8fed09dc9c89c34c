"""Machines that we do not have, as fake_driver.c plays them: PCIe, containers and old drivers."""

import contextlib
import io
import re
import warnings

import jax
import pytest
from helpers import run_script
from processes import pages, steps
from processes.fakes import DESCRIPTOR, FABRIC, NO_ACCESS, NVLINK, OUT_OF_MEMORY, PCIE, driver, make
from processes.jobs import mesh_of

import jax_ext as jx
from jax_ext import _runtime
from jax_ext._commands import check
from jax_ext._setup import topology

pytestmark = pytest.mark.cpu_only

ONE_PROCESS, TWO_PROCESSES = ([0, 1], [0]), ([2, 3], [1, 2])


def hide_the_last(in_container):
    driver("hidden", jax.devices()[3].id)
    driver("in_container", in_container)


@pytest.mark.parametrize(("order", "on"), [ONE_PROCESS, TWO_PROCESSES])
def test_auto_keeps_off_a_link_without_native_atomics_and_peer_takes_it(fake, order, on):
    fake.run(driver, "link", PCIE)
    for transport, warning, _ in fake.run(make, order, on=on):
        assert transport == "xla"
        assert "(PCIe) has no native atomics" in warning
        assert 'transport="peer" tries' in warning
    assert set(fake.run(steps.make, {"transport": "peer"}, order, on=on)) == {"peer"}
    fake.run(steps.close, on=on)


def test_pcie_inside_one_host_rules_out_the_hierarchical_transport_too(fake):
    fake.run(driver, "link", PCIE, on=[2])
    fake.run(driver, "refused_import", FABRIC)
    assert [transport for transport, *_ in fake.run(make)] == ["xla"] * 3


def test_no_peer_access_is_named(fake):
    fake.run(driver, "link", NO_ACCESS)
    ((transport, warning, _),) = fake.run(make, [0, 1], on=[0])
    assert transport == "xla"
    assert "has no peer access" in warning


@pytest.mark.parametrize(("order", "on"), [ONE_PROCESS, TWO_PROCESSES])
def test_ranks_on_one_card_need_no_link(fake, order, on):
    fake.run(driver, "link", PCIE)
    fake.run(driver, "one_card", 1)
    assert set(fake.run(make, order, on=on)) == {("peer", "", 0)}
    fake.run(steps.close, on=on)


def test_nvml_answers_for_a_gpu_that_cuda_does_not_list(fake):
    fake.run(hide_the_last, False, on=[1])
    assert fake.run(make, [2, 3], on=[1, 2]) == [("peer", "", 0)] * 2
    fake.run(steps.close, on=[1, 2])
    fake.run(driver, "link", PCIE, on=[1])
    for transport, warning, _ in fake.run(make, [2, 3], on=[1, 2]):
        assert transport == "xla"
        assert "(PCIe) has no native atomics" in warning


def test_a_gpu_that_the_container_hides_is_named(fake):
    def link():
        jx.KVLink(pages.layout_of([2]), pages.layout_of([3]), capacity=4, timeout=30)

    fake.run(hide_the_last, True, on=[1])
    fake.run(driver, "refused_import", DESCRIPTOR | FABRIC, on=[1])
    transports, messages, _ = zip(*fake.run(make, [2, 3], on=[1, 2]), strict=True)
    assert transports == ("xla", "xla")
    peer = fake.errors(steps.make, {"transport": "peer"}, [2, 3], on=[1, 2], kind="RuntimeError")
    for message in *messages, *peer, *fake.errors(link, on=[1, 2], kind="RuntimeError"):
        assert "GPU-00000000-0000-0000-0000-000000001000, is hidden from the process" in message
        assert "by its container" in message


def test_a_kv_link_over_pcie_is_made_with_a_warning(fake):
    def link():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with jx.KVLink(pages.layout_of([2]), pages.layout_of([3]), capacity=4) as made:
                return made.stats().requests, [str(each.message) for each in caught]

    assert fake.run(link, on=[1, 2]) == [(0, [])] * 2
    fake.run(driver, "link", PCIE, on=[2])
    for requests, (warning,) in fake.run(link, on=[1, 2]):
        assert requests == 0
        assert "KVLink is not promised to work" in warning
        assert "(PCIe) has no native atomics" in warning


def test_ranks_of_two_architectures_run_no_kernels(fake):
    def make_beside_another():
        gpu_of = topology.gpu_of
        topology.gpu_of = lambda d: gpu_of(d)._replace(capability=79 + 10 * d.process_index)
        try:
            return make([2, 3])
        finally:
            topology.gpu_of = gpu_of

    for transport, warning, _ in fake.run(make_beside_another, on=[1, 2]):
        assert transport == "xla"
        assert "compute capabilities [8.9, 9.9]" in warning


def test_one_full_gpu_refuses_in_every_process_before_anything_is_filled(fake):
    fake.run(driver, "free_mib", 3, on=[2])
    fills = fake.run(driver, "fills")
    (message,) = set(fake.errors(steps.make, {"nbytes": 4 << 20}, kind="OutOfMemory"))
    assert f"needs {4 << 20} bytes" in message
    assert f"only {3 << 20} bytes" in message
    assert fake.run(driver, "fills") == fills


def test_memory_that_runs_out_after_all_is_given_with_both_sizes(fake):
    fake.run(driver, "calls", 0)
    fake.run(driver, "failure", OUT_OF_MEMORY)
    fake.run(driver, "failing_call", 2)  # The first cuMemCreate.
    (message,) = fake.errors(steps.make, {}, [0, 1], on=[0], kind="OutOfMemory")
    assert re.search(rf"cuMemCreate failed .* for {2 << 20} bytes .* {1 << 30} bytes", message)


def test_a_driver_that_is_too_old_says_what_to_install(fake_libraries):
    built = _runtime.cuda_machine().compiler_version() // 1000
    source = f"""
        import ctypes
        from processes import fakes
        ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "fake_version").value = {built - 1}040
        fakes.use_the_fake()
    """
    error = run_script(source, returncode=1, env={"LD_LIBRARY_PATH": fake_libraries}).stderr
    assert f"built with CUDA {built}." in error
    assert f"the NVIDIA driver is for CUDA {built - 1}.4. Install a newer driver" in error


@pytest.mark.parametrize(
    ("setting", "line", "remedy"),
    [
        (("link", NVLINK), "NVLink, kernels promised", None),
        (("one_card", 1), "same GPU, kernels promised", None),
        (("link", PCIE), "PCIe, kernels NOT promised", "`nvidia-smi topo -p2p a`"),
        (("link", NO_ACCESS), "none, kernels NOT promised", "`nvidia-smi topo -p2p w`"),
    ],
)
def test_check_gives_each_pair_its_link_and_fails_without_a_promise(fake, setting, line, remedy):
    def run_check():
        families, check._FAMILIES = check._FAMILIES, {}  # They would run kernels.
        try:
            with contextlib.redirect_stdout(io.StringIO()) as output:
                try:
                    passed = check.run(mesh_of([0, 1]))
                except RuntimeError:
                    passed = False
        finally:
            check._FAMILIES = families
        return passed, output.getvalue()

    fake.run(driver, *setting)
    ((passed, output),) = fake.run(run_check, on=[0])
    lines = dict(map(str.strip, each.split(":", 1)) for each in output.splitlines())
    assert lines["links"] == f"{line}: 0-1"
    assert lines["driver"].startswith("580.1.2, for CUDA 1")
    assert re.fullmatch(r"CUDA 1\d\.\d, for sm_\d+(, sm_\d+)*", lines["compiler"])
    assert passed == (remedy is None) == ("FAILED" not in lines)
    assert passed or remedy in lines["FAILED"]
