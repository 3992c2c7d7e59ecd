"""`pin` and `unpin`: describe a conversation so that it is recognised as it grows, and keep pins within their share.

blocks/user_pins.py says what a pin covers.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from ..blocks.descriptions import title_digest
from ..blocks.entry import Entry
from ..blocks.tree import PrefixTree
from ..blocks.user_pins import Prefix, UserPin
from ..config.sizes import format_size
from ..conversations.prompt import TOKEN_BYTES
from ..errors import UsageError
from ..tiers.quota import Quota
from .branches import root_of, title_of
from .directory import DirectoryPlace
from .inventory import ListedConversation, Sharers, conversations, find_all

PINNED_SHARE = 0.5  # Of the quota. The rest is left for pinned conversations to grow, and for all the others.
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
    return _change_pins(place, ids, is_pinning=True)


def unpin(place: DirectoryPlace, ids: Sequence[str]) -> PinsReport:
    return _change_pins(place, ids, is_pinning=False)


def _change_pins(place: DirectoryPlace, ids: Sequence[str], *, is_pinning: bool) -> PinsReport:
    with closing(place.open_manager()) as manager:
        # Listing is slow in a large directory, so it comes before the lock for which engines would have to wait.
        listed = manager.survey(conversations)
        named = find_all(listed, ids)
        new_pins = [_pin_for(each, listed) for each in named if not each.pinned] if is_pinning else []
        reports = []

        def change(tree: PrefixTree, quota: Quota) -> list[UserPin]:
            user_pins = tree.user_pins
            pins = user_pins.in_use()
            if is_pinning:
                if not all(map(user_pins.members, new_pins)):
                    raise UsageError("an engine has changed that conversation meanwhile: see `ls`, and try again")
                pins += [each for each in new_pins if each not in pins]
            else:
                ends = {end for each in named for end in each.ends}
                pins = [each for each in pins if ends.isdisjoint(user_pins.members(each))]
            user_pins.replace(pins)
            pinned_bytes = sum(entry.blocks for entry in user_pins.protected()) * quota.block_bytes
            reports.append(PinsReport([each.id for each in named], pinned_bytes, int(quota.total_bytes * PINNED_SHARE)))
            if new_pins:
                _require_room(reports[0], len(pins))
            return pins

        manager.change_user_pins(change)
    return reports[0]


def _require_room(report: PinsReport, pins: int) -> None:
    if report.pinned_bytes > report.most_pinned_bytes:
        raise UsageError(
            f"pinned conversations would take {format_size(report.pinned_bytes)}, and may take {PINNED_SHARE:.0%} of "
            f"the quota, which is {format_size(report.most_pinned_bytes)}: unpin another, raise the quota (`disk`) to "
            f"{format_size(report.pinned_bytes / PINNED_SHARE)}, or keep this one in a file with `export`"
        )
    if pins > MOST_PINS:
        raise UsageError(f"a directory may have {MOST_PINS} pins: unpin another, or keep this one with `export`")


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
    link = end
    while (
        link.parent and link.parent.parent and link.parent.position >= tokens and link.parent.position < link.position
    ):
        link = link.parent
    assert link.parent
    return Prefix.within(link, max(0, tokens - link.parent.position) * TOKEN_BYTES)
