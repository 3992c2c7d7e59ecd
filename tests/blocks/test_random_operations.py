"""Seeded random operations against a plain dictionary, on tiny arenas."""

import os
import random
from typing import NamedTuple
from unittest.mock import Mock

import pytest

from strata_tiers import Media
from strata_tiers.conversations import children, index
from strata_tiers.stress import synthetic
from strata_tiers.transfer.machine import Machine

from ..support.engine import ATTENTION, AWKWARD, BLOCK, EVERYTHING, HYBRID, stepped

SEEDS = range(int(os.environ.get("STRATA_TEST_SEEDS", "2")))
LAYOUTS = {"attention": ATTENTION, "hybrid": HYBRID, "awkward": AWKWARD, "everything": EVERYTHING}


class PastPark(NamedTuple):
    salt: str | None
    ids: tuple
    media: tuple
    variant: int  # The same tokens have other bytes in each variant.


class Candidate(NamedTuple):
    """A possible match. Candidates compare by length first, and the later park wins a tie."""

    tokens: int
    when: int
    variant: int


class Dictionary:
    """Everything ever parked: `parked` maps each `PastPark` to the step of its latest park."""

    def __init__(self, layout):
        self.parked = {}
        self.layout = layout
        self.step = max(part.every for part in layout.per_token.values())

    def longest(self, ids, media, salt):
        """The match of a cache that never evicts, and the variant that it must have."""
        best = Candidate(0, 0, 0)
        for other, when in self.parked.items():
            shared = len(os.path.commonprefix([ids[:-1], other.ids])) if salt == other.salt else 0
            for item in set(media) ^ set(other.media):  # An image that only one of the two has ends the match.
                shared = min(shared, item.start)
            if self.layout.per_state:
                if shared != len(other.ids):  # A park stores a state only at its end.
                    shared = 0
            else:
                while shared % self.step or any(item.start < shared < item.start + item.length for item in media):
                    shared -= 1
            best = max(best, Candidate(shared, when, other.variant))
        return best

    def related(self, rng):
        """Draws tokens, media and a salt. Most draws cut or extend a conversation that was parked lately."""
        salt = rng.choice([None, "tenant"])
        ids = ()
        media = ()
        if self.parked and rng.random() < 0.85:
            salt, ids, media, _ = rng.choice(list(self.parked)[-12:])
            if rng.random() < 0.4 or len(ids) > 150:
                ids = ids[: rng.randrange(len(ids) + 1)]
        media = [item for item in media if item.start + item.length <= len(ids)]
        if media and rng.random() < 0.1:
            media[-1] = Media(media[-1].start, media[-1].length, b"another")
        more = rng.choice([0, 1, 3, 16, 40])
        if not more and not ids:
            more = 1
        if more > 3 and rng.random() < 0.2:
            media.append(Media(len(ids) + 1, rng.randrange(1, more), bytes([rng.randrange(2)])))
        return ids + tuple(rng.randrange(3) for _ in range(more)), tuple(media), salt


def through_live_sequence(engine, ids, media, salt, rng):
    """Opens, rewinds, appends with a rejected draft, reads back and parks."""
    layout = engine.layout
    hashes = engine.hashes(ids, media, salt)
    with engine.cache.open(ids, synthetic.blank_state(layout), media=media, salt=salt) as sequence:
        at = rng.randint(0, sequence.tokens) if rng.random() < 0.3 else sequence.tokens
        at = min([at, *sequence.restored.missing.values()])
        sequence.truncate(at)
        while at < len(ids):
            end = min(len(ids), at + rng.randint(1, 40))
            if rng.random() < 0.3:
                sequence.append(synthetic.rows(layout, hashes + 1, at, end))
                sequence.truncate(at)
            sequence.append(synthetic.rows(layout, hashes, at, end))
            at = end
        parked = sequence.park(ids, synthetic.state(layout, hashes), media=media)
        out = synthetic.blank_rows(layout, len(ids))
        sequence.read(out)
    assert all(synthetic.same_bytes(out[name], rows) for name, rows in synthetic.rows(layout, hashes).items())
    return parked


