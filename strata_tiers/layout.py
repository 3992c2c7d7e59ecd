"""The shapes of what an engine stores."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from types import MappingProxyType
from typing import Any

import numpy as np

from .config import limits
from .errors import UsageError

_FLOAT8_KINDS = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
# The sizes of the types that torch or ml_dtypes have and numpy lacks.
_EXTRA_ITEM_BYTES = {
    "bfloat16": 2,
    "complex32": 4,
    "float4_e2m1fn_x2": 1,
    **{f"float8_{kind}": 1 for kind in _FLOAT8_KINDS},
}
_NUMBER_KINDS = "biufc"  # numpy's letters for booleans, signed and unsigned integers, floats and complex numbers.


def is_count(value: object, least: int = 0) -> bool:
    """Whether it is an integer, Python's or numpy's but not a bool, of at least `least`."""
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _dtype_name(dtype: Any) -> str:
    """One name for a type, whether it is given as text, or as numpy's or torch's object. It goes into keys."""
    is_torchs = str(dtype).startswith("torch.")
    text = str(dtype).removeprefix("torch.")
    if text in _EXTRA_ITEM_BYTES:
        return text
    try:
        # numpy would take None for float64, while it refuses the text "None".
        parsed = np.dtype(text if is_torchs or dtype is None else dtype)
    except (TypeError, ValueError, SyntaxError):
        raise UsageError(f"unknown dtype {dtype!r}") from None
    is_plain_number = parsed.kind in _NUMBER_KINDS and parsed.isnative
    if not is_plain_number and parsed.name not in _EXTRA_ITEM_BYTES:
        raise UsageError(f"dtype {dtype!r} is not a plain number type")
    return parsed.name


@dataclass(frozen=True)
class Part:
    """One array of the cache: the shape of a row (or of the whole state), and its dtype.

    `every` is the number of tokens per row. An `optional` part may be left out of a park.
    `stage` is the CUDA device that holds it; it never enters the key.
    """

    shape: tuple[int, ...]
    dtype: Any
    _: KW_ONLY
    every: int = 1
    optional: bool = False
    stage: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.shape, Sequence) or not all(is_count(extent, 1) for extent in self.shape):
            raise UsageError(f"a shape is a tuple of positive integers, not {self.shape!r}")
        if not is_count(self.every, 1) or self.every > limits.MAX_ROW_RATE:
            raise UsageError(f"every must be from 1 to {limits.MAX_ROW_RATE} tokens per row, not {self.every!r}")
        if self.stage is not None and not is_count(self.stage):
            raise UsageError(f"stage must be a device number, not {self.stage!r}")
        object.__setattr__(self, "shape", tuple(int(extent) for extent in self.shape))
        object.__setattr__(self, "dtype", _dtype_name(self.dtype))
        object.__setattr__(self, "every", int(self.every))

    @property
    def row_bytes(self) -> int:
        item_bytes = _EXTRA_ITEM_BYTES.get(self.dtype) or np.dtype(self.dtype).itemsize
        return math.prod(self.shape) * item_bytes


PartSpec = Part | tuple[Sequence[int], Any]  # A caller may write (shape, dtype) for a plain part.


def _parts(specs: Mapping[str, PartSpec], argument: str) -> dict[str, Part]:
    """Checks what was given as Layout's `argument`, and makes a Part of each spec."""
    if not isinstance(specs, Mapping):
        raise UsageError(f"{argument} must map names to (shape, dtype), not be a {type(specs).__name__}")
    if len(specs) > limits.MAX_PARTS:
        raise UsageError(f"{argument} has {len(specs)} parts; the limit is {limits.MAX_PARTS}")
    parts = {}
    for name, spec in specs.items():
        if not isinstance(name, str) or not name:
            raise UsageError(f"a part's name must be a non-empty string, not {name!r}")
        if not isinstance(spec, Part) and not (isinstance(spec, Sequence) and len(spec) == 2):
            raise UsageError(f"part {name!r} must be (shape, dtype) or a Part, not {spec!r}")
        try:
            parts[name] = spec if isinstance(spec, Part) else Part(*spec)  # type: ignore[arg-type]
        except UsageError as error:
            raise UsageError(f"part {name!r}: {error}") from None
    return parts


def _check_size(what: str, parts: Mapping[str, Part], limit_bytes: int) -> None:
    size = sum(part.row_bytes for part in parts.values())
    if size > limit_bytes:
        raise UsageError(f"one {what} takes {size} bytes; the limit is {limit_bytes}")


@dataclass(frozen=True, init=False)
class Layout:
    """The parts that have a row per token, and the parts of a recurrent state."""

    per_token: Mapping[str, Part]
    per_state: Mapping[str, Part]

    def __init__(self, per_token: Mapping[str, PartSpec], per_state: Mapping[str, PartSpec] | None = None) -> None:
        rows = _parts(per_token, "per_token")
        state = _parts({} if per_state is None else per_state, "per_state")
        if all(part.optional for part in rows.values()):
            raise UsageError("per_token needs at least one required part")
        for name, part in state.items():
            if part.optional or part.every != 1:
                raise UsageError(f"state part {name!r} cannot be optional or have a row rate")
        if math.lcm(*(part.every for part in rows.values())) > limits.MAX_ROW_RATE:
            raise UsageError(f"the row rates have no common multiple up to the limit of {limits.MAX_ROW_RATE}")
        _check_size("token", rows, limits.MAX_TOKEN_BYTES)
        _check_size("state", state, limits.MAX_STATE_BYTES)
        object.__setattr__(self, "per_token", MappingProxyType(rows))
        object.__setattr__(self, "per_state", MappingProxyType(state))

    def __reduce__(self) -> tuple[Any, ...]:
        """A MappingProxyType cannot be pickled, so a layout is pickled as its two dicts."""
        return Layout, (dict(self.per_token), dict(self.per_state))
