"""What NIXL is let do on a real cluster: its interfaces, its signals, its GPUs and its ordering."""

import json
import re
import shutil
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest
from helpers import child_environment, run_script
from kv.rig import Side, checked
from kv.two_jobs import TwoJobs

import jax_ext as jx
from jax_ext import Status
from jax_ext._kv.network import agent, interfaces, proxy, staging, target, transport
from jax_ext._kv.wiring import Buffer
from jax_ext._setup import topology

ADDRESSES = [
    ("lo", "127.0.0.1"),
    ("eth0", "10.1.2.3"),
    ("eth0", "2600::7"),
    ("eth1:extra", "192.168.0.9"),
    ("eth1", "fd00::9"),
    ("eth1", "fe80::9%eth1"),
    ("eth2", "8.8.4.4"),
    ("eth2", "172.16.0.2"),
]


@pytest.fixture
def host(monkeypatch, tmp_path):
    """A host with `ADDRESSES`, which no socket ever sees. It returns a way to add an RDMA card."""
    for name in "UCX_NET_DEVICES", "UCX_TLS":
        monkeypatch.delenv(name, raising=False)
    listing = types.SimpleNamespace(interface_addresses=lambda: ADDRESSES)
    monkeypatch.setattr(interfaces, "Kv", listing)
    monkeypatch.setattr(interfaces, "_RDMA_DEVICES", tmp_path / "class")
    monkeypatch.setattr(interfaces, "_VERBS", tmp_path)

    def add_card(number, state="4: ACTIVE", *, may_open=True):
        card = tmp_path / "class" / f"mlx5_{number}"
        (card / f"device/infiniband_verbs/uverbs{number}").mkdir(parents=True)
        (card / "ports/1").mkdir(parents=True)
        (card / "ports/1/state").write_text(state + "\n")
        if may_open:
            (tmp_path / f"uverbs{number}").touch()

    return add_card


@pytest.mark.parametrize(
    ("address", "setting"),
    [
        ("127.0.0.2", "lo,TCP_AF_PRIO=inet"),
        ("10.1.2.3", "eth0,TCP_AF_PRIO=inet"),
        ("::ffff:10.1.2.3", "eth0,TCP_AF_PRIO=inet"),
        ("192.168.0.9", "eth1,TCP_AF_PRIO=inet"),
        ("fd00::9", "eth1,TCP_AF_PRIO=inet6"),
    ],
)
def test_tcp_keeps_to_the_interface_that_the_jobs_met_on(host, address, setting):
    options = interfaces.interfaces_at(address).options(with_rdma=False)
    assert options["engine_config"].endswith(f",NET_DEVICES={setting}")


@pytest.mark.parametrize("address", ["8.8.4.4", "2600::7", "172.16.0.2"])
def test_a_routable_address_is_refused_unless_the_user_has_chosen(host, address, monkeypatch):
    with pytest.raises(RuntimeError, match=r"globally routable.*UCX_NET_DEVICES=eth"):
        interfaces.interfaces_at(address)
    monkeypatch.setenv("UCX_NET_DEVICES", "eth2")
    assert "NET_DEVICES" not in str(interfaces.interfaces_at(address).options(with_rdma=False))


def test_with_rdma_no_interface_is_left_for_tcp(host):
    host(0), host(1, "1: DOWN"), host(2, may_open=False), host(3)
    options = interfaces.interfaces_at("10.1.2.3").options(with_rdma=True)
    assert options["device_list"] == "mlx5_0, mlx5_3" and "eth0" not in str(options)
    assert interfaces.interfaces_at("127.0.0.1").rdma == []


@pytest.mark.parametrize(
    ("variable", "setting", "cards"),
    [
        *[("UCX_TLS", each, []) for each in ("tcp,cuda_copy", "^ib", "^rc,dc,ud")],
        *[("UCX_TLS", each, [0, 3]) for each in ("rc_x,cuda", "^ud", "\\rc_mlx5", "srd", "all")],
        ("UCX_NET_DEVICES", "eth0", []),
        ("UCX_NET_DEVICES", "mlx5_3:1,eth0", [3]),
        ("UCX_NET_DEVICES", "mlx5_[0-1]:1", [0]),
        ("UCX_NET_DEVICES", "^mlx5_[1-3]:1", [0]),
    ],
)
def test_rdma_counts_only_if_ucx_s_settings_allow_it(host, monkeypatch, variable, setting, cards):
    host(0), host(3)
    monkeypatch.setenv(variable, setting)
    assert interfaces.interfaces_at("10.1.2.3").rdma == [f"mlx5_{card}" for card in cards]


@pytest.mark.nixl
def test_close_frees_the_staging_buffers():
    def mapped():
        spans = re.findall(
            r"^(\w+)-(\w+) .*memfd:jax_ext", Path("/proc/self/maps").read_text(), re.M
        )
        return sum(int(end, 16) - int(start, 16) for start, end in spans)

    sides = Side(1), Side(1)
    with TwoJobs(*sides, capacity=1):  # It makes what a process keeps for life.
        pass
    before = mapped()
    with TwoJobs(*sides, capacity=1):
        assert mapped() > before + 2 * staging.TIMED_BYTES
    assert mapped() <= before


