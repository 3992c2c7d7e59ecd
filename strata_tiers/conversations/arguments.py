"""Checks the engine's arrays against the layout, before anything is changed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..errors import UsageError
from ..transfer.views import Described, Streams, View, describe
from .geometry import Column, Geometry

Named = Mapping[str, Any]  # The engine's arrays, by the names of their parts.

_NAMES_SHOWN = 8


def _describe(column: Column, array: Any, what: str, writing: bool, streams: Streams) -> Described:
    """Check all but the shape of one part's array. `what` is how an error names the array."""
    try:
        found = describe(array, streams)
    except UsageError as error:
        raise UsageError(f"{what} {error}") from None
    if found.dtype != column.part.dtype:
        raise UsageError(f"{what} has dtype {found.dtype}, and the layout says {column.part.dtype}")
    if writing and not found.writable:
        raise UsageError(f"{what} is read-only or broadcast, so it cannot be filled")
    if column.part.stage is not None and found.view.device not in (None, column.part.stage):
        raise UsageError(f"{what} is on device {found.view.device}, and the layout says stage {column.part.stage}")
    return found


def _check_names(arrays: Any, argument: str, columns: Mapping[str, Column], complete: bool) -> None:
    if not isinstance(arrays, Mapping):
        raise UsageError(f"{argument} must map part names to arrays, not be a {type(arrays).__name__}")
    for name in arrays:
        if name not in columns:
            some_names = ", ".join(list(columns)[:_NAMES_SHOWN]) or "no parts"
            raise UsageError(f"{argument} has {name!r}, which is not in the layout ({some_names})")
    if complete:
        for name, column in columns.items():
            if name not in arrays and not column.part.optional:
                raise UsageError(f"{argument} lacks the part {name!r}")


def row_arrays(geometry: Geometry, kv: Named, *, writing: bool, complete: bool) -> dict[Column, Described]:
    """Check a `kv` argument. With `writing` the cache will fill it. With `complete` it needs every required part."""
    _check_names(kv, "kv", geometry.per_token, complete)
    described = {}
    streams = Streams()
    for name, array in kv.items():
        column = geometry.per_token[name]
        found = _describe(column, array, f"kv[{name!r}]", writing, streams)
        if not found.shape or found.shape[1:] != column.part.shape:
            wanted = ", ".join(map(str, ("rows", *column.part.shape)))
            raise UsageError(f"kv[{name!r}] has shape {found.shape}, and the layout says ({wanted})")
        described[column] = found
    return described


def require_rows(described: Mapping[Column, Described], tokens: int) -> None:
    for column, found in described.items():
        rows = tokens // column.part.every
        if found.shape[0] < rows:
            raise UsageError(f"kv[{column.name!r}] has {found.shape[0]} rows, and {tokens} tokens need {rows}")


def views_of(described: Mapping[Column, Described]) -> dict[int, View]:
    return {column.view: found.view for column, found in described.items()}


def state_views(geometry: Geometry, state: Named | None, *, writing: bool) -> dict[int, View]:
    """Check a `state` argument. A park may come without a state, but a restore needs somewhere to write one."""
    if state is None:
        if writing and geometry.per_state:
            raise UsageError(f"this layout has a state ({', '.join(geometry.per_state)}): pass arrays for it as state=")
        return {}
    _check_names(state, "state", geometry.per_state, complete=True)
    views = {}
    streams = Streams()
    for name, column in geometry.per_state.items():
        found = _describe(column, state[name], f"state[{name!r}]", writing, streams)
        if found.shape != column.part.shape:
            raise UsageError(f"state[{name!r}] has shape {found.shape}, and the layout says {column.part.shape}")
        views[column.view] = found.view
    return views
