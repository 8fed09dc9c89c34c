"""How processes find each other and trade handles. No data of an op passes through here."""

from jax_ext._setup.processes.address import Address
from jax_ext._setup.processes.bootstrap import rendezvous
from jax_ext._setup.processes.jobs import OtherJob, answer, call, listen
from jax_ext._setup.processes.message import ChannelClosed, Deadline, Descriptor, Message
from jax_ext._setup.processes.tcp import TcpChannel
from jax_ext._setup.processes.team import ForeignDevice, Process, ProcessTeam, is_local, process_of

__all__ = [
    "Address",
    "ChannelClosed",
    "Deadline",
    "Descriptor",
    "ForeignDevice",
    "Message",
    "OtherJob",
    "Process",
    "ProcessTeam",
    "TcpChannel",
    "answer",
    "call",
    "is_local",
    "listen",
    "process_of",
    "rendezvous",
]
