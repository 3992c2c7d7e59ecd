"""`python -m tests.support.second_process FOLDER` answers the prompts that a test left there, from the cache."""

import sys
from pathlib import Path

import torch
import transformers

from strata_tiers import Config
from strata_tiers.engines.transformers import CachedModel

from .models import generate


def load(name):
    sees = hasattr(transformers.AutoConfig.from_pretrained(name), "vision_config")
    if sees:  # Without bfloat16 instructions, a CPU takes a minute over one image.
        return transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    return transformers.AutoModelForCausalLM.from_pretrained(name)


def main(folder):
    answers = {}
    for name, inputs in torch.load(folder / "prompts.pt").items():
        model = load(name)
        with CachedModel(model, Config(folder / "kv", warm=False)) as cached:
            turn = cached.restore(inputs)
            answers[name] = (turn.restored.tokens, generate(model, **turn.inputs).logits)
    torch.save(answers, folder / "answers.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