def run(start, layout, seed, *, roomy, **settings):
    """150 random parks, restores and restarts. With `roomy` nothing is evicted, so each match must be the longest."""
    rng = random.Random(seed)
    model = Dictionary(layout)
    variants = [0, 1] if seed % 2 else [0]
    engine = start(layout, **settings)
    for step in range(150):
        ids, media, salt = model.related(rng)
        action = rng.random()
        if action < 0.45:
            variant = rng.choice(variants)
            base = None
            # Writing an earlier park evicts, and the adaptive policy may then choose this one, though it is newer.
            may_go = engine.config.eviction == "adaptive" and engine.stats().unsaved_bytes
            if variants == [0] and action < 0.1 and settings["ram"] >= 64 * BLOCK:
                parked = through_live_sequence(engine, ids, media, salt, rng)
            else:
                if variants == [0] and rng.random() < 0.5:
                    base = engine.restore(ids, media=media, salt=salt)
                parked = engine.park(ids, media=media, salt=salt, variant=variant, base=base, draft=rng.random() < 0.8)
            model.parked[PastPark(salt, ids, media, variant)] = step + 1
            if rng.random() < 0.5:
                parked.wait()
            reach = engine.reach(ids, media=media, salt=salt, variant=variants)
            if not may_go:
                assert parked.tokens <= reach
            if roomy:
                assert parked.tokens == model.longest((*ids, 0), media, salt).tokens
        elif action < 0.95:
            longest = model.longest(ids, media, salt)
            if roomy:
                assert engine.cache.match(ids, media=media, salt=salt).tokens == longest.tokens
                restored = engine.restore(ids, media=media, salt=salt, variant=longest.variant)
                assert restored.tokens == longest.tokens
            else:
                restored = engine.restore(ids, media=media, salt=salt, variant=variants)
                assert restored.tokens <= longest.tokens
            assert restored.reason not in ("damaged", "timeout")
        elif engine.config.directory:
            assert engine.close().unsaved_bytes == 0
            engine = start(layout, **settings)
        engine.check()
    assert engine.stats().disk.refusals.keys() <= {"too_large"}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("disk_io", ["mapped", "direct", "auto"])
def test_with_room_on_disk_every_match_is_the_longest(start, disk_io, layout, seed):
    ram = {"mapped": 0, "direct": 8, "auto": 96}[disk_io] * BLOCK
    run(start, LAYOUTS[layout], seed, roomy=True, disk_io=disk_io, ram=ram, disk="32MiB", checkpoints=999)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_index_of_siblings_finds_what_a_scan_finds(start, monkeypatch, layout, seed):
    for module in (children, index):  # Each has its own copy of the name.
        monkeypatch.setattr(module, "FEW", 1)
    near = Mock(wraps=index.near)
    monkeypatch.setattr(index, "near", near)
    run(start, LAYOUTS[layout], seed, roomy=True, ram=96 * BLOCK, disk="32MiB", checkpoints=999)
    assert any("all_longer" in call.kwargs for call in near.call_args_list), "no match went through the index"


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "settings",
    [
        {"disk_io": "mapped", "ram": 8 * BLOCK, "disk": 48 * BLOCK},
        {"disk_io": "direct", "ram": 96 * BLOCK, "disk": 64 * BLOCK, "eviction": "adaptive"},
        {"disk_io": "auto", "ram": 0, "disk": 100 * BLOCK, "checkpoints": 2, "machine": stepped()},
        {
            "ram": 64 * BLOCK,
            "disk": 150 * BLOCK,
            "save": "shutdown",
            "vram": 6 * BLOCK,
            "machine": Machine(host_vram=True),
        },
        {"ram": 64 * BLOCK, "directory": None},
    ],
    ids=["mapped", "direct", "stepped", "vram", "memory"],
)
def test_under_pressure_every_match_is_exact(start, settings, layout, seed):
    run(start, LAYOUTS[layout], seed, roomy=False, **settings)
