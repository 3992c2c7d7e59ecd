"""A KV cache for LLM engines in three tiers: VRAM, pinned RAM and NVMe."""

from .cache import TieredCache
from .config import Config
from .conversations.live import LiveSequence
from .conversations.plan import StepPlan
from .errors import ConfigError, StorageError, StrataError, UsageError
from .identity import Identity, Media
from .layout import Layout, Part
from .results import Closed, Matched, Parked, Restored, Stats, TierStats, Usage
from .slots import Request, Slot, Slots

__all__ = [
    "Closed",
    "Config",
    "ConfigError",
    "Identity",
    "Layout",
    "LiveSequence",
    "Matched",
    "Media",
    "Parked",
    "Part",
    "Request",
    "Restored",
    "Slot",
    "Slots",
    "Stats",
    "StepPlan",
    "StorageError",
    "StrataError",
    "TierStats",
    "TieredCache",
    "Usage",
    "UsageError",
]
