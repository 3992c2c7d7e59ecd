"""Pages and objects whose seals are right and whose content is nonsense, as a faulty writer would leave them."""

import json
import os
import random
import shutil
import zlib
from base64 import b64decode, b64encode

import pytest
import xxhash

from strata_tiers.remote.objects import Object, header_of

from ..support.engine import CHUNK, EVERYTHING, WITH_DRAFT, tokens
from ..support.machines import share

pytest.importorskip("obstore")
IDS = tokens(150)
NONSENSE = [None, -1, 0, 7, 10**30, 1.5, True, "", "?", "AAAA", [], [[]], [1, 2], {}, {"a": 1}]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "bucket"


@pytest.fixture
def machine(start, folder):
    return lambda layout: start(layout, directory=None, remote=folder.as_uri(), remote_min_tokens=1)


def rewrite_page(folder, path, change):
    """Passes a page's JSON through `change`, and seals the result as a writer would."""
    old_body = path.read_bytes()[16:]  # After eight bytes of magic and eight of checksum.
    document = change(json.loads(zlib.decompress(old_body)))
    body = zlib.compress(json.dumps(document).encode())
    name = path.relative_to(folder).as_posix()
    path.write_bytes(b"strata-i" + xxhash.xxh3_64_digest(name.encode() + body) + body)


def spoiled(value, rng):
    """The same JSON, with one value somewhere in it changed or left out."""
    if isinstance(value, dict | list) and value and rng.random() < 0.93:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if "branches" in value and rng.random() < 0.7:  # Most of what can be wrong is in there.
            key = "branches"
        if rng.random() < 0.1:
            del value[key]
        else:
            value[key] = spoiled(value[key], rng)
        return value
    if isinstance(value, str) and value and rng.random() < 0.7:
        data = b64decode(value)  # Perhaps a list of ids, of 16 bytes each.
        return b64encode(rng.choice([data[:-16], data[16:] + data[:16], data + data[:16], data[:-1]])).decode()
    if type(value) is int and rng.random() < 0.7:
        return value + rng.choice([-64, -1, 1, 16, 64])
    return rng.choice(NONSENSE)


def spoil_object(folder, path, rng):
    """Changes one field of an object's header, and seals the header again."""
    found = Object.parse(path.relative_to(folder).as_posix(), memoryview(path.read_bytes()))
    field = rng.choice(["kind", "position", "flags", "token_ids", "media_hashes"])
    old = getattr(found.record, field)
    if isinstance(old, bytes):
        new = old[:-1] if len(old) > 1 else b"?"
    else:
        step = rng.choice([-1, 1, 2, 16])
        new = max(0, old + step)
    path.write_bytes(header_of(found.record._replace(**{field: new})) + found.payload)


@pytest.mark.parametrize("layout", [WITH_DRAFT, EVERYTHING], ids=["draft", "hybrid"])
def test_nonsense_costs_hits_and_stops_no_upload(machine, folder, tmp_path, layout):
    with machine(layout) as writer:
        for end in (40, 100, 140):
            share(writer, IDS[:end])
    shutil.copytree(folder, tmp_path / "sound")
    for seed in range(int(os.environ.get("STRATA_TEST_NONSENSE_RUNS", 30))):
        rng = random.Random(seed)
        shutil.rmtree(folder)
        shutil.copytree(tmp_path / "sound", folder)
        if seed % 4:
            for path in sorted(folder.glob("*/*/index/*")):
                rewrite_page(folder, path, lambda document, rng=rng: spoiled(document, rng))
        else:
            spoil_object(folder, rng.choice(sorted(folder.glob("*/*/data/*"))), rng)
        with machine(layout) as engine:
            engine.cache.match(IDS)
            for end in (60, 120, 150):
                engine.restore(IDS[:end])  # It checks every byte.
            share(engine, IDS[:148])
            engine.cache.drop(IDS[:90])
            other = tokens(20, 1)
            share(engine, other)
            engine.check()
        with machine(layout) as reader:
            assert reader.reach(other) == 20, seed


def test_a_malformed_page_is_written_anew_by_the_next_park(machine, folder):
    share(machine(WITH_DRAFT), IDS[:50])
    (path,) = folder.glob("*/*/index/*")
    rewrite_page(folder, path, lambda document: {"start": 0})
    reader = machine(WITH_DRAFT)
    assert reader.reach(IDS) == 0
    assert reader.stats().remote.refusals == {"damaged": 1}
    share(reader, IDS)
    assert machine(WITH_DRAFT).reach(IDS) == 150


def test_a_malformed_object_is_replaced_by_the_next_park(machine, folder):
    share(machine(WITH_DRAFT), IDS[:CHUNK], draft=False)
    (path,) = folder.glob("*/*/data/*")
    found = Object.parse(path.relative_to(folder).as_posix(), memoryview(path.read_bytes()))
    path.write_bytes(header_of(found.record._replace(position=7)) + found.payload)
    with machine(WITH_DRAFT) as reader:
        assert reader.reach(IDS) == 0
    share(machine(WITH_DRAFT), IDS)
    assert machine(WITH_DRAFT).reach(IDS) == 150


def test_a_page_that_lies_has_no_sound_object_deleted(machine, folder):
    def swap_chunks(document):
        """Swaps the second and the third of the branch's ids, which have 16 bytes each."""
        (branch,) = document["branches"]
        ids = b64decode(branch["chunks"])
        branch["chunks"] = b64encode(ids[:16] + ids[32:48] + ids[16:32]).decode()
        return document

    share(machine(WITH_DRAFT), IDS[: 3 * CHUNK])
    before = sorted(folder.glob("*/*/data/*"))
    rewrite_page(folder, next(folder.glob("*/*/index/*")), swap_chunks)
    with machine(WITH_DRAFT) as reader:
        assert reader.reach(IDS) == CHUNK
    assert sorted(folder.glob("*/*/data/*")) == before
