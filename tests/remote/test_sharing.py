"""What one machine parks, another restores."""

import random
import tracemalloc
from contextlib import suppress
from functools import partial

import pytest

from strata_tiers import Layout, Media, StorageError, UsageError
from strata_tiers.blocks.keys import STATE
from strata_tiers.conversations.prompt import Prompt
from strata_tiers.remote.index import pages
from strata_tiers.remote.index.encoding import pack_page
from strata_tiers.stress import synthetic

from ..support.engine import ATTENTION, AWKWARD, BLOCK, CHUNK, EVERYTHING, HYBRID, WITH_DRAFT, tokens
from ..support.machines import PAGE, names, sent, share
from ..support.waiting import in_background

LAYOUTS = {"attention": ATTENTION, "hybrid": HYBRID, "draft": WITH_DRAFT, "awkward": AWKWARD, "all": EVERYTHING}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_conversation_goes_back_and_forth_and_only_its_new_part_moves(bucket, machine, layout):
    machines = [machine(LAYOUTS[layout]) for _ in range(2)]
    ids = tokens(400)
    length = 0
    for turn, end in enumerate((72, 100, 128, 132, 260, 300, 400)):
        engine = machines[turn % 2]
        expected = engine.cache.match(ids[:end])
        restored = engine.restore(ids[:end])
        assert (restored.tokens, restored.missing) == (length, {})
        assert (expected.tokens, expected.missing) == (length, {})
        assert (restored.usage.remote_bytes > 0) == (turn > 0)
        bucket.network.take()
        before = set(bucket.sizes())
        share(engine, ids[:end], base=restored)
        assert not any(request.path.endswith(name) for request in sent(bucket.network.take()) for name in before)
        length = end
    for engine in machines:
        engine.come_to_rest()
        engine.check()
    assert machine(LAYOUTS[layout]).reach(ids) == 400


def test_what_is_fetched_is_counted_and_then_cached_here(bucket, machine):
    one = machine()
    ids = tokens(200)
    share(one, ids)
    other = machine()
    size = 200 * BLOCK // CHUNK
    usage = other.restore([*ids, 0]).usage
    assert usage.remote_bytes == size
    assert usage.ram_bytes == 0
    assert usage.disk_bytes == 0
    assert usage.written_bytes == 0
    assert (other.stats().remote.hits, other.stats().ram.hits, other.stats().usage.remote_bytes) == (13, 0, size)
    written_bytes = one.stats().remote_written_bytes
    assert written_bytes > size
    assert written_bytes == sum(bucket.sizes().values()) - sum(bucket.sizes("index").values())
    assert one.stats().remote_requests + other.stats().remote_requests == len(bucket.network.take())
    other.close()
    usage = machine(directory=other.config.directory).restore([*ids, 0]).usage
    assert usage.remote_bytes == 0
    assert usage.disk_bytes == size
    assert bucket.network.take() == []


@pytest.mark.parametrize("at", [1, 15, 16, 17, PAGE - 1, PAGE, PAGE + 1, 5 * PAGE, 333, 699])
def test_the_match_is_to_the_token(machine, at):
    ids = tokens(700)
    share(machine(), ids)
    other = machine()
    prompt = ids[:at] + tokens(300, 1)
    for result in (other.cache.match(prompt), other.restore(prompt)):
        assert (result.tokens, result.matched) == (at, at)
    assert other.cache.match(prompt).reason == "diverged"


def test_a_hybrid_resumes_at_the_last_state_before_a_difference_and_learns_of_the_fork(machine):
    one = machine(HYBRID)
    other = machine(HYBRID)
    ids = tokens(700)
    for end in (50, 200, 700):
        share(one, ids[:end])
    prompt = ids[:500] + tokens(100, 1)
    restored = other.restore(prompt)
    assert (restored.tokens, restored.matched, restored.reason) == (200, 500, "no_state")
    assert other.cache.next_checkpoint(200, 600) == 500
    share(other, prompt[:500], base=restored)
    assert machine(HYBRID).restore(ids[:500] + tokens(100, 2)).tokens == 500


def test_images_salts_and_models_stay_apart(machine):
    images = [Media(10, 100, b"one"), Media(150, 20, b"two")]
    ids = tokens(300)
    share(machine(), ids, media=images, salt="tenant")
    restored = machine().restore(ids, media=[images[0], Media(150, 20, b"other")], salt="tenant")
    assert (restored.tokens, restored.reason) == (150, "media")
    assert machine().reach(ids, media=images, salt="tenant") == 300
    assert machine().reach(ids, media=images) == 0
    assert machine(model="other").reach(ids, media=images, salt="tenant") == 0


