"""Live sequences. The CUDA tests run this file again with the arrays on a device."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from strata_tiers import UsageError
from strata_tiers.stress import synthetic
from strata_tiers.transfer.machine import Machine

from ..support.engine import ATTENTION, AWKWARD, BLOCK, CHUNK, EVERYTHING, WITH_DRAFT, tokens

ROW_BYTES = 128  # Of "k" or "v", for one token.


@pytest.fixture
def windowed(start):
    """Like `start`, for an engine with a small VRAM tier. Without a card, host memory plays that tier."""

    def windowed(layout=ATTENTION, **settings):
        defaults = {"vram": 12 * BLOCK, "machine": Machine(host_vram=True)}
        return start(layout, **defaults | settings)

    return windowed


def append(engine, sequence, ids, start, end, variant=0):
    """Appends the rows of `ids[start:end]`."""
    rows = synthetic.rows(engine.layout, engine.hashes(ids, variant=variant), start, end)
    sequence.append(engine.to_device(rows))


def assert_reads(engine, sequence, ids, name, rows=None):
    """Reads some rows of one part, or all of them, and asserts that they are the rows of `ids`."""
    expected = synthetic.part_rows(engine.layout, name, engine.hashes(ids))
    if rows is not None:
        expected = expected[rows]
    out = engine.to_device({name: np.zeros_like(expected)})
    sequence.read(out, rows)
    assert synthetic.same_bytes(engine.to_host(out)[name], expected)


@pytest.mark.parametrize("layout", [ATTENTION, AWKWARD], ids=["attention", "awkward"])
@pytest.mark.parametrize("vram", [0, 12 * BLOCK])
def test_rows_come_back_by_range_or_selection(windowed, layout, vram):
    engine = windowed(layout, vram=vram)
    ids = tokens(400)
    with engine.cache.open([]) as sequence:
        for start, end in [(0, 390), (390, 391), (391, 400)]:
            append(engine, sequence, ids, start, end)
            for name in layout.per_token:
                assert_reads(engine, sequence, ids[:end], name)
        assert sequence.tokens == 400
        for rows in (slice(5, 77), slice(-3, None), slice(0, 90, 7), slice(9, 9), [99, 0, 17, 17, 16], []):
            for name in layout.per_token:
                assert_reads(engine, sequence, ids, name, rows)
    engine.check()


def test_the_window_serves_recent_rows_and_the_next_part_is_fetched_ahead(windowed):
    engine = windowed(vram=24 * BLOCK, resident_tokens=4 * CHUNK)
    ids = tokens(12 * CHUNK)
    engine.park(ids)
    engine.close()
    engine = windowed(vram=24 * BLOCK, resident_tokens=4 * CHUNK)
    with engine.cache.open([*ids, 0]) as sequence:
        assert sequence.tokens == len(ids)
        assert sequence.usage.pcie_bytes == 0
        assert_reads(engine, sequence, ids, "k", [3, 100])
        assert sequence.usage.pcie_bytes == 2 * ROW_BYTES
        assert_reads(engine, sequence, ids, "k")
        before = sequence.usage
        assert_reads(engine, sequence, ids, "v")
        assert sequence.usage.vram_bytes - before.vram_bytes == 8 * CHUNK * ROW_BYTES  # Fetched while k was in use.
        before = sequence.usage
        assert_reads(engine, sequence, ids, "k", np.arange(8 * CHUNK, 12 * CHUNK))
        assert sequence.usage.pcie_bytes == before.pcie_bytes


def test_the_parts_that_came_next_last_time_are_fetched_ahead(windowed):
    engine = windowed(AWKWARD, vram=200 * BLOCK, resident_tokens=0)
    ids = tokens(120)
    with engine.cache.open([]) as sequence:
        append(engine, sequence, ids, 0, len(ids))
        for _ in range(2):
            assert_reads(engine, sequence, ids, "index")
            before = sequence.usage
            assert_reads(engine, sequence, ids, "v")
            assert_reads(engine, sequence, ids, "k")
        assert sequence.usage.ram_bytes == before.ram_bytes
        assert engine.stats().usage == sequence.usage
    assert engine.stats().usage == sequence.usage


def test_short_sequences_each_get_a_window_and_give_it_back(windowed):
    engine = windowed(vram=160 * BLOCK)
    ids = tokens(50)
    with engine.cache.open([]) as first, engine.cache.open([]) as second:
        for sequence in (first, second):
            append(engine, sequence, ids, 0, 50)
            assert_reads(engine, sequence, ids, "k")
            assert sequence.usage.vram_bytes == 50 * ROW_BYTES
            assert sequence.usage.ram_bytes == 0
        assert engine.stats().vram.used_bytes == 128 * BLOCK
    assert engine.stats().vram.used_bytes == 0


@pytest.mark.parametrize("on_host", [False, True])
def test_without_the_check_a_bad_row_number_gives_zeros(start, windowed, on_host):
    engine = start(AWKWARD) if on_host else windowed(AWKWARD)
    ids = tokens(100)
    numbers = [24, -1, 25, 99, 100, 2**40, 0]
    with engine.cache.open([]) as sequence:
        append(engine, sequence, ids, 0, 100)
        rows = {name: engine.rows(ids)[name] for name in ("k", "index")}
        out = {name: np.ones_like(array[:7]) for name, array in rows.items()}
        if not on_host:
            out = engine.to_device(out)
        sequence.read(out, numbers, check=False)
        found = out if on_host else engine.to_host(out)
        for name, array in found.items():
            for row, number in zip(array, numbers, strict=True):
                expected = rows[name][number] if 0 <= number < len(rows[name]) else np.zeros_like(row)
                assert row.tobytes() == expected.tobytes()


MIXED_SETTINGS = [
    {"vram": 0},
    {"vram": 40 * BLOCK, "resident_tokens": 20},
    {"vram": 9 * BLOCK},
    {"vram": 400 * BLOCK},
    {"vram": 30 * BLOCK, "ram": 40 * BLOCK},
]


@pytest.mark.parametrize(("seed", "settings"), list(enumerate(MIXED_SETTINGS)))
def test_any_mix_of_appends_reads_truncations_and_parks(windowed, monkeypatch, seed, settings):
    monkeypatch.setattr("strata_tiers.transfer.address_table.LEAST_DEVICE_BLOCKS", 1)
    monkeypatch.setattr("strata_tiers.transfer.window.LEAST_TOKENS", 1)
    engine = windowed(AWKWARD, **settings)
    rng = random.Random(seed)
    ids = []
    with engine.cache.open([]) as sequence:
        for step in range(150):
            action = rng.choice(["append", "append", "read", "read", "read", "truncate", "park"])
            if action == "append" and len(ids) < 400:
                if "ram" in settings:
                    sequence.park(ids)
                start = len(ids)
                ids = ids + tokens(rng.choice([1, 1, 3, 40]), step)
                rows = synthetic.rows(AWKWARD, engine.hashes(ids), start, len(ids))
                sequence.append(engine.to_device(rows) if rng.random() < 0.8 else rows)
            elif action == "truncate":
                removed = rng.choice([1, 2, 30])
                ids = ids[: max(0, len(ids) - removed)]
                sequence.truncate(len(ids))
            elif action == "park":
                sequence.park(ids)
            elif len(ids) >= 4:
                name = rng.choice(list(AWKWARD.per_token))
                count = len(ids) // AWKWARD.per_token[name].every
                a_range = slice(*sorted(rng.choices(range(count + 1), k=2)))
                a_selection = rng.choices(range(count), k=9)
                assert_reads(engine, sequence, ids, name, rng.choice([None, a_range, a_selection]))
    engine.check()


def test_parking_hands_over_the_blocks_that_are_in_ram(windowed):
    engine = windowed()
    ids = tokens(10 * CHUNK)
    with engine.cache.open(ids) as sequence:
        append(engine, sequence, ids, 0, len(ids))
        blocks = [entry.ram for entry in sequence._main.entries]
        parked = sequence.park(ids)
        assert parked.tokens == len(ids)
        assert parked.usage.pcie_bytes == 0
        assert [entry.ram for entry in engine.shared.tree.entries.values() if entry.size] == blocks
    assert engine.reach(ids) == len(ids)


def test_a_sequence_goes_on_after_a_park_and_a_restart(windowed):
    ids = tokens(150)
    for start, end in [(0, 70), (70, 150)]:
        with windowed(EVERYTHING) as engine:
            state = engine.to_device(synthetic.blank_state(EVERYTHING))
            sequence = engine.cache.open(ids, state)
            assert sequence.tokens == sequence.restored.tokens == start
            for stop in (end - 9, end):
                append(engine, sequence, ids, sequence.tokens, stop)
                state_at_stop = synthetic.state(EVERYTHING, engine.hashes(ids), stop)
                sequence.park(ids[:stop], engine.to_device(state_at_stop))
            assert_reads(engine, sequence, ids[:end], "draft_v")
    engine = windowed(EVERYTHING)
    assert [engine.reach(ids[:stop]) for stop in (61, 70, 141, 150)] == [61, 70, 141, 150]


@pytest.mark.parametrize("keep", [95, 2 * CHUNK, 5, 0])
def test_truncating_replaces_rows_and_leaves_what_was_parked(windowed, keep):
    engine = windowed()
    ids = tokens(100)
    other = ids[:keep] + tokens(100 - keep, 1)
    with engine.cache.open([]) as sequence:
        append(engine, sequence, ids, 0, 100)
        sequence.park(ids)
        assert_reads(engine, sequence, ids, "v")
        with pytest.raises(UsageError, match="truncate first"):
            sequence.park(other)
        sequence.truncate(keep)
        append(engine, sequence, other, keep, 100)
        assert_reads(engine, sequence, other, "k")
        sequence.park(other)
    assert engine.reach(ids) == engine.reach(other) == 100


def test_a_prefix_larger_than_ram_is_read_through_it(windowed):
    engine = windowed(ram=16 * BLOCK)
    ids = tokens(60 * CHUNK)
    engine.park(ids[:-20])
    with engine.cache.open(ids) as sequence:
        append(engine, sequence, ids, sequence.tokens, len(ids))
        assert_reads(engine, sequence, ids, "k")
        assert_reads(engine, sequence, ids, "v", [0, 500, len(ids) - 1])
        assert sequence.park(ids).tokens == len(ids)
    engine.check()


def test_absent_draft_rows_read_as_zeros(windowed):
    engine = windowed(WITH_DRAFT)
    ids = tokens(150)
    engine.park(ids[:70])
    engine.park(ids, draft=False)
    with engine.cache.open([*ids, 0]) as sequence:
        assert sequence.restored.missing == {"draft_k": 70, "draft_v": 70}
        assert_reads(engine, sequence, ids, "draft_k", slice(70))
        out = engine.to_device({"draft_k": np.ones((80, 24), "int8")})
        sequence.read(out, slice(70, 150))
        assert not engine.to_host(out)["draft_k"].any()


def test_new_rows_must_fit_in_ram_until_they_are_parked(windowed):
    engine = windowed(ram=16 * BLOCK)
    ids = tokens(24 * CHUNK)
    with engine.cache.open([]) as sequence:
        append(engine, sequence, ids, 0, 12 * CHUNK)
        with pytest.raises(UsageError, match="must fit in the RAM tier"):
            append(engine, sequence, ids, 12 * CHUNK, 24 * CHUNK)
        assert sequence.tokens == sequence.park(ids[: 12 * CHUNK]).tokens == 12 * CHUNK
        append(engine, sequence, ids, 12 * CHUNK, 24 * CHUNK)
        assert_reads(engine, sequence, ids, "k")


def test_a_restored_prefix_gives_way_to_another_sequences_new_rows(windowed):
    engine = windowed(ram=16 * BLOCK)
    long = tokens(60 * CHUNK)
    short = tokens(10 * CHUNK, 1)
    engine.park(long).wait()
    with engine.cache.open([*long, 0]) as first, engine.cache.open(short) as second:
        append(engine, second, short, 0, len(short))
        assert_reads(engine, first, long, "k")
        assert_reads(engine, second, short, "k")


def test_threads_take_room_from_one_anothers_sequences(windowed):
    engine = windowed(ram=24 * BLOCK)
    conversations = [tokens(33 * CHUNK, seed) for seed in range(3)]
    for ids in conversations:
        engine.park(ids[: 30 * CHUNK - 3]).wait()

    def go_on(ids):
        for _ in range(10):
            with engine.cache.open(ids) as sequence:
                append(engine, sequence, ids, sequence.tokens, len(ids))
                assert_reads(engine, sequence, ids, "v")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(go_on, conversations))


def test_rows_in_ram_outlive_their_entries(windowed):
    engine = windowed()
    ids = tokens(100)
    engine.park(ids)
    with engine.cache.open([*ids, 0]) as sequence:
        engine.cache.drop(ids[:1])
        assert_reads(engine, sequence, ids, "k")
        assert sequence.park(ids).tokens == engine.reach(ids) == 100
    engine.check()


def test_mistakes_are_named(windowed):
    engine = windowed()
    ids = tokens(20)
    out = engine.to_device(synthetic.blank_rows(ATTENTION, 5))
    with engine.cache.open([]) as sequence:
        append(engine, sequence, ids, 0, 10)
        for call, message in [
            (lambda: sequence.read(out, [10]), "row 10 is outside"),
            (lambda: sequence.read(out, [-1]), "rows must be from 0"),
            (lambda: sequence.read(out, slice(8, 11)), "outside the 10 rows"),
            (lambda: sequence.read(out), "has 5 rows, and 10"),
            (lambda: sequence.truncate(11), "cannot truncate"),
            (lambda: sequence.park(ids), "has rows for 10"),
        ]:
            with pytest.raises(UsageError, match=message):
                call()
        assert_reads(engine, sequence, ids[:10], "k")
    with pytest.raises(UsageError, match="closed"):
        sequence.truncate(0)
