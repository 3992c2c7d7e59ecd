"""The commands that need no model."""

import os
import time

import numpy as np
import pytest

from strata_tiers import ConfigError
from strata_tiers.cli import main
from strata_tiers.stress import synthetic
from strata_tiers.tiers.directory import CATALOG, bytes_used
from strata_tiers.transfer.machine import Machine

from ..blocks.test_damage import contents, place
from ..support.disks import flip
from ..support.engine import ATTENTION, BLOCK, CHUNK, HYBRID, tokens

DAY_NS = 86_400 * 10**9
TOKEN_BYTES = BLOCK // CHUNK
HYBRID_STATE_BYTES = 3 * 500 * 4 + 8


@pytest.fixture
def filled(start, directory):
    """Eight conversations of 20 blocks: number n is 8 - n days old, and the odd ones are another model's."""
    for number in range(8):
        clock = Machine(clock_ns=lambda number=number: time.time_ns() - (8 - number) * DAY_NS)
        with start(model="ab"[number % 2], machine=clock) as engine:
            engine.park(tokens(20 * CHUNK, number))
    return directory


def survivors(start):
    """The numbers of the conversations of `filled` that are still whole."""
    engines = [start(model=name, disk="auto") for name in "ab"]
    return [number for number in range(8) if engines[number % 2].reach(tokens(20 * CHUNK, number)) == 20 * CHUNK]


def test_ls_and_stats(start, run, directory, capsys):
    with start(HYBRID, "hybrid") as engine:
        for ids in (tokens(20), tokens(50), tokens(32) + tokens(9, 1)):
            engine.park(ids)
    listed = run("ls", directory)["conversations"]
    assert [(each["model"], each["tokens"], each["states"]) for each in listed] == [
        ("hybrid", 41, 2),
        ("hybrid", 50, 2),
    ]
    stats = run("stats", "--cache-dir", directory)
    assert (stats["conversations"], stats["used_bytes"], stats["quota_bytes"]) == (2, 11 * BLOCK, 1024 * BLOCK)
    assert stats["models"] == {"hybrid": (50 + 9) * TOKEN_BYTES + 3 * HYBRID_STATE_BYTES}
    assert main(["ls", str(directory)]) == 0
    assert listed[0]["id"] in capsys.readouterr().out


def test_inspecting_changes_nothing(filled, run):
    before = contents(filled)
    for command in (["ls"], ["stats"], ["verify"], ["doctor"], ["prune", "--dry-run", "--max-size", "0"]):
        run(*command, filled)
    assert contents(filled) == before


@pytest.mark.parametrize(
    "command", [["ls"], ["stats"], ["verify", "--repair"], ["prune", "--max-size=0"], ["rm", "--all"]]
)
def test_a_wrong_directory_is_one_error_object_and_is_not_created(run, tmp_path, command):
    assert "does not exist" in run(*command, tmp_path / "typo", code=1)["error"]
    (tmp_path / "notes.txt").write_text("")
    assert "notes.txt" in run(*command, tmp_path, code=1)["error"]
    assert "directory" in run(*command, code=2)["error"]
    assert os.listdir(tmp_path) == ["notes.txt"]


def test_doctor(run, tmp_path):
    (tmp_path / "config.toml").write_text('ram = "1GiB"\ndisk_io = "mapped"\ntrace = "t.jsonl"')
    report = run("doctor", tmp_path / "kv", "--config", tmp_path / "config.toml")
    assert (report["ram"]["bytes"], report["disk_io"]["mode"]) == (1 << 30, "mapped")
    assert report["config"]["trace"] == "t.jsonl"
    assert 0 < report["disk"]["bytes"] <= 30 << 30
    assert all(run("doctor")[name]["why"] for name in ("vram", "ram", "disk", "disk_io", "native"))


@pytest.mark.parametrize(
    ("name", "disk"), [("kv", 100), ("config.toml/kv", "1GiB")], ids=["tiny quota", "under a file"]
)
def test_doctor_refuses_what_opening_refuses(start, run, tmp_path, name, disk):
    config = tmp_path / "config.toml"
    config.write_text(f"directory = '{tmp_path / name}'\ndisk = {disk!r}")
    with pytest.raises(ConfigError) as refusal:
        start(directory=tmp_path / name, disk=disk, block="2MiB")
    assert run("doctor", "--config", config, code=1)["error"] == str(refusal.value)


def test_every_command_takes_its_directory_from_a_config(filled, run, tmp_path):
    config = tmp_path / "config.toml"
    config.write_text(f"directory = '{filled}'")
    first, second = (each["id"] for each in run("ls", "--config", config)["conversations"][:2])
    for command in (
        ["stats"],
        ["verify"],
        ["show", first],
        ["prune", "--max-size=1GiB"],
        ["rm", first],
        ["rm", filled, second],
    ):
        run(*command, "--config", config)
    assert len(run("ls", filled)["conversations"]) == 6


