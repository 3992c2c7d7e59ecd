"""The main job, case by case. The CUDA tests run this file again with the arrays on a device."""

import numpy as np
import pytest

from strata_tiers import Identity, Layout, Media, Part, Usage
from strata_tiers.stress import synthetic

from ..support.engine import ATTENTION, AWKWARD, BLOCK, CHUNK, EVERYTHING, HYBRID, ROWS, WITH_DRAFT, tokens

TOKEN_BYTES = BLOCK // CHUNK


@pytest.mark.parametrize("disk_io", ["mapped", "direct", "auto"])
@pytest.mark.parametrize("layout", [ATTENTION, EVERYTHING], ids=["attention", "everything"])
def test_a_conversation_survives_a_restart(start, layout, disk_io):
    ids = tokens(100)
    with start(layout, disk_io=disk_io) as engine:
        assert engine.park(ids).tokens == 100
    restored = start(layout, disk_io=disk_io).restore([*ids, 1, 2])
    assert (restored.tokens, restored.reason, restored.missing) == (100, "end", {})
    assert restored.usage.disk_bytes > 0
    assert restored.usage.ram_bytes == 0


@pytest.mark.parametrize("shared", [0, 1, CHUNK - 1, CHUNK, CHUNK + 1, 99])
def test_the_match_is_exact_to_the_token(start, shared):
    engine = start()
    ids = tokens(100)
    engine.park(ids)
    restored = engine.restore([*ids[:shared], 60_000, 60_001, *ids[shared + 2 :]])
    assert (restored.tokens, restored.matched) == (shared, shared)
    assert restored.reason == ("diverged" if shared else "miss")


def test_the_last_token_of_the_prompt_is_left_to_the_engine(start):
    engine = start()
    ids = tokens(2 * CHUNK)
    engine.park(ids)
    assert engine.restore(ids).tokens == 2 * CHUNK - 1
    assert engine.restore(ids).reason == "complete"
    assert engine.restore(ids[:1]).tokens == 0
    assert engine.restore([]).tokens == 0
    assert engine.park([]).tokens == 0


def test_a_row_per_four_tokens_rounds_the_match_down(start):
    engine = start(AWKWARD)
    ids = tokens(47)
    assert engine.park(ids).tokens == 44
    assert engine.restore([*ids[:42], 60_000]).tokens == 40


def test_a_shared_prefix_is_stored_once_and_a_repeat_writes_nothing(start):
    engine = start()
    prefix = tokens(5 * CHUNK)
    engine.park(prefix + tokens(CHUNK, 1)).wait()
    assert engine.park(prefix + tokens(CHUNK, 2)).usage.written_bytes == BLOCK
    engine.close()
    engine = start()
    for ids in (prefix + tokens(CHUNK, 1), prefix, prefix[:-5]):
        parked = engine.park(ids)
        parked.wait()
        assert parked.tokens == len(ids)
        assert parked.usage.written_bytes == 0
    assert engine.stats().disk.used_bytes == 7 * BLOCK
    assert engine.stats().disk_written_bytes == 0


def test_equal_tokens_with_other_bytes_are_never_spliced(start):
    engine = start()
    ids = tokens(100)
    engine.park(ids, variant=1)
    engine.park(ids[:50], variant=2)
    assert engine.reach(ids, variant=1) == 100
    assert engine.reach(ids[:50], variant=2) == 50
    engine.park(ids, variant=1)
    engine.close()
    assert start().reach(ids[:50], variant=1) == 50


@pytest.mark.parametrize("ram", [0, 8 * BLOCK])
def test_a_conversation_larger_than_ram_streams_through_it(start, ram):
    layout = Layout(ROWS, {"big": ((20 * BLOCK,), "uint8")})
    ids = tokens(100 * CHUNK)
    engine = start(layout, ram=ram)
    assert engine.park(ids).tokens == engine.reach(ids) == len(ids)
    assert engine.stats().ram.used_bytes <= ram


