"""The state at the end of a system prompt hangs on one chat's chunk, and outlives that chat."""

import pytest

from strata_tiers.blocks import keys
from strata_tiers.cache import Label
from strata_tiers.stress import synthetic

from ..support.engine import EVERYTHING, HYBRID, tokens
from .test_sessions import is_readable

SYSTEM = tokens(200, 1000)


def chat(seed):
    return SYSTEM + tokens(60, seed)


def park_chats(engine, seeds, title=lambda seed: f"Chat {seed}"):
    """Only the first parks the system prompt. The others resume from it."""
    engine.park(SYSTEM, keep=True, title=title(seeds[0])).wait()
    for seed in seeds:
        engine.park(chat(seed), title=title(seed)).wait()
        engine.come_to_rest()  # The first chat's chunk takes the place of the system prompt's tail.


def id_of(run, place, title):
    return next(row["id"] for row in run("ls", place)["conversations"] if row["title"] == title)


@pytest.mark.parametrize("layout", [HYBRID, EVERYTHING], ids=["hybrid", "everything"])
@pytest.mark.parametrize("title", ["Chat {}".format, lambda seed: Label(f"Chat {seed}", bytes([seed]))])
def test_it_passes_from_chat_to_chat_and_goes_with_the_last(start, run, directory, layout, title):
    running = start(layout)
    park_chats(running, [1, 2, 3], title)
    for seed in (1, 3):
        own_tokens = chat(seed)[200:203]
        assert is_readable(directory, own_tokens)
        planned = run("rm", directory, id_of(run, directory, f"Chat {seed}"), "--dry-run")
        assert run("rm", directory, id_of(run, directory, f"Chat {seed}"))["bytes"] == planned["bytes"]
        assert not is_readable(directory, own_tokens)
        for engine in (running, start(layout)):
            assert [engine.reach(chat(each)) for each in (seed, 9, 2)] == [200, 200, 260]
    assert run("show", directory, id_of(run, directory, "Chat 2"))["checkpoints"][0] == {"tokens": 200, "kept": True}
    assert run("verify", directory)["damaged_entries"] == 0
    run("rm", directory, id_of(run, directory, "Chat 2"))
    assert run("stats", directory)["payload_bytes"] == 0


def test_a_state_past_what_is_shared_goes(start, run, directory):
    with start(HYBRID) as engine:
        engine.park(chat(1)[:201], title="Chat 1")
        park_chats(engine, [1, 2])
        assert engine.reach(chat(1)[:201]) == 201
    run("rm", directory, id_of(run, directory, "Chat 1"))
    assert start(HYBRID).reach(chat(1)[:201]) == 200
    assert [row["states"] for row in run("ls", directory)["conversations"]] == [2]


def test_it_never_moves_onto_other_bytes_of_the_same_tokens(start, run, directory):
    with start(HYBRID) as engine:
        park_chats(engine, [1])
        rows = engine.rows(chat(2))
        rows["v"][199].view("uint8")[0] ^= 1
        engine.cache.park(chat(2), rows, synthetic.state(HYBRID, engine.hashes(chat(2))), title="Chat 2")
    run("rm", directory, id_of(run, directory, "Chat 1"))
    assert start(HYBRID).cache.match(chat(9)).tokens == 0


@pytest.mark.parametrize("is_parked_since", [False, True])
def test_an_earlier_releases_root_needs_one_park_first(start, run, directory, monkeypatch, is_parked_since):
    with monkeypatch.context() as patch:
        patch.setattr(keys, "pack_row_sizes", lambda parts: b"")
        patch.setattr(keys, "pack_siblings", lambda siblings: b"")
        with start(HYBRID) as engine:
            park_chats(engine, [1, 2])
    if is_parked_since:
        start(HYBRID).park(tokens(20)).wait()
    run("rm", directory, id_of(run, directory, "Chat 1"))
    engine = start(HYBRID)
    assert engine.reach(chat(9)) == (200 if is_parked_since else 0)
    assert engine.reach(chat(2)) == 260


@pytest.mark.parametrize("at", [201, 208, 260])
def test_drop_leaves_it(start, at):
    engine = start(HYBRID)
    park_chats(engine, [1, 2])
    engine.cache.drop(chat(1)[:at])
    assert [start(HYBRID).reach(chat(seed)) for seed in (1, 2)] == [200, 260]
