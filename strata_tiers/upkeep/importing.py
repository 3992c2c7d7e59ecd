"""`import`: adds an export's entries to a directory, by the same insertion as a park.

A bad file must change nothing. So a file is read twice, first only to check it. A pipe can be read once. It is stored
as it comes and taken back after a fault, unless storing it would evict something: then it goes to a temporary file.
"""

from __future__ import annotations

import ctypes
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from ..blocks.descriptions import Sibling, unpack_siblings
from ..blocks.entry import SAVED, Entry, blocks_for
from ..blocks.insertion import Insertion
from ..blocks.keys import CHUNK, ROOT, model_of
from ..blocks.manager import BlockManager
from ..blocks.moves import Tally
from ..blocks.walking import deepest_of, is_note
from ..config import Config
from ..config.sizes import format_size
from ..config.text import printable
from ..errors import ConfigError, StorageError
from ..tiers.directory import CATALOG, own_files
from ..tiers.record import PLACE, ROW_OVERHEAD_BYTES, Record
from ..transfer.machine import Machine
from .directory import DirectoryPlace
from .export_file import ExportReader, FileEntry
from .identities import differing_facts, in_words
from .inventory import identity_of
from .place import OnBytes
from .pruning import DropKeys
from .recutting import Recutter

_RAM_BYTES = 64 << 20  # One part of it is filled while the other is written and synced.

# Is given the name of a step and its bytes. Its context gives the function to tell of progress in that step.
ProgressBars = Callable[[str, int], AbstractContextManager[OnBytes]]


@dataclass(frozen=True)
class Imported:
    written_bytes: int
    present_bytes: int  # What the directory had already.
    evicted_bytes: int
    warnings: list[str]


def import_file(path: Path, file: IO[bytes], name: str, bars: ProgressBars) -> Imported:
    """A directory that does not exist yet is made, with the file's block size."""
    reader = ExportReader(file, name)
    added: list[bytes] = []
    with ExitStack() as on_failure:
        if (path / CATALOG).exists():
            on_failure.callback(_take_back, path, added)
        elif not own_files(path, "strata-*"):
            on_failure.callback(
                _remove_new_directory, path, [each for each in (path, *path.parents) if not each.exists()]
            )
        config = Config(path, block=reader.block_bytes, ram=_RAM_BYTES, disk_io="direct", warm=False)
        largest_bytes = max((record.size for record in reader.records), default=1)
        with closing(BlockManager(config, Machine(), partial(blocks_for, largest_bytes))) as manager:
            imported = _Import(manager, reader, path, added).run(file.seekable(), bars)
        on_failure.pop_all()
    return imported


def _take_back(path: Path, added: Sequence[bytes]) -> None:
    if added:
        DirectoryPlace(path).apply(DropKeys(added))


def _remove_new_directory(path: Path, new_folders: Sequence[Path]) -> None:
    if own_files(path, "strata-*.alive"):  # An engine has started on it meanwhile.
        return
    for file in own_files(path, "strata-*"):
        file.unlink()
    for folder in new_folders:
        with suppress(OSError):  # It could not be made in the first place, and that error is on its way.
            folder.rmdir()


