"""Conversations that a user has pinned, with `strata-tiers pin`. Eviction from the disk and `prune` spare them.

These have nothing to do with an entry's `pins`, which hold its blocks in RAM during a transfer.

A conversation has no lasting key. Its last chunk is replaced as it grows, and a client that rewrites the last reply
goes on from before that chunk. So a pin is a description, and the entries that it protects are worked out from the
tree whenever they are needed. Pins are part of the on-disk format.

A description can fit more than its user meant: a session's history before each compaction, or other chats that begin
alike. So each pin has a *core*, which is always protected. Its other branches are protected, the latest first, only
while all pins together are within their share of the quota.
"""

from __future__ import annotations

import json
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass

import xxhash

from .descriptions import title_digest, unpack_thread
from .entry import PARTIAL, Entry
from .walking import attachments_of, is_link, is_note, links_to, root_of

PINNED_SHARE = 0.5  # Of the quota. The rest is left for pinned conversations to grow, and for all the others.


@dataclass(frozen=True)
class Prefix:
    """The beginning of a conversation, up to some token of one of its chunks. Keys and digests are in hex."""

    parent: str  # The key of the entry before that chunk.
    key: str  # The chunk's own key. An engine's keyed value has no tokens, and is found by this alone.
    id_bytes: int  # How much of the chunk's token ids belongs to the prefix.
    ids_digest: str

    @classmethod
    def within(cls, chunk: Entry, id_bytes: int) -> Prefix:
        assert chunk.parent
        token_ids = chunk.token_ids[:id_bytes]
        return cls(chunk.parent.key.hex(), chunk.key.hex(), len(token_ids), xxhash.xxh3_64_hexdigest(token_ids))

    def entries_below(self, entries: Mapping[bytes, Entry]) -> set[Entry]:
        """Every chunk in which this prefix ends, with all that is built on it."""
        parent = entries.get(bytes.fromhex(self.parent))
        below: set[Entry] = set()
        for child in parent.children if parent else ():
            has_tokens = self.id_bytes and xxhash.xxh3_64_hexdigest(child.token_ids[: self.id_bytes]) == self.ids_digest
            if has_tokens or child.key.hex() == self.key:
                below.update(child.subtree())
        return below


@dataclass(frozen=True)
class UserPin:
    """One pinned conversation. It covers whatever goes on from `whole`, and also:

    with a `session`    all threads of that session
    with a `title`      the branches under `root` that have that title, and the same `beginning`
    with neither        the branches that have the same `beginning`
    """

    root: str
    session: str
    title: str  # A digest.
    beginning: Prefix | None
    whole: Prefix  # All that the conversation had when it was pinned.


def pack_pins(pins: Iterable[UserPin]) -> bytes:
    return json.dumps([asdict(pin) for pin in pins], separators=(",", ":")).encode()


def unpack_pins(data: bytes | None) -> list[UserPin]:
    pins = []
    for each in json.loads(data or "[]"):
        beginning = Prefix(**each["beginning"]) if each["beginning"] else None
        pins.append(UserPin(each["root"], each["session"], each["title"], beginning, Prefix(**each["whole"])))
    return pins


def _session_of(entry: Entry) -> str:
    thread = unpack_thread(entry.description)
    return thread.session.hex() if thread else ""


