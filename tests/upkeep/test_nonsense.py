"""A faulty writer can seal nonsense. No command fails on it, `verify --repair` cleans it, and other chats stay."""

import random
import struct
import zlib
from dataclasses import replace

import pytest
import xxhash

from strata_tiers.blocks.entry import PARTIAL
from strata_tiers.blocks.keys import OPAQUE
from strata_tiers.cli import main
from strata_tiers.remote.index.pages import ListedSide, ListedState
from strata_tiers.remote.objects import ListedPiece, Object, header_of, pack_pieces

from ..support.engine import HYBRID, tokens
from ..support.machines import share, short_pages  # noqa: F401 - a fixture.
from .folder_bucket import folder, machine  # noqa: F401 - fixtures.

GOOD = tokens(150)
NEW = [bytes([number]) * 16 for number in range(1, 5)]  # Ids that no object has.


@pytest.fixture
def filled(folder, machine):
    """The bucket, with two turns of the good chat and a branch from its first turn."""
    with machine(HYBRID) as writer:
        for ids in (GOOD[:40], GOOD, GOOD[:40] + tokens(60, 1)):
            share(writer, ids, title=str(ids[-1]))
    return folder


def root_id(folder):
    return bytes.fromhex(folder.names()[0].split("/")[1])


def run_every_command(folder, run):
    run("stats", folder.url)
    run("prune", folder.url, "--max-size", 0, "--dry-run")
    run("rm", folder.url, "--all", "--dry-run")
    for row in run("ls", folder.url)["conversations"]:
        run("show", folder.url, row["id"])
        run("rm", folder.url, row["id"], "--dry-run")


def assert_is_cleaned(folder, machine, run):
    """Every command works, `verify` finds one fault, and after a repair the good chat is still whole."""
    run_every_command(folder, run)
    assert run("verify", folder.url, code=1)["damaged_rows"] == 1
    assert run("verify", folder.url, "--repair")["repaired"]
    run("verify", folder.url)
    assert machine(HYBRID).reach(GOOD) == len(GOOD)


FALSE_BRANCHES = {
    "an id at two depths": lambda good, root: replace(good, chunks=good.chunks[::-1], states=()),
    "an id under two parents": lambda good, root: replace(good, chunks=(NEW[0], *good.chunks[1:]), states=()),
    "a chunk that is a tail too": lambda good, root: replace(good, token_ids=good.token_ids[:-4], states=()),
    "a chunk that is the root": lambda good, root: replace(good, chunks=(*good.chunks[:3], root)),
    "a state that is a chunk": lambda good, root: replace(good, states=(ListedState(5, good.chunks[2:3], False),)),
    "a state that is the root": lambda good, root: replace(good, states=(ListedState(5, (NEW[0], root), False),)),
    "a state with a piece twice": lambda good, root: replace(good, states=(ListedState(5, (NEW[0],) * 2, False),)),
    "a side that is a chunk": lambda good, root: replace(good, sides=(ListedSide(5, good.chunks[0]),)),
}


@pytest.mark.parametrize("fault", FALSE_BRANCHES)
def test_a_branch_that_the_rest_contradicts(filled, machine, run, fault):
    name, page = next(iter(filled.pages().items()))
    good = page.branches[-1]
    false = replace(FALSE_BRANCHES[fault](good, root_id(filled)), parked_at=2 * good.parked_at)
    filled.put_page(name, replace(page, branches=(*page.branches, false), retired=(NEW[3],)))
    assert_is_cleaned(filled, machine, run)
    assert filled.pages()[name].retired == (NEW[3],)


def root_record(folder):
    (name,) = folder.names("root")
    return name, Object.parse(name, memoryview(folder.get(name))).record


FACTS = zlib.compress(b"{}")
FALSE_ROOTS = {
    "not compressed": {"description": b"nonsense"},
    "not JSON": {"description": zlib.compress(b"\xff{")},
    "a list of facts": {"description": zlib.compress(b"[1]")},
    "a fact that is no text": {"description": zlib.compress(b'{"a": []}')},
    "half a row size": {"description": FACTS + zlib.compress(b"abc")},
    "a row for no tokens": {"description": FACTS + zlib.compress(struct.pack("<QI", 8, 0))},
    "no key": {"key": b""},
}


@pytest.mark.parametrize("fault", FALSE_ROOTS)
def test_a_root_with_nonsense_in_it(filled, machine, run, fault):
    name, record = root_record(filled)
    filled.put(name, header_of(record._replace(**FALSE_ROOTS[fault])))
    assert_is_cleaned(filled, machine, run)


@pytest.mark.parametrize("fault", ["the root's id", "a chunk's id", "a chunk as its piece", "no key"])
def test_a_value_with_nonsense_in_it(filled, machine, run, fault):
    root_name, root = root_record(filled)
    chunk_id = next(iter(filled.pages().values())).branches[0].chunks[0]
    false_ids = {"the root's id": root_id(filled), "a chunk's id": chunk_id}
    id = false_ids.get(fault, NEW[0])
    payload = pack_pieces([ListedPiece(chunk_id, 1)]) if fault == "a chunk as its piece" else b""
    digest = xxhash.xxh3_128_digest(payload)
    key = b"" if fault == "no key" else id
    record = root._replace(key=key, parent=id, kind=OPAQUE, position=7, flags=PARTIAL, size=len(payload), digest=digest)
    filled.put(f"{root_name.removesuffix('root')}values/{id.hex()}", header_of(record) + payload)
    assert_is_cleaned(filled, machine, run)


@pytest.mark.parametrize("seed", range(8))
def test_ids_swapped_at_random(filled, run, capsys, seed):
    rng = random.Random(seed)
    pages = filled.pages()
    ids = sorted({root_id(filled), *NEW, *(id for page in pages.values() for id in page.named_ids())})

    def garbled(some):
        return tuple(rng.choice(ids) if rng.random() < 0.08 else id for id in some)

    for name, page in pages.items():
        branches = []
        for branch in page.branches:
            states = tuple(replace(state, pieces=garbled(garbled(state.pieces))) for state in branch.states)
            chunks = garbled(branch.chunks) if seed % 2 else branch.chunks
            branches.append(replace(branch, chunks=chunks, states=states))
        filled.put_page(name, replace(page, branches=tuple(branches)))
    run_every_command(filled, run)
    assert main(["verify", filled.url, "--repair"]) == 0
    capsys.readouterr()
    run("verify", filled.url)
    run("rm", filled.url, "--all")
    assert filled.names() == []