def test_a_miss_takes_few_requests_and_no_listing(bucket, machine):
    ids = tokens(128 * PAGE)
    share(machine(disk="64MiB"), ids)
    other = machine()
    counts = []
    for at in (0, 1, 3000, 8000):
        bucket.network.take()
        assert other.cache.match(ids[:at] + tokens(len(ids) - at, 1)).tokens == at
        assert not any(request.is_listing or request.method != "GET" for request in bucket.network.requests)
        counts.append(len(bucket.network.requests))
    assert counts[:2] == [2, 2]
    assert max(counts) <= 4 + 7  # A binary search of 128 pages takes seven.


def test_the_bucket_is_not_asked_for_a_small_gain_nor_fetched_from_for_a_large_price(bucket, machine):
    one = machine()
    other = machine(remote_min_tokens=50)
    ids = tokens(2000)
    share(other, ids[:1000], variant=1)
    share(one, ids)
    bucket.network.take()
    assert other.reach(ids[:1049], variant=1) == 1000
    assert bucket.network.take() == []
    assert other.reach(ids[:1100], variant=1) == 1000  # All 1,100 would have to come.
    assert other.reach(ids) == 2000


@pytest.mark.parametrize("layout", ["attention", "all"])
def test_two_machines_with_other_bytes_for_the_same_tokens_are_never_spliced(machine, layout):
    engines = [machine(LAYOUTS[layout]) for _ in range(4)]
    ids = tokens(400)

    def turns(variant):
        for end in range(20 + 4 * variant, 400, 48):
            share(engines[variant], ids[:end], variant=variant)

    writers = [in_background(partial(turns, variant)) for variant in range(4)]
    for writer in writers:
        writer.result()
    for end in (30, 150, 200, 400):
        assert machine(LAYOUTS[layout]).reach(ids[:end], variant=range(4)) > end - 48


def test_an_index_that_lies_cannot_splice(bucket, machine):
    one = machine()
    other = machine()
    ids = tokens(PAGE)
    share(one, ids)
    share(other, ids, variant=1)
    (name,) = bucket.sizes("index")
    spliced_names = [*names(one)[:2], *names(other)[2:]]
    chunks = tuple(bytes.fromhex(each[-32:]) for each in spliced_names)  # A name ends with its id, in hex.
    lying_page = pages.Page(0, CHUNK, (pages.Branch(chunks, Prompt(ids).ids, b""),))
    bucket.store.put(name, pack_page(name, lying_page))
    assert machine().reach(ids) == 2 * CHUNK


def test_machines_that_write_one_page_at_once_lose_nothing(machine):
    system = tokens(20)
    engines = [machine() for _ in range(6)]
    chats = [[system + tokens(30, 10 * number + seed) for seed in range(1, 4)] for number in range(6)]

    def share_all(engine, own):
        for ids in own:
            share(engine, ids)

    writers = [in_background(partial(share_all, engine, own)) for engine, own in zip(engines, chats, strict=True)]
    for writer in writers:
        writer.result()
    reader = machine()
    assert {reader.reach(ids) for own in chats for ids in own} == {50}


def test_a_crowded_page_forgets_only_its_own_part_of_the_oldest(bucket, machine, monkeypatch):
    monkeypatch.setattr(pages, "_MOST_BYTES", 0)
    one = machine()
    system = tokens(20)
    long = system + tokens(200, 1)
    share(one, long)
    short = system + tokens(30, 2)
    share(one, short)
    for seed in range(3, 9):
        share(one, system + tokens(30, seed))
    assert machine().reach(long) == 220
    assert machine().reach(short) == 20


