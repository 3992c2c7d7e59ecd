"""Naming, reading and changing the pages of the index. The names are part of the bucket's format."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import xxhash

from ...blocks.entry import Entry
from ...conversations.prompt import Prompt
from ..client.bucket import Stored
from ..client.requests import Requests
from ..objects import INDEX, id_of, name_of
from .encoding import pack_page, unpack_page
from .pages import Branch, Page, chunks_per_page


@dataclass(frozen=True)
class ReadPage:
    stored: Stored | None  # None if the page is missing.
    page: Page | None  # None if it is missing or damaged.


def parse_page(requests: Requests, name: str, stored: Stored | None) -> ReadPage:
    """A page that is wrong is read once more, because the network may have garbled it."""
    page = unpack_page(name, bytes(stored.data)) if stored else None
    if stored and not page:
        stored = requests.read_one(name)
        page = unpack_page(name, bytes(stored.data)) if stored else None
    return ReadPage(stored, page)


def read_pages(requests: Requests, names: Sequence[str]) -> list[ReadPage]:
    return [parse_page(requests, name, stored) for name, stored in zip(names, requests.read(names), strict=True)]


def change_page(requests: Requests, name: str, change: Callable[[Page], Page]) -> None:
    """A page that is missing or damaged is left as it is. One that is left without branches is deleted.

    `change` is called again if another machine has changed the page meanwhile.
    """

    def changed(stored: Stored | None) -> bytes | None:
        old = parse_page(requests, name, stored).page
        if not old:
            return None
        new = change(old)
        if new == old:
            return None
        if not new.branches:
            requests.delete([name])
            return None
        return pack_page(name, new)

    requests.update(name, requests.read_one(name), changed)


def _next_hash(page_hash: bytes, token_ids: bytes, media_hashes: bytes) -> bytes:
    return xxhash.xxh3_128_digest(page_hash + token_ids + media_hashes)


def page_after(name: str, branch: Branch) -> str:
    """The name of the page in which a branch goes on, if it fills the page `name`."""
    folder, _, digits = name.rpartition("/")
    return f"{folder}/{_next_hash(bytes.fromhex(digits), branch.token_ids, branch.media_hashes).hex()}"


class PageChain:
    """The pages in which one conversation lies, numbered from 0. They need not exist."""

    def __init__(self, root_key: bytes, chunk_tokens: int) -> None:
        self.root_key = root_key
        self.chunk_tokens = chunk_tokens
        self.page_chunks = chunks_per_page(chunk_tokens)
        self.page_tokens = self.page_chunks * chunk_tokens
        self._last_hash = id_of(root_key)
        self.names = [name_of(root_key, INDEX, self._last_hash)]

    @classmethod
    def of_prompt(cls, root_key: bytes, chunk_tokens: int, prompt: Prompt, tokens: int) -> PageChain:
        """For the prompt's first `tokens`."""
        chain = cls(root_key, chunk_tokens)
        for end in range(chain.page_tokens, tokens, chain.page_tokens):
            start = end - chain.page_tokens
            chain._go_past(prompt.token_ids(start, end), prompt.media_hashes(start, end))
        return chain

    @classmethod
    def of_path(cls, root_key: bytes, chunk_tokens: int, path: Sequence[Entry]) -> PageChain:
        chain = cls(root_key, chunk_tokens)
        for end in range(chain.page_chunks, len(path), chain.page_chunks):
            chunks = path[end - chain.page_chunks : end]
            chain._go_past(joined_tokens(chunks), joined_media(chunks))
        return chain

    def _go_past(self, token_ids: bytes, media_hashes: bytes) -> None:
        """Add the page that follows the last one, which has these tokens and images."""
        self._last_hash = _next_hash(self._last_hash, token_ids, media_hashes)
        self.names.append(name_of(self.root_key, INDEX, self._last_hash))

    def number_of(self, position: int) -> int:
        """The page that has the last of the first `position` tokens. For an entry's position, that is its home page."""
        return max(0, position - 1) // self.page_tokens

    def empty_page(self, number: int) -> Page:
        return Page(number * self.page_tokens, self.chunk_tokens)

    def parse(self, requests: Requests, number: int, stored: Stored | None) -> ReadPage:
        """A page that disagrees about its own place counts as damaged."""
        read = parse_page(requests, self.names[number], stored)
        if read.page and (read.page.start != number * self.page_tokens or read.page.chunk_tokens != self.chunk_tokens):
            return ReadPage(read.stored, None)
        return read


def joined_tokens(chunks: Sequence[Entry]) -> bytes:
    return b"".join([chunk.token_ids for chunk in chunks])


def joined_media(chunks: Sequence[Entry]) -> bytes:
    return b"".join([chunk.media_hashes for chunk in chunks])
