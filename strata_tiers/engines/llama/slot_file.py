"""Reads and lays out llama-server's slot files, versions 2 and 4. docs/serve-internals.md draws them."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ...identity import Media
from ..servers.file_bytes import Array, ByteReader, FilePiece, UnknownLayout, require, size_of
from ..servers.tokens import IMAGE_TOKEN, Tokens
from .sections import Section, read_sections

_MAGIC = b"qsgg"
_VERSIONS = (2, 4)
# A token area that begins with this has images as well as ids.
_PACKED_TOKENS = struct.pack("<iI", -1, 1)
# What the two appendices begin with, which may follow the sections.
_CHECKPOINTS = b"SCKP\1\0\0\0"
_DRAFT = b"SDFT\1\0\0\0"
_BLOB_HEAD_BYTES = 8


@dataclass(frozen=True)
class Draft:
    """A draft model's caches, and the drafter's own state."""

    head: bytes
    sections: Sequence[Section]
    drafter: Array


@dataclass(frozen=True)
class Checkpoint:
    """The sections that cannot be rewound, as they were after some of the tokens."""

    tokens: int
    sections: Sequence[Section]
    draft: Draft | None
    head: bytes = b""


@dataclass(frozen=True)
class SlotFile:
    version: int
    is_packed: bool  # Whether its token area has room for images.
    tokens: Tokens
    sections: Sequence[Section]
    checkpoints: Sequence[Checkpoint]
    draft: Draft | None
    has_unknown_draft: bool = False  # A draft changes no answer, so one that is not understood is left out.

    @property
    def checkpoint_tokens(self) -> list[int]:
        return [checkpoint.tokens for checkpoint in self.checkpoints]

    def without_data(self) -> SlotFile:
        """Its shapes alone, which do not keep the file in memory. One checkpoint shows the shapes of all."""
        draft = self.draft
        if draft:
            draft = Draft(draft.head, _without_data(draft.sections), np.zeros_like(draft.drafter))
        checkpoints = [replace(each, sections=_without_data(each.sections), draft=None) for each in self.checkpoints]
        return replace(self, sections=_without_data(self.sections), checkpoints=checkpoints[:1], draft=draft)

    # The parts of a new file like this one, in their order. `counts` are the rows of each section, which get gaps.

    def blank(self, tokens: Tokens, counts: Sequence[int]) -> Iterator[FilePiece]:
        area = _pack_tokens(tokens) if self.is_packed else tokens.ids.astype("<i4").tobytes()
        yield _MAGIC + struct.pack("<II", self.version, len(area) // 4) + area
        yield from _blank_sections(self.sections, counts)

    def blank_checkpoint(self, tokens: int, last_position: int, counts: Sequence[int]) -> Iterator[FilePiece]:
        """An appendix with one checkpoint, which claims to have every position from 0."""
        like = self.checkpoints[0]
        yield _CHECKPOINTS + struct.pack("<Iqii", 1, tokens, 0, last_position)
        yield from _blank_blob(like.head, like.sections, counts)
        yield struct.pack("<QQ", 0, 0)  # It has no draft, and no drafter's state.

    def blank_draft(self, counts: Sequence[int], drafter_bytes: int) -> Iterator[FilePiece]:
        assert self.draft
        yield _DRAFT
        yield from _blank_blob(self.draft.head, self.draft.sections, counts)
        yield struct.pack("<Q", drafter_bytes)
        yield drafter_bytes


def _without_data(sections: Sequence[Section]) -> list[Section]:
    return [section.without_data() for section in sections]


def _blank_sections(sections: Sequence[Section], counts: Sequence[int]) -> Iterator[FilePiece]:
    for section, count in zip(sections, counts, strict=True):
        yield from section.blank(count)


def _blank_blob(head: bytes, sections: Sequence[Section], counts: Sequence[int]) -> list[FilePiece]:
    blob = [head, *_blank_sections(sections, counts)]
    return [struct.pack("<Q", size_of(blob)), *blob]


def _counted(values: Array | list[int]) -> bytes:
    return struct.pack("<I", len(values)) + np.asarray(values, "<i4").tobytes()


def _pack_tokens(tokens: Tokens) -> bytes:
    descriptions = b"".join(struct.pack("<I", len(image.digest)) + image.digest for image in tokens.media)
    area = _PACKED_TOKENS + _counted(tokens.ids) + _counted([image.start for image in tokens.media]) + descriptions
    return area + bytes(-len(area) % 4)


def version_of(data: Array) -> int:
    """The version can be read even from a file that cannot be parsed."""
    return int.from_bytes(data[4:8].tobytes(), "little")


def parse(data: Array) -> SlotFile:
    reader = ByteReader(data)
    require(reader.skip(_MAGIC), "it is not llama-server's kind of file")
    version = reader.number()
    require(version in _VERSIONS, f"its version is {version}")
    area = ByteReader(reader.take(4 * reader.number()))
    is_packed = area.skip(_PACKED_TOKENS)
    tokens = _unpack_tokens(area) if is_packed else Tokens.of(area.words(area.left // 4))
    image_tokens = sum(image.length for image in tokens.media)
    require(np.count_nonzero(tokens.ids < 0) == image_tokens, "its token area has images that it does not describe")
    sections = read_sections(reader, version, _is_past_sections)
    checkpoints = []
    if reader.skip(_CHECKPOINTS):
        checkpoints = [_checkpoint(reader, version) for _ in range(reader.number())]
    has_draft = reader.skip(_DRAFT)
    draft = _draft(reader, version) if has_draft else None
    require(sections and not reader.left, "it has no section, or an unknown appendix")
    return SlotFile(version, is_packed, tokens, sections, checkpoints, draft, has_draft and not draft)


def _is_past_sections(reader: ByteReader) -> bool:
    return reader.peek(len(_DRAFT)) in (b"", _CHECKPOINTS, _DRAFT)


def _unpack_tokens(reader: ByteReader) -> Tokens:
    ids = np.array(reader.words(reader.number()))
    starts = reader.words(reader.number()).tolist()
    media = []
    for start, next_start in pairwise([*starts, len(ids)]):
        # The image ends at the first token of text. One is appended, in case the image reaches to `next_start`.
        is_text = np.append(ids[start:next_start], 0) != IMAGE_TOKEN
        length = int(np.argmax(is_text))
        description = reader.take(reader.number()).tobytes()
        require(start >= 0 and length and description, "an image has no tokens or no description")
        media.append(Media(start, length, description))
    return Tokens(ids, media)


def _take_blob(reader: ByteReader) -> ByteReader:
    return ByteReader(reader.take(reader.number(8)))


def _head_of(blob: ByteReader) -> bytes:
    return blob.take(min(blob.left, _BLOB_HEAD_BYTES)).tobytes()


def _checkpoint(reader: ByteReader, version: int) -> Checkpoint:
    tokens = reader.number(8)
    reader.words(2)  # Its first and last positions, which its cells have too.
    blob = _take_blob(reader)
    head = _head_of(blob)
    sections = read_sections(blob, version, _is_past_sections)
    return Checkpoint(tokens, sections, _draft(reader, version), head)


def _draft(reader: ByteReader, version: int) -> Draft | None:
    blob = _take_blob(reader)
    drafter = _take_blob(reader).data
    try:
        return Draft(_head_of(blob), read_sections(blob, version, _is_past_sections), drafter)
    except UnknownLayout:
        return None
