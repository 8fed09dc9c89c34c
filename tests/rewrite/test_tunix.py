"""Tunix's models, unedited and with random weights. `tests/with-tunix` runs this."""

import dataclasses
import importlib
import importlib.util
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from rewrite_model import assert_close, census, mesh_with, workspace

import jax_ext as jx

TUNIX = importlib.util.find_spec("tunix")
pytestmark = [
    pytest.mark.skipif(TUNIX is None, reason="needs the environment of tests/with-tunix"),
    pytest.mark.xla_collectives,
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]
LAYERS, BATCH, PROMPT, LENGTH, VOCABULARY = 2, 2, 5, 8, 256
SIZES = {"embed_dim": 64, "hidden_dim": 96, "num_heads": 8, "head_dim": 16, "num_kv_heads": 4}


def load(name):
    """A model's module, without the packages' `__init__`, which import all of the trainers."""
    (root,) = TUNIX.submodule_search_locations
    for package, path in ("tunix", root), ("tunix.models.qwen3", f"{root}/models/qwen3"):
        sys.modules.setdefault(package, types.ModuleType(package)).__path__ = [path]
    return importlib.import_module(f"tunix.models.{name}.model")


def build(name, sampling, mesh, monkeypatch):
    from flax import nnx

    def shard(x, spec):
        """What Tunix's does on a GPU. On CPU devices it does nothing."""
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P(*spec)))

    module = load({"gemma2": "gemma"}.get(name, name))
    monkeypatch.setattr(getattr(module, "sharding_utils", module), "shard", shard)
    sizes = SIZES | {"num_layers": LAYERS}
    sizes["shd_config"] = module.ShardingConfig.get_default_sharding(is_sampling=sampling)
    if name == "qwen3":
        config = module.ModelConfig(vocab_size=VOCABULARY, rope_theta=10000, norm_eps=1e-6, **sizes)
        kind = module.Qwen3
    elif name == "gemma3":
        sizes |= {"sliding_window_size": 4, "param_dtype": jnp.float32}
        kind, config = module.Gemma3, module.ModelConfig(num_embed=VOCABULARY, **sizes)
    else:
        base = module.ModelConfig.gemma2_2b() if name == "gemma2" else module.ModelConfig.gemma_7b()
        kind, config = module.Gemma, dataclasses.replace(base, num_embed=VOCABULARY, **sizes)
    model = nnx.eval_shape(lambda: kind(config, rngs=nnx.Rngs(0)))
    graph, state = nnx.split(model)
    random = np.random.default_rng(0)

    def fill(shape, spec):
        values = random.standard_normal(shape.shape, np.float32) * (0.1 if shape.ndim > 1 else 0.5)
        return jax.device_put(values, NamedSharding(mesh, spec))

    def step(state, tokens, positions, cache, mask):
        logits, cache = nnx.merge(graph, state)(tokens, positions, cache, mask)
        return logits, logits[:, -1].argmax(-1), cache

    state = jax.tree.map(fill, state, nnx.get_partition_spec(state))
    heads = np.zeros((BATCH, LENGTH, SIZES["num_kv_heads"], SIZES["head_dim"]), np.float32)
    layer = {"k": heads, "v": heads, "end_index": np.zeros(BATCH, np.int32)}
    return step, state, {f"layer_{i}": layer for i in range(LAYERS)}


@pytest.mark.parametrize(
    ("sampling", "shape"), [(True, (2, 2)), (False, (1, 4))], ids=["sampling", "split residual"]
)
@pytest.mark.parametrize("name", ["qwen3", "gemma", "gemma2", "gemma3"])
def test_a_prompt_and_then_greedy_steps(name, sampling, shape, monkeypatch):
    mesh = mesh_with(shape=shape, names=("fsdp", "tp"))
    with mesh:
        step, state, cache = build(name, sampling, mesh, monkeypatch)
        stock, ours = jax.jit(step), jx.jit(step, workspace(mesh))
        tokens = np.random.default_rng(1).integers(0, VOCABULARY, (BATCH, PROMPT), np.int32)
        caches, start = [cache, cache], 0
        while (end := start + tokens.shape[1]) <= LENGTH:
            positions = np.tile(np.arange(start, end, dtype=np.int32), (BATCH, 1))
            mask = np.arange(LENGTH) <= positions[..., None]
            args = [(state, tokens, positions, cache, mask) for cache in caches]
            want, got = stock(*args[0]), ours(*args[1])
            assert_close(got, want, 1e-5)
            assert got[1].tolist() == want[1].tolist()
            if start in (0, PROMPT):
                calls = census(ours.lower(*args[1]).compile())
                assert calls == {"all_reduce_norm": 2 * LAYERS + 1, "all_gather": 1, "top_k": 1}
            tokens, caches, start = np.asarray(want[1])[:, None], [want[2], got[2]], end
        explanation = ours.explain(*args[1])
    assert ("post-norm" in explanation) == (name in ("gemma2", "gemma3"))
    assert " 0 not rewritten" in explanation
