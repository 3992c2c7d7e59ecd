"""`export` and `import`. The oracle is a directory in which an engine has parked the same conversations itself."""

import hashlib
import io
import random
import re
import struct
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from tqdm import tqdm

from strata_tiers import Identity, Media
from strata_tiers.blocks import keys
from strata_tiers.cache import Label
from strata_tiers.upkeep import export_file
from strata_tiers.upkeep.directory import DirectorySnapshot

from ..support.engine import ATTENTION, BLOCK, CHUNK, EVERYTHING, HYBRID, tokens
from .test_shared_states import chat, id_of, park_chats

PROGRAM = [sys.executable, "-m", "strata_tiers"]
ROOMY = {"ram": "16MiB", "disk": "64MiB"}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "chats.strata"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "target"


def export_all(run, directory, file):
    return run("export", directory, *(row["id"] for row in run("ls", directory)["conversations"]), "--output", file)


def listing(run, place):
    return sorted((row["title"], row["tokens"], row["states"]) for row in run("ls", place)["conversations"])


def fingerprint(directory):
    """Opening and closing rewrites the policy's state and nothing else."""
    slabs = {path.name: hashlib.sha256(path.read_bytes()).digest() for path in directory.glob("*.slab")}
    snapshot = DirectorySnapshot(directory)
    return slabs, {entry.record for entry in snapshot.tree.entries.values()}, snapshot.counters


def random_parks(rng):
    """Chats under one system prompt, with images, and with turns that drop the end of the last reply."""
    system = tokens(rng.randrange(1, 90) * 4, 1000)
    media = [Media(0, 4, b"logo")] if rng.random() < 0.5 else []
    for number in range(3):
        ids, own_media = system, list(media)
        for turn in range(rng.randrange(1, 4)):
            if rng.random() < 0.3:
                own_media.append(Media(len(ids), 8, rng.randbytes(4)))
            ids = ids + tokens(rng.randrange(10, 60) * 4, 10 * number + turn)
            yield ids, {"media": list(own_media), "salt": "key"}, Label(f"Chat {number}", b"%d" % number)
            ids = ids[: len(ids) - rng.choice([0, 4, 12])]


@pytest.mark.parametrize("seed", range(24))
def test_what_is_imported_is_what_an_engine_would_have_stored(start, run, directory, target, file, seed):
    rng = random.Random(seed)
    layout = [ATTENTION, HYBRID, EVERYTHING][seed % 3]
    old_block, new_block = (rng.choice([BLOCK, 2 * BLOCK, 16 * BLOCK]) for _ in range(2))
    parks = list(random_parks(rng))
    with start(layout, block=old_block, checkpoints=50, **ROOMY) as source:
        for ids, naming, title in parks:
            source.park(ids, title=title, **naming).wait()
        reaches = [source.reach(ids, **naming) for ids, naming, _ in parks]
    export_all(run, directory, file)
    running = start(layout, directory=target, block=new_block, **ROOMY)

    assert run("import", target, file)["written_bytes"] > 0
    assert [running.reach(ids, **naming) for ids, naming, _ in parks] == reaches
    assert listing(run, target) == listing(run, directory)
    assert run("import", target, file)["written_bytes"] == 0
    with_draft = old_block == new_block
    for ids, naming, title in reversed(parks):
        assert not with_draft or not running.restore([*ids, 0], **naming).missing
        # Every key is the one that the engine derives, so it finds nothing left to write.
        assert running.park(ids, title=title, draft=with_draft, **naming).usage.written_bytes == 0


@pytest.mark.parametrize("block", [BLOCK, 4 * BLOCK, 3 * BLOCK])
def test_whole_files_keyed_chunks_and_notes_go_too(start, run, directory, target, file, block):
    content = random.randbytes(9 * BLOCK + 5)
    blobs = {b"one": content, b"begins alike": content[: 8 * BLOCK], b"empty": b""}
    with start(block=2 * BLOCK) as source:
        files = source.backend.blobs(Identity("files"))
        for key, value in blobs.items():
            files.put(key, value, tokens=10, title="Chat")
        files.put(b"its note", b"note", title="Chat")
        files.put(b"another's note", b"SECRET", title="Another")
        chunks = source.backend.chunks(Identity("vllm"), 3 * BLOCK)
        chunks.store({b"a": content[: 3 * BLOCK], b"b": content[BLOCK : 4 * BLOCK]}, [{b"a": 16, b"b": 32}])
    export_all(run, directory, file)
    assert b"SECRET" not in file.read_bytes()
    running = start(directory=target, block=block)
    run("import", target, file)
    files = running.backend.blobs(Identity("files"))
    assert {key: files.get(key) for key in [*blobs, b"its note"]} == blobs | {b"its note": b"note"}
    buffer = bytearray(3 * BLOCK)
    assert running.backend.chunks(Identity("vllm"), 3 * BLOCK).load({b"b": buffer}) == [b"b"]
    assert buffer == content[BLOCK : 4 * BLOCK]


