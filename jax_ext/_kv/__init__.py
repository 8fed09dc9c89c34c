"""KV transfer: paged caches, the links between them, and copies inside one."""

from jax_ext._kv.calls import recv_kv, send_kv
from jax_ext._kv.copy import copy_pages
from jax_ext._kv.directory import Pending
from jax_ext._kv.layout import KVLayout
from jax_ext._kv.link import KVLink
from jax_ext._kv.network.jobs import KVListener, connect_kv
from jax_ext._kv.status import Status

__all__ = [
    "KVLayout",
    "KVLink",
    "KVListener",
    "Pending",
    "Status",
    "connect_kv",
    "copy_pages",
    "recv_kv",
    "send_kv",
]
