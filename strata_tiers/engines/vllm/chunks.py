"""Chunks under opaque keys, moved straight between an engine's own RAM and the slabs. Knows nothing of vLLM."""

from __future__ import annotations

import logging
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import xxhash

from ...blocks.disk_jobs import read_jobs
from ...blocks.entry import Entry, blocks_for, row_bytes_for
from ...blocks.manager import BlockManager
from ...config import Config
from ...conversations.keys import OPAQUE, Space, derive
from ...errors import StorageError
from ...identity import Identity
from ...transfer.jobs import Job, explain, shows_damage
from ...transfer.machine import Machine

log = logging.getLogger("strata_tiers")

_GROUP_BYTES = 4  # A key ends with the number of its group of layers. Each group is a chain of its own.
_MOST_PADDING = 0.25
_NO_DEADLINE_S = 1e6

Positions = Mapping[bytes, int]  # The token at which each of a request's chunks ends.


class Transfer(NamedTuple):
    keys: Sequence[bytes]
    addresses: Sequence[int]
    positions: Positions


def _chains(positions: Positions) -> list[list[bytes]]:
    chains: dict[bytes, list[bytes]] = {}
    for key in sorted(positions, key=positions.__getitem__):
        chains.setdefault(key[-_GROUP_BYTES:], []).append(key)
    return list(chains.values())


class Chunks:
    def __init__(self, config: Config, identity: Identity, chunk_bytes: int, machine: Machine) -> None:
        self.manager, self._chunk_bytes = BlockManager(config, machine), chunk_bytes
        self._forest, self._block_bytes = self.manager.forest, self.manager.block_bytes
        self._space = Space(identity, config.identity_text, {"opaque": chunk_bytes}, self._block_bytes)
        self._root_key = self._space.root_key(b"")
        self._blocks = blocks_for(chunk_bytes, self._block_bytes)
        if (used := chunk_bytes / (self._blocks * self._block_bytes)) < 1 - _MOST_PADDING:
            log.warning(
                "vLLM's chunks of %d bytes fill %.0f%% of this directory's blocks of %d: multiply blocks_per_chunk "
                "in kv_connector_extra_config by %d, or use a new directory",
                chunk_bytes, 100 * used, self._block_bytes, max(2, self._block_bytes // chunk_bytes),
            )  # fmt: skip

    def _key(self, key: bytes) -> bytes:
        return derive(OPAQUE, self._root_key, key)

    def find(self, key: bytes) -> Entry | None:
        """Takes no lock, so a scheduler may call it."""
        return self._forest.entries.get(self._key(key))

    def refresh(self) -> None:
        with self.manager.ledger.lookup():
            pass

    def _addresses(self, start: int) -> list[int]:
        return list(range(start, start + self._chunk_bytes, self._block_bytes))

    def store(self, transfers: Sequence[Transfer]) -> bool:
        """Returns once the engine may reuse its memory. The writer then syncs and commits what it has written."""
        manager, added = self.manager, []
        with manager.ledger.lookup():
            stamp = manager.ledger.now()
            if not (root := self._forest.entries.get(self._root_key)):
                self._forest.add(root := self._space.new_root(b""), None)
            for transfer in transfers:
                added += self._publish(transfer, root, stamp)
        try:
            ends = [entry for entry in added if not entry.children]
            manager.wait(ends, until=lambda: not any(entry.borrowed for entry in added))
        except StorageError:
            return False  # The writer has logged it.
        finally:
            with manager.lock:
                for entry in added:
                    if entry.borrowed:
                        self._forest.remove(entry, lost=True)
        return True

    def settle(self) -> None:
        """Return once all that was stored is durable, or has failed."""
        with self.manager.lock:
            ends = [entry for entry in self._forest.unsaved if not entry.children]
        with suppress(StorageError):  # The writer has logged it.
            self.manager.wait(ends)

    def _publish(self, transfer: Transfer, root: Entry, stamp: int) -> list[Entry]:
        """Hang each chunk on the nearest earlier one of its request, so that eviction takes a tail before its head."""
        sources, added = dict(zip(transfer.keys, transfer.addresses, strict=True)), []
        positions = {key: index for index, key in enumerate(transfer.keys)} | dict(transfer.positions)
        longest = self._longest_chain(root, len(self._forest.entries) + len(sources))
        for chain in _chains(positions):
            if not (own := [index for index, key in enumerate(chain) if key in sources]):
                continue
            parent = next(filter(None, map(self.find, reversed(chain[: own[0]]))), root)
            depth = sum(1 for _ in parent.lineage())
            for key in chain[own[0] : own[-1] + 1]:
                if (entry := self._forest.entries.get(stored_key := self._key(key))) is None and key in sources:
                    if depth > longest:
                        break
                    entry = Entry(self._chunk_bytes, self._block_bytes)
                    entry.key, entry.kind, entry.position = stored_key, OPAQUE, positions[key]
                    entry.ram, entry.borrowed, entry.used_at = self._addresses(sources[key]), True, stamp
                    self._forest.add(entry, parent)
                    added.append(entry)
                parent, depth = entry or parent, depth + bool(entry)
            self._forest.mark_parked(parent, stamp)
        return added

    def _longest_chain(self, root: Entry, wanted: int) -> int:
        """How many chunks of one prefix the quota can hold, up to `wanted`."""
        row_bytes = row_bytes_for(self._blocks, 0)

        def is_too_long(chunks: int) -> bool:
            return not self.manager.could_fit(chunks * self._blocks, (chunks + 1) * row_bytes + root.row_bytes)

        return bisect_left(range(1, wanted + 1), True, key=is_too_long)

    def load(self, transfer: Transfer) -> list[bytes]:
        """Returns the keys that arrived intact."""
        manager, store = self.manager, self.manager.store
        jobs: list[Job] = []
        reading: list[tuple[bytes, Entry]] = []
        with manager.ledger.request(), manager.lease() as lease:
            with manager.ledger.lookup():
                for key, address in zip(transfer.keys, transfer.addresses, strict=True):
                    if store and (entry := self.find(key)) and entry.record:
                        try:
                            jobs += read_jobs(store.slabs, entry.record, self._addresses(address))
                            reading.append((key, entry))
                        except FileNotFoundError as error:
                            manager.ledger.drop_damaged(entry.record, str(error))
                        except OSError as error:
                            manager.ledger.refuse("disk", "unreadable", f"cannot open a slab: {error}")
                lease.move_to(entry for _, entry in reading)
            # A read cannot be given up: it would land later, in memory that the engine has put to other use.
            statuses = manager.copier.submit(jobs).finish(_NO_DEADLINE_S).statuses
            intact = []
            for index, (key, entry) in enumerate(reading):
                own = statuses[index * self._blocks : (index + 1) * self._blocks]
                if fault := next(filter(shows_damage, own), 0):
                    manager.ledger.drop_damaged(entry.record, explain(fault))
                elif fault := next(filter(None, own), 0):
                    manager.ledger.refuse("disk", "unreadable", f"cannot read a block: {explain(fault)}")
                else:
                    intact.append(key)
        manager.ledger.counts["disk_hits"] += len(intact) * self._blocks
        return intact

    def touch(self, positions: Positions) -> None:
        """A request has ended. Its chunks were used, even if the engine had them itself."""
        if not (chains := _chains(positions)):
            return
        with self.manager.lock:
            stamp = self.manager.ledger.now()
            cohort = self._forest.policy.visit(lambda: list(map(xxhash.xxh3_64_intdigest, chains[0])), stamp)
            for chain in chains:
                if last := next(filter(None, map(self.find, reversed(chain))), None):
                    self._forest.touch(last, stamp, cohort)
