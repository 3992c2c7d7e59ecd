"""Which rows of a live sequence a read asks for."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from ..errors import UsageError
from ..transfer.address_table import Integers
from ..transfer.rows import DeviceNumbers
from ..transfer.views import describe, is_on_device
from .prompt import integers, require_32_bits

_ITEM_BYTES = {"int32": 4, "uint32": 4, "int64": 8, "uint64": 8}


def checked_slice(rows: slice | None) -> slice:
    if rows is None:
        return slice(None)
    with suppress(TypeError, ValueError):  # Bounds that are no integers, or a step of 0.
        if rows.indices(0)[2] > 0 and bool not in (type(rows.start), type(rows.stop), type(rows.step)):
            return rows
    raise UsageError(f"{rows} must have whole numbers for bounds, and a positive step")


def on_host(rows: Any, *, check: bool) -> Integers:
    numbers = integers(rows, "rows")
    if check:
        require_32_bits(numbers, "rows")
    return numbers.astype(np.int64, copy=False)  # One that wraps around becomes negative, and so stays bad.


def left_on_device(rows: Any) -> DeviceNumbers | None:
    """The numbers as a kernel reads them, if it can."""
    if not is_on_device(rows):
        return None
    try:
        view, shape, dtype, _ = describe(rows)
    except UsageError as error:
        raise UsageError(f"rows {error}") from None
    if len(shape) != 1 or dtype not in _ITEM_BYTES or view.device is None or not shape[0]:
        return None
    item_bytes = _ITEM_BYTES[dtype]
    stride = view.strides[0] if view.strides else item_bytes
    return DeviceNumbers(view.address, shape[0], item_bytes, stride, view.device, view.stream)
