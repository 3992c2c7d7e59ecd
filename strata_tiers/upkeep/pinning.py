"""`pin` and `unpin`: describe a conversation so that it is recognised as it grows, and keep pins within their share.

blocks/user_pins.py says what a pin covers.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from ..blocks.descriptions import title_digest
from ..blocks.entry import Entry
from ..blocks.manager import BlockManager
from ..blocks.tree import PrefixTree
from ..blocks.user_pins import PINNED_SHARE, Prefix, UserPin, needed_by
from ..blocks.walking import root_of
from ..config.sizes import format_size
from ..conversations.prompt import TOKEN_BYTES
from ..errors import UsageError
from .branches import title_of
from .directory import DirectoryPlace
from .inventory import ListedConversation, Sharers, conversations, find_all

MOST_PINS = 64  # Each eviction looks at every pin.
# Two chats can have one title, such as "Sum this up". Their first tokens tell most of those apart.
_BEGINNING_TOKENS = 32


@dataclass(frozen=True)
class PinsReport:
    ids: list[str]  # Of the conversations that were named.
    pinned_bytes: int  # What all the directory's pins hold now.
    most_pinned_bytes: int


def pin(place: DirectoryPlace, ids: Sequence[str]) -> PinsReport:
    """Pins all of these conversations, or raises and pins none."""
    with closing(place.open_manager()) as manager:
        # Listing is slow in a large directory, so it comes before the lock for which engines would have to wait.
        listed = manager.upkeep.survey(conversations)
        named = find_all(listed, ids)
        new_pins = [_pin_for(each, listed) for each in named]

        def with_new_pins(tree: PrefixTree) -> list[UserPin]:
            """It tries them out on the tree. After an error nothing is committed, and that tree is not used again."""
            user_pins = tree.user_pins
            ends = {end for each in named for end in each.ends}
            # If one of these conversations has a pin already, the new pin replaces it.
            kept = [each for each in user_pins.in_use() if ends.isdisjoint(each.whole.entries_below(tree.entries))]
            user_pins.replace([*kept, *new_pins])
            if not all(map(user_pins.members, new_pins)):
                raise UsageError("an engine has changed that conversation meanwhile: see `ls`, and try again")
            if not all(each.pinned for each in named):
                needed_blocks = sum(entry.blocks for entry in needed_by(user_pins.core() | ends))
                _require_room(needed_blocks * manager.block_bytes, user_pins.share_blocks * manager.block_bytes)
            if len(user_pins.pins) > MOST_PINS:
                raise UsageError(
                    f"a directory may have {MOST_PINS} pins: unpin another, or keep this one with `export`"
                )
            return [*kept, *new_pins]

        manager.upkeep.change_user_pins(with_new_pins)
        return _report(manager, named)


def unpin(place: DirectoryPlace, ids: Sequence[str]) -> PinsReport:
    with closing(place.open_manager()) as manager:
        named = find_all(manager.upkeep.survey(conversations), ids)
        ends = {end for each in named for end in each.ends}

        def other_pins(tree: PrefixTree) -> list[UserPin]:
            return [each for each in tree.user_pins.in_use() if ends.isdisjoint(tree.user_pins.members(each))]

        manager.upkeep.change_user_pins(other_pins)
        return _report(manager, named)


def _report(manager: BlockManager, named: Sequence[ListedConversation]) -> PinsReport:
    user_pins = manager.upkeep.survey(lambda tree: tree.user_pins)
    pinned_bytes = sum(entry.blocks for entry in user_pins.protected()) * manager.block_bytes
    return PinsReport([each.id for each in named], pinned_bytes, user_pins.share_blocks * manager.block_bytes)


def _require_room(needed_bytes: int, share_bytes: int) -> None:
    if needed_bytes > share_bytes:
        raise UsageError(
            f"pinned conversations would take {format_size(needed_bytes)}, and may take {PINNED_SHARE:.0%} of the "
            f"quota, which is {format_size(share_bytes)}: unpin another, raise the quota (`disk`) to "
            f"{format_size(needed_bytes / PINNED_SHARE)}, or keep this one in a file with `export`"
        )


def _pin_for(conversation: ListedConversation, listed: Sequence[ListedConversation]) -> UserPin:
    end = conversation.ends[0]
    title = title_digest(title_of(end))
    others = [other for other in listed if other is not conversation]
    if title:
        others = [other for other in others if title_digest(title_of(other.ends[0])) == title]
    # The beginning has to tell this conversation from the others, and end before any reply that a client may rewrite.
    # Without a title, half of it is a guess at that.
    own_from = Sharers(others).of(conversation.id, [end]).tokens + 1
    guess = min(end.position // 2, _BEGINNING_TOKENS) if title else end.position // 2
    beginning: Prefix | None = _prefix_of(end, max(own_from, guess))
    if title and not end.token_ids:  # A whole slot file. The next turn's is another value, with only the title alike.
        beginning = None
    return UserPin(root_of(end).key.hex(), conversation.session, title.hex(), beginning, _prefix_of(end, end.position))


def _prefix_of(end: Entry, tokens: int) -> Prefix:
    """The first `tokens` of the path to `end`, or all of it if it has fewer."""
    link = end
    # The pieces of a whole file all have its position, and other files may share them. Only its end is its own.
    while link.parent and link.parent.parent and tokens <= link.parent.position < link.position:
        link = link.parent
    assert link.parent
    return Prefix.within(link, max(0, tokens - link.parent.position) * TOKEN_BYTES)
