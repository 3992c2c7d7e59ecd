"""Refuses calls inside a CUDA graph capture, which any transfer or wait would ruin."""

from __future__ import annotations

import sys

from ..errors import UsageError


def refuse_capture() -> None:
    """Raise UsageError if the current stream of torch or cupy is capturing. Call it only where CUDA is known to work.

    The check itself makes no CUDA context, and is allowed during a capture.
    """
    torch = sys.modules.get("torch")
    cupy = sys.modules.get("cupy")
    is_capturing = False
    if torch and torch.cuda.is_initialized():
        is_capturing = torch.cuda.is_current_stream_capturing()
    if cupy and not is_capturing:
        stream = cupy.cuda.get_current_stream()
        # The default stream cannot capture, and asking about it would make a context on the current device.
        if stream.ptr:
            is_capturing = stream.is_capturing()
    if is_capturing:
        raise UsageError(
            "this call is inside a CUDA graph capture, and the cache's transfers cannot be replayed: "
            "make it before or after the capture"
        )
