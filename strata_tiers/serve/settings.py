"""The options of `strata-tiers serve` that decide how requests are cached."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    idle_s: float | None  # Without it, slots/timing.py decides when a save pays.
    reads_ahead: bool
    steadies_prompts: bool