def test_data_goes_before_what_names_it(bucket, machine):
    data_at_each_page = []

    def note_the_data(request):
        if request.method == "PUT" and "/index/" in request.path:
            data_at_each_page.append(set(bucket.sizes("data")))

    bucket.network.fault = note_the_data
    one = machine(HYBRID)
    share(one, tokens(PAGE + 8))
    assert len(data_at_each_page) == 2
    assert set(bucket.sizes("data")) == data_at_each_page[-1]
    assert data_at_each_page[-1] >= {*names(one), *names(one, STATE)}
    assert data_at_each_page[0] >= set(names(one)[: PAGE // CHUNK])


def test_what_another_machine_has_sent_is_not_sent_again(bucket, machine):
    ids = tokens(300)
    share(machine(EVERYTHING), ids)
    bucket.network.take()
    share(machine(EVERYTHING), ids)
    assert {request.method for request in bucket.network.take()} == {"GET", "HEAD"}


def test_a_turn_takes_few_requests_and_leaves_no_garbage(bucket, machine):
    one = machine(HYBRID, checkpoints=3)
    ids = tokens(1000)
    parked = share(one, ids[:500])
    for end in range(550, 1000, 50):
        bucket.network.take()
        parked = share(one, ids[:end], base=parked)
        for_a_state = len(one.cache._geometry.state_patterns) + 2  # The thinned one is retired from its own page.
        assert len(bucket.network.take()) <= 8 + for_a_state
    one.come_to_rest()
    assert set(bucket.sizes("data")) == {*names(one), *names(one, STATE)}


@pytest.mark.parametrize("ram", [0, 8 * BLOCK])
def test_it_streams_through_a_small_ram_tier_in_both_directions(machine, ram):
    ids = tokens(1200)
    share(machine(EVERYTHING, ram=ram), ids)
    other = machine(EVERYTHING, ram=ram)
    assert other.reach(ids) == 1200
    other.come_to_rest()
    other.check()


def test_an_upload_has_bounded_memory(machine, monkeypatch):
    monkeypatch.setattr("strata_tiers.remote.sending.WINDOW_BYTES", 1 << 20)
    one = machine(Layout({"k": ((1 << 16,), "uint8")}), block="256KiB", ram="32MiB", disk="64MiB")
    one.remote.health.writes.fail()  # It waits until the test measures.
    parked = one.park(tokens(256))
    parked.wait()
    tracemalloc.start()
    try:
        parked.wait(remote=True)
        _, peak_bytes = tracemalloc.get_traced_memory()
        bound_bytes = 8 << 20
        assert peak_bytes < bound_bytes
        assert one.stats().remote_written_bytes > 2 * bound_bytes
    finally:
        tracemalloc.stop()


def test_it_works_without_a_directory_and_takes_what_fits(machine):
    ids = tokens(1000)
    share(machine(directory=None), ids)
    assert machine(directory=None).reach(ids) == 1000
    assert 16 * CHUNK <= machine(directory=None, ram=32 * BLOCK).reach(ids) < 32 * CHUNK
    assert 0 < machine(disk=60 * BLOCK).reach(ids) < 60 * CHUNK


def test_a_live_sequence_opens_from_the_bucket_and_parks_to_it(machine):
    ids = tokens(300)
    share(machine(), ids[:200])
    other = machine()
    with other.cache.open(ids) as live:
        live.append({name: rows[200:] for name, rows in other.rows(ids).items()})
        kv = synthetic.blank_rows(ATTENTION, 300)
        live.read(kv)
        assert live.restored.tokens == 200
        assert synthetic.same_bytes(kv["k"], other.rows(ids)["k"])
        live.park(ids).wait(remote=True)
    assert machine().reach(ids) == 300


def test_a_folder_serves_as_a_bucket(start, tmp_path, run):
    pytest.importorskip("obstore")
    settings = {"remote": (tmp_path / "a bucket").as_uri(), "remote_min_tokens": 1}
    one = start(EVERYTHING, **settings)
    ids = tokens(300)
    for end in (100, 300):
        share(one, ids[:end])
    assert start(EVERYTHING, directory=tmp_path / "other", **settings).reach(ids) == 300
    one.close()
    assert run("rm", settings["remote"], "--all")["directory_bytes"] == 0
    assert [path for path in (tmp_path / "a bucket").rglob("*") if path.is_file()] == []


def test_waiting_for_no_bucket_is_refused(start):
    with pytest.raises(UsageError, match="no remote"):
        start().park(tokens(20)).wait(remote=True)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_random_work_on_three_machines_gives_only_whole_conversations(bucket, machine, seed):
    rng = random.Random(seed)
    layout = [WITH_DRAFT, EVERYTHING][seed % 2]
    engines = [machine(layout, ram=24 * BLOCK, disk=300 * BLOCK, checkpoints=2) for _ in range(3)]
    chats = [tokens(40)]
    for step in range(60):
        engine = rng.choice(engines)
        ids = rng.choice(chats[-4:])
        kept = rng.choice([len(ids), len(ids), rng.randrange(len(ids))])
        ids = ids[:kept] + tokens(rng.randrange(1, 70), step)
        engine.restore(ids, variant=(0, 1))
        chats.append(ids)
        parked = engine.park(ids, variant=int(rng.random() < 0.2), draft=rng.random() < 0.8)
        if rng.random() < 0.1:
            with suppress(StorageError):  # It may meet a page that an earlier step has harmed.
                engine.cache.drop(ids[: rng.randrange(len(ids))])
        elif rng.random() < 0.1 and (objects := list(bucket.sizes())):
            try:
                bucket.harm(rng.choice(objects), rng.choice(["missing", "flipped", "truncated"]))
            except FileNotFoundError:  # An engine was quicker.
                continue
        elif rng.random() < 0.5:
            parked.wait(remote=True)
    for engine in engines:
        engine.come_to_rest()
        engine.check()
    last = machine(layout)
    share(last, chats[-1])
    length = len(chats[-1])
    assert last.reach(chats[-1]) == length
    assert length - 3 <= machine(layout).reach(chats[-1], variant=(0, 1)) <= length
