"""What the GPU benchmarks share: they give figures only on a real card."""

from __future__ import annotations

import sys
from typing import Any

from strata_tiers.stress.devices import STAND_IN, cuda_devices

from .common import Bench


class CardBench(Bench):
    def __init__(self, description: str) -> None:
        help_text = "run each measurement at a small size, on whatever there is, and report no figure"
        super().__init__(
            description, lambda parser: parser.add_argument("--dry-run", action="store_true", help=help_text)
        )
        self.shrink = 256 if self.options.dry_run else 1  # Sizes are divided by this.
        if not self.options.dry_run and set(cuda_devices()) <= {STAND_IN}:
            sys.exit("This benchmark needs a CUDA card, and cupy finds none.")

    def report(self, name: str, values: Any, target: str = "", detail: str = "") -> None:
        if self.options.dry_run:
            print(f"ran: {name}", flush=True)
        else:
            super().report(name, values, target, detail)
