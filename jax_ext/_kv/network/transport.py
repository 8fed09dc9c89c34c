"""A link's use of NIXL, from its first peer to its last. The job's first process has it."""

import contextlib
import threading
import warnings
from collections.abc import Iterator, Sequence

from jax_ext._kv.config import LinkConfig
from jax_ext._kv.directory import SOURCE, TARGET, Directory
from jax_ext._kv.network.proxy import PATIENCE_SECONDS, Proxy
from jax_ext._kv.network.source import SourceProxy
from jax_ext._kv.network.staging import Memory, Region
from jax_ext._kv.network.target import TargetProxy
from jax_ext._kv.wiring import Buffer
from jax_ext._runtime import JaxDevice, machine_of, ordinal_of
from jax_ext._setup.processes import ProcessTeam, TcpChannel
from jax_ext._setup.topology import gather_gpus, hidden
from jax_ext._spec.errors import CollectiveError

# Under half of 10 Gb/s Ethernet. UCX is slower when it emulates RDMA with small blocking copies.
SLOW_BYTES_PER_SECOND = 5e8


class NixlTransport:
    """Each peer has a proxy of its own.

    Attributes:
      proxy: that of the present peer, or the last one. `connect` makes the first.
      is_excused: the user knows that the link has failed, so `close` names no lost request.
    """

    def __init__(
        self,
        side: int,
        config: LinkConfig,
        slot_bytes: int,
        directory: Directory,
        buffers: Sequence[Region],
    ) -> None:
        self._side, self._config, self._slot_bytes = side, config, slot_bytes
        self._directory, self._memory = directory, Memory(buffers, directory.device)
        self._lock = threading.RLock()  # Every proxy is the same client to the queues' locks.
        self._losses: list[str] | None = None
        self._proxies: list[Proxy] = []  # The last one, and during `connect` the next.
        self.is_excused = self._is_closed = False

    @property
    def proxy(self) -> Proxy:
        return self._proxies[0]

    def connect(self, line: TcpChannel) -> float:
        """Returns the bytes a second. The last proxy must have been stopped."""
        last = self._proxies[-1] if self._proxies else None
        # Until then a stalled source could still write to slots that are about to be reused.
        if last and not last.let_go.wait(min(self._config.timeout, threading.TIMEOUT_MAX)):
            raise CollectiveError(
                "the link's last connection cannot end while a kernel is waiting. Reset it again."
            )
        kind = SourceProxy if self._side == SOURCE else TargetProxy
        proxy = kind(self._config, self._slot_bytes, self._directory, line, self._lock)
        self._proxies.append(proxy)
        try:
            proxy.start(self._memory)
            if self._is_closed:
                raise CollectiveError("the link is closed")
        except BaseException:
            self._proxies.remove(proxy)
            proxy.stop()
            raise
        self._proxies, self.is_excused = [proxy], False
        if proxy.rate < SLOW_BYTES_PER_SECOND and not proxy.is_loopback:
            warnings.warn(
                f"this KVLink moves only {proxy.rate / 1e9:.2f} GB/s. UCX may have chosen a slow "
                "interface, or be emulating RDMA. Check UCX_NET_DEVICES and UCX_TLS, and see its "
                "choice with UCX_PROTO_INFO=y.",
                stacklevel=2,
            )
        return proxy.rate

    def abort(self) -> None:
        for proxy in list(self._proxies):
            proxy.abort()

    def close(self) -> None:
        """After this process's last call."""
        self._is_closed = True
        if not self._proxies:
            return
        is_last = self._side == TARGET and self._config.queues == 1
        self.proxy.stop(PATIENCE_SECONDS + (0 if is_last else self._config.timeout))
        self._memory.close()
        if loss := self._loss():
            if (losses := self._losses) is not None:
                losses.append(loss)
            else:
                warnings.warn(loss, stacklevel=1)

    @contextlib.contextmanager
    def raising_losses(self) -> Iterator[None]:
        """For a caller that waits for `close`. With no such caller, a loss is a warning."""
        losses = self._losses = []
        try:
            yield
        finally:
            self._losses = None
        if losses:
            raise CollectiveError(losses[0])

    def _loss(self) -> str | None:
        """A target that has closed wants no more requests, as on one host."""
        failure = self.proxy.failure
        if self._side == TARGET or self.is_excused or failure == "the other job has closed":
            return None
        lost = [
            f"{[each.request for each in pending]}"
            + f" for replica {queue}" * (self._config.queues > 1)
            for queue in range(self._config.queues)
            if (pending := self._directory.pending(queue))
        ]
        why = failure or f"the other job did not take them within {self._config.timeout:g} s"
        message = f"the link has closed without delivering the requests {', '.join(lost)}: {why}"
        return message if lost else None


def regions_of(buffers: Sequence[Buffer], user: JaxDevice, team: ProcessTeam) -> list[Region]:
    """Every process of the job calls it. `user` is a local device, or None for no regions."""
    gpus = gather_gpus(team, dict.fromkeys((buffer.device for buffer in buffers), ()))

    def ordinal(owner: JaxDevice) -> int:
        machine, gpu = machine_of(user), gpus[owner]
        if not (machine and gpu):
            return ordinal_of(user)
        if reason := hidden(user, owner, gpu):
            raise RuntimeError(f"a link to another host needs every GPU of its job, but {reason}")
        uuids = machine.uuids()
        # Parts of one GPU have one UUID.
        is_near = owner.process_index == user.process_index
        return ordinal_of(owner) if is_near else uuids.index(gpu.uuid)

    return [Region(segment, ordinal(owner)) for segment, owner in buffers] if user else []