def test_verify_finds_damage_and_repair_drops_it(start, run, directory):
    with start() as engine:
        engine.park(tokens(100)).wait()
        where = place(engine, 3 * CHUNK)
    assert run("verify", directory)["checked_bytes"] == 100 * TOKEN_BYTES
    flip(*where)
    assert run("verify", directory, code=1)["damaged_entries"] == 1
    assert run("verify", directory, "--repair")["repaired"]
    assert run("verify", directory)["checked_bytes"] == 2 * BLOCK
    (directory / CATALOG).write_bytes(b"x" * 2000)
    assert "--repair" in run("ls", directory, code=1)["error"]
    assert run("verify", directory, "--repair")["damaged_catalog"]
    assert run("ls", directory) == {"conversations": []}


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        (["--max-size", "400KiB"], [5, 6, 7]),
        (["--older-than", "2.5d"], [6, 7]),
        (["--older-than", "0.15 months"], [4, 5, 6, 7]),
        (["--model", "a"], [1, 3, 5, 7]),
        (["--model", "b", "--older-than", "4d"], [0, 2, 4, 5, 6, 7]),
    ],
)
def test_prune_gives_the_space_back(start, filled, run, options, kept):
    planned = run("prune", filled, *options, "--dry-run")
    done = run("prune", filled, *options)
    assert done["bytes"] == planned["bytes"] > (7 - len(kept)) * 20 * BLOCK
    assert done["directory_bytes"] == bytes_used(filled) <= 160 * BLOCK - done["bytes"] + (64 << 10)
    if options[0] == "--max-size":
        assert bytes_used(filled) <= 400 << 10
    assert survivors(start) == kept


def test_mistakes_in_upkeep_remove_nothing(start, filled, run):
    assert "there are: a, b" in run("prune", filled, "--model", "c", code=1)["error"]
    assert "an age" in run("prune", filled, "--older-than", "30", code=2)["error"]
    assert "minutes or months" in run("prune", filled, "--older-than", "1M", code=2)["error"]
    assert run("prune", filled, "--older-than", "1month")["bytes"] == 0
    assert "at least 4 digits" in run("rm", filled, run("ls", filled)["conversations"][0]["id"][:3], code=1)["error"]
    assert "not a size" in run("prune", filled, "--max-size", "big", code=1)["error"]
    assert "Give" in run("prune", filled, code=2)["error"]
    assert "Give" in run("rm", filled, code=2)["error"]
    good = run("ls", filled)["conversations"][0]["id"]
    assert "no conversations" in run("rm", filled, good, "zzzz", code=1)["error"]
    assert survivors(start) == list(range(8))


@pytest.mark.skipif(os.name != "posix", reason="Windows cannot shrink a slab that an engine has open")
def test_a_running_engine_keeps_what_it_uses_and_follows_the_rest(start, filled, run):
    engine = start(model="a")
    ids = tokens(20 * CHUNK, 0)
    with engine.cache.open([*ids, 0]):
        assert run("rm", filled, "--model", "b")["in_use"] == 0
        assert run("prune", filled, "--older-than", "0s")["bytes"] == 60 * BLOCK
        assert run("rm", filled, "--all", code=1)["in_use"] > 0
    assert engine.reach(ids) == len(ids)
    assert engine.reach(tokens(20 * CHUNK, 2)) == 0
    engine.park(tokens(100, 9)).wait()
    engine.check()


def test_rm_leaves_neither_tokens_nor_kv(start, run, directory):
    shared = tokens(2 * CHUNK)
    secret = shared + tokens(150, 1)
    others = [shared + tokens(3, seed) for seed in range(2, 6)]
    with start(block=4 * BLOCK) as engine:
        for end, other in zip((90, 120, 160, 182), others, strict=True):
            engine.park(secret[:end]).wait()
            engine.come_to_rest()  # Frees the last turn's tail, so that a short one lands on top of it.
            engine.park(other).wait()
    rows = synthetic.rows(ATTENTION, engine.hashes(secret))["v"]
    traces = [rows[at].tobytes() for at in range(40, 182)]
    traces += [np.array(secret[at : at + 3], "<u4").tobytes() for at in range(40, 179)]

    def readable():
        data = b"".join(path.read_bytes() for path in directory.iterdir())
        return sum(trace in data for trace in traces)

    assert readable() > 250
    (wanted,) = (each["id"] for each in run("ls", directory)["conversations"] if each["tokens"] == 182)
    run("rm", directory, wanted[:6])
    assert readable() == 0
    assert [start().reach(other) for other in others] == [35] * 4


@pytest.mark.skipif(os.name != "posix", reason="POSIX permissions")
def test_only_the_owner_can_read_the_directory(start, directory):
    directory.mkdir(0o755)
    start().park(tokens(50)).wait()
    assert {path.stat().st_mode & 0o077 for path in (directory, *directory.iterdir())} == {0}
