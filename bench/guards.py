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
UNCOUNTED_TURNS = 2  # The first reads the prompt, and the second warms up the restore.
GUARDS = [(CachedModel, "_admit"), (Watch, "__init__"), (Watch, "_before"), (Watch, "_after")]


@contextmanager
def timing_guards() -> Iterator[list[float]]:
    """Gives a list whose only item is the seconds spent in the guards so far."""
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


def _report(bench: Bench, what: str, rounds: np.ndarray, target: str) -> None:
    """`rounds` has a row for each turn: the seconds in all, and those in the guards."""
    whole, guarding = rounds.T
    detail = f"{1e3 * np.median(guarding):.2f} of {1e3 * np.median(whole):.0f} ms"
    bench.report(f"guards / the rest of {what} (%)", 100 * guarding / (whole - guarding), target, detail)


def guards(bench: Bench, scratch: Path) -> None:
    prompt = torch.tensor(random_tokens(bench.options.tokens) % 40_000 + 100).long()[None]
    for with_lora in (False, True):
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=fastest_dtype())
        if with_lora:
            lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
            model = peft.get_peft_model(model, lora).eval()
        with CachedModel(model, Config(ram="1GiB")) as cached:
            turns = [_turn(cached, prompt) for _ in range(UNCOUNTED_TURNS + bench.options.repeats)]
            restores = len(turns) - 1
            assert cached.cache.stats().usage.tokens_restored == (bench.options.tokens - 1) * restores
        rounds = np.array(turns[UNCOUNTED_TURNS:])
        label = ", with LoRA" if with_lora else ""
        _report(bench, f"a first token restored from RAM{label}", rounds[:, 0], "<= 5")
        _report(bench, f"a decoding step{label}", rounds[:, 1], "<= 2")


if __name__ == "__main__":
    Bench(__doc__, lambda parser: parser.add_argument("--tokens", type=int, default=7500)).run(guards)
