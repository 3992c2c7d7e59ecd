"""A damaged object or page gives a shorter hit, and a later park heals it."""

import pytest

from strata_tiers import StorageError
from strata_tiers.blocks.keys import SIDE, STATE
from strata_tiers.remote import trust
from strata_tiers.remote.index.access import PageChain
from strata_tiers.tiers.directory import slab_files

from ..support.disks import flip
from ..support.engine import BLOCK, CHUNK, HYBRID, WITH_DRAFT, tokens
from ..support.machines import PAGE, names, sent, share

HARMS = ["missing", "truncated", "empty", "swapped", "flipped", "flipped early"]
ID_DIGITS = 32  # An object's name ends with its id, in hex.


@pytest.mark.parametrize("how", HARMS)
@pytest.mark.parametrize("healer", ["reader", "writer"])
def test_a_bad_chunk_shortens_the_hit_and_the_next_park_sends_only_that(bucket, machine, how, healer):
    writer = machine()
    ids = tokens(300)
    share(writer, ids)
    name = names(writer)[7]
    bucket.harm(name, how)
    reader = machine()
    restored = reader.restore([*ids, 0])
    assert restored.tokens == 7 * CHUNK
    assert restored.reason == "damaged"
    assert reader.stats().remote.refusals == {"damaged": 1}
    reader.come_to_rest()
    bucket.network.take()
    share(reader if healer == "reader" else writer, ids)
    assert [request.path[-ID_DIGITS:] for request in sent(bucket.network.take())] == [name[-ID_DIGITS:]]
    assert machine().reach(ids) == 300


@pytest.mark.parametrize("length", [300, 4 * PAGE], ids=["within a page", "at the end of one"])
def test_a_hole_that_a_shorter_prompt_has_met_is_healed_by_the_next_turn(bucket, machine, length):
    writer = machine()
    ids = tokens(320)
    share(writer, ids[:length])
    bucket.harm(names(writer)[2], "flipped")
    with machine() as reader:
        assert reader.reach(ids[:100]) == 2 * CHUNK
    share(writer, ids)
    assert machine().reach(ids) == 320


def test_a_machine_with_other_bytes_heals_it_too(bucket, machine):
    writer = machine()
    ids = tokens(600)
    share(writer, ids)
    bucket.harm(names(writer)[1], "missing")
    share(machine(), ids[:300], variant=1)
    assert machine().reach(ids, variant=1) == 300


@pytest.mark.parametrize("how", HARMS)
@pytest.mark.parametrize("piece", [0, 1])
def test_a_bad_state_gives_the_one_before(bucket, machine, how, piece):
    writer = machine(HYBRID)
    ids = tokens(300)
    for end in (100, 300):
        share(writer, ids[:end])
    bucket.harm(names(writer, STATE)[2 + piece], how)  # A state has two pieces, so this is in the one at 300.
    reader = machine(HYBRID)
    assert reader.reach(ids) == 100
    reader.come_to_rest()
    share(writer, ids)
    assert machine(HYBRID).reach(ids) == 300


def test_a_bad_side_costs_only_optional_rows(bucket, machine):
    writer = machine(WITH_DRAFT)
    ids = tokens(300)
    share(writer, ids)
    bucket.harm(names(writer, SIDE)[1], "flipped")
    reader = machine(WITH_DRAFT)
    restored = reader.restore([*ids, 0])
    assert restored.tokens == 300
    assert set(restored.missing.values()) == {64}
    share(reader, ids)
    assert machine(WITH_DRAFT).restore([*ids, 0]).missing == {}


@pytest.mark.parametrize("how", HARMS)
@pytest.mark.parametrize("page", [0, 4])
def test_a_bad_page_shortens_the_hit_and_is_written_again(bucket, machine, how, page):
    writer = machine()
    ids = tokens(300)
    share(writer, ids)
    chunks = sorted((each for each in writer.shared.tree.entries.values() if each.size), key=lambda each: each.position)
    root_key = chunks[0].parent.key
    bucket.harm(PageChain.of_path(root_key, CHUNK, chunks).names[page], how)
    reader = machine()
    assert reader.reach(ids) == page * PAGE
    bucket.network.take()
    share(reader, ids)
    assert len(sent(bucket.network.take())) <= PAGE // CHUNK
    assert machine().reach(ids) == 300


def test_what_a_lifecycle_rule_has_expired_goes_up_again_with_a_later_turn(bucket, machine, monkeypatch):
    monkeypatch.setattr(trust, "TRUST_S", 0)
    writer = machine(HYBRID)
    ids = tokens(400)
    share(writer, ids[:200])
    old = list(bucket.sizes())
    share(writer, ids[:300])
    bucket.store.delete(old)
    share(writer, ids)
    assert machine(HYBRID).reach(ids) == 400
    assert bucket.sizes("root")


def test_an_emptied_bucket_is_noticed_at_the_next_turn(bucket, machine):
    writer = machine()
    ids = tokens(400)
    share(writer, ids[:300])
    bucket.store.delete(list(bucket.sizes()))
    share(writer, ids)
    assert machine().reach(ids) == 400


def test_the_bucket_makes_up_for_a_damaged_disk(machine):
    one = machine()
    ids = tokens(300)
    share(one, ids)
    one.close()
    flip(slab_files(one.config.directory)[1], 100)
    assert machine(directory=one.config.directory).reach(ids) == 300


def test_a_block_that_is_damaged_on_disk_is_not_uploaded(bucket, machine):
    bucket.network.fault = lambda request: 403
    with machine() as engine:
        ids = tokens(100)
        engine.park(ids)
    flip(slab_files(engine.config.directory)[1], 3 * BLOCK + 100)
    bucket.network.heal()
    again = machine(directory=engine.config.directory)
    again.come_to_rest()
    assert again.stats().disk.refusals == {"damaged": 1}
    assert machine().reach(ids) <= 3 * CHUNK


def test_a_drop_that_a_damaged_page_leads_astray_says_so(bucket, machine):
    ids = tokens(300)
    share(machine(), ids)
    for name in bucket.sizes("index"):
        bucket.harm(name, "flipped")
    with pytest.raises(StorageError, match="index is damaged, so some of the conversation may still be there"):
        machine().cache.drop(ids[:100])
