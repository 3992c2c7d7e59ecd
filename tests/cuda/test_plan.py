"""Decoding from a CUDA graph."""

import random
import re
from pathlib import Path

import cupy
import numpy as np
import pytest

from strata_tiers import UsageError
from strata_tiers.stress import synthetic
from strata_tiers.stress.devices import CudaArrays
from tests.conversations.test_live import append, assert_reads
from tests.cuda.graphs import GraphEngine
from tests.support.engine import ATTENTION, AWKWARD, BLOCK, CHUNK, TWO_CARDS, tokens


@pytest.fixture(autouse=True)
def own_stream():
    with CudaArrays(ATTENTION).streams():
        yield


@pytest.mark.parametrize("vram", [0, 24 * BLOCK], ids=["no_window", "window"])
@pytest.mark.parametrize("layout", [ATTENTION, AWKWARD, TWO_CARDS], ids=["attention", "awkward", "two_cards"])
def test_one_graph_serves_steps_among_random_truncations_parks_and_plain_calls(start, layout, vram, request):
    if layout is TWO_CARDS:
        request.getfixturevalue("two_devices")
    rng = random.Random(request.node.name)
    engine = start(layout, vram=vram, resident_tokens=20)
    ids = tokens(40)
    engine.park(ids)
    with CudaArrays(layout).streams(), engine.cache.open([*ids, 0]) as sequence:
        graph = GraphEngine(layout, sequence, 150, step_tokens=4)
        for _ in range(40):
            length = len(ids)
            choice = rng.random()
            if choice < 0.15:
                del ids[max(0, length - rng.choice([1, 3, 30])) :]
                sequence.truncate(len(ids))
            elif choice < 0.22:
                sequence.park(ids)
                assert engine.reach(ids) >= len(ids) - 3
            elif choice < 0.3:
                ids += tokens(3, rng.getrandbits(30))
                append(engine, sequence, ids, length, len(ids))
                assert_reads(engine, sequence, ids, "k")
            else:
                ids += tokens(rng.randint(1, 4), rng.getrandbits(30))
                numbers = [rng.randint(-2, len(ids) + 2), len(ids) - 1, len(ids) - 21, rng.randrange(len(ids))]
                graph.step(engine.hashes(ids), length, len(ids), numbers)
                if rng.random() < 0.5:  # Otherwise the host runs ahead of the card.
                    graph.assert_read(engine.hashes(ids), length, len(ids), numbers)
        assert_reads(engine, sequence, ids, "v")


def test_dense_reads_take_the_latest_rows_from_vram(start):
    engine = start(vram=24 * BLOCK, resident_tokens=20)
    ids = tokens(101)
    engine.park(ids[:100])
    with engine.cache.open(ids) as sequence:
        GraphEngine(ATTENTION, sequence, 101).step(engine.hashes(ids), 100, 101)
        assert sequence.tokens == 101
        assert sequence.usage.vram_bytes == 2 * 20 * 256  # Two dense reads of 20 resident tokens, of 256 bytes each.


def assert_refused(engine, graph, ids, position, cause, count=1):
    """The step is refused, a replay that comes all the same changes nothing, and the plain calls go on."""
    with pytest.raises(UsageError, match=cause):
        graph.plan.advance(position, count)
    for array in (*graph.new.values(), *graph.after.values()):
        graph.arrays.fill(array, np.full(array.shape, 3, array.dtype))
    graph.replay()
    assert all((array == 3).all() for array in graph.arrays.get(graph.after).values())
    assert graph.sequence.tokens == len(ids)
    assert_reads(engine, graph.sequence, ids, "k")


@pytest.fixture
def decoding(start):
    """Gives an engine, its graph and its tokens, after one step."""

    def decoding(max_tokens=60, room_tokens=None, length=40, **settings):
        engine = start(**settings)
        ids = tokens(length + 1)
        engine.park(ids[:length]).wait()
        graph = GraphEngine(ATTENTION, engine.cache.open(ids), max_tokens, room_tokens=room_tokens)
        graph.step(engine.hashes(ids), length, length + 1)
        return engine, graph, ids

    return decoding


def test_growth_past_the_plan_or_its_arrays_is_refused(decoding):
    assert_refused(*decoding(max_tokens=41), 41, "for up to 41 tokens")
    assert_refused(*decoding(room_tokens=41), 41, "would read 42 rows of 'k', and the planned array holds 41")
    assert_refused(*decoding(), 41, "would append 2 rows", count=2)


@pytest.mark.parametrize("length", [30, 40, 42])
def test_a_step_that_does_not_follow_a_truncation_or_an_append_is_refused(start, length):
    """The planned arrays have rows enough to fill the gap, which would store rows that the engine never wrote."""
    engine = start()
    ids = tokens(42)
    with engine.cache.open([]) as sequence:
        append(engine, sequence, ids, 0, 40)
        graph = GraphEngine(ATTENTION, sequence, 60, step_tokens=16)
        graph.step(engine.hashes(ids), 40, 41)
        if length > 41:
            append(engine, sequence, ids, 41, length)
        else:
            sequence.truncate(length)
        assert_refused(engine, graph, ids[:length], 41, f"needs 'k' to have 41 rows, and it has {length}")


def test_the_per_thread_default_stream_is_refused(decoding):
    _, graph, ids = decoding()
    with cupy.cuda.Stream.ptds, pytest.raises(UsageError, match="per-thread default stream"):
        graph.plan.advance(len(ids))


