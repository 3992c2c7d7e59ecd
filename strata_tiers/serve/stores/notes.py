"""Small facts about a model that outlive a restart. They are cached like anything else, so any may be missing."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Mapping
from typing import Any

from ...cache import Label
from ...values import BlobStore


class Notes:
    def __init__(self, blobs: BlobStore) -> None:
        self._blobs = blobs

    async def get(self, key: bytes) -> Any:
        data = await asyncio.to_thread(self._blobs.get, key)
        return json.loads(data) if data else None

    async def put(self, key: bytes, value: Any, *, of: Label | None = None) -> None:
        """A key that is there keeps its first value. `rm`, `pin` and `export` cover a note `of` their conversation."""
        await self.put_all({key: value}, of=of)

    async def put_all(self, values: Mapping[bytes, Any], *, of: Label | None = None) -> None:
        encoded = {key: json.dumps(value).encode() for key, value in values.items()}
        await asyncio.to_thread(self._blobs.put_all, encoded, title=of)
