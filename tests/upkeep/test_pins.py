"""A pinned conversation outlives eviction and `prune`, in every process, and also as it grows."""

import random

import pytest

from strata_tiers import Identity
from strata_tiers.cache import Label
from strata_tiers.upkeep import pinning

from ..support.engine import ATTENTION, BLOCK, CHUNK, HYBRID, tokens
from ..support.waiting import eventually

QUOTA = 200 * BLOCK
SYSTEM = tokens(70, 1000)
TITLES = {"untitled": lambda seed: None, "titled": "Chat {}".format, "session": lambda seed: Label("Hi", b"%d" % seed)}


def flood(engine, title=lambda seed: None):
    """Twice the quota, all under the same system prompt."""
    for seed in range(100, 125):
        engine.park(SYSTEM + tokens(16 * CHUNK, seed), title=title(seed)).wait()


def id_of(run, directory, length):
    (row,) = [row for row in run("ls", directory)["conversations"] if row["tokens"] == length]
    return row["id"]


def pinned_lengths(run, directory):
    return sorted(row["tokens"] for row in run("ls", directory)["conversations"] if row["pinned"])


@pytest.mark.parametrize("layout", [ATTENTION, HYBRID], ids=["attention", "hybrid"])
@pytest.mark.parametrize("title", TITLES.values(), ids=TITLES)
def test_it_outlives_eviction_as_it_grows_and_until_it_is_unpinned(start, run, directory, layout, title):
    running = start(layout, disk=QUOTA)
    chat, other = SYSTEM + tokens(130, 1), SYSTEM + tokens(131, 2)
    running.park(chat, title=title(1)).wait()
    running.park(other, title=title(2)).wait()
    run("pin", directory, id_of(run, directory, 200))
    rng = random.Random(0)
    for turn in range(4):
        dropped_thinking = rng.randrange(12) if turn else 0
        chat = chat[: len(chat) - dropped_thinking] + tokens(rng.randrange(20, 60), 10 + turn)
        running.park(chat, title=title(1)).wait()
        flood(running if turn % 2 else start(layout, disk=QUOTA), title)
    assert max(pinned_lengths(run, directory)) == len(chat)
    assert start(layout, disk=QUOTA).reach(chat) == len(chat) and running.reach(other) < len(other)
    assert run("stats", directory)["directory_bytes"] <= QUOTA

    pinned = [row["id"] for row in run("ls", directory)["conversations"] if row["pinned"]]
    assert run("unpin", directory, *pinned)["pinned_bytes"] == 0
    flood(running, title)
    assert running.reach(chat) < len(chat)


def test_a_later_title_or_none_keeps_it_pinned(start, run, directory):
    engine = start(disk=QUOTA)
    engine.park(tokens(100), title="First").wait()
    run("pin", directory, id_of(run, directory, 100))
    engine.park(tokens(100) + tokens(90, 1), title="Second").wait()
    flood(engine)
    assert engine.reach(tokens(100) + tokens(90, 1)) == 190


def test_another_chat_with_the_same_title_is_not_pinned(start, run, directory):
    engine = start()
    for length in (200, 201):
        engine.park(SYSTEM + tokens(length, length), title="Sum this up").wait()
    run("pin", directory, id_of(run, directory, 270))
    engine.park(tokens(300, 7), title="Sum this up").wait()
    engine.park(SYSTEM + tokens(200, 200) + tokens(5), title="Sum this up", salt="another").wait()
    assert pinned_lengths(run, directory) == [270]


def test_a_whole_file_and_the_notes_on_it_are_pinned_by_their_title(start, run, directory):
    engine = start(disk=QUOTA)
    files, notes = (engine.backend.blobs(Identity(name)) for name in ("files", "notes"))
    files.put(b"turn 1", random.randbytes(3 * BLOCK), tokens=50, title="Chat")
    files.wait()
    run("pin", directory, id_of(run, directory, 50))
    files.put(b"turn 2", random.randbytes(4 * BLOCK), tokens=60, title="Chat")
    files.drop([b"turn 1"])
    notes.put(b"its note", b"text", title="Chat")
    notes.put(b"another note", b"text", title="Another")
    flood(engine)
    assert files.stored_here([b"turn 2"]) == [True]
    assert notes.stored_here([b"its note", b"another note"]) == [True, False]


