"""How the processes behind some devices of one job become a team. No other process takes part.

For each pair, the lower process posts the random name of its socket in the job's store. The higher
one tries that socket, and posts back whether it got through. Whether two processes share a host is
thus found by trying. An offer is removed once taken or given up, so nothing is counted, and a
rendezvous that failed can be tried again.
"""

import contextlib
import hashlib
import secrets
from collections.abc import Iterable

from jax_ext._runtime import BUILD, JaxDevice
from jax_ext._setup.processes import store
from jax_ext._setup.processes.message import Channel, Deadline, encode
from jax_ext._setup.processes.sockets import Listener, dial
from jax_ext._setup.processes.team import Process, ProcessTeam, is_local, late, process_of


def rendezvous(devices: Iterable[JaxDevice], timeout: float, purpose: str) -> ProcessTeam:
    """A process that has none of the devices is a team by itself."""
    devices = list(devices)
    me = Process(devices[0].client.process_index())
    processes = sorted({process_of(device) for device in devices})
    if len(processes) == 1 or not any(map(is_local, devices)):
        return ProcessTeam(me, {}, timeout)
    team = ProcessTeam(me, _connect(me, processes, timeout), timeout)
    with team.all_or_none():
        team.agree(**{"the build of jax_ext": BUILD, "what to make": purpose})
    return team


def _connect(me: Process, processes: list[Process], timeout: float) -> dict[Process, Channel]:
    place = hashlib.blake2b(str([p.number for p in processes]).encode(), digest_size=8).hexdigest()
    name, deadline = secrets.token_hex(16), Deadline(timeout)
    unanswered = [process for process in processes if process > me]
    channels: dict[Process, Channel] = {}

    def offer(lower: Process, higher: Process) -> str:
        return f"{place}/{lower.number}-{higher.number}"

    with contextlib.closing(Listener(name)) as listener:
        try:
            for other in unanswered:
                store.post(offer(me, other), encode(name))
            for other in processes[: processes.index(me)]:
                theirs = store.take(offer(other, me), deadline).body
                near = dial(theirs, me.number, deadline)
                channels[other] = near or store.StoreChannel(name, theirs)
                store.post(f"{theirs}/{me.number}", encode(None if near else name))
            while unanswered:
                other = unanswered[0]
                if far := store.take(f"{name}/{other.number}", deadline).body:
                    channels[other] = store.StoreChannel(name, far)
                unanswered.remove(other)
                while other not in channels:
                    channel, number = listener.accept(deadline)
                    channels[Process(number)] = channel
        except BaseException as error:
            cause = late(me, other, timeout) if isinstance(error, TimeoutError) else error
            for other in unanswered:
                store.withdraw(offer(me, other))
            ProcessTeam(me, channels, timeout).close(str(cause) or type(cause).__name__)
            raise cause from None
    return dict(sorted(channels.items()))
