"""SGLang's storage backend. SGLang loads `StrataStorage` from here by name. See docs/sglang.md.

storage.py      the class that SGLang calls
pools.py        one of SGLang's host pools, and where its pages lie
hits.py         how much of a prompt can be restored, when a model has several pools
startup.py      the interface that is needed, and the model's identity
"""

from __future__ import annotations

from typing import Any

__all__ = ["StrataStorage"]


def __getattr__(name: str) -> Any:
    """Imports the backend, and with it SGLang, only when it is asked for."""
    if name != "StrataStorage":
        raise AttributeError(name)
    from .startup import INTERFACE

    INTERFACE.check_names()
    from .storage import StrataStorage

    return StrataStorage
