"""Whether what a bucket says makes sense.

A seal shows only that an object is as its writer made it. A faulty writer can seal nonsense, or pages that contradict
each other. What fails here counts as damaged: it is left out of the tree, and the next removal deletes it.
"""

from __future__ import annotations

import struct
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...blocks.descriptions import unpack_facts, unpack_row_sizes
from ...blocks.keys import CHUNK, ROOT
from ...conversations.prompt import IMAGE_BYTES, TOKEN_BYTES
from ...remote.index.pages import Branch, Page
from ...remote.objects import DATA, id_of, name_of
from ...tiers.record import Record
from .listing import Listing, root_id_in


def is_sound_root(record: Record) -> bool:
    try:
        facts: object = unpack_facts(record.description)
        row_sizes = unpack_row_sizes(record.description)
    except (zlib.error, struct.error, ValueError, RecursionError):
        return False
    has_facts = isinstance(facts, dict) and all(isinstance(value, str) for value in facts.values())
    return record.kind == ROOT and has_facts and all(part.every for part in row_sizes)


def is_sound_chunk(record: Record, start: int) -> bool:
    """Whether it is a chunk that has the tokens from `start` to its position."""
    has_tokens = 0 < len(record.token_ids) == (record.position - start) * TOKEN_BYTES
    return record.kind == CHUNK and has_tokens and len(record.media_hashes) % IMAGE_BYTES == 0


def images_between(media_hashes: bytes, start: int, end: int) -> bytes:
    """The images that begin in a range of tokens, in order and each once, as a directory's chunk has them."""
    images = {media_hashes[at : at + IMAGE_BYTES] for at in range(0, len(media_hashes), IMAGE_BYTES)}
    with_starts = sorted((int.from_bytes(image[:TOKEN_BYTES], "little"), image) for image in images)
    return b"".join(image for first_token, image in with_starts if start <= first_token < end)


@dataclass(frozen=True, eq=False)
class BranchInPage:
    page_name: str
    page: Page
    branch: Branch


class _Claim(NamedTuple):
    """Where a branch says that a chunk is. It is a tuple for speed: each page repeats its whole path."""

    id: bytes
    root_id: bytes
    parent_id: bytes
    position: int


def _claims_of(each: BranchInPage) -> Iterator[_Claim]:
    root_id = root_id_in(each.page_name)
    end = each.page.end_of(each.branch)
    parent_id = root_id
    for count, id in enumerate(each.branch.chunks, 1):
        yield _Claim(id, root_id, parent_id, min(end, count * each.page.chunk_tokens))
        parent_id = id


def false_branches(listing: Listing, branches: Sequence[BranchInPage]) -> set[BranchInPage]:
    """Those that have a chunk in the wrong place. Where two branches disagree, the chunk's own header decides."""
    claims_by_id = defaultdict[bytes, list[_Claim]](list)
    for claim in {claim for each in branches for claim in _claims_of(each)}:
        claims_by_id[claim.id].append(claim)
    root_ids = {root_id_in(name) for name in listing.objects}
    false_claims: set[_Claim] = set()
    disputed: dict[_Claim, str] = {}  # With the name of the chunk's object.
    for id, claims in claims_by_id.items():
        if id in root_ids:
            false_claims.update(claims)
        elif len(claims) > 1:
            disputed.update((claim, name_of(claim.root_id, DATA, id)) for claim in claims)
    headers = listing.headers(set(disputed.values()))
    for claim, name in disputed.items():
        record = headers.get(name)
        if not record or (record.kind, id_of(record.parent), record.position) != (
            CHUNK,
            claim.parent_id,
            claim.position,
        ):
            false_claims.add(claim)
    if not false_claims:
        return set()
    return {each for each in branches if not false_claims.isdisjoint(_claims_of(each))}