class _Import:
    def __init__(self, manager: BlockManager, reader: ExportReader, path: Path, added: list[bytes]) -> None:
        """The key of each entry that is new to the directory is appended to `added`."""
        self._manager = manager
        self._reader = reader
        self._path = path
        self._added = added
        self._roots_here = manager.upkeep.survey(lambda tree: list(tree.roots))
        self._new_roots: dict[bytes, Sibling] = {}
        self._recutter: Recutter | None = None
        if reader.block_bytes != manager.block_bytes:
            with_chunks = {record.parent for record in reader.records if record.kind == CHUNK}
            roots = [record for record in reader.records if record.kind == ROOT and record.key in with_chunks]
            self._new_roots = {root.key: self._sibling_of(root) for root in roots}
            self._recutter = Recutter(reader.records, manager.block_bytes, self._new_roots)
        self._titles: dict[Entry, bytes] = {}
        self._placed: set[Entry] = set()

    def _sibling_of(self, root: Record) -> Sibling:
        """What a root is called with this directory's block size. It may say so itself, or a root here may name it."""
        siblings = unpack_siblings(root.description)
        for sibling in siblings:
            if sibling.block_bytes == self._manager.block_bytes:
                return sibling
        for here in self._roots_here:
            if siblings and unpack_siblings(here.description) == siblings:
                return Sibling(self._manager.block_bytes, here.media_hashes, here.key)
        if siblings:
            remedy = "have the model store one conversation here first, with the same API key or salt"
        else:  # An earlier release wrote this root.
            remedy = "have the model store one more turn in the directory that it came from, and export it again"
        raise ConfigError(
            f"{self._reader.name} has blocks of {format_size(self._reader.block_bytes)}, and cannot be cut to the "
            f"{format_size(self._manager.block_bytes)} of {self._path} yet: {remedy}, or import it into a new directory"
        )

    def run(self, is_seekable: bool, bars: ProgressBars) -> Imported:
        manager = self._manager
        reader = self._reader
        must_evict = self._require_room()
        tally = Tally()
        with ExitStack() as stack:
            if is_seekable or must_evict:
                spool = None if is_seekable else stack.enter_context(tempfile.TemporaryFile(dir=self._path.parent))
                with bars("checking", reader.payload_bytes) as progress:
                    reader.verify(progress, spool)
            entries: Iterable[FileEntry] = reader.entries(stack.enter_context(bars("importing", reader.payload_bytes)))
            if self._recutter:
                entries = self._recutter.recut(entries)
            insertion = stack.enter_context(manager.insert(tally))
            for entry in entries:
                with manager.gate:  # It holds back Ctrl-C, so it is entered for one entry at a time.
                    self._insert(insertion, entry)
            self._finish()
        written_bytes = tally["written_bytes"]
        present_bytes = sum(entry.size for entry in self._placed) - written_bytes
        evicted_bytes = manager.stats().disk.evictions * manager.block_bytes
        return Imported(written_bytes, present_bytes, evicted_bytes, self._warnings())

    def _require_room(self) -> bool:
        """Raises unless all of the file can be in the directory at once. Returns whether something has to go for it."""
        manager = self._manager
        records = self._reader.records
        if self._recutter:
            blocks = self._recutter.most_blocks()
        else:
            blocks = sum(blocks_for(record.size, manager.block_bytes) for record in records)
        text_bytes = sum(len(each.token_ids) + len(each.media_hashes) + len(each.description) for each in records)
        # What the entries take in the catalog. After cutting anew, there is at most an entry for each block.
        entries = blocks + len(self._new_roots) if self._recutter else len(records)
        row_bytes = entries * ROW_OVERHEAD_BYTES + blocks * PLACE.size + text_bytes
        if not manager.could_fit(blocks, row_bytes, lambda get: filter(None, (get(each.key) for each in records))):
            quota = format_size(manager.stats().disk.capacity_bytes)
            if manager.upkeep.survey(lambda tree: tree.user_pins.pins):
                quota += ", less what is pinned"
            raise StorageError(
                f"{self._reader.name} needs {format_size(blocks * manager.block_bytes)} and room in the catalog, which "
                f"is over the quota of {self._path} ({quota}): raise `disk` in the engine's config and start it once, "
                "or export fewer conversations"
            )
        return not manager.upkeep.survey(
            lambda tree: manager.could_fit(blocks + tree.blocks, row_bytes + tree.row_bytes)
        )

    def _insert(self, insertion: Insertion, incoming: FileEntry) -> None:
        record = incoming.record
        manager = self._manager
        if record.kind == ROOT:
            self._insert_root(insertion, record)
            return
        # The order of parks says which branch is a conversation's latest, so their times are kept.
        now = time.time_ns()
        insertion.stamp = min(record.parked_at, now)

        def place(entry: Entry) -> Entry | None:
            parent = manager.get(record.parent)
            cached = insertion.add(entry, parent) if parent else None
            if cached is entry:
                entry.used_at = now  # Otherwise it might be the next to be evicted.
                self._added.append(entry.key)
            if cached:
                self._placed.add(cached)
                if record.description:
                    self._titles[cached] = record.description
            return cached

        with insertion.blank_entry(record.size) as entry:
            if entry:
                _fill(entry, incoming)
            if not entry or not insertion.place([entry], place):
                raise StorageError(f"cannot store in {self._path}: {self._why_not()}")

    def _why_not(self) -> str:
        return (
            "; ".join(self._manager.accounts.recent_refusals()) or "another process has removed a part of it meanwhile"
        )

    def _insert_root(self, insertion: Insertion, record: Record) -> None:
        root = Entry.from_record(record._replace(used_at=0, parked_at=0), self._manager.block_bytes)
        root.record = None
        root.ram = []
        if here := self._manager.get(root.key):
            root.description = here.description or root.description
        else:
            self._added.append(root.key)
        insertion.begin(root, deepest_of(self._placed))

    def _finish(self) -> None:
        """Entries that were here already are changed only now that the whole file has proved sound."""
        with self._manager.transaction() as tree:
            for entry, title in self._titles.items():
                tree.describe(entry, entry.description or title)
            tree.touch(deepest_of(self._placed))
        self._manager.flush(list(self._placed))
        if any(entry.state is not SAVED for entry in map(_latest_form, self._placed)):
            raise StorageError(f"cannot store in {self._path}: {self._why_not()}")

    def _warnings(self) -> list[str]:
        """For each model whose conversations have come, unless that model has stored something here itself."""
        firsts = [entry for entry in self._placed if entry.parent and entry.parent.kind == ROOT]
        roots = {entry.parent for entry in firsts if entry.parent and not is_note(entry)}
        warnings = [_why_unused(root, self._roots_here) for root in roots]
        return sorted(set(filter(None, warnings)))


def _latest_form(entry: Entry) -> Entry:
    return entry.replacement() or entry


def _fill(entry: Entry, incoming: FileEntry) -> None:
    record, payload = incoming
    entry.take_fields_of(record)
    source = np.frombuffer(payload, np.uint8).ctypes.data
    for address, count in entry.slices(0, entry.size):
        ctypes.memmove(address, source, count)
        source += count


def _why_unused(root: Entry, roots_here: Sequence[Entry]) -> str:
    """Empty if there is a sign that something here can use what is under this root."""
    if any(here.key == root.key for here in roots_here):
        return ""
    model = f"{printable(model_of(root))} ({identity_of(root)})"
    if any(here.media_hashes == root.media_hashes for here in roots_here):
        return (
            f"These conversations of {model} have an API key or a salt that nothing else here has. They need that one."
        )
    warning = f"No model that has used this directory can use the conversations of {model}."
    namesakes: Mapping[str, Entry] = {
        identity_of(here): here for here in roots_here if model_of(here) == model_of(root)
    }
    differences = [differing_facts(root.description, here.description) for here in namesakes.values()]
    if closest := min(filter(None, differences), key=len, default=None):
        return f"{warning} The model of that name differs: {in_words(closest, 'in the file', 'here')}."
    return f"{warning} They hit once a model with the same weights, engine and settings runs here."
