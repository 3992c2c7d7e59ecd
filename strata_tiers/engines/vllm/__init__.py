"""vLLM's secondary tier. vLLM loads `StrataTier` from here by name. See docs/vllm.md."""

from __future__ import annotations

from typing import Any

__all__ = ["StrataTier"]


def __getattr__(name: str) -> Any:
    if name != "StrataTier":
        raise AttributeError(name)
    from .startup import check_version

    check_version()  # Before the import that another version would break less clearly.
    from .tier import StrataTier

    return StrataTier