@pytest.mark.parametrize("options", [("--max-size", "0"), ("--older-than", "0s"), ("--model", "model")])
def test_prune_spares_it_and_rm_does_not(start, run, directory, capsys, options):
    with start(HYBRID) as engine:
        engine.park(tokens(50, 1), title="Kept")
        engine.park(tokens(100, 1), title="Kept")
        engine.park(tokens(101, 2), title="Pruned")
    run("pin", directory, id_of(run, directory, 100))
    planned = run("prune", directory, *options, "--dry-run")
    assert run("prune", directory, *options)["bytes"] == planned["bytes"] > 0
    (row,) = run("ls", directory)["conversations"]
    assert (row["title"], row["states"], row["pinned"]) == ("Kept", 2, True)
    run("rm", directory, row["id"])
    start(HYBRID).park(tokens(100, 1), title="Kept").wait()
    assert pinned_lengths(run, directory) == []


def test_past_its_share_pin_refuses_and_pins_nothing(start, run, directory, monkeypatch):
    with start(disk=QUOTA) as engine:
        for blocks in (2, 3, 60, 61):
            engine.park(tokens(blocks * CHUNK, blocks))
    ids = {blocks: id_of(run, directory, blocks * CHUNK) for blocks in (2, 3, 60, 61)}
    assert run("pin", directory, ids[60], ids[60]) == {
        "ids": [ids[60]],
        "pinned_bytes": 60 * BLOCK,
        "most_pinned_bytes": QUOTA // 2,
    }
    error = run("pin", directory, ids[2], ids[61], code=1)["error"]
    assert "50% of the quota" in error and "unpin another" in error
    monkeypatch.setattr(pinning, "MOST_PINS", 2)
    assert "may have 2 pins" in run("pin", directory, ids[2], ids[3], code=1)["error"]
    assert pinned_lengths(run, directory) == [60 * CHUNK]


def test_a_park_keeps_what_fits_beside_the_pins_and_a_pinned_one_may_fill_the_quota(start, run, directory):
    engine = start(disk=QUOTA, io_timeout_s=2)
    engine.park(tokens(80 * CHUNK)).wait()
    run("pin", directory, id_of(run, directory, 80 * CHUNK))
    eventually(lambda: engine.shared.tree.user_pins.pins)
    parked = engine.park(tokens(120 * CHUNK, 1))
    parked.wait()
    assert 0 < parked.tokens < 120 * CHUNK and engine.reach(tokens(120 * CHUNK, 1)) == parked.tokens
    grown = tokens(80 * CHUNK) + tokens(50 * CHUNK, 2)
    engine.park(grown).wait()
    assert start().reach(grown) == len(grown)


def test_a_quota_that_is_lowered_under_the_pins_still_holds(start, run, directory, caplog):
    with start(disk=QUOTA) as engine:  # On Windows, a slab cannot shrink while it is open.
        engine.park(tokens(80 * CHUNK))
    run("pin", directory, id_of(run, directory, 80 * CHUNK))
    start(disk=QUOTA // 4).close()
    assert run("stats", directory)["directory_bytes"] <= QUOTA // 4 and "over its whole quota" in caplog.text


def test_a_turn_that_a_pin_misses_is_not_shown_as_pinned_and_can_be_pinned(start, run, directory):
    question, answer = tokens(100), tokens(50, 2)
    engine = start(disk=QUOTA)
    engine.park(question + tokens(300, 1) + answer).wait()
    run("pin", directory, id_of(run, directory, 450))
    next_turn = question + answer + tokens(100, 3)
    engine.park(next_turn).wait()
    assert pinned_lengths(run, directory) == []
    run("pin", directory, id_of(run, directory, 250))
    run("prune", directory, "--max-size", "0")
    assert engine.reach(next_turn) == 250


@pytest.mark.parametrize("title", [None, "Hi", Label("Hi", b"session")])
def test_a_pin_that_fits_too_many_keeps_its_own_and_the_latest_and_leaves_room(start, run, directory, title):
    system = tokens(300)
    engine = start(disk=QUOTA)
    engine.park(system + tokens(100, 1), title=title).wait()
    run("pin", directory, id_of(run, directory, 400))
    for seed in range(2, 30):
        engine.park(system + tokens(200, seed), title=title).wait()
    flood(engine)
    assert [engine.reach(system + tokens(*each)) for each in ((100, 1), (200, 29), (200, 2))] == [400, 500, 300]
    assert engine.reach(SYSTEM + tokens(16 * CHUNK, 124)) == len(SYSTEM) + 16 * CHUNK
