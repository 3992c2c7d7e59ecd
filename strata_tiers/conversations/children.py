"""Finds the children of a chunk that matter to a prompt, however many conversations branch there.

Thousands of conversations can go on from the last whole chunk of one system prompt. A few children are simply scanned.
More are kept in a radix tree of their tokens. For the children `abcd`, `abXY` and `ab`, that is:

    ""  ---  "ab" -+- "abcd"        all three are `below` the node "ab", and the chunk `ab` also `stops` there
                   +- "abXY"

The manager notes which children have changed, and the radix tree catches up when it is next asked. Call every function
here inside one of the manager's lookups or transactions.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Iterable
from itertools import islice

from ..blocks.entry import Entry
from ..blocks.keys import CHUNK, STATE
from .prompt import TOKEN_BYTES, equal_tokens, with_images

FEW = 16  # Up to this many children are scanned.
NEWEST = 4  # How many of the chunks that agree equally far with a prompt are offered.


class _Node:
    """A *text* here is a run of tokens with its images put in, as `with_images` makes it. Dicts are ordered sets."""

    __slots__ = ("below", "branches", "prefix", "stops")

    def __init__(self, prefix: bytes) -> None:
        self.prefix = prefix  # The whole text from the radix tree's root to here.
        self.branches: dict[bytes, _Node] = {}  # By the next token.
        self.below: OrderedDict[Entry, None] = OrderedDict()  # The chunks that begin with the prefix, newest last.
        self.stops: dict[Entry, None] = {}  # The chunks that end here, or have had a state here.

    def next_token(self, text: bytes) -> bytes:
        """The token of a text that follows this node's prefix. It is empty if the text ends here."""
        return text[len(self.prefix) : len(self.prefix) + TOKEN_BYTES]


class _RadixTree:
    """The children of one entry."""

    def __init__(self, parent: Entry) -> None:
        self._parent = parent
        self._parked_at: dict[Entry, int] = {}  # Each chunk in the radix tree, with its stamp when it was last added.
        self.root = _Node(b"")
        self.attachments: dict[Entry, None] = {}  # The children that are states or sides.
        self.stale = set(parent.children)  # The manager adds each child that comes, goes or changes.

    def walk(self, text: bytes) -> list[_Node]:
        """The nodes that agree with a text, from the root down. The last may agree only in part."""
        node = self.root
        nodes = [node]
        while text.startswith(node.prefix):
            branch = node.branches.get(node.next_token(text))
            if not branch:
                break
            node = branch
            nodes.append(node)
        return nodes

    def update(self) -> None:
        oldest_first = sorted(self.stale, key=lambda entry: entry.parked_at)
        self.stale = set()
        for entry in oldest_first:
            is_still_child = entry in self._parent.children
            if entry.kind == CHUNK and is_still_child:
                self._add(entry)
            elif entry.kind == CHUNK:
                self._remove(entry)
            elif is_still_child:
                self.attachments[entry] = None
            else:
                self.attachments.pop(entry, None)

    def _text(self, chunk: Entry, end: int) -> bytes:
        """A chunk's text up to the position `end`."""
        start = self._parent.position
        return with_images(start, chunk.token_ids[: (end - start) * TOKEN_BYTES], chunk.media_hashes)

    def _grow_to(self, text: bytes) -> list[_Node]:
        """Like `walk`, but adds nodes so that the last one's prefix is exactly the text."""
        nodes = self.walk(text)
        last = nodes[-1]
        if not text.startswith(last.prefix):  # Put a node above the last one, where the text parts from it or ends.
            fork = _Node(text[: equal_tokens(text, 0, last.prefix) * TOKEN_BYTES])
            fork.below = last.below.copy()
            fork.branches[fork.next_token(last.prefix)] = last
            above = nodes[-2]
            above.branches[above.next_token(text)] = fork
            nodes[-1] = fork
        token = nodes[-1].next_token(text)
        if token:
            nodes.append(nodes[-1].branches.setdefault(token, _Node(text)))
        return nodes

    def _add(self, chunk: Entry) -> None:
        """Add a chunk, or note that it has been parked again or has new states."""
        was_parked_anew = chunk.parked_at != self._parked_at.get(chunk)
        self._parked_at[chunk] = chunk.parked_at
        for node in self._grow_to(self._text(chunk, chunk.position)):
            node.below[chunk] = None
            if was_parked_anew:
                node.below.move_to_end(chunk)
        state_positions = [child.position for child in attachments(chunk) if child.kind == STATE]
        for position in {chunk.position, *state_positions}:
            node = self._grow_to(self._text(chunk, position))[-1]
            node.stops[chunk] = None

    def _remove(self, chunk: Entry) -> None:
        if chunk not in self._parked_at:  # It came and went between two updates.
            return
        del self._parked_at[chunk]
        text = self._text(chunk, chunk.position)
        above = None
        for node in self.walk(text):
            del node.below[chunk]
            node.stops.pop(chunk, None)
            if above and not node.below:
                del above.branches[above.next_token(text)]
            above = node


