import pytest

from strata_tiers import Request, Slot, Slots, UsageError

from .support.batch_engine import LAYOUT, SOLO, BatchEngine, new_slot, uncached
from .support.engine import BLOCK, CHUNK, tokens


def steps(engine, count, groups=(0, 1)):
    for _ in range(count):
        for group in groups:
            engine.step(group)


def test_four_slots_in_two_groups_continue_identically_after_a_restart(start):
    prompts = [tokens(20) + tokens(30 + seed, seed + 1) for seed in range(5)]
    with start(LAYOUT, checkpoint_every=20) as first:
        engine = BatchEngine(first.cache)
        assert [engine.admit(index, Request(prompts[index])) for index in range(4)] == [0, 20, 20, 20]
        steps(engine, 5)
        said = {0: engine.finish(0)}  # Padding reaches it at its group's next step.
        steps(engine, 3)
        said[1] = engine.cancel(1)
        said[2] = engine.finish(2)
        engine.admit(2, Request(prompts[4]))  # Overwrites a finished slot.
        steps(engine, 4)
        said[3] = engine.finish(3)  # It ends at shutdown.
        said[4] = engine.tokens[2]  # It is cut off by the shutdown.
        engine.slots.close()

    engine = BatchEngine(start(LAYOUT, checkpoint_every=20).cache)
    for batch in ([0, 1, 2, 3], [4]):
        for index, number in enumerate(batch):
            expected = len(prompts[number]) - 1 if number in (1, 4) else len(said[number]) - 1
            assert engine.admit(index, Request([*said[number], 7, 8])) == expected
        steps(engine, 129)
        for index, number in enumerate(batch):
            assert engine.finish(index) == uncached([*said[number], 7, 8], 128)


def test_a_request_keeps_its_checkpoints_and_its_usage_through_every_segment(start):
    cache = start(LAYOUT, checkpoint_every=50).cache
    engine = BatchEngine(cache)
    request = Request(tokens(121))
    engine.admit(0, request)
    steps(engine, 3)
    engine.cancel(0)  # It yields.
    assert engine.admit(3, request) == 120
    steps(engine, 3)
    engine.move(3, SOLO)
    steps(engine, 3, groups=(1, 2))
    said = engine.finish(SOLO)
    engine.slots.close()
    assert said == uncached(request.prompt, 6)
    assert request.segments == 3
    assert request.usage == cache.stats().usage
    assert request.usage.tokens_restored == 120
    slot = new_slot()
    reached = [cache.restore([*said[:end], 0], slot.kv, slot.state).tokens for end in (60, 110, 122, 126)]
    assert reached == [50, 100, 120, 126]


def test_the_next_turn_finds_a_slot_that_has_only_just_finished(start):
    engine = BatchEngine(start(LAYOUT).cache)
    engine.admit(0, Request(tokens(30)))
    steps(engine, 4)
    said = list(engine.finish(0))
    assert engine.admit(2, Request([*said, 1, 2])) == len(said)


def test_a_switch_at_a_full_quota_keeps_the_conversation_that_comes_in(start):
    engine = start(disk=70 * BLOCK, ram=8 * BLOCK)
    length = 15 * CHUNK
    for seed in range(3):
        engine.park(tokens(length, seed)).wait()
    with Slots(engine.cache, [Slot(engine.rows(tokens(length + 1, 9)))]) as slots:
        slots.admit(0, Request(tokens(length, 9)))
        slots.finish(0, tokens(length, 9))
        assert slots.admit(0, Request([*tokens(length, 0), 1])).tokens == length
    assert engine.reach(tokens(length, 9)) == length
    assert engine.reach(tokens(length, 1)) < length


def test_a_bad_finish_fails_only_its_own_request(start, caplog):
    engine = start()
    rows = [engine.rows(tokens(100, seed)) for seed in range(2)]
    slots = Slots(engine.cache, map(Slot, rows))
    for seed in range(2):
        slots.admit(seed, Request(tokens(100, seed)))
    with pytest.raises(UsageError, match="101"):
        slots.finish(0, [*tokens(100), 7])
    for seed in range(2):
        slots.finish(seed, tokens(100, seed))
    del rows[0]["v"]  # It goes wrong only after `finish` has accepted it.
    assert slots.admit(1, Request([*tokens(100, 1), 7])).tokens == 100
    assert "slot 0 is not parked" in caplog.text


def test_mistakes_are_named(start):
    slots = Slots(start(LAYOUT).cache, [new_slot(), new_slot()])
    slots.admit(0, Request([1, 2, 3]))
    for call, message in [
        (lambda: slots.admit(0, Request([1])), "still runs a request"),
        (lambda: slots.admit(2, Request([1])), "no slot 2"),
        (lambda: slots.cancel(1), "no running request"),
        (lambda: slots.checkpoint(0, 4), "within the prompt"),
        (lambda: slots.finish(0, [1, 9, 3, 4]), "do not begin with its prompt"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()
