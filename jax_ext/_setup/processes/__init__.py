"""How processes find each other and trade handles. No data of an op passes through here."""

from jax_ext._setup.processes.jobs import OtherJob, answer, call, listen
from jax_ext._setup.processes.meeting import meet
from jax_ext._setup.processes.message import Descriptor, Message
from jax_ext._setup.processes.team import ForeignDevice, Process, ProcessTeam, is_local, process_of

__all__ = [
    "Descriptor",
    "ForeignDevice",
    "Message",
    "OtherJob",
    "Process",
    "ProcessTeam",
    "answer",
    "call",
    "is_local",
    "listen",
    "meet",
    "process_of",
]
