"""Strata through its whole life, and under each agent. The stand-in on its own is the oracle."""

import http.client
import json
import random
import time
from contextlib import closing

import pytest

from strata_tiers.tiers.directory import slab_files
from strata_tiers.tiers.slabs import split
from strata_tiers.upkeep.directory import DirectoryPlace
from strata_tiers.upkeep.inventory import is_state

from ..support.disks import flip
from ..support.servers import crash_engine_proper, strata_command, text
from ..support.waiting import eventually, in_background
from ..test_format import unpack
from .chats import SYSTEM, TOOLS, opening, tool_step, user, went_on

PARKING = {"args": ["--conversation-cache-mib", "8192"]}


def long_opening(seed=0):
    return opening(seed, 4000)


def assert_mostly_reused(answer):
    assert answer.reused >= 0.95 * answer.prompt


def restores(proxy):
    return proxy.metrics()["strata_slot_restores_total"]


# Rows.


def test_a_turn_writes_only_what_is_new(strata, attach):
    proxy, messages = attach(strata(cell_bytes=[256, 256, 8, 8])), long_opening()
    written = []
    for _ in range(3):
        messages = went_on(messages, proxy.chat(messages))
        written.append(proxy.saved().metrics()["strata_disk_written_bytes_total"])
    assert written[0] > 6_000_000 and written[2] - written[0] < written[0] / 10


@pytest.mark.parametrize("after", ["a restart", "a switch"])
def test_an_edit_of_an_earlier_message_hits(strata, attach, after):
    proxy, plain, messages = attach(engine := strata()), strata(), long_opening()
    for _ in range(4):
        messages = went_on(messages, proxy.chat(messages))
        proxy.saved()
    if after == "a restart":
        engine.restarted()
    else:  # Strata then holds the conversation again, but with none of its earlier checkpoints.
        proxy.chat(opening(1))
        proxy.chat(messages)
    edited = [*messages[:5], user(30, "edited")]
    assert_mostly_reused(answer := proxy.chat(edited))
    assert answer.text == plain.chat(edited).text


@pytest.mark.parametrize("drops_thinking", [True, False])
@pytest.mark.parametrize("restarts", [True, False])
def test_the_question_after_a_long_tool_loop_hits(strata, attach, drops_thinking, restarts):
    engine, messages = strata(drops_thinking=drops_thinking), opening(length=40_000)
    proxy = attach(engine, idle=3600)
    for step in range(8):
        answer = proxy.chat(messages, tools=TOOLS)
        messages += tool_step(step)
    if restarts:
        proxy.stop()
        engine.restarted()
        proxy.start()
    assert_mostly_reused(proxy.chat(went_on(messages[:-2], answer), tools=TOOLS))
    assert restores(proxy) == (drops_thinking or restarts)


@pytest.mark.parametrize(("seed", "kept_as"), [(0, "a whole file, by the last release"), (1, "rows")])
def test_what_a_release_stored_still_hits(strata, attach, directory, run, seed, kept_as):
    unpack("2-serve-strata", directory)
    proxy, plain = attach(strata()), strata()
    messages = went_on(opening(seed), plain.chat(opening(seed)))
    answer = proxy.chat(messages)
    assert answer.reused > 800 and answer.text == plain.chat(messages).text
    proxy.stop()
    assert len(run("ls", directory)["conversations"]) == 2, "a whole file goes once its conversation is kept as rows"


# Unloads, crashes and loads.


def unload(proxy, engine):
    proxy.call("/unload", {})


def unload_by_the_other_route(proxy, engine):
    proxy.call("/v1/unload", {})
    proxy.call("/v1/load", {})


def crash(proxy, engine):
    crash_engine_proper(engine)


def reload_behind_our_back(proxy, engine):
    engine.call("/unload", {})
    engine.call("/load", {})


def restart_lazily(proxy, engine):
    engine.config["lazy_load"] = True
    engine.restarted()


def chat_behind_our_back(proxy, engine):
    engine.chat(opening(9))