def test_an_append_that_cannot_fit_beside_running_steps_evicts_nobody(decoding):
    engine, _, _ = decoding(max_tokens=11 * CHUNK, length=10 * CHUNK, ram=24 * BLOCK)
    idle_ids = tokens(4 * CHUNK, 2)
    engine.park(idle_ids).wait()
    with engine.cache.open([*idle_ids, 0]) as idle, engine.cache.open([]) as other:
        with pytest.raises(UsageError, match="must fit in the RAM tier"):
            other.append(engine.rows(tokens(14 * CHUNK, 1)))
        assert len(idle._pinned.entries) == 4


def test_rows_stay_while_steps_run_and_a_step_after_their_eviction_is_refused(decoding):
    engine, graph, ids = decoding(max_tokens=11 * CHUNK, length=10 * CHUNK, ram=24 * BLOCK)
    other_rows = engine.rows(tokens(14 * CHUNK, 1))
    with engine.cache.open([]) as other:
        with pytest.raises(UsageError, match="while a plan's steps run"):
            other.append(other_rows)
        graph.assert_read(engine.hashes(ids), len(ids) - 1, len(ids))
        graph.sequence.park(ids)
        other.append(other_rows)
        assert_refused(engine, graph, ids, len(ids), "have left RAM")


def test_ram_that_is_not_pinned_is_refused(start):
    engine = start(pinned_ram=0)
    ids = tokens(40)
    with engine.cache.open([]) as sequence:
        append(engine, sequence, ids, 0, 40)
        assert_refused(engine, GraphEngine(ATTENTION, sequence, 60), ids, 40, "not pinned")


def test_a_step_that_was_never_replayed_is_not_parked(decoding, caplog):
    engine, graph, ids = decoding()
    longer = [*ids, 7, 8]
    graph.plan.advance(41)
    graph.step(engine.hashes(longer), 42, 43)
    with pytest.raises(UsageError, match="cannot park 43 tokens: the sequence has rows for 41"):
        graph.sequence.park(longer)
    assert "never replayed" in caplog.text
    graph.plan.advance(41)  # As after Ctrl-C, the same step is prepared twice.
    graph.step(engine.hashes(longer), 41, 42)
    graph.assert_read(engine.hashes(longer), 41, 42)
    graph.sequence.park(longer[:42])
    assert engine.reach(longer) == 42


def test_two_plans_and_two_streams_take_turns(decoding):
    engine, first, ids = decoding()
    second = GraphEngine(ATTENTION, first.sequence, 50)
    for graph in (second, first, first, second):
        cupy.cuda.get_current_stream().synchronize()
        with graph.arrays.streams():
            ids.append(len(ids))
            graph.step(engine.hashes(ids), len(ids) - 1, len(ids))
            graph.assert_read(engine.hashes(ids), len(ids) - 1, len(ids))


def test_closing_gives_back_the_ram_that_was_set_aside(decoding):
    engine, graph, ids = decoding(max_tokens=50 * CHUNK, room_tokens=60)
    assert engine.shared.pool.live_blocks == 50
    graph.plan.close()
    assert engine.shared.pool.live_blocks == 3
    assert_reads(engine, graph.sequence, ids, "k")
    with pytest.raises(UsageError, match="this plan is closed"):
        graph.plan.advance(42)


def test_wrong_plans_get_clear_errors(start):
    engine = start()
    on_host = engine.rows(tokens(4))
    kv = engine.to_device(on_host)
    with engine.cache.open([]) as sequence:
        for max_tokens, cause in [(-1, "max_tokens must be"), ("9", "max_tokens must be"), (10**6, "must fit in")]:
            with pytest.raises(UsageError, match=cause):
                sequence.plan(max_tokens)
        plan = sequence.plan(10)
        with pytest.raises(UsageError, match="no append and no read"):
            plan.advance(0)
        add = plan.append(kv)
        read = plan.read(kv)
        for call, cause in [
            (read, "in the order of the plan"),
            (lambda: plan.append(kv), "appends to 'k' already"),
            (lambda: plan.read(on_host), "on the same CUDA device"),
            (lambda: plan.read({}), "at least one array"),
            (lambda: plan.read(kv, [1, 2]), "integers on device 0"),
            (lambda: plan.read(kv, cupy.asarray(np.arange(5))), "has 4 rows, and the plan needs at least 5"),
            (lambda: plan.advance(1.0), "not 1.0 and 1"),
            (lambda: [plan.read(kv) for _ in range(8)], "8 times on average"),
        ]:
            with pytest.raises(UsageError, match=cause):
                call()
    with pytest.raises(UsageError, match="live sequence is closed"):
        add()


def test_planned_launches_also_work_without_a_graph(start):
    engine = start()
    ids = tokens(4)
    kv = engine.to_device(engine.rows(ids))
    out = engine.to_device(synthetic.blank_rows(ATTENTION, 4))
    with engine.cache.open([]) as sequence, sequence.plan(4) as plan:
        launches = [plan.append(kv), plan.read(out)]
        plan.advance(0, 4)
        for launch in launches:
            launch()
        assert engine.to_host(out)["v"].tobytes() == engine.rows(ids)["v"].tobytes()


def test_the_guides_examples_for_a_card_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guide = (Path(__file__).parents[2] / "docs/embedding.md").read_text("utf-8")
    examples = re.findall(r"```python title=\"needs a card\"\n(.*?)```", guide, re.DOTALL)
    assert len(examples) == 2
    exec("\n".join(examples), {})
