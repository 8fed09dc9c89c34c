"""`jx.jit` with a process for each device."""

import jax
import numpy as np
from jax.sharding import PartitionSpec as P
from processes.jobs import Job, mesh_of, put, shards, state

import jax_ext as jx


def prepare():
    def step(x, w, head):
        return ((x @ w) @ head).argmax(-1)  # XLA keeps the argmax, since the head is replicated.

    mesh, head = mesh_of(), np.tile(np.eye(16, dtype="f")[7], (4, 1))
    x, w = np.ones((2, 8), "f"), np.ones((8, 4), "f")
    state.args = put(x, mesh, P(None, "tp")), put(w, mesh, P("tp")), put(head, mesh, P())
    jx.install()
    state.step = jax.jit(step)


def tokens():
    return shards(state.step(*state.args))[0].tolist()


def until_it_raises():
    seen = []
    try:
        for _ in range(100):
            seen += tokens()
    except jx.CollectiveError as error:
        return set(seen), str(error)


def workspaces():
    return [(ws.size, ws.transport) for ws in jx.workspaces()]


def test_it_makes_a_workspace_and_raises_when_a_peer_dies():
    with Job([1, 1]) as job:
        job.run(prepare)
        assert job.run(tokens) == [[7, 7]] * 2
        assert job.run(workspaces) == [[(2, "peer")]] * 2
        job.processes[1].kill()
        ((seen, error),) = job.run(until_it_raises, on=[0])
        assert seen <= {-1}
        assert "whose process has died" in error