@pytest.mark.nixl
def test_a_host_without_room_for_the_staging_buffers_refuses_the_link(monkeypatch):
    sides, require = (Side(1), Side(1)), staging.require_host_memory
    monkeypatch.setattr(staging, "require_host_memory", lambda what, n: require(what, n << 30))
    with pytest.raises(jx.CollectiveError, match=r"by TCP needs \d+ bytes .* of host memory"):
        TwoJobs(*sides, capacity=1)


@pytest.mark.nixl
@pytest.mark.parametrize(
    ("cards", "devices"),
    [([["mlx5_0"], ["mlx5_0"]], "mlx5_0"), ([["mlx5_0"], []], None), ([[], []], None)],
)
def test_tcp_is_off_if_both_jobs_have_rdma(cards, devices, monkeypatch):
    """The options are only noted. The bytes still go by TCP on loopback."""
    hosts = [interfaces.Interfaces("lo", False, True, rdma) for rdma in cards]
    given = []

    def noting(memory, options, is_staged):
        uses_tcp = "NET_DEVICES=lo" in options["engine_config"]
        given.append((options.get("device_list"), uses_tcp, is_staged))
        return agent.Agent(memory, {}, is_staged=is_staged)

    monkeypatch.setattr(proxy, "interfaces_at", lambda host: hosts.pop())
    monkeypatch.setattr(proxy, "Agent", noting)
    with TwoJobs(Side(1), Side(1), capacity=1):
        assert given == [(devices, devices is None, devices is None)] * 2


@pytest.mark.nixl
def test_set_up_times_writes_that_are_long_enough_to_show_a_slow_path(monkeypatch):
    rate, sizes, write = 1e8, [], agent.Agent.write

    def slowly(self, regions, spans):
        sizes.append(int(spans[:, 2].sum()))
        time.sleep(sizes[-1] / rate)
        return write(self, regions, spans)

    monkeypatch.setattr(agent.Agent, "write", slowly)
    with TwoJobs(Side(1), Side(1), capacity=1) as jobs:
        assert max(sizes) == 4 << 20
        assert 0 < jobs.sender.rate == jobs.receiver.rate < rate


IN_A_NAMESPACE = """
import json, subprocess, warnings

def ip(words):
    subprocess.run(["ip", *words.split()], check=True)

subprocess.run(["mount", "-t", "sysfs", "none", "/sys"], check=True)  # UCX lists devices there.
for number in 0, 1:
    ip(f"link add name a{number} type veth peer name b{number}")
    ip(f"address add 10.9.{number}.1/24 dev a{number}")
for name in "lo", "a0", "b0", "a1", "b1":
    ip(f"link set dev {name} up")

import jax_ext as jx
from jax_ext._kv.network import transport
from kv import two_jobs
from kv.rig import Side

transport.SLOW_BYTES_PER_SECOND = 1e15
source, target = Side(1), Side(1, seed=1)
listener = jx.KVListener(("10.9.1.1", 0), authkey=two_jobs.KEY, target=target.layout, capacity=1)
with listener, two_jobs.threads(far=True) as pool, warnings.catch_warnings(record=True) as told:
    calling = pool.submit(two_jobs.connect, listener.address, source)
    with listener.accept(30) as receiver, calling.result() as sender:
        assert sender.send(source.cache, [0], request=1) == 0
        assert receiver.recv(target.cache, [0], request=1)[1] == 0
        rows = [row.split() for name in ("tcp", "tcp6") for row in open(f"/proc/net/{name}")]
        listening = [row[1].partition(":")[0] for row in rows if row[3] == "0A"]
        print(json.dumps([listening, sender.rate, receiver.rate, str(told[0].message)]))
"""


