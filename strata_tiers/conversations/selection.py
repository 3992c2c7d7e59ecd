"""Which rows of a live sequence a read asks for: a slice, or row numbers on the host or on a device."""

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
        _, _, step = rows.indices(0)
        if step > 0 and bool not in (type(rows.start), type(rows.stop), type(rows.step)):
            return rows
    raise UsageError(f"{rows} must have whole numbers for bounds, and a positive step")


def on_host(rows: Any, *, check: bool) -> Integers:
    """Row numbers as an array on the host. If they are on a device, the host waits for them."""
    numbers = integers(rows, "rows")
    if check:
        require_32_bits(numbers, "rows")
    return numbers.astype(np.int64, copy=False)  # A uint64 that wraps around turns negative, so still names no row.


def left_on_device(rows: Any) -> DeviceNumbers | None:
    """Row numbers for a kernel to read where they are, or None if they are not in a form that it can read."""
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