def test_base_skips_whole_chunks_that_still_match(start):
    engine = start()
    ids = tokens(100)
    engine.park(ids[:70])
    restored = engine.restore(ids)
    kv = synthetic.rows(ATTENTION, engine.hashes(ids))
    for rows in kv.values():
        rows[:64] = 0  # A copy of these would be wrong, so an exact restore shows that none was made.
    assert engine.cache.park(ids, engine.to_device(kv), base=restored).tokens == engine.reach(ids) == 100


def test_base_is_not_trusted_past_a_changed_token_salt_or_eviction(start):
    engine = start()
    ids = tokens(100)
    base = engine.park(ids)
    edited = [*ids[:20], 60_000, *ids[21:]]
    engine.park(edited, base=base)
    engine.park(ids, salt="other", base=base)
    assert engine.reach(edited) == engine.reach(ids, salt="other") == 100
    engine.cache.drop(ids[:40])
    assert engine.reach(ids) == 32
    assert engine.park(ids, base=base).tokens == engine.reach(ids) == 100


@pytest.mark.parametrize(
    "other",
    [
        {"model": "fine-tune"},
        {"model": Identity("model", adapter="b")},
        {"identity_text": "other"},
        {"layout": Layout({name: (shape, "int16") for name, (shape, _) in ROWS.items()})},
        {"layout": Layout({name: ((4, 2, 8), dtype) for name, (_, dtype) in ROWS.items()})},
        {"layout": Layout({name.upper(): part for name, part in ROWS.items()})},
        {"layout": HYBRID},
    ],
)
def test_another_identity_misses(start, other):
    ids = tokens(50)
    start().park(ids).wait()
    assert start(**other).reach(ids) == 0
    assert start().reach(ids) == 50


@pytest.mark.parametrize("optional", [False, True])
def test_a_tail_may_be_too_short_for_any_row(start, optional):
    parts = {"index": Part((1024,), "int8", every=4, optional=optional)}
    if optional:
        parts |= ROWS  # A layout needs a required part.
    engine = start(Layout(parts), vram=16 * BLOCK)
    ids = tokens(2 * CHUNK + 2)
    for _ in range(2):
        assert engine.park(ids).tokens == engine.reach(ids) == (len(ids) if optional else 2 * CHUNK)
    with engine.cache.open(ids) as sequence:
        rows = synthetic.rows(engine.layout, engine.hashes(ids), sequence.tokens, len(ids))
        sequence.append(engine.to_device(rows))
        assert sequence.park(ids).usage.written_bytes == 0


def test_another_salt_misses_in_every_tier(start):
    engine = start(vram=16 * BLOCK)
    ids = tokens(50)
    engine.park(ids, salt="a").wait()
    for each in (engine, start()):
        assert [each.reach(ids, salt=salt) for salt in ("a", "b", None)] == [50, 0, 0]


def test_the_order_of_parts_and_settings_is_no_part_of_the_identity(start):
    ids = tokens(50)
    start(model=Identity("model", a=1, b=[2])).park(ids).wait()
    assert start(Layout(dict(reversed(ROWS.items()))), Identity("model", b=[2], a=1)).reach(ids) == 50


@pytest.mark.parametrize("start_at", [10, CHUNK, 30])
def test_an_image_is_known_by_digest_grid_and_place(start, start_at):
    engine = start()
    ids = tokens(100)
    image = Media(start_at, 25, b"pixels on a 5x5 grid")
    engine.park(ids, media=[image])
    assert engine.reach(ids, media=[image]) == 100
    assert engine.park(ids, media=[image]).usage.written_bytes == 0
    for media in (
        [Media(start_at, 25, b"pixels on a 1x25 grid")],
        [Media(start_at, 24, image.digest)],
        [Media(start_at + 1, 25, image.digest)],
        [],
    ):
        restored = engine.restore(ids, media=media)
        assert (restored.tokens, restored.reason) == (start_at, "media")


