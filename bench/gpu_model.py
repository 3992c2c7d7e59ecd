"""The transformers adapter on a CUDA card: the first restore after a restart, restoring by layer, and streaming.

The model has random weights, and the KV of Llama 3.1 8B: 4.3 GB at 32,768 tokens. Its other layers are narrower, so
that all of it fits in 10 GB.
"""

from __future__ import annotations

import functools
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers

from strata_tiers import Config, Identity
from strata_tiers.engines.transformers import CachedModel

from .common import drop_page_cache, in_new_process, random_tokens, timed
from .on_card import CardBench

TOKENS = 32_768
TOKEN_BYTES = 32 * 2 * 8 * 128 * 2  # Layers, K and V, heads, the width of a head, and the bytes of a bfloat16.
STEPS = 8
NEW_TOKENS = 500
VOCABULARY = 1000
PAD = 0
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IDENTITY = Identity("random weights")


def _finish() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def _model_and_prompt(shrink: int) -> tuple[Any, torch.Tensor]:
    width = 1024 if shrink == 1 else 32
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=VOCABULARY,
        max_position_embeddings=2 * TOKENS,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=32 if shrink == 1 else 2,
        num_attention_heads=8,
        num_key_value_heads=8,
        head_dim=128,
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    return model, _random_ids(TOKENS // shrink + 1)


def _random_ids(count: int, seed: int = 0) -> torch.Tensor:
    """Without the pad token: `generate` would mask it out, and a masked attention takes another, slower kernel."""
    ids = PAD + 1 + random_tokens(count, seed) % (VOCABULARY - 1)
    return torch.tensor(ids, dtype=torch.long, device=DEVICE)[None]


def _generate(model: Any, count: int, **inputs: Any) -> Any:
    return model.generate(**inputs, max_new_tokens=count, min_new_tokens=count, do_sample=False, pad_token_id=PAD)


class Decoded(NamedTuple):
    seconds_a_token: float
    tokens: list[int]


def _decode(model: Any, **inputs: Any) -> Decoded:
    marks = []

    def mark(*arguments: Any, **keywords: Any) -> torch.Tensor:
        _finish()
        marks.append(time.perf_counter())
        return torch.zeros(1, dtype=torch.bool, device=DEVICE)

    output = _generate(model, STEPS, **inputs, stopping_criteria=[mark])
    return Decoded(float(np.median(np.diff(marks)[1:])), output[0, -STEPS:].tolist())


def _read_and_park(cached: CachedModel, prompt: torch.Tensor) -> None:
    turn = cached.restore(prompt)
    turn.park(_generate(cached.model, 1, **turn.inputs)).wait()


def streaming(bench: CardBench, scratch: Path) -> None:
    model, prompt = _model_and_prompt(bench.shrink)
    tokens = prompt.shape[1]
    config = Config(ram=tokens * TOKEN_BYTES * 5 // 4, resident_tokens=tokens // 8)
    answers: list[list[int]] = []
    with CachedModel(model, config, identity=IDENTITY) as cached:
        # Both sides read all but the last token in one pass, so they decode from the same KV.
        _read_and_park(cached, prompt[:, :-1])

        def timed_decoding(**inputs: Any) -> float:
            decoded = _decode(model, **inputs)
            answers.append(decoded.tokens)
            return decoded.seconds_a_token

        def streamed() -> float:
            with cached.restore(prompt, stream=True) as turn:
                assert turn.restored.tokens == tokens - 1
                return timed_decoding(**turn.inputs)

        def offloaded() -> float:
            # Offloading needs a card, so a dry run on the CPU takes the ordinary cache in its place.
            cache = transformers.DynamicCache(config=model.config, offloading=DEVICE == "cuda")
            _generate(model, 1, input_ids=prompt[:, :-1], attention_mask=torch.ones_like(prompt[:, :-1]), cache=cache)
            return timed_decoding(input_ids=prompt, attention_mask=torch.ones_like(prompt), cache=cache)

        seconds = bench.side_by_side({"ours": streamed, "peer": offloaded})
    assert all(answer == answers[0] for answer in answers), f"the two sides decoded different tokens: {answers}"
    detail = f"{1e3 * np.median(seconds['ours']):.0f} against {1e3 * np.median(seconds['peer']):.0f} ms a token"
    ratios = seconds["ours"] / seconds["peer"]
    bench.report("time a token, stream=True / transformers' offloaded cache", ratios, "< 1", detail)


def by_layer(bench: CardBench, scratch: Path) -> None:
    model, stored = _model_and_prompt(bench.shrink)
    prompt = torch.cat([stored[:, :-1], _random_ids(NEW_TOKENS, 1)], 1)
    all_logits: list[torch.Tensor] = []
    # The VRAM tier is small, so that the rows come from RAM each time.
    config = Config(ram=prompt.shape[1] * TOKEN_BYTES * 5 // 4, vram="256MiB")
    with CachedModel(model, config, identity=IDENTITY) as cached:
        _read_and_park(cached, stored[:, :-1])
        restore = cached.cache.restore

        def first_token(by_layer: bool) -> float:
            def restore_this_way(*arguments: Any, **keywords: Any) -> Any:
                return restore(*arguments, **keywords | {"by_layer": by_layer})

            _finish()
            started = time.perf_counter()
            with mock.patch.object(cached.cache, "restore", restore_this_way), cached.restore(prompt) as turn:
                output = _generate(model, 1, **turn.inputs, output_logits=True, return_dict_in_generate=True)
                _finish()
                seconds = time.perf_counter() - started
            assert turn.restored.tokens == prompt.shape[1] - NEW_TOKENS
            all_logits.append(output.logits[0])
            return seconds

        ways = {"by layer": functools.partial(first_token, True), "at once": functools.partial(first_token, False)}
        seconds = bench.side_by_side(ways)
    assert all(torch.equal(logits, all_logits[0]) for logits in all_logits), "the two ways gave different logits"
    detail = f"{1e3 * np.median(seconds['by layer']):.0f} against {1e3 * np.median(seconds['at once']):.0f} ms"
    ratios = seconds["by layer"] / seconds["at once"]
    bench.report("first token at 32k + 500 new, layer by layer / all at once", ratios, "<= 0.85", detail)


def _first_restore(directory: Path, shrink: int, settings: dict[str, Any]) -> float:
    model, prompt = _model_and_prompt(shrink)
    drop_page_cache(directory)
    with CachedModel(model, Config(directory, **settings), identity=IDENTITY) as cached:

        def restore() -> Any:
            turn = cached.restore(prompt)
            _finish()
            return turn

        cached.cache.stats()  # Waits for the catalog, so that its load is not in the time.
        seconds = timed(restore)
        assert cached.cache.stats().usage.tokens_restored == prompt.shape[1] - 1
    return seconds


def _fill(directory: Path, shrink: int) -> None:
    model, prompt = _model_and_prompt(shrink)
    with CachedModel(model, Config(directory, ram="512MiB"), identity=IDENTITY) as cached:
        _read_and_park(cached, prompt)


def restart(bench: CardBench, scratch: Path) -> None:
    in_new_process(_fill, scratch, bench.shrink)
    seconds = bench.side_by_side(
        {
            "default": lambda: in_new_process(_first_restore, scratch, bench.shrink, {}),
            "small": lambda: in_new_process(_first_restore, scratch, bench.shrink, {"ram": "512MiB"}),
        }
    )
    detail = f"{np.median(seconds['default']):.2f} against {np.median(seconds['small']):.2f} s"
    ratios = seconds["default"] / seconds["small"]
    bench.report("time of the first restore: the default config / ram=512MiB", ratios, "<= 1.15", detail)


if __name__ == "__main__":
    # `restart` goes first, so that the card is empty for its new processes.
    CardBench(__doc__).run(restart, by_layer, streaming)
