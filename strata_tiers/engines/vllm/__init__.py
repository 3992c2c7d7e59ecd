"""vLLM's secondary tier. vLLM loads `StrataTier` from here by name. See docs/vllm.md."""

from __future__ import annotations

from typing import Any

__all__ = ["StrataTier"]


def __getattr__(name: str) -> Any:
    """Imports the tier, and with it vLLM, only when it is asked for."""
    if name != "StrataTier":
        raise AttributeError(name)
    from .startup import INTERFACE

    INTERFACE.check_names()
    from .tier import StrataTier

    return StrataTier
