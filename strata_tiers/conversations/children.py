"""Finds the children of a chunk that matter to a prompt, however many conversations branch there.

A few children are simply scanned. More are kept in a radix tree of their tokens, which is brought up to date when it
is next asked. Every function needs a transaction.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Iterable
from itertools import islice

from ..blocks.entry import Entry
from ..blocks.keys import CHUNK, STATE
from .prompt import TOKEN_BYTES, equal_tokens, with_images

FEW = 16
NEWEST = 4  # How many of the chunks that agree equally far with a prompt are offered.


class _Node:
    __slots__ = ("below", "branches", "prefix", "stops")

    def __init__(self, prefix: bytes) -> None:
        self.prefix = prefix
        self.branches: dict[bytes, _Node] = {}  # By the next token.
        self.below: OrderedDict[Entry, None] = OrderedDict()  # The chunks that begin with the prefix, newest last.
        self.stops: dict[Entry, None] = {}  # Those that end here, or have had a state here.

    def next_token(self, text: bytes) -> bytes:
        return text[len(self.prefix) : len(self.prefix) + TOKEN_BYTES]


class _RadixTree:
    def __init__(self, parent: Entry) -> None:
        self._parent, self.root = parent, _Node(b"")
        self._parked_at: dict[Entry, int] = {}
        self.attachments: dict[Entry, None] = {}
        self.stale = set(parent.children)

    def walk(self, text: bytes) -> list[_Node]:
        """The nodes that agree with some text. The last may agree only in part."""
        path = [node := self.root]
        while text.startswith(node.prefix) and (branch := node.branches.get(node.next_token(text))):
            path.append(node := branch)
        return path

    def _path_to(self, text: bytes) -> list[_Node]:
        path = self.walk(text)
        if not text.startswith((last := path[-1]).prefix):
            fork = path[-1] = _Node(text[: equal_tokens(text, 0, last.prefix) * TOKEN_BYTES])
            fork.below, fork.branches[fork.next_token(last.prefix)] = last.below.copy(), last
            path[-2].branches[path[-2].next_token(text)] = fork
        if token := path[-1].next_token(text):
            path.append(path[-1].branches.setdefault(token, _Node(text)))
        return path

    def update(self) -> None:
        stale, self.stale = sorted(self.stale, key=lambda entry: entry.parked_at), set()
        for entry in stale:
            if entry.kind == CHUNK:
                (self._add if entry in self._parent.children else self._remove)(entry)
            elif entry in self._parent.children:
                self.attachments[entry] = None
            else:
                self.attachments.pop(entry, None)

    def _text(self, chunk: Entry, end: int) -> bytes:
        start = self._parent.position
        return with_images(start, chunk.token_ids[: (end - start) * TOKEN_BYTES], chunk.media_hashes)

    def _add(self, chunk: Entry) -> None:
        for node in self._path_to(self._text(chunk, chunk.position)):
            node.below[chunk] = None
            if chunk.parked_at != self._parked_at.get(chunk):
                node.below.move_to_end(chunk)
        self._parked_at[chunk] = chunk.parked_at
        for end in {chunk.position, *(each.position for each in attachments(chunk) if each.kind == STATE)}:
            self._path_to(self._text(chunk, end))[-1].stops[chunk] = None

    def _remove(self, chunk: Entry) -> None:
        if self._parked_at.pop(chunk, None) is not None:
            path = self.walk(text := self._text(chunk, chunk.position))
            for above, node in zip([None, *path], path, strict=False):
                del node.below[chunk]
                node.stops.pop(chunk, None)
                if above and not node.below:
                    del above.branches[above.next_token(text)]


def _radix_tree(parent: Entry) -> _RadixTree | None:
    if len(parent.children) <= FEW:
        parent.child_index = None
        return None
    tree = parent.child_index = parent.child_index or _RadixTree(parent)
    if tree.stale:
        tree.update()
    return tree


def attachments(chunk: Entry) -> Iterable[Entry]:
    """Its states and sides, perhaps among other children."""
    return tree.attachments if len(chunk.children) > FEW and (tree := _radix_tree(chunk)) else chunk.children


def newest(parent: Entry, count: int) -> list[Entry]:
    """The chunks under it that were parked last."""
    if tree := _radix_tree(parent):
        return list(islice(reversed(tree.root.below), count))
    return sorted((each for each in parent.children if each.kind == CHUNK), key=lambda each: -each.parked_at)[:count]


def newest_end(chunk: Entry) -> Entry:
    """The last chunk of the conversation that was parked last through this one."""
    while chunk.children:
        following = next(iter(chunk.children))
        if len(chunk.children) > 1 or following.kind != CHUNK:  # Nearly every chunk has only the next one.
            if not (latest := newest(chunk, 1)):
                break
            following = latest[0]
        chunk = following
    return chunk


def near(parent: Entry, token_ids: bytes, media_hashes: bytes, *, all_longer: bool = False) -> Collection[Entry]:
    """Children among which are, for the tokens that follow a parent: each chunk that ends or has a state within them,
    the newest that agree up to any point, and one that differs at each point where any does."""
    if not (tree := _radix_tree(parent)):
        return parent.children
    found: dict[Entry, None] = {}
    for node in tree.walk(text := with_images(parent.position, token_ids, media_hashes)):
        found |= node.stops
        found |= dict.fromkeys(islice(reversed(node.below), NEWEST))
        found |= {next(reversed(branch.below)): None for branch in islice(reversed(node.branches.values()), 2)}
        if all_longer and node.prefix.startswith(text):
            found |= node.below
    return found
