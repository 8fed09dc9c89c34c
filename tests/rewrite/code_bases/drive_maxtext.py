"""MaxText's engine, with its layers in a scan as by default."""

import functools
import os

import jax
import jax.numpy as jnp
from common import HEADS, KV_HEADS, LAYERS, drive

os.environ["DECOUPLE_GCLOUD"] = "TRUE"
# Megablox's kernels are for TPUs. Without them the experts are `lax.ragged_dot`.
MIXTRAL = "decoder_block=mixtral num_experts=8 num_experts_per_tok=2 megablox=false"


def decode(sizes, *, strategy="greedy", ahead_of_time=False, more=""):
    from maxtext.configs import pyconfig
    from maxtext.inference.maxengine import maxengine
    from maxtext.utils.globals import MAXTEXT_PKG_DIR

    register(maxengine.engine_api.ResultTokens)
    settings = f"""run_name=run skip_jax_distributed_system=true enable_checkpointing=false
        log_config=false hardware=cpu attention=dot_product base_output_directory=out jax_cache_dir=
        ici_tensor_parallelism=4 ici_fsdp_parallelism=1 per_device_batch_size=1
        max_prefill_predict_length=8 max_target_length=16 base_num_decoder_layers={LAYERS}
        base_num_query_heads={HEADS} base_num_kv_heads={KV_HEADS} head_dim={sizes.head}
        base_emb_dim={sizes.hidden} base_mlp_dim={sizes.mlp} vocab_size={sizes.vocab}
        dtype={sizes.dtype} weight_dtype={sizes.dtype} decode_sampling_strategy={strategy}
        decode_sampling_nucleus_p=0.9 base_moe_mlp_dim={sizes.mlp} {more}"""
    config = pyconfig.initialize(["", f"{MAXTEXT_PKG_DIR}/configs/base.yml", *settings.split()])
    engine, key = maxengine.MaxEngine(config), jax.random.PRNGKey(0)
    params, state = engine.load_params(key), engine.init_decode_state(key)
    prefix, _ = engine.prefill(
        params=params, padded_tokens=jnp.arange(1, 9), true_length=5, rng=key
    )
    state = engine.insert(prefix, state, slot=0)
    generate = functools.partial(engine.generate, rng=key)
    if ahead_of_time:
        engine.rng = None  # MaxText has left a tracer there.
        compiled, params, _ = engine.aot_compile(params, pass_rng_shape=False)
        state = jax.device_put(state, engine.decode_state_layouts)

        def generate(params, state):
            return compiled(params, state, None)

    tokens = []
    for _ in range(4):
        state, _ = generate(params, state)
        tokens.append(int(state["tokens"][0, 0]))
    return tokens


@functools.cache
def register(result):
    """Without JetStream, MaxText's stand-in for its result is no pytree."""
    jax.tree_util.register_pytree_node(
        result,
        lambda r: ((r.data, r.log_prob), None),
        lambda _, c: result(data=c[0], log_prob=c[1]),
    )


drive(
    {
        "MaxText, greedy": decode,
        "MaxText, top-p": functools.partial(decode, strategy="nucleus"),
        "MaxText, `aot_compile`": functools.partial(decode, ahead_of_time=True),
        "MaxText, Mixtral": functools.partial(decode, more=MIXTRAL),
        "MaxText, Mixtral, dense": functools.partial(decode, more=f"{MIXTRAL} sparse_matmul=false"),
    }
)
