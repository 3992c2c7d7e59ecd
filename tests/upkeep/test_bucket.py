"""`drop`, and the commands that take a bucket's URL."""

import json
import time

import pytest

from strata_tiers import StorageError
from strata_tiers.blocks.keys import STATE
from strata_tiers.cache import Label
from strata_tiers.remote.index import pages
from strata_tiers.remote.index.encoding import unpack_page
from strata_tiers.upkeep.bucket import unnamed

from ..support.engine import CHUNK, EVERYTHING, HYBRID, tokens
from ..support.machines import PAGE, machine, names, share, short_pages  # noqa: F401 - fixtures.
from .test_sessions import parks_of
from .test_shared_states import id_of

SYSTEM = tokens(100)


def chat(seed, length=200):
    return SYSTEM + tokens(length, seed)


def everything_readable(bucket):
    """All that a reader could search: the pages decoded, and the other objects as they are."""
    found = b""
    for name in bucket.sizes():
        data = bucket.get(name)
        page = unpack_page(name, data)
        found += b"".join(each.token_ids + each.title for each in page.branches) if page else data
    return found


def is_readable(bucket, ids):
    return b"".join(each.to_bytes(4, "little") for each in ids) in everything_readable(bucket)


@pytest.mark.parametrize("dropper", ["the writer", "a machine that never had it"])
@pytest.mark.parametrize("at", [1, PAGE, PAGE + 1, 150])
def test_drop_reaches_the_bucket(bucket, machine, run, dropper, at):
    writer = machine()
    ids = tokens(400)
    share(writer, ids)
    other = tokens(100, 1)
    share(writer, other)
    engine = writer if dropper == "the writer" else machine()
    engine.cache.drop(ids[:at])
    kept = (at - 1) // CHUNK
    assert machine().reach(ids) == kept * CHUNK
    assert machine().reach(other) == 100
    assert len(bucket.sizes("data")) == kept + 7  # The other conversation has seven chunks.
    assert not is_readable(bucket, ids[390:394])
    assert run("verify", bucket.url)["damaged_entries"] == 0


def test_drop_spares_an_earlier_state_in_the_same_chunk(machine):
    writer = machine(HYBRID)
    ids = tokens(300)
    for end in (100, 106, 300):
        share(writer, ids[:end])
    writer.cache.drop(ids[:103])
    assert writer.reach(ids) == 100
    assert machine(HYBRID).reach(ids) == 100


def test_drop_finds_what_a_crowded_page_has_forgotten(bucket, machine, monkeypatch):
    monkeypatch.setattr(pages, "_MOST_BYTES", 0)
    writer = machine()
    for seed in range(1, 8):
        share(writer, chat(seed))
    writer.cache.drop(chat(1)[:101])
    assert machine().reach(chat(1)) == 100
    assert not is_readable(bucket, chat(1)[-4:])
    assert machine().reach(chat(2)) == 300


def test_a_drop_that_cannot_reach_the_bucket_says_so_and_does_not_come_back(bucket, machine):
    writer = machine()
    ids = tokens(300)
    share(writer, ids)
    bucket.network.fault = lambda request: 403 if request.method == "POST" else None
    with pytest.raises(StorageError, match="dropped here, but not yet from the bucket"):
        writer.cache.drop(ids[:100])
    assert writer.reach(ids) == 96
    bucket.network.heal()
    writer.close()
    assert machine().reach(ids) == 96


def test_ls_show_and_stats_see_in_a_bucket_what_they_see_in_its_directory(bucket, machine, run):
    writer = machine(EVERYTHING)
    for seed, end in [(1, 100), (1, 200), (2, 160), (1, 300)]:
        share(writer, chat(seed)[:end], title=f"Chat {seed}")
    writer.close()
    here = run("ls", writer.config.directory)["conversations"]
    there = run("ls", bucket.url)["conversations"]
    fields = ("id", "model", "tokens", "states", "title", "identity")
    assert [[each[name] for name in fields] for each in there] == [[each[name] for name in fields] for each in here]
    assert [each["tokens"] for each in run("show", bucket.url, there[0]["id"])["checkpoints"]] == [100, 200, 300]
    stats = run("stats", bucket.url)
    assert (stats["conversations"], stats["objects"], stats["unnamed_bytes"]) == (2, len(bucket.sizes()), 0)
    assert stats["stored_bytes"] == sum(bucket.sizes().values())


def test_a_listing_goes_past_the_first_thousand(bucket, machine, run):
    share(machine(disk="64MiB"), tokens(900 * CHUNK))
    assert run("stats", bucket.url)["objects"] == 900 + 225 + 1  # Chunks, pages and the root.
    assert run("rm", bucket.url, "--all")["entries"] == 901
    assert bucket.sizes() == {}


