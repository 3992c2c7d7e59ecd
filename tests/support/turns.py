"""The adapter's rule, as a check: a turn's logits are those of a plain `generate`, up to rounding."""

import torch

from strata_tiers import Config
from strata_tiers.engines.transformers import CachedModel

from .models import generate, logit_gap

SMALL = {"block": "8KiB", "ram": "8MiB", "warm": False}


def cached_model(model, directory=None, **more):
    return CachedModel(model, Config(directory, **SMALL), **more)


def reused(cached, prompt, route="generate", **options):
    """Runs a turn, checks its logits, and returns the tokens that it restored."""
    inputs = prompt if isinstance(prompt, dict) else {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
    before = cached.cache.stats().usage.tokens_restored
    if route == "generate":
        output = generate(cached, **inputs, **options)
    else:
        turn = cached.restore(inputs)
        output = generate(cached.model, **turn.inputs, **options)
        turn.park(output)
    options.pop("stream", None)
    plain = generate(cached.model, **inputs, **options)
    assert torch.equal(output.sequences, plain.sequences)
    assert logit_gap(output.logits, plain.logits) < 1e-4
    return cached.cache.stats().usage.tokens_restored - before


def stored_bytes(cached):
    return cached.cache.stats().usage.written_bytes
