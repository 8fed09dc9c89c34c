"""keras-hub's `generate` under `ModelParallel`, with its own layout maps."""

import functools
import os

import numpy as np
from common import HEADS, KV_HEADS, LAYERS, drive

os.environ["KERAS_BACKEND"] = "jax"


def generate(family, sizes):
    import keras
    import keras_hub

    backbone, lm = (getattr(keras_hub.models, family + kind) for kind in ("Backbone", "CausalLM"))
    shards = keras.distribution
    mesh = shards.DeviceMesh((1, 4), ["batch", "model"], shards.list_devices())
    layouts = backbone.get_layout_map(mesh)
    shards.set_distribution(shards.ModelParallel(layout_map=layouts, batch_dim_name="batch"))
    keras.utils.set_random_seed(0)
    model = backbone(
        vocabulary_size=sizes.vocab,
        num_layers=LAYERS,
        num_query_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        hidden_dim=sizes.hidden,
        intermediate_dim=sizes.mlp,
        dtype=sizes.dtype,
        **{"head_dim": sizes.head} if family == "Gemma" else {},
    )
    model = lm(model, preprocessor=None)
    model.compile(sampler="greedy")
    ids = np.random.default_rng(0).integers(1, 1000, (4, 8), np.int32)
    prompts = {"token_ids": ids, "padding_mask": np.tile(np.arange(8) < 4, (4, 1))}
    return model.generate(prompts, stop_token_ids=None)["token_ids"]


drive({f"keras-hub, {name}": functools.partial(generate, name) for name in ("Llama", "Gemma")})
