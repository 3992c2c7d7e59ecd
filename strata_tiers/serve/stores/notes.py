"""Small facts about a model that outlive a restart. They are cached like anything else, so any may be missing."""

from __future__ import annotations

import asyncio
import json
from typing import Any

from ...keyed import KeyedCache


class Notes:
    def __init__(self, cache: KeyedCache) -> None:
        self._cache = cache

    async def get(self, key: bytes) -> Any:
        data = await asyncio.to_thread(self._cache.get, key)
        return json.loads(data) if data else None

    async def put(self, key: bytes, value: Any) -> None:
        """A key that is there keeps its first value."""
        await asyncio.to_thread(self._cache.store, {key: json.dumps(value).encode()})
