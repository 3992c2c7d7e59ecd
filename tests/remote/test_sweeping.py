"""One machine's sweep never deletes what another machine has been told is there."""

import threading

import pytest

from strata_tiers.blocks.keys import SIDE, STATE
from strata_tiers.remote import sweeping
from strata_tiers.remote.conversations import publishing

from ..support.engine import ATTENTION, HYBRID, WITH_DRAFT, tokens
from ..support.machines import names, share
from ..support.waiting import LONG_S, in_background

IDS = tokens(400)
THINNED = 192  # At a chunk's end, so that parking it again adds no branch to its page.


@pytest.fixture
def no_waiting(monkeypatch):
    """For tests in which no sweep is under way while an object is parked again."""
    monkeypatch.setattr(publishing, "outwait_sweepers", lambda requests: None)


def outgrow(engine, first=THINNED):
    """Parks enough turns that an engine with two checkpoints thins the state at `first`."""
    for end in (50, first, 260, 330, 400):
        share(engine, IDS[:end])


@pytest.mark.parametrize("length", [THINNED, 200])
@pytest.mark.parametrize("is_swept_first", [False, True])
def test_a_thinned_state_that_is_parked_again_stays(machine, no_waiting, length, is_swept_first):
    sweeper = machine(HYBRID, checkpoints=2)
    other = machine(HYBRID)
    share(other, IDS[:length])  # So that it trusts the state to be in the bucket.
    outgrow(sweeper, length)
    assert machine(HYBRID).reach(IDS[:length]) == 50
    if is_swept_first:
        sweeper.come_to_rest()
    share(other, IDS[:length])
    sweeper.close()
    assert machine(HYBRID).reach(IDS[:length]) == length


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("restarts", [False, True], ids=["goes on", "writes every page again"])
def test_a_state_that_another_machine_keeps_is_not_thinned(machine, keep, restarts):
    thinner = machine(HYBRID, checkpoints=4)
    share(thinner, IDS[:60], keep=True)
    for end in (64, 200):
        share(thinner, IDS[:end])
    share(machine(HYBRID), IDS[:64], keep=keep)
    if restarts:
        thinner.close()
        thinner = machine(HYBRID, checkpoints=4, directory=thinner.config.directory)
    for end in (260, 330, 400):
        share(thinner, IDS[:end])
    thinner.close()
    assert machine(HYBRID).reach(IDS[:64]) == (64 if keep else 60)


def test_a_state_that_is_no_longer_kept_is_swept(bucket, machine):
    engine = machine(HYBRID, checkpoints=4)
    for end in (50, 56):
        share(engine, IDS[:end], keep=True)
    engine.cache._unkeep_earlier(share(engine, IDS[:200]), after=50)
    for end in (260, 330, 400):
        share(engine, IDS[:end])
    engine.come_to_rest()
    assert machine(HYBRID).reach(IDS[:56]) == 50
    assert set(bucket.sizes("data")) == {*names(engine), *names(engine, STATE)}


def test_a_sweep_that_has_read_the_page_already_is_outwaited(bucket, machine, monkeypatch):
    def hold_deletion(request):
        if request.method == "POST":
            is_deleting.set()
            may_delete.wait(LONG_S)

    def outwait(requests):
        may_delete.set()
        swept.result(LONG_S)

    is_deleting = threading.Event()
    may_delete = threading.Event()
    monkeypatch.setattr(sweeping, "SWEEP_S", LONG_S)
    monkeypatch.setattr(publishing, "outwait_sweepers", outwait)
    sweeper = machine(HYBRID, checkpoints=2)
    outgrow(sweeper)
    bucket.network.fault = hold_deletion
    swept = in_background(sweeper.come_to_rest)
    assert is_deleting.wait(LONG_S)
    share(machine(HYBRID), IDS[:THINNED])
    outwait(None)
    assert machine(HYBRID).reach(IDS[:THINNED]) == THINNED


def test_a_sweep_that_is_slow_to_read_deletes_nothing(bucket, machine, monkeypatch):
    sweeper = machine(HYBRID, checkpoints=2)
    outgrow(sweeper)
    monkeypatch.setattr(sweeping, "SWEEP_S", 0.1)
    before = bucket.sizes()
    bucket.network.delay_s = 0.3
    sweeper.close()
    assert bucket.sizes() == before


def test_a_replaced_tail_that_is_parked_again_stays(machine, no_waiting):
    sweeper = machine()
    for end in (100, 200):
        share(sweeper, IDS[:end])
    share(machine(), IDS[:100])
    sweeper.close()
    reader = machine()
    assert reader.reach(IDS[:100]) == 100
    assert not reader.stats().remote.refusals


@pytest.mark.parametrize("layout", [ATTENTION, WITH_DRAFT], ids=["tails", "sides"])
def test_what_nobody_wants_again_is_swept(bucket, machine, layout):
    engine = machine(layout)
    for end in (30, 64, 70, 100, 192, 250, 400):
        share(engine, IDS[:end])
    for _ in range(2):  # The flusher replaces what is on disk in its second round.
        engine.come_to_rest()
    assert set(bucket.sizes("data")) == {*names(engine), *names(engine, SIDE)}


def test_a_machine_notices_that_another_has_dropped_what_it_had_sent(machine):
    writer = machine()
    share(writer, IDS[:120])
    machine().cache.drop(IDS[:100])  # Past the first chunk of the page in which the next turn begins.
    share(writer, IDS[:125])
    assert machine().reach(IDS) == 125
