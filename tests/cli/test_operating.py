"""What an operator sees of a directory, and the daily write budget."""

import time

import pytest

from strata_tiers import Identity, UsageError
from strata_tiers.cli import main
from strata_tiers.transfer.machine import Machine

from ..support.disks import WatchedDisk
from ..support.engine import ATTENTION, BLOCK, CHUNK, HYBRID, stepped, tokens
from ..support.waiting import eventually

SYSTEM = tokens(200, 1000)
DAY_NS = 86_400 * 10**9


def chat(engine, seed, turns=10, answer_tokens=20, **more):
    """Its client sends each answer back without the thinking. Returns the history."""
    history = list(SYSTEM)
    for turn in range(turns):
        thinking = tokens(30, seed * 100 + turn + 50)
        answer = tokens(answer_tokens, seed * 100 + turn + 70)
        history += tokens(60, seed * 100 + turn)
        engine.park(history + thinking + answer, **more).wait()
        history += answer
    return history


@pytest.mark.parametrize("layout", [ATTENTION, HYBRID], ids=["attention", "hybrid"])
@pytest.mark.parametrize("titled", [False, True], ids=["by its answers", "by its title"])
def test_a_chat_with_dead_branches_is_one_row_and_rm_takes_them_all(start, run, directory, capsys, layout, titled):
    with start(layout) as engine:
        if titled:  # The answers are too short to tell by them that a branch is dead.
            histories = [chat(engine, seed, answer_tokens=2, title=f"Chat {seed}") for seed in (1, 2)]
        else:
            histories = [chat(engine, seed, answer_tokens=20, title="") for seed in (1, 2)]
    newer, older = run("ls", directory)["conversations"]
    assert [(each["tokens"], each["branches"]) for each in (newer, older)] == [(len(histories[0]) + 30, 9)] * 2
    planned = run("rm", directory, newer["id"], "--dry-run")
    assert planned["shared"] == [{"id": newer["id"], "tokens": 200, "others": [older["id"]]}]
    assert planned["bytes"] == run("show", directory, newer["id"])["own_bytes"] > newer["bytes"] / 2
    assert main(["rm", str(directory), newer["id"]]) == 0
    assert f"The first 200 tokens of {newer['id']} stay, shared with {older['id']}" in capsys.readouterr().out
    assert run("ls", directory)["conversations"] == [older]
    assert start(layout).cache.match(histories[1]).matched == 200


def test_a_dead_branchs_id_names_its_conversation(start, run, directory):
    engine = start()
    chat(engine, 1, turns=1)
    (first,) = run("ls", directory)["conversations"]
    chat(engine, 1, turns=3)
    assert run("show", directory, first["id"])["branches"] == 2
    run("rm", directory, first["id"])
    assert run("stats", directory)["payload_bytes"] == 0


def test_short_chats_under_one_system_prompt_stay_apart(start, run, directory):
    with start() as engine:
        for seed in range(30):  # They all end with the same few tokens, as replies do.
            engine.park(SYSTEM + tokens(10 + seed, seed) + [13, 2, 198])
    assert len(run("ls", directory)["conversations"]) == 30


def test_a_title_is_safe_for_a_terminal_and_follows_its_conversation(start, run, directory, capsys):
    engine = start(disk=70 * BLOCK)
    engine.park(tokens(10), title="港 \x1b[2J\u202e\n\n next\ud800" + "x" * 200).wait()
    engine.park(tokens(30 * CHUNK + 3)).wait()
    engine.park(tokens(25 * CHUNK, 1)).wait()  # This evicts the first one's end.
    listed = run("ls", directory)["conversations"]
    assert [(each["title"][:13], len(each["title"])) for each in listed] == [("", 0), ("港 \x1b[2J\u202e next?", 80)]
    assert listed[1]["tokens"] < 30 * CHUNK
    for command in (["ls", directory], ["show", directory, listed[1]["id"]]):
        main([*map(str, command)])
        assert r"港 \x1b[2J\u202e next" in capsys.readouterr().out
    with pytest.raises(UsageError, match="title must be text"):
        engine.park(tokens(10), title=7)


def test_rm_wipes_a_title_also_from_what_stays(start, run, directory):
    with start(HYBRID) as engine:
        for ids, title in [(SYSTEM[:192], "SECRET"), (tokens(300, 1000), "SECRET"), (SYSTEM + tokens(50), "Other")]:
            engine.park(ids, title=title).wait()
    run("rm", directory, run("ls", directory)["conversations"][1]["id"])
    assert not any(b"SECRET" in path.read_bytes() for path in directory.iterdir())
    assert [each["title"] for each in run("ls", directory)["conversations"]] == ["Other"]