def test_a_shared_state_goes_along_but_no_word_of_another_chat(start, run, directory, target, file):
    with start(HYBRID) as engine:
        park_chats(engine, [1, 2])
    run("export", directory, id_of(run, directory, "Chat 2"), "--output", file)
    assert b"Chat 1" not in file.read_bytes() and struct.pack("<3I", *chat(1)[200:203]) not in file.read_bytes()
    assert file.stat().st_mode & 0o077 == 0 or sys.platform == "win32"
    run("import", target, file)
    assert [start(HYBRID, directory=target).reach(chat(seed)) for seed in (1, 2)] == [200, 260]


def test_only_what_is_missing_is_written_and_it_is_not_the_next_to_go(start, run, directory, target, file):
    start().park(tokens(10 * CHUNK), title="Chat").wait()
    export_all(run, directory, file)
    running = start(directory=target, disk=60 * BLOCK)
    running.park(tokens(4 * CHUNK)).wait()
    for seed in range(1, 9):
        running.park(tokens(3 * CHUNK, seed)).wait()
    report = run("import", target, file)
    assert (report["written_bytes"], report["present_bytes"], report["warnings"]) == (6 * BLOCK, 4 * BLOCK, [])
    running.park(tokens(15 * CHUNK, 9)).wait()
    assert running.stats().disk.evictions and running.reach(tokens(10 * CHUNK)) == 10 * CHUNK


def import_through_a_pipe(target, data):
    return subprocess.run([*PROGRAM, "import", target, "-"], input=data, capture_output=True)


@pytest.mark.parametrize("is_full", [False, True])
def test_both_take_a_pipe_and_a_bad_one_changes_nothing(start, run, directory, target, is_full):
    start(HYBRID).park(tokens(300), title="Chat").wait()
    command = [*PROGRAM, "export", directory, id_of(run, directory, "Chat"), "--output", "-"]
    data = subprocess.run(command, capture_output=True, check=True).stdout
    assert b"cut short" in import_through_a_pipe(target / "new", data[:-1]).stderr and not target.exists()
    with start(HYBRID, directory=target, disk=(60 if is_full else 600) * BLOCK) as engine:
        engine.park(tokens(400, 1), title="There")
    before = run("ls", target)
    assert import_through_a_pipe(target, data[:-1]).returncode == 1 and run("ls", target) == before
    assert (b"evicted" in import_through_a_pipe(target, data).stdout) == is_full
    assert start(HYBRID, directory=target).reach(tokens(300)) == 300


@pytest.mark.parametrize("is_terminal", [True, False])
def test_both_show_their_progress_only_on_a_terminal(start, run, directory, target, file, monkeypatch, is_terminal):
    start(HYBRID).park(tokens(300), title="Chat").wait()
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal

    def bar_that_shows_every_step(**settings):
        return tqdm(**settings | {"file": screen, "delay": 0, "mininterval": 0, "miniters": 1})

    monkeypatch.setattr("strata_tiers.cli.common.tqdm", bar_that_shows_every_step)
    export_all(run, directory, file)
    run("import", target, file)
    finished = set(re.findall(r"(\w+): 100%", screen.getvalue()))
    assert finished == ({"exporting", "checking", "importing"} if is_terminal else set())


def test_any_flipped_bit_or_cut_is_refused_and_changes_nothing(start, run, directory, target, file):
    start(HYBRID).park(tokens(40), title="Chat").wait()
    export_all(run, directory, file)
    with start(HYBRID, directory=target) as engine:
        engine.park(tokens(20))
    data, before, rng = file.read_bytes(), fingerprint(target), random.Random(0)
    places = [*range(0, 60, 3), *rng.sample(range(2500), 15), *rng.sample(range(len(data)), 15), len(data) - 1]
    for at in places:
        file.write_bytes(data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :])
        assert ("is damaged" if at >= 16 else "is not a file from") in run("import", target, file, code=1)["error"]
        file.write_bytes(data[:at])
        assert ("cut short" if at else "is empty") in run("import", target, file, code=1)["error"]
    file.write_bytes(data + b"\n")
    assert "past its end" in run("import", target, file, code=1)["error"]
    assert fingerprint(target) == before