@pytest.mark.parametrize(
    "event", [unload, unload_by_the_other_route, crash, reload_behind_our_back, restart_lazily, chat_behind_our_back]
)
def test_the_next_turn_hits_after(strata, attach, event):
    is_announced = event in (unload, unload_by_the_other_route)
    proxy, plain = attach(engine := strata("secret"), key="secret", idle=3600 if is_announced else 0), strata()
    messages = went_on(long_opening(), proxy.chat(long_opening()))
    if not is_announced:
        proxy.saved()
    event(proxy, engine)
    assert_mostly_reused(answer := proxy.chat(messages))
    assert answer.text == plain.chat(messages).text
    assert "cannot" not in proxy.output() and "failed" not in proxy.output()


def test_a_load_that_changes_nothing_loses_no_unsaved_turn(strata, attach):
    proxy = attach(engine := strata(), idle=3600)
    messages = went_on(opening(), proxy.chat(opening()), 4000)
    proxy.stop()
    messages = went_on(messages, proxy.start().chat(messages))
    proxy.lines(1)
    engine.call("/load", {})
    assert_mostly_reused(proxy.chat(messages))


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_somebody_elses_chat_is_not_stored_as_ours(strata, attach, run, directory, is_cancelled):
    proxy = attach(engine := strata(), idle=3600)
    with proxy.request(
        "/v1/chat/completions", {"messages": opening(), "stream": True, "pause_s": is_cancelled}
    ) as stream:
        assert stream.readline() if is_cancelled else stream.read()
    proxy.lines(1)
    engine.chat(opening(1))
    proxy.stop()
    assert run("ls", directory)["conversations"] == []


def test_an_error_inside_a_stream_does_not_store_the_slot_under_its_key(strata, attach, run, directory):
    proxy = attach(strata(), idle=3600)
    proxy.chat(opening())
    failing = {"messages": opening(1), "stream": True, "fail": True}
    assert b"error" in proxy.request("/v1/chat/completions", failing, {"Authorization": "Bearer other"}).read()
    proxy.stop()
    assert [each["title"] for each in run("ls", directory)["conversations"]] == [opening()[1]["content"][:80]]


@pytest.mark.parametrize("ending", ["a cancel", "an error after a restore"])
def test_a_turn_that_ends_badly_leaves_the_one_before_it_stored(strata, attach, ending):
    proxy = attach(engine := strata())
    first = proxy.chat(long_opening())
    body = {"messages": went_on(long_opening(), first)}
    proxy.saved()
    if ending == "a cancel":
        with closing(http.client.HTTPConnection("127.0.0.1", proxy.port)) as client:
            client.request("POST", "/v1/chat/completions", json.dumps(body | {"pause_s": 5}))
            eventually(lambda: engine.call("/v1/status")["activity"]["requests"] == 2)
    else:
        engine.restarted()
        assert proxy.request("/v1/chat/completions", body | {"fail": True}).status == 500
    proxy.lines(2)
    proxy.stop()
    engine.restarted()
    assert_mostly_reused(proxy.start().chat([*long_opening(), first.message, user(30, "edited")]))


def test_a_request_that_waits_through_a_crash_is_restored(strata, attach):
    proxy = attach(engine := strata())
    messages = went_on(long_opening(), proxy.chat(long_opening()))
    proxy.saved()
    with proxy.request("/v1/chat/completions", {"messages": opening(1), "stream": True, "pause_s": 1}) as stream:
        waiting = in_background(lambda: proxy.chat(messages))
        time.sleep(0.5)
        crash_engine_proper(engine)
        stream.read()
    assert_mostly_reused(waiting.result())


def test_a_system_prompt_that_strata_reuses_by_itself_is_not_taken_for_stored(strata, attach):
    proxy, system = attach(strata(), idle=None), {"role": "system", "content": text(20_000)}
    for seed in range(2):
        answer = proxy.chat(messages := [system, user(100, seed)])
        assert bool(answer.reused) == bool(seed)
    proxy.chat(went_on(messages, answer))
    assert proxy.metrics()["strata_slot_saves_total"] == 2, "each was overdue at once"