@pytest.mark.nixl
@pytest.mark.cpu_only
def test_in_a_namespace_with_two_networks_only_one_has_open_ports():
    unshare = ["unshare", "--map-root-user", "--net", "--mount"]
    probe = [*unshare, "sh", "-c", "mount -t sysfs none /sys && ip link add type veth"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs a network namespace with veth devices")
    environment = child_environment(UCX_NET_DEVICES=None, UCX_TLS=None)
    command = [*unshare, sys.executable, "-c", IN_A_NAMESPACE]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    listening, sent_at, received_at, warning = json.loads(done.stdout.splitlines()[-1])
    assert len(listening) >= 3 and set(listening) == {"0101090A"}  # 10.9.1.1
    assert sent_at == received_at > 0
    assert f"moves only {sent_at / 1e9:.2f} GB/s" in warning


@pytest.mark.nixl
@pytest.mark.cpu_only
def test_signals_are_left_as_they_were():
    run_script("""
        import ctypes, os, signal
        from kv.rig import Side
        from kv.two_jobs import TwoJobs

        def handlers():
            found = []
            for name in "HUP INT ILL BUS FPE SEGV TERM".split():
                action = (ctypes.c_void_p * 32)()
                ctypes.CDLL(None).sigaction(getattr(signal, "SIG" + name), None, action)
                found.append(action[0])
            return found, [name for name in os.environ if name.startswith("UCX_")]

        sides = Side(1), Side(1)
        before = handlers()
        with TwoJobs(*sides, capacity=1):
            assert handlers() == before, (handlers(), before)
        """)


class FakeMachine:
    """Three GPUs. `orders` and `flushes` are those that order RDMA writes, and can flush them."""

    def __init__(self, orders=(), flushes=()):
        self.calls = []
        self.orders_rdma_writes = lambda gpu: gpu in orders
        self.can_flush_rdma_writes = lambda gpu: gpu in flushes

    def uuids(self):
        return ["a", "b", "c"]

    def make_current(self, gpu):
        self.calls.append(gpu)

    def flush_rdma_writes(self, gpu):
        self.calls.append("flush")


def test_the_first_process_has_a_context_on_every_gpu_of_its_job(monkeypatch):
    """It has GPU 1. The others belong to processes that number the GPUs in their own ways."""
    machine = FakeMachine()
    Device = type("Device", (), {"platform": "gpu", "local_hardware_id": 1, "process_index": 0})
    own, others = Device(), [Device(), Device()]
    others[0].process_index, others[1].process_index = 1, 2
    gpus = {d: topology.Gpu(uuid, 90) for d, uuid in zip([own, *others], "bca", strict=True)}
    for module in transport, agent, topology:
        monkeypatch.setattr(module, "machine_of", lambda device: machine)
    monkeypatch.setattr(transport, "gather_gpus", lambda *given: gpus)
    regions = transport.regions_of([Buffer(None, device) for device in gpus], own, None)
    assert [region.ordinal for region in regions] == [1, 2, 0]

    def stop(*given):
        raise InterruptedError(list(machine.calls))

    nixl = types.SimpleNamespace(VRAM_SEG=0, nixlAgentConfig=stop)
    monkeypatch.setattr(agent, "import_nixl", lambda: nixl)
    segment = types.SimpleNamespace(address=0, nbytes=0)
    regions = [region._replace(segment=segment) for region in regions]
    with pytest.raises(InterruptedError, match=r"\[0, 2, 1\]"):
        agent.Agent(types.SimpleNamespace(regions=regions, device=own), {}, is_staged=False)

    gpus[others[0]] = topology.Gpu("d" * 32, 90)
    with pytest.raises(RuntimeError, match=r"needs every GPU of its job.*is hidden"):
        transport.regions_of([Buffer(None, device) for device in gpus], own, None)


@pytest.mark.nixl
@pytest.mark.parametrize(
    ("orders", "flushes", "processor", "steps"),
    [
        (True, True, "x86_64", []),
        (False, True, "x86_64", ["flush"]),
        (False, False, "x86_64", ["read"]),
        (True, True, "aarch64", ["read"]),
    ],
)
def test_rdma_writes_are_ordered_before_a_request_is_published(
    orders, flushes, processor, steps, monkeypatch
):
    """The bytes still go by TCP on loopback. Both jobs only believe that they have RDMA."""
    machine = FakeMachine(range(8 * orders), range(8 * flushes))
    monkeypatch.setattr(target, "machine_of", lambda device: machine)
    monkeypatch.setattr(target.platform, "machine", lambda: processor)
    chosen = interfaces.Interfaces(None, False, True, ["mlx5_0"])
    monkeypatch.setattr(proxy, "interfaces_at", lambda host: chosen)
    with checked(Side(1), Side(1, seed=1), capacity=2, transport="nixl") as rig:

        def noting(name, call):
            def noted(*given):
                machine.calls.append((name, len(rig.link.pending())))
                return call(*given)

            return noted

        monkeypatch.setattr(agent.Agent, "read", noting("read", agent.Agent.read))
        machine.flush_rdma_writes = noting("flush", lambda gpu: None)
        machine.calls.clear()
        assert rig.send([3, 4], 1) == rig.recv([0, 1], 1) == Status.OK
    assert machine.calls == [(step, 0) for step in steps]


@pytest.mark.nixl
def test_a_refused_address_is_an_error_of_set_up(monkeypatch):
    monkeypatch.delenv("UCX_NET_DEVICES")
    monkeypatch.setattr(interfaces.Kv, "interface_addresses", lambda: ADDRESSES)
    monkeypatch.setattr(proxy, "interfaces_at", lambda _: interfaces.interfaces_at("8.8.4.4"))
    with pytest.raises(jx.CollectiveError, match=r"could not link.*globally routable"):
        TwoJobs(Side(1), Side(1), capacity=1)