@pytest.mark.parametrize("how", ["missing", "flipped", "swapped"])
def test_verify_finds_damage_and_repair_lets_the_writer_heal_it(bucket, machine, run, how):
    writer = machine(HYBRID)
    ids = tokens(300)
    for end in (100, 300):
        share(writer, ids[:end])
    assert run("verify", bucket.url)["checked_bytes"] > 300 * 256
    bucket.harm(names(writer)[10], how)
    bucket.harm(names(writer, STATE)[-1], how)
    assert run("verify", bucket.url, code=1)["damaged_entries"] == 2
    assert run("verify", bucket.url, "--repair")["repaired"]
    assert run("verify", bucket.url)["damaged_entries"] == 0
    assert machine(HYBRID).reach(ids) == 100
    share(writer, ids)
    assert machine(HYBRID).reach(ids) == 300


def test_verify_finds_a_damaged_page(bucket, machine, run):
    share(machine(), tokens(300))
    bucket.harm(next(iter(bucket.sizes("index"))), "flipped")
    assert run("verify", bucket.url, code=1)["damaged_rows"] == 1
    run("verify", bucket.url, "--repair")
    assert run("verify", bucket.url)["damaged_rows"] == 0


def test_prune_takes_the_oldest_and_only_what_is_ours(bucket, machine, run, monkeypatch):
    writer = machine(HYBRID)
    for seed in (1, 2, 3):
        share(writer, chat(seed))
    share(machine(model="other"), SYSTEM)
    bucket.store.put("notes.txt", b"someone's")
    bucket.store.put("strata-2/root", b"a later format's")
    litter = names(writer)[0][:-32] + "0" * 32  # A chunk's name, with another id.
    bucket.store.put(litter, b"of an upload that is under way, or was cut off")
    before = bucket.sizes()
    assert run("prune", bucket.url, "--max-size", 0, "--dry-run")["bytes"]
    assert bucket.sizes() == before
    assert run("prune", bucket.url, "--older-than", "1h")["bytes"] == 0
    run("prune", bucket.url, "--model", "other")
    most_bytes = 120_000
    report = run("prune", bucket.url, "--max-size", most_bytes)
    assert report["directory_bytes"] == sum(bucket.sizes().values()) - len(b"a later format's")
    assert report["directory_bytes"] <= most_bytes
    assert [machine(HYBRID).reach(chat(seed)) for seed in (1, 2, 3)] == [0, 0, 300]
    assert litter in bucket.sizes()
    monkeypatch.setattr(unnamed, "_UPLOAD_S", -60)
    run("prune", bucket.url, "--older-than", "0s")
    assert [each["path"] for each in bucket.store.list().collect()] == ["notes.txt", "strata-2/root"]


def test_rm_leaves_nothing_of_a_conversation_but_what_others_share(bucket, machine, run):
    writer = machine()
    for seed, end in [(1, 100), (1, 150), (2, 300), (1, 300)]:
        share(writer, chat(seed)[:end], title=f"Secret {seed}")  # Its replaced tail has not been swept yet.
    first = run("ls", bucket.url)["conversations"][0]
    assert run("rm", bucket.url, first["id"])["shared"][0]["tokens"] == 100
    assert not any(is_readable(bucket, chat(1)[at : at + 4]) for at in (100, 146, 290))
    assert b"Secret 1" not in everything_readable(bucket)
    assert b"Secret 2" in everything_readable(bucket)
    assert machine().reach(chat(1)) == 100
    assert machine().reach(chat(2)) == 300


@pytest.mark.parametrize("removed", [0, 1])
def test_rm_spares_the_state_of_a_system_prompt_that_another_chat_has(bucket, machine, run, removed):
    for seed in (1, 2):
        engine = machine(HYBRID)
        share(engine, SYSTEM, keep=True)
        share(engine, chat(seed), title=f"Chat {seed}")
    run("rm", bucket.url, run("ls", bucket.url)["conversations"][removed]["id"])
    assert machine(HYBRID).reach(chat(3)) == 100
    assert len(run("ls", bucket.url)["conversations"]) == 1


@pytest.mark.parametrize("in_bucket", [200, 250, 300], ids=["behind", "level", "ahead"])
def test_rm_of_a_directory_reaches_the_bucket_and_spares_other_machines_chats(bucket, machine, run, in_bucket):
    other = machine()
    share(other, chat(1)[:in_bucket])
    share(other, chat(2))
    bucket.network.fault = lambda request: 403
    with machine() as engine:
        engine.park(chat(1)[:250])
    assert "the bucket still has" in run("rm", engine.config.directory, "--all", "--dry-run", code=1)["error"]
    bucket.network.heal()
    assert run("rm", engine.config.directory, "--all")["remote_bytes"]
    assert machine().reach(chat(1)) == 100
    assert machine().reach(chat(2)) == 300