def test_an_earlier_file_stands_in_for_a_damaged_one(strata, attach, directory):
    proxy, messages = attach(engine := strata()), long_opening()
    for _ in range(2):
        messages = went_on(messages, proxy.chat(messages))
        proxy.saved()
    proxy.stop()
    states = [entry for entry in DirectoryPlace(directory).snapshot().tree.entries.values() if is_state(entry)]
    slab, index = split(max(states, key=lambda state: state.position).record.slots[0])
    flip(slab_files(directory)[slab], index * (64 << 10) + 10)
    engine.restarted()
    assert_mostly_reused(proxy.start().chat(messages))
    assert "damaged" in proxy.lines(1)[0]


def test_only_a_request_loads_a_lazy_engine(strata, attach):
    proxy = attach(engine := strata(config={"lazy_load": True}))
    assert proxy.request("/strata").status == 200 and not engine.call("/health")["loaded"]
    assert proxy.chat(opening()).text and "kept as rows" in proxy.output()


def test_it_is_saved_before_it_unloads_by_itself(strata, attach):
    proxy = attach(engine := strata(config={"idle_unload_s": 3}), idle=3600)
    messages = went_on(long_opening(), proxy.chat(long_opening()))
    eventually(lambda: not engine.call("/health")["loaded"])
    assert_mostly_reused(proxy.chat(messages))


def test_requests_that_use_no_slot_cost_no_save(strata, attach):
    proxy = attach(strata(), idle=3600)
    messages = went_on(opening(), proxy.chat(opening()))
    for path in ("/settings", "/api/event_logging/batch"):
        assert proxy.request(path, {"any": 1}).status == 404
    assert proxy.chat(messages).reused and proxy.metrics()["strata_slot_saves_total"] == restores(proxy) == 0


def test_esc_during_a_reply_costs_no_save(strata, attach):
    proxy = attach(strata(), idle=3600)
    messages = went_on(long_opening(), proxy.chat(long_opening()))
    with proxy.request("/v1/chat/completions", {"messages": messages, "stream": True, "pause_s": 5}) as stream:
        assert stream.readline().startswith(b"data:")
    proxy.lines(2)
    assert_mostly_reused(proxy.chat([*messages, {"role": "assistant", "content": "so"}, user(20)]))
    assert proxy.metrics()["strata_slot_saves_total"] == 0


# The agents.


@pytest.mark.parametrize("ours", [[], ["--steady-prompts"]])
def test_codexs_own_items_are_cached(strata, attach, ours):
    proxy = attach(engine := strata(), ours=ours)
    tools = {"type": "additional_tools", "role": "developer", "tools": [{"type": "custom", "name": "apply_patch"}]}
    items = [tools, {"role": "developer", "content": "Be brief."}, user(4000)]
    for step in range(3):
        usage = proxy.call("/v1/responses", {"instructions": "rules", "input": items})["usage"]
        assert step == 0 or usage["input_tokens_details"]["cached_tokens"] >= 0.95 * usage["input_tokens"]
        items += [
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": text(20, step)},
            {"type": "custom_tool_call", "call_id": f"c{step}", "name": "apply_patch", "input": text(30, step)},
            {"type": "custom_tool_call_output", "call_id": f"c{step}", "output": "Done"},
        ]
        proxy.saved()
        engine.restarted()
    assert "not cached" not in proxy.output()


@pytest.mark.parametrize("stream", [True, False])
def test_claude_codes_counts_are_those_of_the_whole_prompt(strata, attach, stream):
    proxy, body = attach(engine := strata()), {"system": "rules", "messages": [user(4000)], "stream": stream}
    prompt = engine.call("/v1/messages/count_tokens", body)["input_tokens"]
    for _ in range(2):
        proxy.request("/v1/messages", body).read()
    reused = prompt - len("<assistant><think>")
    assert f"{prompt:,} = 0 reused + {prompt:,} read" in proxy.lines(2)[0]
    assert f"{prompt:,} = {reused:,} reused" in proxy.lines(2)[1]


