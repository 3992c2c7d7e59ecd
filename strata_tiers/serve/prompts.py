"""The tokens that the engine will make of a request.

The engine tokenizes text on request, but shows what an image becomes only in a slot file. So that is noted at a save.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator

from ..engines.llama import chats
from ..engines.llama.chats import Json
from ..engines.llama.tokens import Tokens
from ..identity import Media
from .notes import Notes
from .turn import Turn

_MOST_CLOSING_TOKENS = 8  # Such as <|vision_end|>.


def _image_keys(turn: Turn, chat: Json) -> Iterator[bytes]:
    """An image's tokens can depend on those before it."""
    digest = hashlib.sha256(b"image" + turn.salt)
    for part in chats.media_of(chat):
        digest.update(json.dumps(part[part["type"]], sort_keys=True).encode())
        yield digest.digest()


def _end_of_image(held: Tokens, start: int, text: Tokens) -> int | None:
    """Where the text after an image begins. One image can be several tiles, with tokens between them."""
    for tile in (tile for tile in held.media if tile.start >= start):
        for end in range(tile.start + tile.length, min(tile.start + tile.length + _MOST_CLOSING_TOKENS, len(held)) + 1):
            if held.cut(end, end + len(text)).common(text) == len(text):
                return end
    return None


class Prompts:
    def __init__(self, notes: Notes, marker: str | None, *, with_images: bool) -> None:
        self._notes, self._marker, self.with_images = notes, marker, with_images

    async def of(self, turn: Turn) -> Tokens:
        if turn.tokens is None:
            if turn.chat:
                turn.tokens, turn.is_whole = await self.of_chat(turn, turn.chat)
            else:
                is_text = isinstance(turn.plain, str)
                turn.tokens = await turn.control.tokenize(turn.plain) if is_text else Tokens.of(turn.plain)
                turn.is_whole = True
        return turn.tokens

    async def _texts(self, turn: Turn, chat: Json) -> list[Tokens]:
        """What lies before, between and after the images."""
        rendered = await turn.control.render(chat)
        texts = rendered.split(self._marker) if self._marker else [rendered]
        return [await turn.control.tokenize(text, is_start=not index) for index, text in enumerate(texts)]

    async def of_chat(self, turn: Turn, chat: Json) -> tuple[Tokens, bool]:
        """Returns its tokens, and whether those are all."""
        first, *texts = await self._texts(turn, chat)
        pieces = [first]
        for key, text in zip(_image_keys(turn, chat), texts, strict=False):
            if not self.with_images or not (note := await self._notes.get(key)):
                break
            tiles = [Media(start, length, bytes.fromhex(digest)) for start, length, digest in note["tiles"]]
            pieces += (Tokens(Tokens.of(note["ids"]).ids, tiles), text)
        return Tokens.joined(pieces), len(pieces) == 1 + 2 * len(texts)

    async def learn_images(self, turn: Turn, held: Tokens) -> None:
        """`held` is what the slot has after this turn."""
        await self.of(turn)
        if turn.is_whole or not turn.chat or not self.with_images:
            return
        first, *texts = await self._texts(turn, turn.chat)
        start = len(first)
        for key, text in zip(_image_keys(turn, turn.chat), texts if held.common(first) == start else (), strict=False):
            if (end := _end_of_image(held, start, text)) is None:
                break
            image, start = held.cut(start, end), end + len(text)
            tiles = [(tile.start, tile.length, tile.digest.hex()) for tile in image.media]
            await self._notes.put(key, {"ids": image.ids.tolist(), "tiles": tiles})
        turn.tokens = None
