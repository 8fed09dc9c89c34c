"""Records what Transformers' logits processors do, for test_recipes.py. It needs torch, not jax.

PYTHONPATH=tests/support python tests/logits/record_transformers.py \\
    > tests/logits/transformers.json
"""

import itertools
import json

import torch
import transformers
from logits_model import logits_of

VOCAB = 3000
NAMES = "temperature", "top_k", "top_p", "min_p"


def filtered(kind, settings):
    """With the processors that `generate` itself would choose, in its order."""
    config = transformers.GenerationConfig(do_sample=True, **settings)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=0, n_embd=12))
    model._prepare_special_tokens(config)
    processors = model._get_logits_processor(config, input_ids_seq_length=0)
    scores = processors(None, torch.tensor(logits_of(kind, 1, VOCAB)).double())
    best = scores.log_softmax(-1).max().item()
    return [kind, *settings.values(), int(scores.isfinite().sum()), round(best, 7)]


def penalised(ids, penalty):
    logits = torch.tensor(logits_of("flat", 1, 10))
    scores = transformers.RepetitionPenaltyLogitsProcessor(penalty)(torch.tensor([ids]), logits)
    return {"ids": ids, "penalty": penalty, "logits": [round(x, 7) for x in scores[0].tolist()]}


if __name__ == "__main__":
    grid = itertools.product(["flat", "peaked"], [1.3], [0, 40, 1500], [0.6, 1.0], [0.0, 0.2])
    record = {
        "version": transformers.__version__,
        "vocab": VOCAB,
        "filters": [filtered(kind, dict(zip(NAMES, row, strict=True))) for kind, *row in grid],
        "repetition": penalised([1, 0, 9, 1, 4, 7], 1.7),
    }
    print(json.dumps(record).replace("], ", "],\n "))
