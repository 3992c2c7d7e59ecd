"""`make demo`: a model reads a document and exits, and a second process restores it."""

from __future__ import annotations

import tempfile
from pathlib import Path

import torch

from .first_token import MODEL, cold_and_restored, document, fastest_dtype

TOKENS = 3000


def main() -> None:
    dtype = fastest_dtype()
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    Path(".scratch").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=".scratch") as scratch:
        text = Path(scratch, "log.txt")
        text.write_text(document(TOKENS))
        cold, restored = cold_and_restored(Path(scratch, "kv"), text, dtype)
    print(f"\n{MODEL} on {device}, in {dtype}:")
    print(f"  The first process read {cold['prompt_tokens']} tokens. First token in {cold['ttft_s']:.2f} s.")
    print(f"  The second restored {restored['reused_tokens']} of them. First token in {restored['ttft_s']:.2f} s.")


if __name__ == "__main__":
    main()
