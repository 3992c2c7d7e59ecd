"""What the transformers adapter's guards cost: the time spent in them, against the rest of the same call."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import peft
import torch
import transformers

from strata_tiers import Config
from strata_tiers.engines.transformers import CachedModel
from strata_tiers.engines.transformers.watch import Watch

from .common import Bench, random_tokens
from .first_token import MODEL, fastest_dtype

STEPS = 16
GUARDS = [(CachedModel, "_admit"), (Watch, "__init__"), (Watch, "_before"), (Watch, "_after")]


@contextmanager
def timing_guards() -> Iterator[list[float]]:
    spent = [0.0]

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            started = time.perf_counter()
            result = function(*arguments, **keywords)
            spent[0] += time.perf_counter() - started
            return result

        return call

    with ExitStack() as stack:
        for owner, name in GUARDS:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        yield spent


def _turn(cached: CachedModel, prompt: torch.Tensor) -> np.ndarray:
    """The seconds in all and in the guards: up to the first token, and for a later step."""
    with timing_guards() as spent:
        marks = [(time.perf_counter(), 0.0)]

        def mark(*arguments: Any, **keywords: Any) -> torch.Tensor:
            marks.append((time.perf_counter(), spent[0]))
            return torch.zeros(1, dtype=torch.bool)

        options = {"max_new_tokens": STEPS, "min_new_tokens": STEPS, "do_sample": False, "stopping_criteria": [mark]}
        turn = cached.restore(prompt)  # This route checks the model twice, and `cached.generate` once.
        turn.park(cached.model.generate(**turn.inputs, **options))
    gaps = np.diff(marks, axis=0)
    return np.array([gaps[0], gaps[1:].mean(0)])


def guards(bench: Bench, scratch: Path) -> None:
    prompt = torch.tensor(random_tokens(bench.options.tokens) % 40_000 + 100).long()[None]
    for label in ("", ", with LoRA"):
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=fastest_dtype())
        if label:
            model = peft.get_peft_model(
                model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
            ).eval()
        with CachedModel(model, Config(ram="1GiB")) as cached:
            rounds = np.array([_turn(cached, prompt) for _ in range(bench.options.repeats + 2)][2:])
            assert cached.cache.stats().usage.tokens_restored == (bench.options.tokens - 1) * (
                bench.options.repeats + 1
            )
        for index, (name, target) in enumerate(
            [("a first token restored from RAM", "<= 5"), ("a decoding step", "<= 2")]
        ):
            whole, guarding = rounds[:, index].T
            detail = f"{1e3 * np.median(guarding):.2f} of {1e3 * np.median(whole):.0f} ms"
            bench.report(f"guards / the rest of {name}{label} (%)", 100 * guarding / (whole - guarding), target, detail)


if __name__ == "__main__":
    Bench(__doc__, lambda parser: parser.add_argument("--tokens", type=int, default=7500)).run(guards)
