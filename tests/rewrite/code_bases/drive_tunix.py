"""Tunix's sampler on its Qwen 3."""

import importlib.util
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
from common import HEADS, KV_HEADS, LAYERS, PROMPTS, Characters, drive, random_weights
from flax import nnx
from jax.sharding import Mesh

# Without the packages' `__init__`, which import all of the trainers.
(root,) = importlib.util.find_spec("tunix").submodule_search_locations
for package, path in ("tunix", root), ("tunix.models.qwen3", f"{root}/models/qwen3"):
    sys.modules.setdefault(package, types.ModuleType(package)).__path__ = [path]


def sample(sizes):
    from tunix.generate.sampler import CacheConfig, Sampler
    from tunix.models.qwen3.model import ModelConfig, Qwen3, ShardingConfig

    config = ModelConfig(
        num_layers=LAYERS,
        vocab_size=sizes.vocab,
        embed_dim=sizes.hidden,
        hidden_dim=sizes.mlp,
        num_heads=HEADS,
        num_kv_heads=KV_HEADS,
        head_dim=sizes.head,
        rope_theta=10000,
        norm_eps=1e-6,
        dtype=jnp.dtype(sizes.dtype),
        param_dtype=jnp.dtype(sizes.dtype),
        shd_config=ShardingConfig.get_default_sharding(is_sampling=True),
    )
    tokenizer = Characters()
    tokenizer.pad_id, tokenizer.eos_id, tokenizer.bos_id = (lambda i=i: i for i in range(3))
    with jax.set_mesh(mesh := Mesh(np.reshape(jax.devices(), (1, 4)), ("fsdp", "tp"))):
        graph, shapes = nnx.split(nnx.eval_shape(lambda: Qwen3(config, rngs=nnx.Rngs(0))))
        specs = jax.tree.leaves_with_path(nnx.get_partition_spec(shapes))
        rules = {jax.tree_util.keystr(path): spec for path, spec in specs}
        model = nnx.merge(graph, random_weights(shapes, mesh, rules, sizes.dtype))
        cache = CacheConfig(16, num_layers=LAYERS, num_kv_heads=KV_HEADS, head_dim=sizes.head)
        return Sampler(model, tokenizer, cache)(PROMPTS, 4, max_prompt_length=8).text


drive({"Tunix, Qwen 3": sample})
