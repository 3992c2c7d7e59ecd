"""A bucket's format is a promise. These fail if it changes; the answer to that is a new version, beside this one."""

import tarfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from strata_tiers import Config, Identity, Media
from strata_tiers.backend import Backend
from strata_tiers.remote.objects import FORMAT_VERSION
from strata_tiers.values import BlobStore

from ..support.engine import ATTENTION, BLOCK, EVERYTHING, Engine

pytest.importorskip("obstore")

FIXTURES = Path(__file__).parent.parent / "formats"
IDS = [(number * 7919) % 50_000 for number in range(520)]  # Two pages.
IMAGE = [Media(3, 9, b"an image")]
MODEL = Identity("fixture", kv_type="int8")
VALUES = {b"chunk": bytes(range(256)) * (BLOCK // 256), b"file": b"tides " * 1000}


def engine(folder, layout, name):
    return Engine(folder / name, layout, MODEL, remote=(folder / "bucket").as_uri(), remote_min_tokens=1)


@contextmanager
def values(folder):
    """The fixture has its chunk and its blob under one root."""
    config = Config(folder / "keyed", block=BLOCK, ram=0, disk="8MiB", remote=(folder / "bucket").as_uri())
    with closing(Backend(config)) as backend:
        chunks = backend.chunks(MODEL, BLOCK)
        yield chunks, BlobStore(chunks._space)


def write_fixture(folder):
    """How each fixture's `bucket` was made, by the release that introduced its version."""
    with engine(folder, EVERYTHING, "hybrid") as writer:
        writer.park(IDS[:14], media=IMAGE, salt="tenant", keep=True).wait(remote=True)
        writer.park(IDS[:30], media=IMAGE, salt="tenant", title="Tides")
    with engine(folder, ATTENTION, "dense") as writer:
        writer.park(IDS)
    with values(folder) as (chunks, blobs):
        chunks.store({b"chunk": VALUES[b"chunk"]}, [{b"chunk": 16}])
        blobs.put(b"file", VALUES[b"file"], tokens=7)


def files(folder):
    return sorted(path.relative_to(folder) for path in (folder / "bucket").rglob("*") if path.is_file())


def unpack(version, folder):
    with tarfile.open(FIXTURES / f"bucket-{version}.tar.xz") as archive:
        archive.extractall(folder / "bucket", filter="data")


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_bucket_of_each_version_opens_whole_and_hits(tmp_path, run, version):
    unpack(version, tmp_path)
    url = (tmp_path / "bucket").as_uri()
    listed = run("ls", url)["conversations"]
    assert sorted((each["tokens"], each["title"]) for each in listed) == [(7, ""), (16, ""), (30, "Tides"), (520, "")]
    assert run("verify", url)["damaged_entries"] == 0
    assert run("stats", url)["unnamed_bytes"] == 0
    with engine(tmp_path, EVERYTHING, "hybrid") as reader:
        restored = [reader.restore(IDS[:end], media=IMAGE, salt="tenant") for end in (20, 40)]
        assert [(each.tokens, each.missing) for each in restored] == [(14, {}), (30, {})]
    with engine(tmp_path, ATTENTION, "dense") as reader, values(tmp_path) as (chunks, blobs):
        chunk = bytearray(BLOCK)
        assert chunks.load({b"chunk": chunk})
        assert reader.reach(IDS) == 520
        assert {b"chunk": chunk, b"file": blobs.get(b"file")} == VALUES


def test_today_s_objects_have_the_names_of_the_latest_version(tmp_path):
    unpack(FORMAT_VERSION, tmp_path / "then")
    write_fixture(tmp_path / "now")
    assert files(tmp_path / "now") == files(tmp_path / "then")
