"""Who has which block of the RAM arena. Every method needs the manager's lock.

A block is free, or its entry is pinned, or dirty, or clean. Clean means that it is also on disk and has no pin. Only
clean entries lose their RAM for lack of room here, the least recently used first.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Iterable

from ..tiers.ram import RamArena
from .entry import DIRTY, SAVED, Entry


class RamPool:
    def __init__(self, arena: RamArena, *, ring_blocks: int, retains: bool) -> None:
        """Live sequences never get the last `ring_blocks`, so that transfers can always go on.

        A pool that `retains` nothing is all ring: an entry gives its blocks back as soon as it is on disk.
        """
        self.arena = arena
        self.ring_blocks = ring_blocks
        self.retains = retains
        self.blocks = arena.blocks
        self.block_bytes = arena.block_bytes
        # A stack: the blocks just used are used again, and untouched ones cost no memory.
        self.free = list(reversed(arena.addresses()))
        self.clean: OrderedDict[Entry, None] = OrderedDict()
        self.live: Counter[Entry] = Counter()  # The pins of live sequences, which outlast a call.
        self.clean_blocks = 0
        self.pinned_blocks = 0
        self.live_blocks = 0
        self.retired_blocks = 0
        self.evictions = 0

    @property
    def lasting_blocks(self) -> int:
        """How many blocks may be kept from transfers."""
        return self.blocks - self.ring_blocks - self.retired_blocks if self.retains else 0

    def allocate(self, entry: Entry, *, evict: bool = True) -> bool:
        """Give blocks and a pin to a new private entry, if there is room."""
        lacking = entry.blocks - len(self.free)
        evictable = self.clean_blocks if evict else 0
        if lacking > evictable:
            return False
        while lacking > 0:
            victim = next(iter(self.clean))
            self.evictions += victim.blocks
            lacking -= victim.blocks
            self._release(victim)
        top_of_stack = slice(None, -entry.blocks - 1, -1)  # The last `entry.blocks` items, last first.
        entry.ram = self.free[top_of_stack]
        del self.free[top_of_stack]
        entry.pins = 1
        self.pinned_blocks += entry.blocks
        return True

    def pin(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if entry in self.clean:
                del self.clean[entry]
                self.clean_blocks -= entry.blocks
            if not entry.pins and not entry.borrowed:
                self.pinned_blocks += entry.blocks
            entry.pins += 1

    def unpin(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            entry.pins -= 1
            if not entry.pins and not entry.borrowed:
                self.pinned_blocks -= entry.blocks
            self.settle(entry)

    def pin_live(self, entry: Entry) -> bool:
        """Pin a resident entry for a live sequence, if that leaves the ring."""
        if entry not in self.live:
            if self.live_blocks + entry.blocks > self.lasting_blocks:
                return False
            self.live_blocks += entry.blocks
        self.live[entry] += 1
        self.pin([entry])
        return True

    def unpin_live(self, entry: Entry) -> None:
        self.live[entry] -= 1
        if not self.live[entry]:
            self.live_blocks -= entry.blocks
            del self.live[entry]
        self.unpin([entry])

    def adopt(self, entry: Entry, copy: Entry) -> None:
        """Move the pin from a private copy to its cached twin, and the blocks too if the twin has none."""
        if entry.ram is None:
            entry.ram = copy.ram
            copy.ram = None
        self.pin([entry])
        self.unpin([copy])

    def give_back(self, entry: Entry) -> None:
        """End the loan of a borrowed entry, and with it the flusher's pin."""
        entry.pins -= 1
        self._release(entry)

    def retire(self, copy: Entry) -> None:
        """Give up the blocks of a private entry for good: a read that never returned may yet fill them."""
        self.retired_blocks += copy.blocks
        copy.ram = None
        self.arena.never_free()
        self.unpin([copy])

    def settle(self, entry: Entry) -> None:
        """After an entry's pins, leases or state have changed: free its RAM, or count it as clean, if that is due."""
        if entry.ram is None or entry.pins or entry.state is DIRTY:
            return
        can_be_read = entry.state is SAVED or entry.leases
        is_only_passing = entry.borrowed or (entry.record and not self.retains)
        if not can_be_read or is_only_passing:
            self._release(entry)
        elif entry.record and entry not in self.clean and entry.blocks:
            self.clean[entry] = None
            self.clean_blocks += entry.blocks

    def _release(self, entry: Entry) -> None:
        if entry in self.clean:
            del self.clean[entry]
            self.clean_blocks -= entry.blocks
        if entry.ram and not entry.borrowed:
            self.free += entry.ram[::-1]
        entry.ram = None
        entry.borrowed = False
