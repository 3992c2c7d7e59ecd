"""A model reads a document and exits. A second process restores it from the slab files. Both time their first token."""

from __future__ import annotations

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np

from strata_tiers.transfer.native import load_core

from .common import Bench, drop_page_cache, timed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPES = ["bfloat16", "float32"]
_TOKENS_PER_LINE = 21.4


def document(tokens: int) -> str:
    """A harbour's log of about this many tokens, which is the same on every run."""
    rng = random.Random(0)
    ships = ["Heron", "Osprey", "Petrel", "Plover", "Curlew", "Gannet"]
    ports = ["Bergen", "Lisbon", "Dublin", "Naples", "Boston", "Sydney"]
    goods = ["timber", "salt", "wool", "copper", "coffee", "paper"]
    lines = [
        f"On day {day}, the {rng.choice(ships)} brought {rng.randrange(10, 99)} tons "
        f"of {rng.choice(goods)} from {rng.choice(ports)}."
        for day in range(100, 100 + round(tokens / _TOKENS_PER_LINE))
    ]
    return "This is the log of a harbour.\n" + "\n".join(lines)


def fastest_dtype() -> str:
    """Emulated bfloat16 would make the cold read several times slower, and flatter the restore."""
    import torch

    # Timed, because torch also claims support on the CPUs that emulate it.
    def product_seconds(dtype: str) -> float:
        matrix = torch.ones(512, 512, dtype=getattr(torch, dtype))
        return min(timed(lambda: matrix @ matrix.T) for _ in range(10))

    if torch.cuda.is_available():
        return "bfloat16"
    return min(DTYPES, key=product_seconds)


def chat(directory: Path, text: Path, dtype: str) -> dict:
    """Ask about the text in a new process, and return the report of `strata-tiers chat`."""
    command = [sys.executable, "-m", "strata_tiers", "chat", "--json", "--model", MODEL, "--cache-dir", directory]
    command += ["--file", text, "--prompt", "What is this text about?", "--max-new-tokens", "16", "--dtype", dtype]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def cold_and_restored(directory: Path, text: Path, dtype: str) -> tuple[dict, dict]:
    cold = chat(directory, text, dtype)
    if sys.platform == "linux":
        drop_page_cache(directory)
    restored = chat(directory, text, dtype)
    assert cold["reused_tokens"] == 0
    assert restored["reused_tokens"] == restored["prompt_tokens"] - 1
    return cold, restored


def restart(bench: Bench, scratch: Path) -> None:
    text = scratch / "log.txt"
    text.write_text(document(bench.options.tokens))
    seconds = []
    dtype = bench.options.dtype or fastest_dtype()
    for repeat in range(bench.options.repeats):
        cold, restored = cold_and_restored(scratch / str(repeat), text, dtype)
        seconds.append((cold["ttft_s"], restored["ttft_s"]))
    cold_s, restored_s = np.array(seconds).T
    path = "portable" if isinstance(load_core(), str) else "native"  # A string says why there is no native core.
    print(
        f"\nFirst process, reading {cold['prompt_tokens']} tokens in {dtype}: first token in {np.median(cold_s):.2f} s"
    )
    print(f"Second process, restoring them by the {path} path: first token in {np.median(restored_s):.2f} s")
    bench.report(
        "first token: a cold read / after a restart",
        cold_s / restored_s,
        ">= 50" if bench.options.tokens >= 7500 else "",
    )


def _options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", type=int, default=7500)
    parser.add_argument("--dtype", choices=DTYPES, help="default: the faster one on this machine")
    parser.set_defaults(repeats=5)


if __name__ == "__main__":
    Bench(__doc__, _options).run(restart)
