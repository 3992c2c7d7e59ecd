"""Says in words how two identities of a model differ, as after an upgrade of the engine or a change of a flag."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..blocks.descriptions import unpack_facts
from ..blocks.entry import Entry
from ..blocks.keys import Space, model_of
from ..blocks.tree import PrefixTree
from ..blocks.walking import is_note
from ..config.text import printable
from .inventory import identity_of

_MOST_NAMED = 4
_UNSET = "unset"
_LAYOUT = "layout"  # It follows from the other facts, which are the better thing to show.
_PART_OF_LAYOUT = "rows"
# These are digests, whose values tell a reader nothing.
_MEANINGS = {
    "weights": "the weights differ",
    "others": "the adapters or the projector differ",
    "probe": "the engine computes other bits, as it does with another build, card or flag",
    _LAYOUT: "the KV has another layout",
}


@dataclass(frozen=True)
class Difference:
    name: str
    one: str
    other: str

    @property
    def is_readable(self) -> bool:
        """A long value is stored as a digest, which tells a reader nothing."""
        return not (self.one.startswith("#") or self.other.startswith("#"))


def differing_facts(one: bytes, other: bytes) -> list[Difference]:
    """Of two roots' descriptions. The most telling come first."""
    ones, others = unpack_facts(one), unpack_facts(other)
    if not ones or not others:  # The first release stored no facts.
        return []
    differences = [
        Difference(name, ones.get(name, _UNSET), others.get(name, _UNSET))
        for name in sorted(ones | others)
        if ones.get(name) != others.get(name) and name != _PART_OF_LAYOUT
    ]
    return sorted(differences, key=lambda each: (each.name == _LAYOUT, not each.is_readable))


def in_words(differences: Sequence[Difference], where_one: str, where_other: str) -> str:
    phrases = []
    for each in differences[:_MOST_NAMED]:
        if each.name in _MEANINGS:
            phrases.append(_MEANINGS[each.name])
        elif each.is_readable:
            phrases.append(f"{each.name} is {each.one or _UNSET} {where_one} and {each.other or _UNSET} {where_other}")
        else:
            phrases.append(f"{each.name} differs")
    if len(differences) > _MOST_NAMED:
        phrases.append(f"{len(differences) - _MOST_NAMED} more settings differ")
    return printable("; ".join(phrases))


@dataclass(frozen=True)
class OtherIdentity:
    """Conversations that a model has stored under an identity that it no longer has."""

    id: str
    bytes: int
    differences: Sequence[Difference]  # Each with the stored value first. Empty if that identity has no facts.


def other_identities(
    tree: PrefixTree, current: Space, in_use: Collection[bytes], *, has_layout: bool
) -> list[OtherIdentity]:
    """Those with the model's name, the largest first. `in_use` has the digests of its current spaces.

    Without `has_layout`, the model's rows are under spaces that are not known yet. Their facts add to the current ones.
    """
    own_root = current.new_root(b"")
    own_facts = unpack_facts(own_root.description)
    sizes = Counter[str]()
    differences: dict[str, list[Difference]] = {}
    for root in tree.roots:
        if root.media_hashes in in_use or not _has_conversations(root) or model_of(root) != model_of(own_root):
            continue
        found = differing_facts(root.description, own_root.description)
        if not has_layout:
            found = [each for each in found if each.name in own_facts and each.name != _LAYOUT]
        if found or has_layout:
            sizes[identity_of(root)] += sum(entry.size for entry in root.subtree())
            differences[identity_of(root)] = found
    return [OtherIdentity(id, size, differences[id]) for id, size in sizes.most_common()]


def _has_conversations(root: Entry) -> bool:
    """False for a root under which an adapter keeps only its notes."""
    return not all(map(is_note, root.children))