def _radix_tree(parent: Entry) -> _RadixTree | None:
    """The up-to-date radix tree of an entry's children, or None if they are few."""
    if len(parent.children) <= FEW:
        parent.child_index = None
        return None
    if not parent.child_index:
        parent.child_index = _RadixTree(parent)
    tree = parent.child_index
    if tree.stale:
        tree.update()
    return tree


def attachments(chunk: Entry) -> Iterable[Entry]:
    """A chunk's states and sides. Where it has few children this is all of them, so check each one's kind."""
    if len(chunk.children) > FEW:  # Tested here as well, to save a call for each chunk of a path.
        tree = _radix_tree(chunk)
        if tree:
            return tree.attachments
    return chunk.children


def has_next_chunk(entry: Entry) -> bool:
    return any(child.kind == CHUNK for child in entry.children)


def newest(parent: Entry, count: int) -> list[Entry]:
    """The `count` chunks among an entry's children that were parked last, the newest first."""
    tree = _radix_tree(parent)
    if tree:
        return list(islice(reversed(tree.root.below), count))
    chunks = [child for child in parent.children if child.kind == CHUNK]
    chunks.sort(key=lambda chunk: -chunk.parked_at)
    return chunks[:count]


def newest_end(chunk: Entry) -> Entry:
    """The last chunk of the conversation that was parked last through this one."""
    while chunk.children:
        first_child = next(iter(chunk.children))
        if len(chunk.children) == 1 and first_child.kind == CHUNK:  # As is nearly always so, and it saves calls.
            chunk = first_child
            continue
        latest = newest(chunk, 1)
        if not latest:
            break
        chunk = latest[0]
    return chunk


def chunks_onwards(first: Entry, end: int) -> list[Entry]:
    """A chunk, and the chunks after it that begin before the position `end`. At each fork only the newest few count."""
    chunks = [first]
    for chunk in chunks:  # The list grows as it is read.
        if chunk.position < end:
            chunks += newest(chunk, FEW)
    return chunks


def near(parent: Entry, token_ids: bytes, media_hashes: bytes, *, all_longer: bool = False) -> Collection[Entry]:
    """The children that matter to some tokens that follow a parent. There may be others among them. They are:

    - each chunk that ends within those tokens, or has a state within them;
    - for each position, the newest chunks that agree with the tokens up to there;
    - for each position at which any chunk parts from the tokens, one that does;
    - with `all_longer`, every chunk that begins with all of the tokens.
    """
    tree = _radix_tree(parent)
    if not tree:
        return parent.children
    text = with_images(parent.position, token_ids, media_hashes)
    found: dict[Entry, None] = {}
    for node in tree.walk(text):
        found |= node.stops
        found |= dict.fromkeys(islice(reversed(node.below), NEWEST))
        for branch in islice(reversed(node.branches.values()), 2):  # Of two branches, at least one is not the text's.
            newest_in_branch = next(reversed(branch.below))
            found[newest_in_branch] = None
        if all_longer and node.prefix.startswith(text):
            found |= node.below
    return found
