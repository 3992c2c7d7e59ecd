"""Restores that hand over one part after another."""

import gc
import signal
import weakref
from functools import partial

import cupy
import numpy as np
import pytest

from strata_tiers import Layout, UsageError
from strata_tiers.stress import synthetic
from strata_tiers.stress.devices import CudaArrays
from tests.support.engine import ATTENTION, BLOCK, CHUNK, EVERYTHING, ROWS, TWO_CARDS, tokens


def restore_by_layer(engine, prompt):
    """Waits for each part alone, and checks its bytes before it waits for the next."""
    kv = engine.to_device(synthetic.blank_rows(engine.layout, len(prompt)))
    state = engine.to_device(synthetic.blank_state(engine.layout))
    restored = engine.cache.restore(prompt, kv, state, by_layer=True)
    found = {}
    for name in kv:
        restored.wait_for(name)
        found |= engine.to_host({name: kv[name]})
    assert engine.is_exact(restored, found, engine.to_host(state), engine.hashes(prompt))
    return restored


@pytest.mark.parametrize("length", [5, 10 * CHUNK, 203])
@pytest.mark.parametrize("settings", [{}, {"vram": 16 * BLOCK}, {"pinned_ram": 0}], ids=["ram", "vram", "not_pinned"])
@pytest.mark.parametrize("layout", [ATTENTION, EVERYTHING, TWO_CARDS], ids=["attention", "everything", "two_cards"])
def test_it_gives_the_bytes_and_the_counts_of_a_plain_restore(start, layout, settings, length, request):
    if layout is TWO_CARDS:
        request.getfixturevalue("two_devices")
    ids = tokens(length)
    results = []
    for restore in (restore_by_layer, lambda engine, prompt: engine.restore(prompt)):
        with start(layout, directory=None, **settings) as engine, CudaArrays(layout).streams():
            engine.park(ids)
            restored = restore(engine, [*ids, 0])
            results.append((restored.tokens, restored.usage.ram_bytes + restored.usage.vram_bytes))
    assert results[0] == results[1]
    assert results[0][0] == length


def test_a_part_is_handed_over_while_the_next_is_still_on_its_way(start, standin, schedule):
    if schedule != "lazy":
        pytest.skip("needs work to run as late as it may")
    layout = Layout({"v": ROWS["v"], "k": ROWS["k"]})  # Blocks have the parts in the order of their names.
    engine = start(layout)
    ids = tokens(20 * CHUNK)
    engine.park(ids)
    kv = engine.to_device(synthetic.blank_rows(layout, len(ids)))
    expected = engine.rows(ids)
    restored = engine.cache.restore([*ids, 0], kv, by_layer=True)
    restored.wait_for("v")
    found = engine.to_host(kv)
    assert synthetic.same_bytes(found["v"], expected["v"])
    assert not synthetic.same_bytes(found["k"], expected["k"])
    restored.wait_for()
    assert synthetic.same_bytes(engine.to_host(kv)["k"], expected["k"])


def test_rows_from_disk_are_checked_before_any_is_handed_over(start, directory):
    ids = tokens(10 * CHUNK)
    with start() as engine:
        engine.park(ids)
    victim = engine.rows(ids)["k"][6 * CHUNK].tobytes()
    (slab,) = (path for path in directory.rglob("*") if path.is_file() and victim in path.read_bytes())
    with slab.open("r+b") as file:
        file.seek(slab.read_bytes().index(victim))
        file.write(b"rot")
    restored = restore_by_layer(start(), [*ids, 0])
    assert (restored.tokens, restored.reason) == (6 * CHUNK, "damaged")


def test_an_array_is_kept_until_it_is_waited_for_and_no_longer(start):
    engine = start()
    ids = tokens(4 * CHUNK)
    engine.park(ids)
    kv = engine.to_device(synthetic.blank_rows(ATTENTION, len(ids)))
    alive = {name: weakref.ref(array) for name, array in kv.items()}
    restored = engine.cache.restore([*ids, 0], kv, by_layer=True)
    del kv
    restored.wait_for("k")
    gc.collect()
    assert alive["k"]() is None
    assert alive["v"]() is not None
    engine.close()
    assert alive["v"]() is None
    restored.wait_for("v")  # It has arrived, so the closed cache is not needed.


def test_arrays_on_the_host_are_filled_at_once(start):
    engine = start()
    ids = tokens(4 * CHUNK)
    engine.park(ids)
    kv = synthetic.blank_rows(ATTENTION, len(ids))
    kv["v"] = cupy.asarray(kv["v"])
    restored = engine.cache.restore([*ids, 0], kv, by_layer=True)
    for name, rows in engine.rows(ids).items():
        assert np.array_equal(cupy.asnumpy(kv[name]).view("u1"), rows.view("u1"))
    for wrong in ("q", ["k"]):
        with pytest.raises(UsageError, match="the layout has no"):
            restored.wait_for(wrong)


def test_a_restore_that_ctrl_c_ends_leaves_nothing_on_its_way(start, monkeypatch, request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(partial(signal.signal, signal.SIGINT, previous))
    engine = start()
    ids = tokens(4 * CHUNK)
    engine.park(ids)
    kv = engine.to_device(synthetic.blank_rows(ATTENTION, len(ids)))
    monkeypatch.setattr(engine.manager.accounts, "count_request", lambda *arguments: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        engine.cache.restore([*ids, 0], kv, by_layer=True)
    assert synthetic.same_bytes(engine.to_host(kv)["v"], engine.rows(ids)["v"])


def test_a_call_on_other_arrays_does_not_wait_for_the_layers(start, standin, schedule):
    if schedule != "lazy":
        pytest.skip("needs work to run as late as it may")
    engine = start()
    ids = tokens(20 * CHUNK)
    engine.park(ids)
    kv = engine.to_device(synthetic.blank_rows(ATTENTION, len(ids)))
    engine.cache.restore([*ids, 0], kv, by_layer=True)
    engine.park(tokens(5, 1))
    assert not synthetic.same_bytes(engine.to_host(kv)["k"], engine.rows(ids)["k"])
