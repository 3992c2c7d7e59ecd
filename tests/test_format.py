"""The on-disk format is a promise. These fail if it changes; the answer to that is a migration, not new values."""

import mmap
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from strata_tiers import Config, Identity, Media
from strata_tiers.backend import Backend
from strata_tiers.blocks.keys import ROOT, derive
from strata_tiers.tiers.catalog import FORMAT_VERSION
from strata_tiers.upkeep.directory import DirectorySnapshot

from .support.disks import FailingDisk
from .support.engine import ATTENTION, BLOCK, EVERYTHING, Engine, stepped

FIXTURES = Path(__file__).parent / "formats"
IDS = [(number * 7919) % 50_000 for number in range(30)]
IMAGE = [Media(3, 9, b"an image")]
KEYS = ["3dab773283074ff2", "f2f68e75666fd99c", "81eb7b78587c9595", "1e2cc4f979f0605e"]
POSITIONS = {b"first" + bytes(4): 16, b"second" + bytes(4): 32}
CHUNK_BYTES = np.arange(2 * BLOCK) % 251
SETTINGS = {"model": Identity("fixture", kv_type="int8"), "disk": 100 * BLOCK}


def write_fixture(directory):
    """How each fixture was made, by the release that introduced its version."""
    with Engine(directory, EVERYTHING, **SETTINGS) as engine:
        engine.park(IDS[:14], media=IMAGE, salt="tenant", keep=True)
        engine.park(IDS, media=IMAGE, salt="tenant", title="Tides")
    with Engine(directory, ATTENTION, **SETTINGS) as engine:
        engine.park(IDS)


def vllm_chunks(directory):
    """The vLLM tier's cache under adaptive eviction, with memory for two chunks."""
    config = Config(directory, ram=0, vram=0, block=BLOCK, disk="64MiB", eviction="adaptive")
    memory = np.frombuffer(mmap.mmap(-1, 2 * BLOCK), np.uint8)
    backend = Backend(config)
    return backend, backend.chunks(SETTINGS["model"], BLOCK), memory


def buffers(memory):
    return dict(zip(POSITIONS, memory.reshape(2, BLOCK), strict=True))


def write_vllm_fixture(directory):
    backend, cache, memory = vllm_chunks(directory)
    memory[:] = CHUNK_BYTES
    cache.store(buffers(memory), [POSITIONS])
    cache.touch([POSITIONS])
    backend.close()


def unpack(name, directory):
    directory.mkdir()
    with tarfile.open(FIXTURES / f"{name}.tar.xz") as archive:
        for member in archive:
            (directory / member.name).write_bytes(archive.extractfile(member).read())


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_vllm_chunks_and_the_policy_state_of_each_version_open_whole(directory, version):
    unpack(f"{version}-vllm", directory)
    backend, cache, memory = vllm_chunks(directory)
    with closing(backend):
        assert cache.load(buffers(memory)) == list(POSITIONS)
        assert np.array_equal(memory, CHUNK_BYTES)
        cache.touch([POSITIONS])
        last = cache._space.get(list(POSITIONS)[-1])
        assert last.cohort == 5  # One that has come back. A new conversation's is 0.


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_directory_of_each_version_opens_whole(start, directory, version):
    unpack(version, directory)
    hybrid = start(EVERYTHING, **SETTINGS)
    assert [hybrid.reach(IDS[:end], media=IMAGE, salt="tenant") for end in (20, 30)] == [14, 30]
    assert hybrid.restore([*IDS, 0], media=IMAGE, salt="tenant").missing == {}
    assert hybrid.park(IDS, media=IMAGE, salt="tenant").usage.written_bytes == 0
    assert start(ATTENTION, **SETTINGS).reach(IDS) == 30
    assert DirectorySnapshot(directory).damaged(lambda size: None) == []


def test_version_2_has_titles_identities_and_counters(run, directory):
    unpack(2, directory)
    assert [each["title"] for each in run("ls", directory)["conversations"]] == ["", "Tides"]
    stats = run("stats", directory)
    assert {each["differences"]["rows"] for each in stats["identities"]} == {"float16", "float32 int16 uint8"}
    assert sum(stats["written_bytes_by_day"].values()) >= stats["payload_bytes"]


@pytest.mark.parametrize("lasting", [False, True], ids=["once", "for good"])
def test_version_1_is_migrated_by_the_first_park_whichever_call_fails(run, tmp_path, lasting):
    versions = set()
    for call in range(8):
        directory = tmp_path / str(call)
        unpack(1, directory)
        with Engine(directory, ATTENTION, machine=stepped(), **SETTINGS) as engine:
            assert engine.reach(IDS) == 30
        assert run("stats", directory)["format_version"] == 1
        with Engine(directory, ATTENTION, machine=stepped(FailingDisk(call, lasting=lasting)), **SETTINGS) as engine:
            engine.park([*IDS, 1], title="New")
        version = run("stats", directory)["format_version"]
        versions.add(version)
        assert version == 2 or "New" not in str(run("ls", directory))
        with Engine(directory, EVERYTHING, **SETTINGS) as hybrid, Engine(directory, **SETTINGS) as plain:
            assert hybrid.reach(IDS, media=IMAGE, salt="tenant") == plain.reach(IDS) == 30
    assert versions == ({1, 2} if lasting else {2})


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_kill_in_the_migrating_commit_loses_nothing(start, run, directory, moment):
    unpack(1, directory)
    program = f"""
import os, sys
from tests.test_format import *
disk = FailingDisk()
engine = Engine(sys.argv[1], machine=stepped(disk), **SETTINGS)
engine.come_to_rest()

def die_in_commit(db):
    if {moment == "after"}:
        db.execute("COMMIT")
    os._exit(9)

disk.commit = die_in_commit
engine.park(IDS, title="New").wait()
"""
    assert subprocess.run([sys.executable, "-c", program, directory], check=False).returncode == 9
    assert run("stats", directory)["format_version"] == (2 if moment == "after" else 1)
    assert start(EVERYTHING, **SETTINGS).reach(IDS, media=IMAGE, salt="tenant") == start(**SETTINGS).reach(IDS) == 30


@pytest.mark.parametrize("form", [list, lambda ids: np.array(ids, np.int32), lambda ids: np.array(ids, np.int64)])
def test_keys_are_fixed(start, form):
    engine = start(model=Identity("m", a=1))
    kv = {name: np.zeros((20, 2, 4, 8), "float16") for name in "kv"}
    engine.cache.park(form(IDS[:20]), kv, media=IMAGE, salt="s")
    assert [key.hex()[:16] for key in (derive(ROOT, b"a", b"bc"), *engine.shared.tree.entries)] == KEYS
