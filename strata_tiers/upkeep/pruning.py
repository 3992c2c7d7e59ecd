"""The removals that take entries, whichever conversation those belong to: by key, by age and by size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..blocks.policy import WORTHLESS
from ..blocks.walking import deepest_of
from .inventory import roots_of
from .place import StoredTree

_NO_CLOCK = 0  # A policy is given the time, which plain LRU does not use.


@dataclass(frozen=True)
class DropKeys:
    """The entries that have these keys, with all that was built on them."""

    keys: Sequence[bytes] = ()

    def remove_from(self, stored: StoredTree) -> None:
        for entry in stored.tree.find(self.keys):
            stored.tree.remove(entry)


@dataclass
class Pruning:
    """Least recently used first. With a model or an identity only its entries may go, and with no bound all of them.

    Pinned conversations stay in any case.
    """

    most_bytes: int | None = None
    used_before_ns: int | None = None
    model: str | None = None
    identity: str | None = None
    spared_pins: bool = field(default=False, init=False)  # Afterwards: whether more would have gone without pins.

    def remove_from(self, stored: StoredTree) -> None:
        tree = stored.tree
        chosen = set(roots_of(tree, self.model, self.identity))
        other_roots = [root for root in tree.roots if root not in chosen]
        spared_leaves = [entry for root in other_roots for entry in root.subtree() if not entry.children]
        with tree.shielding(spared_leaves):
            with tree.shielding(deepest_of(tree.user_pins.protected())):
                self._evict(stored)
            self.spared_pins = bool(tree.policy.victim(_NO_CLOCK)) and not self._is_within_bounds(stored)

    def _evict(self, stored: StoredTree) -> None:
        tree = stored.tree
        while True:
            tree.evict_until(lambda: self._is_within_bounds(stored), _NO_CLOCK)
            # The policy offers worthless leaves first, whatever their age: a hybrid model's rows with no state
            # after them, for one. A young one would end the eviction above while old entries wait behind it.
            # Nothing can use it, so it goes even though the tree is within its bounds.
            victim = tree.policy.victim(_NO_CLOCK)
            if not victim or not victim.rank or victim.rank[0] != WORTHLESS:
                break
            tree.remove(victim)

    def _is_within_bounds(self, stored: StoredTree) -> bool:
        if self.most_bytes is None and self.used_before_ns is None:
            return False
        if self.most_bytes is not None and not stored.fits_in(self.most_bytes):
            return False
        if self.used_before_ns is None:
            return True
        oldest = stored.tree.policy.victim(_NO_CLOCK)
        return oldest is None or oldest.used_at >= self.used_before_ns