# Its own parking in RAM.


def test_what_it_has_parked_itself_is_neither_restored_nor_saved_for_a_few_tokens(strata, attach):
    proxy, chats = attach(strata(config=PARKING), idle=3600), [opening(seed, 20_000) for seed in range(2)]
    for turn in range(3):
        for index, messages in enumerate(chats):
            answer = proxy.chat(messages)
            assert turn == 0 or answer.read < 100
            chats[index] = went_on(messages, answer)
    assert (restores(proxy), proxy.metrics()["strata_slot_saves_total"]) == (0, 2)


def test_a_restore_does_not_cost_the_outgoing_conversation_its_parking(strata, attach):
    proxy, chats = attach(engine := strata(config=PARKING)), [long_opening(0), long_opening(1)]
    for turn in range(3):
        for index, messages in enumerate(chats):
            answer = proxy.chat(messages)
            assert turn == 0 or answer.read < 100
            chats[index] = went_on(messages, answer)
        if turn == 0:
            proxy.saved()
            engine.restarted()
    assert restores(proxy) == 2


def test_a_conversation_that_has_left_its_parking_is_restored(strata, attach):
    proxy = attach(strata(config={"args": [*PARKING["args"], "--conversation-cache-slots", "1"]}))
    answers = [proxy.chat(long_opening(seed)) for seed in range(3)]
    assert_mostly_reused(proxy.chat(went_on(long_opening(0), answers[0])))


def changed_at_random(messages, answer, rng):
    reply = answer.message | {"reasoning_content": answer.thinking}
    questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
    changes = [
        [*messages, reply, user(rng.choice([20, 600]), rng.random())],
        [*messages, reply, {"role": "tool", "content": text(rng.choice([20, 600]), rng.random())}],
        [*messages[: rng.choice(questions[-2:])], user(50, rng.random())],
        messages,
    ]
    return rng.choices(changes, [5, 10, 2, 1])[0]


@pytest.mark.parametrize("config", [{}, PARKING], ids=["no parking", "parking"])
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_at_random_it_answers_as_bare_strata_does_and_reads_no_more(strata, attach, config, seed):
    engine, bare, rng = strata(config=config), strata(config=config), random.Random(seed)
    proxy, chats, current = attach(engine, idle=None), {}, 0
    for _ in range(150):
        if rng.random() < 0.25:
            current = rng.randrange(3 + 3 * seed)
        messages = changed_at_random(*chats[current], rng) if current in chats else [SYSTEM, user(3000, current)]
        answer = proxy.chat(messages, {"x-opencode-session-id": str(current)}, tools=TOOLS)
        assert answer.text == bare.chat(messages, tools=TOOLS).text
        chats[current] = (messages, answer)
    print(f"read {engine.tokens_read():,} against {bare.tokens_read():,}, with {restores(proxy)} restores")
    assert engine.tokens_read() <= bare.tokens_read()
    assert "cannot" not in proxy.output() and "failed" not in proxy.output()


# Started by `serve`.


@pytest.mark.parametrize("has_own_folder", [True, False])
def test_serve_starts_it_from_the_users_own_config(proxy, tmp_path, has_own_folder):
    own = {"slot_save_path": str(tmp_path / "not yet" / "slots")} if has_own_folder else {}
    (config := tmp_path / "strata.json").write_text(json.dumps({"args": [], "api_key": "secret"} | own), "utf-8-sig")
    served = proxy(["--", *strata_command(config), "--port=1", "--open"], key="secret", idle=3600)
    assert "kept as rows" in served.output()
    messages = went_on(long_opening(), served.chat(long_opening()))
    assert served.stop() == 0
    assert_mostly_reused(answer := served.start().chat(messages))
    served.call("/unload", {})
    assert_mostly_reused(answer := served.chat(messages := went_on(messages, answer)))
    crash_engine_proper(served)
    assert_mostly_reused(served.chat(went_on(messages, answer)))
    served.restart().stop()
    assert not has_own_folder or list((tmp_path / "not yet" / "slots").iterdir()) == []
