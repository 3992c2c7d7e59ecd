"""Hybrid models: states, thinning and branches."""

import itertools

import pytest

from strata_tiers import Media, UsageError

from ..support.engine import BLOCK, EVERYTHING, HYBRID, tokens


def restorable(engine, ids, points):
    """Those of the points at which a restore can end, because a state is stored there."""
    return [point for point in points if engine.restore([*ids[:point], 60_000]).tokens == point]


@pytest.mark.parametrize("order", [1, -1])
def test_the_match_ends_at_the_deepest_state(start, order):
    engine = start(HYBRID)
    ids = tokens(1000)
    for length, state in [(600, True), (1000, False)][::order]:
        engine.park(ids[:length], state=state)
    restored = engine.restore([*ids, 0])
    assert (restored.tokens, restored.matched, restored.reason) == (600, 1000, "no_state")
    assert engine.restore([*ids[:599], 60_000, 1]).tokens == 0


def test_rows_without_any_state_restore_nothing(start):
    engine = start(HYBRID)
    assert engine.park(tokens(100), state=False).tokens == engine.reach(tokens(100)) == 0


def test_a_state_moves_when_its_tail_is_replaced(start):
    ids = tokens(40)
    with start(HYBRID) as engine:
        for length in (18, 21, 40):
            engine.park(ids[:length]).wait()
    engine = start(HYBRID)
    assert restorable(engine, ids, range(41)) == [0, 18, 21, 40]
    assert engine.stats().disk.used_bytes == (3 + 3 * 2) * BLOCK  # Three chunks, and three states of two blocks.
    assert engine.park(ids[:18]).usage.written_bytes == 0


@pytest.mark.parametrize("durable", [False, True])
def test_thinning_keeps_six_with_older_ones_further_apart(start, durable):
    engine = start(HYBRID, save="shutdown")
    ids = tokens(1230)
    points = range(30, 1231, 30)
    parked = engine.park(ids[:30], keep=True)
    for point in points[1:]:
        parked = engine.park(ids[:point], base=parked)
        if durable:
            parked.wait()
    engine.close()
    kept = restorable(start(HYBRID), ids, points)
    gaps = [after - before for before, after in itertools.pairwise(kept)]
    assert len(kept) == 6
    assert kept[0] == 30
    assert kept[-1] == 1230
    assert gaps == sorted(gaps, reverse=True)
    assert gaps[0] >= 4 * gaps[-1]


def test_a_state_thinned_before_its_turn_is_never_written(start):
    engine = start(HYBRID, save="shutdown", checkpoints=2)
    ids = tokens(160)
    for point in range(16, 161, 16):
        engine.park(ids[:point])
    engine.park(ids).wait()
    engine.come_to_rest()
    assert engine.stats().disk_written_bytes == 10 * BLOCK + 2 * 6008  # A state has 6008 bytes.


def test_a_point_that_a_branch_stands_on_is_never_thinned(start):
    engine = start(HYBRID, checkpoints=2)
    ids = tokens(600)
    branch = ids[:70] + tokens(30, 1)
    for each in (ids[:60], ids[:90]):
        engine.park(each)
    engine.park(branch)
    for point in range(120, 601, 30):
        engine.park(ids[:point])
    engine.close()
    engine = start(HYBRID)
    assert restorable(engine, ids, range(30, 601, 30)) == [60, 600]
    assert engine.reach(branch) == 100


def test_forty_turns_whose_template_drops_thinking(start):
    engine = start(EVERYTHING, disk="32MiB")
    history = tokens(50)
    checkpoint = 0
    for turn in range(40):
        history += tokens(11, 100 + turn)
        prompt = [*history, 7, 8]  # The generation prompt opens a thinking block.
        restored = engine.restore(prompt)
        assert restored.tokens == checkpoint
        parked = engine.park(history, base=restored)
        checkpoint = len(history)
        answer = tokens(9, 200 + turn)
        engine.park(prompt + tokens(20, 300 + turn) + answer, base=parked)
        history += [9, *answer]
        if turn % 7 == 0:
            engine.close()
            engine = start(EVERYTHING, disk="32MiB")


def test_a_poisoned_state_is_dropped_with_all_that_followed(start):
    engine = start(HYBRID)
    ids = tokens(100)
    for point in (20, 35, 40, 100):
        engine.park(ids[:point]).wait()
    assert engine.cache.drop(ids[:40]) > 0
    assert engine.cache.drop(tokens(40, 1)) == 0
    assert restorable(engine, ids, [20, 35, 40, 100]) == [20, 35]
    assert restorable(start(HYBRID), ids, [20, 35, 40, 100]) == [20, 35]


def test_the_engine_is_told_where_to_stop(start):
    cache = start(HYBRID, checkpoint_every=100).cache
    stops = []
    position = 0
    while position < 350:
        position = cache.next_checkpoint(position, 350, boundaries=[30, 340], media=[Media(190, 20, b"x")])
        stops.append(position)
    assert stops == [30, 100, 210, 300, 340, 350]
    with pytest.raises(UsageError, match="in order"):
        cache.next_checkpoint(10, 5)


def test_a_prefill_stops_where_it_parts_from_a_stored_conversation(start):
    engine = start(HYBRID, checkpoint_every=100)
    system = tokens(250)
    first, second, third = (system + tokens(20, seed) for seed in (1, 2, 3))

    def stops(prompt):
        found = [engine.restore(prompt).tokens]
        while found[-1] < len(prompt):
            found.append(engine.cache.next_checkpoint(found[-1], len(prompt)))
        return found

    engine.park(first)
    assert stops(second) == [0, 100, 200, 250, 270]
    engine.park(second[:250])
    assert stops(third) == [250, 270]
    assert stops(system[:30] + tokens(120, 4)) == stops(tokens(150, 5)) == [0, 100, 150]  # Too little is shared.
