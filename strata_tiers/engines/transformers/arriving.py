"""Lets the model begin while a restore is still bringing the later layers' rows to the card.

A layer's rows must not be touched before the stream has waited for them. Models mostly reach them through `update`,
but some read `keys` directly, and so may a caller. So until then the layer gets a subclass. It notices any access to
its rows, waits for them, and then gives the layer its own class back.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ...results import Restored
from .codec import ModelCodec

# The attributes that hold rows, and those through which `copy` and `pickle` would reach them.
_LEADS_TO_ROWS = frozenset({"keys", "values", "compressed_states", "__dict__", "__reduce_ex__"})


@functools.cache
def _arriving(stock: type) -> type:
    """The subclass that a layer of the class `stock` has while its rows are on their way."""

    def get_attribute(layer: Any, name: str) -> Any:
        if name in _LEADS_TO_ROWS:
            layer._wait_for_rows()
            layer.__class__ = stock
            del layer._wait_for_rows
        return object.__getattribute__(layer, name)

    # transformers would register a subclass that inherits a `_layer_type` as the class for all new caches.
    return type(stock.__name__, (stock,), {"__getattribute__": get_attribute, "_layer_type": None})


def hold_until_arrived(codec: ModelCodec, layers: Sequence[Any], restored: Restored) -> None:
    """Make each of `layers` wait for its own rows of `restored` when they are first used."""
    for layer_codec, layer in zip(codec.layers, layers, strict=True):
        if names := list(layer_codec.rows(layer)):
            layer._wait_for_rows = functools.partial(restored.wait_for, *names)
            layer.__class__ = _arriving(layer.__class__)