def test_rm_of_a_system_prompt_in_a_directory_spares_the_chats_that_begin_with_it(machine, run):
    for seed in (1, 2):
        share(machine(), chat(seed))
    with machine() as engine:
        engine.park(SYSTEM)
    run("rm", engine.config.directory, "--all")
    assert machine().reach(chat(1)) == 300
    assert machine().reach(chat(2)) == 300


def test_doctor_tests_access(bucket, run, tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"remote": bucket.url}))
    assert run("doctor", "--config", config)["remote"]["conditional_writes"]
    assert bucket.sizes() == {}
    assert run("ls", "--config", config) == {"conversations": []}
    assert not run("doctor", (tmp_path / "folder").as_uri())["remote"]["conditional_writes"]
    bucket.network.fault = lambda request: 403 if request.method == "PUT" else None
    assert run("doctor", bucket.url)["remote"]["mode"] == "read-only"
    bucket.network.fault = lambda request: 403 if request.method == "POST" else None
    assert run("doctor", bucket.url, code=1)["remote"]["why"].endswith("in trying to delete")


def test_doctor_passes_a_store_that_takes_one_write_a_second(bucket, run):
    written_at = {}

    def throttle(request):
        if request.method == "PUT":
            if time.monotonic() < written_at.get(request.path, -1) + 1:
                return 429
            written_at[request.path] = time.monotonic()
        return None

    bucket.network.fault = throttle
    assert run("doctor", bucket.url)["remote"]["conditional_writes"]
    assert bucket.sizes() == {}


@pytest.mark.parametrize("place", ["the bucket", "the directory"])
def test_rm_hands_a_system_prompts_state_to_a_chat_that_only_resumed_from_it(bucket, machine, run, place):
    writer = machine(HYBRID)
    share(writer, SYSTEM, keep=True)
    for seed in (1, 2, 3):
        share(writer, chat(seed), title=f"Chat {seed}")
        writer.come_to_rest()
    writer.close()
    place = bucket.url if place == "the bucket" else writer.config.directory
    for seed in (1, 3):
        run("rm", place, id_of(run, place, f"Chat {seed}"))
        assert not is_readable(bucket, chat(seed)[100:104])
        assert [machine(HYBRID).reach(chat(each)) for each in (seed, 2)] == [100, 300]
    assert run("verify", bucket.url)["damaged_entries"] == 0
    run("rm", place, id_of(run, place, "Chat 2"))
    assert bucket.sizes() == {}


@pytest.mark.parametrize("place", ["the bucket", "the directory"])
def test_a_session_is_one_row_in_a_bucket_and_rm_spares_the_others(bucket, machine, run, place):
    removed = parks_of(1)
    other = parks_of(2)
    main_thread_ids, _ = removed[2]
    beginning = (main_thread_ids[:-6], Label("Which file?", b"it has only the first one's tokens"))
    writer = machine(HYBRID)
    for ids, label in [beginning, *removed, *other]:
        share(writer, ids, title=label)
    writer.close()
    here = run("ls", writer.config.directory)["conversations"]
    there = run("ls", bucket.url)["conversations"]

    def brief(rows):
        return sorted((row["id"], row["session"], [each["title"] for each in (row, *row["threads"])]) for row in rows)

    assert brief(here) == brief(there)
    assert len(there) == 3
    # Another machine has added a thread, of which the directory knows nothing.
    elsewhere = tokens(50, 7)
    share(machine(HYBRID), elsewhere, title=Label("Late", b"session-1", b"agent-2", "subagent"))
    run("rm", bucket.url if place == "the bucket" else writer.config.directory, here[1]["id"])
    assert brief(run("ls", bucket.url)["conversations"]) == brief([here[0], here[2]])
    assert not is_readable(bucket, elsewhere[-2:])
    assert not any(is_readable(bucket, ids[-2:]) for ids, _ in removed)
    assert all(machine(HYBRID).reach(ids) == len(ids) for ids, _ in [beginning, *other])


def test_rm_of_a_model_takes_only_that_models_threads_from_the_bucket(bucket, machine, run):
    (side_ids, side_label), *rest = parks_of(1)
    with machine(model="small") as small:
        share(small, side_ids, title=side_label)
    with machine(directory=small.config.directory) as large:
        for ids, label in rest:
            share(large, ids, title=label)
    run("rm", large.config.directory, "--model", "small")
    (row,) = run("ls", bucket.url)["conversations"]
    assert [each["kind"] for each in row["threads"]] == ["subagent"]
