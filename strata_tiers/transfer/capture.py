"""Refuses calls inside a CUDA graph capture, which any transfer or wait would ruin."""

from __future__ import annotations

import sys

from ..errors import UsageError


def refuse_capture() -> None:
    """Call only where CUDA is known to work. Asking makes no context, and is allowed during a capture."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    in_torch = torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    # The default stream cannot capture, and asking about it would make a context on the current device.
    if in_torch or (cupy and (stream := cupy.cuda.get_current_stream()).ptr and stream.is_capturing()):
        raise UsageError(
            "this call is inside a CUDA graph capture, and the cache's transfers cannot be replayed: "
            "make it before or after the capture"
        )
