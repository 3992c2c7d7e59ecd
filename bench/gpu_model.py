"""The transformers adapter on a CUDA card: streamed decoding, and the first restore after a restart.

The model has random weights, and the KV of Llama 3.1 8B: 4.3 GB at 32,768 tokens. Its other layers are narrower, so
that all of it fits in 10 GB.
"""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from strata_tiers import Config, Identity
from strata_tiers.engines.transformers import CachedModel

from .common import drop_page_cache, in_new_process, random_tokens, timed
from .on_card import CardBench

TOKENS, TOKEN_BYTES, STEPS = 32_768, 32 * 2 * 8 * 128 * 2, 8
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IDENTITY = Identity("random weights")


def _finish() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def _model_and_prompt(shrink: int) -> tuple[Any, torch.Tensor]:
    width = 1024 if shrink == 1 else 32
    config = transformers.AutoConfig.for_model(
        "llama", vocab_size=1000, max_position_embeddings=2 * TOKENS, hidden_size=width, intermediate_size=2 * width,
        num_hidden_layers=32 if shrink == 1 else 2, num_attention_heads=8, num_key_value_heads=8, head_dim=128,
    )  # fmt: skip
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    return model, torch.tensor(random_tokens(TOKENS // shrink + 1) % 1000, dtype=torch.long, device=DEVICE)[None]


def _generate(model: Any, count: int, **inputs: Any) -> Any:
    return model.generate(**inputs, max_new_tokens=count, min_new_tokens=count, do_sample=False, pad_token_id=0)


def _seconds_a_token(model: Any, **inputs: Any) -> float:
    marks = []

    def mark(*arguments: Any, **keywords: Any) -> torch.Tensor:
        _finish()
        marks.append(time.perf_counter())
        return torch.zeros(1, dtype=torch.bool, device=DEVICE)

    _generate(model, STEPS, **inputs, stopping_criteria=[mark])
    return float(np.median(np.diff(marks)[1:]))


def _read_and_park(cached: CachedModel, prompt: torch.Tensor) -> None:
    turn = cached.restore(prompt)
    turn.park(_generate(cached.model, 1, **turn.inputs)).wait()


def streaming(bench: CardBench, scratch: Path) -> None:
    model, prompt = _model_and_prompt(bench.shrink)
    tokens = prompt.shape[1]
    config = Config(ram=tokens * TOKEN_BYTES * 5 // 4, resident_tokens=tokens // 8)
    # Offloading needs a card, so a dry run on the CPU takes the ordinary cache in its place.
    peer = {"cache_implementation": "offloaded"} if DEVICE == "cuda" else {}
    with CachedModel(model, config, identity=IDENTITY) as cached:
        _read_and_park(cached, prompt)

        def streamed() -> float:
            with cached.restore(prompt, stream=True) as turn:
                assert turn.restored.tokens == tokens - 1
                return _seconds_a_token(model, **turn.inputs)

        seconds = bench.side_by_side(
            {"ours": streamed, "peer": lambda: _seconds_a_token(model, input_ids=prompt, **peer)}
        )
    detail = f"{1e3 * np.median(seconds['ours']):.0f} against {1e3 * np.median(seconds['peer']):.0f} ms a token"
    ratios = seconds["ours"] / seconds["peer"]
    bench.report("time a token, stream=True / transformers' offloaded cache", ratios, "< 1", detail)


def _first_restore(directory: Path, shrink: int, settings: dict[str, Any]) -> float:
    model, prompt = _model_and_prompt(shrink)
    drop_page_cache(directory)
    with CachedModel(model, Config(directory, **settings), identity=IDENTITY) as cached:
        seconds = timed(lambda: (cached.restore(prompt), _finish()))
        assert cached.cache.stats().usage.tokens_restored == prompt.shape[1] - 1
    return seconds


def _fill(directory: Path, shrink: int) -> None:
    model, prompt = _model_and_prompt(shrink)
    with CachedModel(model, Config(directory, ram="512MiB"), identity=IDENTITY) as cached:
        _read_and_park(cached, prompt)


def restart(bench: CardBench, scratch: Path) -> None:
    in_new_process(_fill, scratch, bench.shrink)
    seconds = bench.side_by_side({
        "default": lambda: in_new_process(_first_restore, scratch, bench.shrink, {}),
        "small": lambda: in_new_process(_first_restore, scratch, bench.shrink, {"ram": "512MiB"}),
    })  # fmt: skip
    detail = f"{np.median(seconds['default']):.2f} against {np.median(seconds['small']):.2f} s"
    ratios = seconds["default"] / seconds["small"]
    bench.report("time of the first restore: the default config / ram=512MiB", ratios, "<= 1.15", detail)


if __name__ == "__main__":
    CardBench(__doc__).run(restart, streaming)  # In this order, so that the card is empty for the new processes.
