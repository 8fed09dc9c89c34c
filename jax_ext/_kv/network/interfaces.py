"""The network devices that UCX may use.

Left alone, UCX listens on every interface, and its TCP transport writes to whatever address an
unauthenticated packet names. So a link keeps to the interface that its jobs met on, and uses no TCP
if both hosts have RDMA.
"""

import ipaddress
import os
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from jax_ext._runtime import Kv

_RDMA_DEVICES = Path("/sys/class/infiniband")
_VERBS = Path("/dev/infiniband")
_RDMA_TRANSPORTS = ["rc"], ["dc"], ["ud", "srd"]  # "ib" stands for all of them.
# UCX's own segments of 8 KiB are slower. Its environment variables overrule these.
_TUNING = "TCP_TX_SEG_SIZE=4M,TCP_RX_SEG_SIZE=4M"


class Interfaces(NamedTuple):
    """Those of one host."""

    tcp: str | None  # None if the user has chosen.
    is_ipv6: bool
    is_loopback: bool
    rdma: list[str]

    def options(self, with_rdma: bool) -> dict[str, str]:
        """For NIXL's UCX back end."""
        if self.tcp is None:
            return {"engine_config": _TUNING}
        if with_rdma:
            return {"engine_config": _TUNING, "device_list": ", ".join(self.rdma)}
        family = "inet6" if self.is_ipv6 else "inet"
        return {"engine_config": f"{_TUNING},NET_DEVICES={self.tcp},TCP_AF_PRIO={family}"}


def interfaces_at(host: str) -> Interfaces:
    """For a job whose end of the jobs' connection has the numeric address `host`."""
    own = _parsed(host)
    rdma = [] if own.is_loopback else _rdma_devices()
    if os.environ.get("UCX_NET_DEVICES"):
        return Interfaces(None, own.version == 6, own.is_loopback, rdma)
    # An address that was added under a label has the name "eth0:label".
    listed = [(name.partition(":")[0], _parsed(text)) for name, text in Kv.interface_addresses()]
    name = "lo" if own.is_loopback else next((n for n, each in listed if each == own), None)
    if name is None:
        raise RuntimeError(f"no interface has the address {own}. Name one in UCX_NET_DEVICES.")
    # UCX picks one of the interface's addresses by itself.
    for address in (each for n, each in listed if n == name and each.version == own.version):
        if address.is_global and not own.is_loopback:
            raise RuntimeError(
                f"the jobs met on {name}, whose address {address} is globally routable, and "
                "NIXL's ports have no authentication. Meet at a private address. If a firewall "
                f"protects this one, set UCX_NET_DEVICES={name}."
            )
    return Interfaces(name, own.version == 6, own.is_loopback, rdma)


def _parsed(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(text.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address


def _rdma_devices() -> list[str]:
    """Those that are up and that this process may open. NIXL uses each one's first port."""
    if not any(_allows("UCX_TLS", "_", "ib", *names) for names in _RDMA_TRANSPORTS):
        return []
    return sorted(
        state.parents[2].name
        for state in _RDMA_DEVICES.glob("*/ports/1/state")
        if state.read_text().split()[-1] == "ACTIVE"
        and _allows("UCX_NET_DEVICES", ":", state.parents[2].name)
        and any(
            os.access(_VERBS / verbs.name, os.R_OK | os.W_OK)
            for verbs in state.parents[2].glob("device/infiniband_verbs/uverbs*")
        )
    )


def _allows(variable: str, suffix: str, *names: str) -> bool:
    """Such a variable lists what is allowed, or after a ^ what is not, as in ^mlx5_[0-3]:1."""
    setting = os.environ.get(variable) or "all"
    listed = [entry.lstrip("^\\").partition(suffix)[0] for entry in setting.split(",")]
    is_listed = any(fnmatch(name, entry) for name in ("all", *names) for entry in listed)
    return is_listed != setting.startswith("^")