def test_a_match_never_ends_inside_an_image(start):
    engine = start()
    ids = tokens(50)
    media = [Media(20, 30, b"last")]
    engine.park(ids, media=media)
    assert engine.restore(ids, media=media).tokens == 20


def test_missing_draft_rows_are_reported_and_cleared(start):
    ids = tokens(200)
    start().park(ids).wait()
    engine = start(WITH_DRAFT)
    assert engine.restore([*ids, 0]).missing == {"draft_k": 0, "draft_v": 0}
    assert engine.park(ids[:150]).usage.written_bytes == 150 * (24 + 40)  # The rows of draft_k and draft_v.
    restored = engine.restore([*ids, 0])
    assert (restored.tokens, restored.missing) == (200, {"draft_k": 150, "draft_v": 150})
    assert engine.restore(ids[:70]).missing == {}


def test_draft_rows_are_ignored_by_an_engine_without_them(start):
    ids = tokens(200)
    start(WITH_DRAFT).park(ids).wait()
    assert start().restore([*ids, 0]).usage.disk_bytes == 200 * TOKEN_BYTES
    other_draft = Layout(ROWS | {"draft_k": Part((24,), "uint8", optional=True)})
    assert start(other_draft).restore([*ids, 0]).missing == {"draft_k": 0}


def test_arrays_may_have_any_strides(start):
    engine = start()
    ids = tokens(70)
    expected = synthetic.rows(ATTENTION, engine.hashes(ids))

    def views(stores):
        return {"k": stores["k"].transpose(2, 0, 1, 3)[:70], "v": stores["v"][::-1, :, :, ::2][:70]}

    stores = {"k": np.zeros((2, 4, 90, 8), "float16"), "v": np.zeros((80, 2, 4, 16), "float16")}
    blank = engine.to_device({name: array.copy() for name, array in stores.items()})
    for name, view in views(stores).items():
        view[...] = expected[name]
    engine.cache.park(ids, views(engine.to_device(stores)))
    assert engine.reach(ids) == engine.cache.restore([*ids, 0], views(blank)).tokens == 70
    assert all(synthetic.same_bytes(array, stores[name]) for name, array in engine.to_host(blank).items())


def test_without_a_directory_everything_stays_in_memory(start, directory):
    engine = start(directory=None, ram=32 * BLOCK)
    ids = tokens(10 * CHUNK)
    engine.park(ids).wait()
    assert engine.reach(ids) == len(ids)
    assert engine.park(tokens(100 * CHUNK, 1)).tokens == engine.reach(tokens(100 * CHUNK, 1)) == 28 * CHUNK
    assert not directory.exists()


def test_every_tier_may_be_empty(start, directory):
    engine = start(ram=0, disk=0)
    assert engine.park(tokens(50)).tokens == engine.reach(tokens(50)) == 0
    assert not directory.exists()


def test_short_conversations_can_be_left_out(start):
    engine = start(min_tokens=50)
    assert [engine.park(tokens(count)).tokens for count in (49, 50)] == [0, 50]


def test_match_says_what_a_restore_would_give_and_moves_no_bytes(start):
    ids = tokens(100)
    with start(EVERYTHING) as engine:
        engine.park(ids[:40])
        engine.park(ids, draft=False)
    engine = start(EVERYTHING)
    prompts = [[*ids, 0], ids[:70], ids[:20], tokens(9, 1)]
    matches = [engine.cache.match(prompt) for prompt in prompts]
    assert engine.stats().usage == Usage()
    assert engine.stats().ram.used_bytes == 0
    assert engine.shared.tree.changed == set()
    assert [match.tokens for match in matches] == [100, 40, 0, 0]
    assert matches[0].missing
    for match, restored in zip(matches, map(engine.restore, prompts), strict=True):
        assert vars(match).items() <= vars(restored).items()
