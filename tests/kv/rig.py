"""Caches on devices with a twin on the host, and a link that is checked against the model."""

import math
import os
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
from helpers import assert_same_bits, mesh_of, put
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P
from kv import model
from kv.two_jobs import link_between

import jax_ext as jx

DIMS = "page token head dim"
ONE_CONNECTION = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1"


def random_bits(random, shape, dtype):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return random.integers(0, 256, size, np.uint8).view(dtype).reshape(shape)


class Side:
    """A cache of random bits on `ranks` devices from `first` on, wrapping round if they run out.

    `leaves` has (dims, dtype) pairs, and `sizes` the lengths of axes that are not the default.
    `heads` is a list for all leaves, or a tuple with one for each. With a `grid` of the sizes of
    the mesh's axes by name, `ranks` is how many devices there are, and `page` is a replica's.
    """

    def __init__(
        self,
        ranks=1,
        first=0,
        *,
        leaves=((DIMS, jnp.bfloat16),) * 2,
        heads=None,
        part=None,
        grid=None,
        kind=AxisType.Auto,
        seed=0,
        **sizes,
    ):
        order = range(ranks) if ranks > jax.device_count() else range(first, first + ranks)
        self.mesh = mesh_of(ranks, order=[i % max(ranks, jax.device_count()) for i in order])
        if grid:
            devices = self.mesh.devices.reshape(tuple(grid.values()))
            self.mesh = Mesh(devices, tuple(grid), (kind,) * len(grid))
        self.across = tuple(axis for axis in self.mesh.axis_names if axis != "tp") or None
        self.replicas = ranks // self.mesh.shape["tp"]
        self.sizes = {"page": 8, "token": 4, "head": 4, "dim": 8} | sizes
        self.sizes["page"] *= self.replicas
        self.dims = [dims for dims, _ in leaves]
        self.dtypes = [dtype for _, dtype in leaves]
        axes = {"head": "tp", "page": self.across}
        self.specs = [P(*map(axes.get, dims.split())) for dims in self.dims]
        self.heads, self.part = heads, part
        self.random = np.random.default_rng(seed)
        self.refill()
        heads = list(heads) if isinstance(heads, tuple) else heads
        self.layout = jx.KVLayout(
            self.cache, self.mesh, "tp", dims=self.dims, heads=heads, part=part
        )

    def refill(self):
        """New bits, the same in every copy of a head."""
        arrays, maps = [], model.head_maps(self.heads, self.dims)
        for dims, dtype, heads in zip(self.dims, self.dtypes, maps, strict=True):
            sizes = self.sizes | ({"head": len(heads)} if heads else {})
            arrays.append(random_bits(self.random, [sizes[a] for a in dims.split()], dtype))
            view = model.by_token(arrays[-1], dims)
            for at, head in enumerate(heads or []):
                view[:, :, at] = view[:, :, heads.index(head)]
        self.load(arrays)

    def load(self, arrays):
        self.twin = model.Cache(arrays, self.dims, self.heads, self.part)
        self.cache = [put(a.copy(), self.mesh, s) for a, s in zip(arrays, self.specs, strict=True)]

    def check(self):
        """Every byte on every device equals the twin's."""
        for array, want in zip(self.cache, self.twin.arrays, strict=True):
            for shard in array.addressable_shards:
                assert_same_bits(shard.data, want[shard.index])

    def program(self, body, *, donate=True, check_vma=True):
        """`body(cache, *replicated) -> (cache, replicated)` as a program on this side."""

        def mapped(cache, *rest):
            specs = {"in_specs": (self.specs, *[P()] * len(rest)), "out_specs": (self.specs, P())}
            return jax.shard_map(body, mesh=self.mesh, check_vma=check_vma, **specs)(cache, *rest)

        return jax.jit(mapped, donate_argnums=(0,) if donate else ())


def status_of(array):
    """The status, which every rank must share."""
    assert (array.shape, array.dtype) == ((), np.int32)
    (status,) = {int(shard.data) for shard in array.addressable_shards}
    return jx.Status(status)


def ints(*values):
    return np.array(values, np.int32)


def random_metadata(random, shape, size):
    """Any bits, or at times None."""
    return random_bits(random, (*shape, size), np.int32) if size and random.random() < 0.9 else None


def pending_of(link, **options):
    listed = link.pending(**options)
    assert all(each.metadata.dtype == np.int32 for each in listed)
    return [(each.request, each.pages, each.metadata.tolist()) for each in listed]


class Checked:
    """Runs each call on a link and on the model, and compares all that can be seen of them."""

    def __init__(self, link, twin, source, target):
        self.link, self.twin, self.source, self.target = link, twin, source, target

    def send(self, pages, request):
        source = self.source
        metadata = random_metadata(source.random, (), self.twin.metadata_size)
        status = status_of(self.link.send(source.cache, pages, request=request, metadata=metadata))
        assert status == self.twin.send(source.twin, pages, request, metadata)
        self.check()
        return status

    def recv(self, pages, request, wait=False):
        target = self.target
        target.cache, status = self.link.recv(target.cache, pages, request=request, wait=wait)
        want = self.twin.recv(target.twin, pages, request)
        assert status_of(status) == (jx.Status.TIMEOUT if wait and want == 1 else want)
        self.check()
        return status_of(status)

    def release(self, request):
        self.link.release(request)
        self.twin.release(request)
        self.check()

    def cancel(self, request):
        dropped = self.link.cancel(request)
        assert dropped is self.twin.cancel(request)
        self.check()
        return dropped

    def check(self):
        self.source.check()
        self.target.check()
        stats, want = self.link.stats(), self.twin.stats()
        assert {name: getattr(stats, name) for name in want} == want
        assert pending_of(self.link) == self.twin.pending(self.target.twin)


@contextmanager
def checked(source=None, target=None, *, transport="peer", timeout=20, **options):
    """By default from two ranks to two others, with pools of 8 pages of 4 tokens."""
    source, target = source or Side(2), target or Side(2, 2, seed=1)
    with link_between(source, target, transport, timeout=timeout, **options) as link:
        yield Checked(link, model.Link(**options), source, target)
