"""The sampler of google-deepmind/gemma, on a small Gemma 3 with tensor-parallel weights."""

import dataclasses
import functools
import sys
from unittest import mock

import jax
import jax.numpy as jnp
from common import HEADS, KV_HEADS, LAYERS, PROMPTS, Characters, drive, random_weights
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

RULES = {
    **dict.fromkeys(["input_embedding", "q_einsum", "attn_vec_einsum", "linear"], P("tp")),
    **dict.fromkeys(["kv_einsum", "gating_einsum"], P(None, "tp")),
}


def import_gemma():
    """Its trainer imports TensorFlow, of which sampling needs only the names of some types."""
    absent = mock.MagicMock(__spec__=mock.MagicMock(), __path__=[], Tensor=type("Tensor", (), {}))
    sys.modules["tensorflow"] = sys.modules["tensorflow_datasets"] = absent
    from kauldron import kd

    kd.train = kd.data = mock.MagicMock()
    from gemma import gm

    assert gm.nn.Gemma3_270M and gm.text.Sampler  # These are imported when they are first used.
    del sys.modules["tensorflow"]
    return gm


def sample(method, sizes):
    import dialog
    from gemma.gm.text._tokenizer import _Gemma3SpecialTokens

    tokenizer = Characters()
    tokenizer.VERSION, tokenizer.FORBIDDEN_TOKENS, tokenizer.FORMAT = 0, (), dialog.Format.GEMMA3
    tokenizer.special_tokens = _Gemma3SpecialTokens
    config = dataclasses.replace(
        gm.nn.Gemma3_270M.config,
        num_embed=sizes.vocab,
        embed_dim=sizes.hidden,
        hidden_dim=sizes.mlp,
        num_heads=HEADS,
        num_kv_heads=KV_HEADS,
        head_dim=sizes.head,
        attention_types=gm.nn.Gemma3_270M.config.attention_types[-LAYERS:],
    )
    model = gm.nn.Gemma3_270M(config=config, dtype=jnp.dtype(sizes.dtype))
    shapes = jax.eval_shape(model.init, jax.random.key(0), tokens=jnp.ones((1, 4), jnp.int32))
    params = random_weights(shapes["params"], Mesh(jax.devices(), ("tp",)), RULES, sizes.dtype)
    lengths = {"cache_length": 16, "max_out_length": 4, "pad_length": 8}
    sampler = gm.text.Sampler(
        model=model, params=params, tokenizer=tokenizer, sampling=method, **lengths
    )
    return sampler.sample(PROMPTS, max_new_tokens=4, rng=0)


gm = import_gemma()
drive(
    {
        "gemma, greedy": functools.partial(sample, gm.text.Greedy()),
        "gemma, top-p": functools.partial(sample, gm.text.TopPSampling()),
    }
)