def test_a_newer_a_senseless_and_an_oversized_file_are_refused(start, run, directory, target, file, monkeypatch):
    start().park(tokens(100 * CHUNK), title="Chat").wait()
    start(directory=target, disk=100 * BLOCK).close()
    before = fingerprint(target)
    export_all(run, directory, file)
    assert "over the quota" in run("import", target, file, code=1)["error"]

    with file.open("rb") as opened:
        root, first, *_ = export_file.ExportReader(opened, "").records
    for records in ([first], [root, root], [root, first._replace(size=1)], [root, first._replace(kind=9)]):
        with file.open("wb") as opened:
            export_file.ExportWriter(opened, BLOCK, records)
        assert "makes no sense" in run("import", target, file, code=1)["error"]

    with monkeypatch.context() as patch:
        patch.setattr(export_file, "FORMAT_VERSION", 2)
        export_all(run, directory, file)
    assert "upgrade strata_tiers" in run("import", target, file, code=1)["error"]
    assert fingerprint(target) == before


def test_an_unusual_block_size_needs_one_park_there_first(start, run, directory, target, file):
    start(HYBRID).park(tokens(100)).wait()
    export_all(run, directory, file)
    running = start(HYBRID, directory=target, block=3 * BLOCK)
    assert "store one conversation here first" in run("import", target, file, code=1)["error"]
    running.park(tokens(10, 1)).wait()
    run("import", target, file)
    assert running.reach(tokens(100)) == 100


def test_an_earlier_releases_conversation_needs_its_own_block_size(start, run, directory, target, file, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(keys, "pack_row_sizes", lambda parts: b"")
        patch.setattr(keys, "pack_siblings", lambda siblings: b"")
        start().park(tokens(100)).wait()
    export_all(run, directory, file)
    start(directory=target / "other", block=2 * BLOCK).close()
    assert "one more turn" in run("import", target / "other", file, code=1)["error"]
    run("import", target / "new", file)
    assert start(directory=target / "new", block=2 * BLOCK).reach(tokens(100)) == 100


@pytest.mark.parametrize(
    ("model", "salt", "said"),
    [
        (Identity("model", dtype="float32"), None, "dtype is float16 in the file and float32 here"),
        (Identity("another"), None, "They hit once a model with the same weights"),
        (Identity("model", dtype="float16"), "another", "an API key or a salt"),
    ],
)
def test_it_says_when_no_model_there_can_use_it(start, run, directory, target, file, model, salt, said):
    start(model=Identity("model", dtype="float16")).park(tokens(40)).wait()
    export_all(run, directory, file)
    start(directory=target, model=model).park(tokens(40), salt=salt).wait()
    (warning,) = run("import", target, file)["warnings"]
    assert said in warning


def test_a_failed_export_leaves_the_earlier_file(start, run, directory, file):
    start().park(tokens(40), title="Chat").wait()
    id = id_of(run, directory, "Chat")
    assert "somewhere else" in run("export", directory, id, "-o", directory / "file", code=1)["error"]
    assert "standard output" in run("export", directory, id, "-o", "-", code=2)["error"]
    assert "cannot write" in run("export", directory, id, "-o", "~nobody-here/file", code=1)["error"]
    file.write_text("earlier")
    (slab,) = directory.glob("*.slab")
    with slab.open("r+b") as opened:
        opened.write(b"damage")
    assert "verify --repair" in run("export", directory, id, "-o", file, code=1)["error"]
    assert file.read_text() == "earlier" and list(file.parent.glob(".*")) == []


@pytest.mark.parametrize("block", [BLOCK, 2 * BLOCK])
def test_version_1_of_the_format_still_hits(start, run, target, tmp_path, block):
    with tarfile.open(Path(__file__).parent.parent / "formats" / "export-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    running = start(EVERYTHING, directory=target, block=block)
    run("import", target, tmp_path / "export-1")
    assert [running.reach(tokens(length), salt="key") for length in (8, 20)] == [8, 20]
    assert listing(run, target) == [("Chat", 20, 2)]
