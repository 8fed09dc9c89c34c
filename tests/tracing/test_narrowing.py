"""A number that int32 or float32 cannot hold never turns into another valid one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import mesh_of
from jax.sharding import PartitionSpec as P

import jax_ext as jx

WRAPS_TO_3 = 2**32 + 3
X, WEIGHT, KEY = np.ones((2, 32), np.float32), np.ones(32, np.float32), np.uint32([1, 2])

# Each is [1, a number whose low 32 bits are 3].
LISTS = {
    "ints": lambda: [1, WRAPS_TO_3],
    "negative": lambda: [1, 3 - 2**32],
    "past 64 bits": lambda: [1, 2**64 + 3],
    "range": lambda: range(1, WRAPS_TO_3 + 1, WRAPS_TO_3 - 1),
    "array": lambda: np.array([1, WRAPS_TO_3]),
    "unsigned and signed": lambda: [np.int8(1), np.uint64(WRAPS_TO_3)],
    "device and NumPy": lambda: [jnp.int32(1), np.int64(WRAPS_TO_3)],
    "device and int": lambda: (jnp.int32(1), WRAPS_TO_3),
    "device and array": lambda: [jnp.int32(1), np.array(WRAPS_TO_3)],
}


@pytest.fixture(scope="module")
def link():
    layout = jx.KVLayout(jnp.ones((4, 2)), mesh_of(1), "tp", dims="page dim")
    with jx.KVLink(layout, layout, capacity=4, timeout=20) as link:
        yield link


@pytest.mark.parametrize("kind", LISTS)
def test_an_index_does_not_wrap(link, kind):
    indices, cache = LISTS[kind](), jnp.ones((4, 2))
    assert link.send(cache, indices, request=0) == jx.Status.BAD_INDEX
    assert jx.copy_pages(cache, [0, 0], indices, dims="page dim")[1] == jx.Status.BAD_INDEX
    history, new = jnp.zeros((4, 1, 4, 2)), jnp.ones((1, 2, 1, 2))
    for slots, offsets in (indices, [0, 0]), ([0, 1], indices):
        merged = jx.merge_fragments(history, new, slots=slots, offsets=offsets)
        assert merged.status == jx.Status.BAD_INDEX
    normed = jx.reference.moe_all_reduce_norm(
        np.ones((4, 32), "f"), [indices], X[:1, :2], WEIGHT, ()
    )
    assert np.isnan(normed.residual).all()
    picked = jx.reference.log_probs(X, indices, ())[1]
    assert picked == 0 if kind == "negative" else np.isnan(picked)


def test_a_bad_open_page_is_passed_on_to_be_refused():
    fork = jx.fork_pages([[[3 - 2**32, 0], [1, 2]]], [[0, 0]], 1, page_size=4)
    _, status = jx.copy_pages(jnp.ones((4, 2)), *fork[1:], dims="page dim")
    assert status == jx.Status.BAD_INDEX


@pytest.mark.parametrize("transport", ["peer", "xla"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[(name, 1e39) for name in ("eps", "weight_offset", "scale", "softcap")],
        *[(name, 1e-50) for name in ("eps", "scale", "softcap")],
        ("weight_offset", np.float64(-1e39)),
        ("softcap", 3e38),
        pytest.param("eps", 10**400, id="eps-int"),
    ],
)
def test_a_static_float_out_of_range_is_named(transport, name, value):
    def body():
        if name == "softcap":
            return jx.sample(X, KEY, ws, temperature=0, softcap=value)
        return jx.all_reduce_norm_quant(X, WEIGHT, ws, format="fp8", **{name: value})

    mesh = mesh_of(1)
    ws = jx.Workspace(mesh, "tp", nbytes=1, transport=transport)
    with ws, pytest.raises(ValueError, match=f"{name}="):
        jax.eval_shape(jax.shard_map(body, mesh=mesh, in_specs=(), out_specs=P()))


@pytest.mark.parametrize("wrap", [float, np.float64, lambda t: np.full(40, t), lambda t: [t] * 40])
def test_a_temperature_is_held_in_range(wrap):
    logits = np.tile(np.float32([0, 1, 1, -np.inf]), (40, 1))

    @jax.jit
    def draws():
        return [
            jx.reference.sample(logits, KEY, (), temperature=wrap(t)).token for t in (1e-50, 1e39)
        ]

    assert [set(tokens.tolist()) for tokens in draws()] == [{1, 2}, {0, 1, 2}]