def test_show_gives_checkpoints_sharing_and_age(start, run, directory):
    with start(HYBRID, machine=Machine(clock_ns=lambda: time.time_ns() - 2 * DAY_NS)) as engine:
        engine.park(SYSTEM, keep=True)
        for seed in (1, 2):
            engine.park(SYSTEM + tokens(50, seed))
    one, other = (each["id"] for each in run("ls", directory)["conversations"])
    shown = run("show", directory, one[:5])
    expected = [{"tokens": 200, "kept": True}, {"tokens": 250, "kept": False}]
    assert shown["checkpoints"] == run("show", directory, other)["checkpoints"] == expected
    assert (shown["shared"]["tokens"], shown["shared"]["others"]) == (200, [other])
    assert round((time.time() - shown["parked_at"]) / 86_400, 1) == 2


def test_two_identities_of_a_model_show_what_differs_and_one_can_be_pruned(start, run, directory, capsys):
    identities = [Identity("m", config=f'{{"dtype": "{dtype}", "layers": 2}}') for dtype in ("float32", "bfloat16")]
    for identity in identities:
        start(model=identity).park(tokens(50)).wait()
    main(["ls", str(directory)])
    assert ", dtype=bfloat16)" in capsys.readouterr().out
    by_dtype = {}
    for row in run("stats", directory)["identities"]:
        dtype = row["differences"].pop("config.dtype")
        by_dtype[dtype] = row
    assert by_dtype["float32"]["differences"] == {}
    assert "no identity" in run("prune", directory, "--identity", "0", code=1)["error"]
    run("prune", directory, "--identity", by_dtype["float32"]["id"])
    assert [start(model=identity).reach(tokens(50)) for identity in identities] == [0, 50]


def test_an_identity_of_any_size_fits(start, run, directory):
    start(model=Identity("m", small=1, large={str(key): key for key in tokens(5000)})).park(tokens(50)).wait()
    start(model=Identity("m", small=2)).park(tokens(50)).wait()
    assert sorted(each["differences"]["small"] for each in run("stats", directory)["identities"]) == ["1", "2"]


def test_counters_add_up_across_processes_and_restarts_and_cost_no_commit(start, run, directory):
    disk = WatchedDisk()
    with start(disk=70 * BLOCK) as one, start(disk=70 * BLOCK, machine=stepped(disk)) as other:
        for seed, engine in enumerate([one, other, one]):
            ids = tokens(20 * CHUNK, seed)
            engine.restore(ids)
            engine.park(ids).wait()
        other.come_to_rest()
        commits = disk.calls.count("commit")
        other.reach([5])
        other.come_to_rest()
        assert disk.calls.count("commit") == commits
    with start(disk="auto") as engine:
        engine.restore([*ids, 0])
        engine.restore([*ids[:100], 1, 2])
    stats = run("stats", directory)
    assert (stats["requests"], stats["reused_tokens"], stats["read_tokens"]) == (6, 420, 3 * 320 + 2 + 1 + 2)
    assert stats["misses"] == {"miss": 4, "diverged": 1}
    assert sum(stats["written_bytes_by_day"].values()) == 60 * BLOCK
    assert stats["evicted_bytes"] + stats["used_bytes"] == 60 * BLOCK


def test_past_the_daily_budget_parks_stay_in_ram_until_they_are_waited_for(start, run, directory):
    now_ns = time.time_ns()
    settings = {"daily_writes": 10 * BLOCK, "ram": 32 * BLOCK, "machine": Machine(clock_ns=lambda: now_ns)}
    with start(**settings) as engine:
        engine.park(tokens(10 * CHUNK)).wait()
    engine = start(**settings)
    parks = [engine.park(tokens(10 * CHUNK, seed)) for seed in range(1, 6)]
    engine.come_to_rest()
    assert (engine.stats().disk_written_bytes, engine.stats().disk.refusals) == (0, {"daily_writes": 5})
    assert [engine.reach(tokens(10 * CHUNK, seed)) for seed in (5, 1)] == [10 * CHUNK, 0]
    parks[-1].wait()
    assert engine.stats().disk_written_bytes == 10 * BLOCK
    assert engine.stats().unsaved_bytes
    now_ns += DAY_NS  # The engine's clock reads this variable.
    eventually(lambda: not engine.stats().unsaved_bytes)
    engine.park(tokens(10 * CHUNK, 9))
    assert engine.close().unsaved_bytes == 0
    stats = run("stats", directory)
    assert stats["parks_over_budget"] == 6
    assert len(stats["written_bytes_by_day"]) == 2