class UserPins:
    """The pins of one tree. The tree reports each description to it, so that no search need look at every entry."""

    def __init__(self, entries: Mapping[bytes, Entry]) -> None:
        self._entries = entries
        self.pins: Sequence[UserPin] = ()
        self.share_blocks = 0
        self._sessions: set[str] = set()
        self._titles: set[str] = set()
        self.labelled: set[Entry] = set()  # The entries that have the session or the title of some pin.

    def set_quota(self, quota_bytes: int, block_bytes: int) -> None:
        self.share_blocks = int(quota_bytes * PINNED_SHARE) // block_bytes

    def replace(self, pins: Sequence[UserPin]) -> None:
        self.pins = pins
        self._sessions = {pin.session for pin in pins if pin.session}
        self._titles = {pin.title for pin in pins if pin.title}
        self.labelled = set()
        for entry in self._entries.values() if pins else ():
            if entry.description:
                self.note_description(entry)

    def note_description(self, entry: Entry) -> None:
        is_labelled = _session_of(entry) in self._sessions or title_digest(entry.description).hex() in self._titles
        if is_labelled and entry.parent:
            self.labelled.add(entry)
        else:
            self.labelled.discard(entry)

    def members(self, pin: UserPin) -> set[Entry]:
        """The entries that make a branch part of the pinned conversation. Its ends are among them."""
        members = pin.whole.entries_below(self._entries)
        begin_alike = pin.beginning.entries_below(self._entries) if pin.beginning else None
        if not pin.session and not pin.title:
            return members | (begin_alike or set())
        for entry in self._labelled_as(pin):
            if is_note(entry):
                continue
            if pin.session:
                is_same_conversation = True
            elif begin_alike is not None:
                is_same_conversation = entry in begin_alike
            else:
                is_same_conversation = root_of(entry).key.hex() == pin.root
            if is_same_conversation:
                members.add(entry)
        return members

    def _labelled_as(self, pin: UserPin) -> list[Entry]:
        if pin.session:
            return [entry for entry in self.labelled if _session_of(entry) == pin.session]
        return [entry for entry in self.labelled if title_digest(entry.description).hex() == pin.title]

    def in_use(self) -> list[UserPin]:
        """The pins whose conversations are still there."""
        return [pin for pin in self.pins if self.members(pin)]

    def core(self) -> set[Entry]:
        """For each pin, the latest of all its branches, and the latest that goes on from what was pinned."""
        return self._core_of({pin: self.members(pin) for pin in self.pins})

    def _core_of(self, members_by_pin: Mapping[UserPin, set[Entry]]) -> set[Entry]:
        ends = set()
        for pin, members in members_by_pin.items():
            for entries in (members, pin.whole.entries_below(self._entries)):
                ends.update(_latest_first(entries)[:1])
        return ends

    def covered(self) -> set[Entry]:
        """The members that are protected now."""
        members_by_pin = {pin: self.members(pin) for pin in self.pins}
        covered = self._core_of(members_by_pin)
        counted = needed_by(covered)
        blocks = sum(entry.blocks for entry in counted)
        members = {entry for of_one_pin in members_by_pin.values() for entry in of_one_pin}
        notes = {entry for entry in self.labelled if is_note(entry)}
        for entry in (*_latest_first(notes), *_latest_first(members)):
            more = needed_by([entry], beside=counted)
            more_blocks = sum(each.blocks for each in more)
            if not more_blocks or entry in notes or blocks + more_blocks <= self.share_blocks:
                covered.add(entry)
                counted |= more
                blocks += more_blocks
        return covered

    def protected(self) -> set[Entry]:
        """All that the pinned conversations need: their paths, the states on those, and adapters' notes on them."""
        # A hybrid model's rows with no state after them can never hit, so they are not worth their room.
        return links_to(entry for entry in needed_by(self.covered()) if not entry.flags & PARTIAL)


def _latest_first(entries: Iterable[Entry]) -> list[Entry]:
    """Only the links. A park stamps its whole path, so of those with one stamp the deepest comes first."""
    return sorted(filter(is_link, entries), key=lambda entry: (-entry.parked_at, -entry.position))


def needed_by(ends: Iterable[Entry], *, beside: Container[Entry] = ()) -> set[Entry]:
    """The paths to these ends with their states and sides, up to where they meet the entries `beside`."""
    needed: set[Entry] = set()
    for end in ends:
        for link in end.lineage():
            if link in needed or link in beside:
                break
            needed.add(link)
            needed.update(attachments_of(link))
    return needed
