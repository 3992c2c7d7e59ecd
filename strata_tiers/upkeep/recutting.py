"""Turns an export's entries into those that an engine would have stored with another size of block.

The size of a block decides how many tokens a chunk has, and how long the pieces of a state or a blob are. Every key
follows from those. Here chunks of 4 tokens become chunks of 6, and S is a state after 5 tokens:

    abcd -- efgh -- ij          abcdef -- ghij
             |                    |
             S                    S

Optional parts are left out, because a root does not give their row sizes. A restore reports them as missing, and the
engine computes them again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import xxhash

from ..blocks.descriptions import RowSize, Sibling, unpack_row_sizes
from ..blocks.entry import PARTIAL, blocks_for
from ..blocks.keys import CHUNK, OPAQUE, ROOT, STATE, chunk_key, piece_key, state_key
from ..conversations.geometry import tokens_per_chunk
from ..conversations.index import start_of
from ..conversations.prompt import TOKEN_BYTES, media_before
from ..tiers.record import Record
from .export_file import Buffer, FileEntry


@dataclass(frozen=True)
class _Rows:
    """How far one path has been cut, and the old chunks that have rows past that point."""

    row_sizes: Sequence[RowSize]
    chunk_tokens: int  # Of a new chunk.
    parent: bytes  # The key of the last new chunk, or of the root.
    start: int = 0  # Where the next new chunk begins.
    old_chunks: tuple[FileEntry, ...] = ()

    def chunk_up_to(self, end: int) -> FileEntry:
        """A chunk has all its rows of one part, and then all of the next."""
        token_ids = b""
        media_hashes = b""
        rows_by_part: list[list[Buffer]] = [[] for _ in self.row_sizes]
        for record, payload in self.old_chunks:
            old_start = start_of(record)
            first = max(self.start - old_start, 0)
            last = max(min(end, record.position) - old_start, first)
            token_ids += record.token_ids[first * TOKEN_BYTES : last * TOKEN_BYTES]
            media_hashes += record.media_hashes
            offset = 0
            for part, rows in zip(self.row_sizes, rows_by_part, strict=True):
                rows.append(memoryview(payload)[offset + part.size(first) : offset + part.size(last)])
                offset += part.size(record.position - old_start)
        media_hashes = media_before(media_hashes, end).removeprefix(media_before(media_hashes, self.start))
        content = b"".join(piece for rows in rows_by_part for piece in rows)
        digest = xxhash.xxh3_128_digest(content)
        new = self.old_chunks[-1].record._replace(
            key=chunk_key(self.parent, token_ids, media_hashes, digest),
            parent=self.parent,
            position=end,
            token_ids=token_ids,
            media_hashes=media_hashes,
            digest=digest,
            size=len(content),
            description=b"",
        )
        return FileEntry(new, content)


@dataclass(frozen=True)
class _Chain:
    """How far a state or a blob has been cut, and its bytes past that point."""

    parent: bytes  # The key of the entry on which the next new piece hangs.
    previous: bytes  # The key from which that piece's own is derived. Only for a state's first is it not `parent`.
    pending: tuple[bytes, ...] = ()


class Recutter:
    def __init__(self, records: Sequence[Record], block_bytes: int, new_roots: Mapping[bytes, Sibling]) -> None:
        """`new_roots` has what each root of chunks becomes, by its old key. A root of values stays as it is."""
        self._records = records
        self._block_bytes = block_bytes
        self._new_roots = new_roots
        # By an old entry's key: where the chunks or pieces after it go on from.
        self._rows: dict[bytes, _Rows] = {}
        self._chains: dict[bytes, _Chain] = {}
        kinds = {record.key: record.kind for record in records}
        # These go on from their parent's bytes. A state's first piece and a side only hang on their chunk.
        self._successors = {each.key for each in records if kinds.get(each.parent) in (ROOT, each.kind)}
        self._successors_left = Counter(each.parent for each in records if each.key in self._successors)
        self._states_on: dict[bytes, list[Record]] = {}  # By an old chunk's key, the first pieces of its states.
        for record in records:
            if record.kind == STATE and kinds[record.parent] == CHUNK:
                self._states_on.setdefault(record.parent, []).append(record)
        self._state_starts: dict[bytes, _Chain] = {}  # By the key of such a piece.

    def most_blocks(self) -> int:
        """A bound on what the new entries take, from the records alone."""
        blocks = 0
        piece_bytes = 0
        rows_of: dict[bytes, _Rows] = {}
        for record in self._records:
            if record.key in self._new_roots:
                rows_of[record.key] = self._first_rows(record)
            elif record.kind == CHUNK:
                rows = rows_of[record.key] = rows_of[record.parent]
                whole_chunks = record.position // rows.chunk_tokens - start_of(record) // rows.chunk_tokens
                tail_tokens = record.position % rows.chunk_tokens if self._is_end(record) else 0
                blocks += whole_chunks * self._blocks_of(rows, rows.chunk_tokens) + self._blocks_of(rows, tail_tokens)
            elif record.kind in (STATE, OPAQUE) and record.flags & PARTIAL:
                piece_bytes += record.size
            elif record.kind in (STATE, OPAQUE):  # A keyed chunk, or the end of a chain, whose last block is part full.
                is_keyed_chunk = record.kind == OPAQUE and record.size
                blocks += blocks_for(record.size, self._block_bytes) + (0 if is_keyed_chunk else 1)
        return blocks + piece_bytes // self._block_bytes

    def _blocks_of(self, rows: _Rows, tokens: int) -> int:
        return blocks_for(sum(part.size(tokens) for part in rows.row_sizes), self._block_bytes)

    def _is_end(self, chunk: Record) -> bool:
        """In an export, only the end of a conversation or of a thread has a description."""
        return bool(chunk.description) or not self._successors_left[chunk.key]

    def _first_rows(self, root: Record) -> _Rows:
        row_sizes = unpack_row_sizes(root.description)
        return _Rows(row_sizes, tokens_per_chunk(row_sizes, self._block_bytes), self._new_roots[root.key].key)

    def recut(self, entries: Iterable[FileEntry]) -> Iterator[FileEntry]:
        """Parents come first. Branches that begin alike may give the same new entry several times."""
        for entry in entries:
            record = entry.record
            if record.key in self._new_roots:
                self._rows[record.key] = self._first_rows(record)
                root = self._new_roots[record.key]
                yield FileEntry(record._replace(key=root.key, media_hashes=root.space), b"")
            elif record.kind == ROOT:
                yield entry
            elif record.kind == CHUNK:
                yield from self._recut_chunk(entry)
            elif record.kind == STATE:
                yield from self._recut_piece(entry, self._state_starts.get(record.key) or self._chains[record.parent])
            elif record.kind == OPAQUE and (record.flags & PARTIAL or not record.size):
                yield from self._recut_piece(
                    entry, self._chains.get(record.parent) or _Chain(record.parent, record.parent)
                )
            elif record.kind == OPAQUE:  # An engine's keyed chunk is one entry with any size of block.
                yield entry
            self._release(record)

    def _release(self, record: Record) -> None:
        """Let go of the bytes that no entry still to come needs."""
        if record.key in self._successors:
            self._successors_left[record.parent] -= 1
        for key in (record.parent, record.key):
            if not self._successors_left[key]:
                self._rows.pop(key, None)
                self._chains.pop(key, None)

    def _recut_chunk(self, old: FileEntry) -> Iterator[FileEntry]:
        record = old.record
        rows = self._rows[record.parent]
        rows = replace(rows, old_chunks=(*rows.old_chunks, FileEntry(record, bytes(old.payload))))
        while (end := rows.start + rows.chunk_tokens) <= record.position:
            chunk = self._new_chunk(rows, end)
            yield chunk
            left = tuple(each for each in rows.old_chunks if each.record.position > end)
            rows = replace(rows, parent=chunk.record.key, start=end, old_chunks=left)
        if rows.start < record.position and self._is_end(record):
            yield self._new_chunk(rows, record.position)
        self._rows[record.key] = rows

    def _new_chunk(self, rows: _Rows, end: int) -> FileEntry:
        """It becomes the place of the states within it. A state's key follows from the rows up to that state."""
        new, content = rows.chunk_up_to(end)
        for old, _ in rows.old_chunks:
            for state in self._states_on.get(old.key, ()):
                if rows.start < state.position <= end:
                    self._state_starts[state.key] = _Chain(new.key, rows.chunk_up_to(state.position).record.key)
        last = rows.old_chunks[-1].record
        return FileEntry(new._replace(description=last.description if last.position == end else b""), content)

    def _recut_piece(self, old: FileEntry, chain: _Chain) -> Iterator[FileEntry]:
        """A state ends with a piece that is not PARTIAL. All of a blob's pieces are, and an empty end follows them."""
        record = old.record
        is_last = not record.flags & PARTIAL
        pending = (*chain.pending, bytes(old.payload))
        if not is_last and sum(map(len, pending)) <= self._block_bytes:
            self._chains[record.key] = replace(chain, pending=pending)
            return
        data = memoryview(b"".join(pending))
        # Unless this is the end, some bytes are held back, since it is not known yet which new piece is the last.
        while len(data) > (0 if is_last else self._block_bytes):
            content, data = data[: self._block_bytes], data[self._block_bytes :]
            digest = xxhash.xxh3_128_digest(content)
            key = state_key(chain.previous, digest) if record.kind == STATE else piece_key(chain.previous, digest)
            flags = record.flags if record.kind == STATE and not data else PARTIAL
            new = record._replace(key=key, parent=chain.parent, digest=digest, size=len(content), flags=flags)
            yield FileEntry(new._replace(description=b""), content)
            chain = _Chain(key, key)
        self._chains[record.key] = replace(chain, pending=(bytes(data),))
        if is_last and record.kind == OPAQUE:
            yield FileEntry(record._replace(parent=chain.parent), b"")
