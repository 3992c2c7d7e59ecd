"""`serve` in front of a stand-in for Strata, through switches, restarts and faults."""

import json

import pytest

from strata_tiers.tiers.directory import bytes_used, slab_files

from ..support.disks import flip
from ..support.servers import Proxy
from ..support.waiting import eventually
from .chats import TOOLS, opening, user, went_on

NEW_TOKENS = 100  # A turn that hits reads the last reply again, without its thinking, and the new question.


@pytest.mark.parametrize("file_version", [1, 2], ids=["rows", "whole files"])
def test_each_conversation_outlives_switches_and_restarts(strata, attach, run, directory, file_version):
    engine, plain = strata("secret", file_version=file_version), strata()
    proxy, chats = attach(engine, idle=3600, key="secret"), [opening(0), opening(1)]
    for turn in range(4):
        if turn == 2:
            assert proxy.stop() == 0
            engine.restarted()
            proxy.start()
        for index, messages in enumerate(chats):
            answer = proxy.chat(messages)
            assert answer.text == plain.chat(messages).text and (turn == 0 or answer.read < NEW_TOKENS)
            chats[index] = went_on(messages, answer)
    proxy.stop()
    assert proxy.output().count("not understood: its version is 2") == file_version - 1
    assert (len(run("ls", directory)["conversations"]), list(engine.slots.iterdir())) == (2, [])


def test_it_is_saved_when_idle_and_a_restart_of_the_engine_is_noticed(strata, attach):
    proxy = attach(engine := strata())
    messages = went_on(opening(), proxy.chat(opening()))
    proxy.saved()
    engine.restarted()
    assert proxy.chat(messages).read < NEW_TOKENS


def test_an_agents_session_is_saved_when_overdue_and_put_back_after_a_side_request(strata, attach):
    proxy, headers = attach(strata(), idle=None, ours=["--steady-prompts"]), {"x-opencode-session-id": "one"}
    messages = [*opening(length=3000), {"role": "system", "content": "A late message."}]
    answer = proxy.chat(messages, headers, tools=TOOLS)
    eventually(lambda: proxy.metrics()["strata_slot_saves_total"] == 1)
    proxy.chat([user(50)], headers)
    assert proxy.prepared().metrics()["strata_slot_restores_total"] == 1
    assert proxy.chat(went_on(messages, answer), headers, tools=TOOLS).read < NEW_TOKENS
    assert "from the slot" in proxy.lines(3)[2] and "cannot" not in proxy.output()


def test_files_stay_within_the_quota(strata, attach, directory):
    proxy = attach(strata(), disk="2MiB")
    answers = [proxy.chat(opening(seed, 3000)) for seed in range(8)]
    assert bytes_used(directory) <= 2 << 20 and proxy.saved()
    assert [proxy.chat(went_on(opening(seed, 3000), answers[seed])).read < NEW_TOKENS for seed in (6, 0)] == [
        True,
        False,
    ]


@pytest.mark.parametrize("fault", ["a flipped bit", "other settings"])
def test_a_file_that_is_damaged_or_refused_costs_one_hit(strata, attach, directory, fault):
    proxy, plain = attach(engine := strata()), strata()
    messages = went_on(opening(), proxy.chat(opening()))
    proxy.stop()
    if fault == "other settings":
        engine.restarted(page_tokens=8)
    else:
        flip(slab_files(directory)[1], 5000)
        engine.restarted()
    answer = proxy.start().chat(messages)
    assert (answer.reused, answer.text) == (0, plain.chat(messages).text)
    assert ("config fingerprint" if fault == "other settings" else "damaged") in proxy.lines(1)[0]
    proxy.saved()
    engine.restarted()
    assert proxy.chat(went_on(messages, answer)).read < NEW_TOKENS


def test_with_saving_off_it_says_what_to_set(strata, attach):
    proxy = attach(strata(config={"slot_save_path": None}))
    assert proxy.chat(opening()).text and '"slot_save_path"' in proxy.lines(1)[0]


def test_it_takes_stratas_config(strata, started, tmp_path, run, directory):
    engine, arguments = strata(), ["--model", "m.gguf", "--kv-persist", "--kv-persist-dir", str(directory)]
    (config := tmp_path / "strata.json").write_text(
        json.dumps({"args": arguments, "slot_save_path": str(engine.slots)}), "utf-16"
    )
    options = ["--config", config, "--upstream", f"{engine.url}/v1/", "--json"]
    started.append(proxy := Proxy(options, tmp_path))
    proxy.is_ready = lambda: " ready\n" in proxy.output("err")
    proxy.start().chat(opening())
    assert proxy.stop() == 0 and json.loads(proxy.output())["requests"] == 1
    assert not directory.exists(), "that folder is the engine's"
    assert [each["title"] for each in run("ls", "--config", config)["conversations"]] == [opening()[1]["content"][:80]]


def test_after_a_500_its_session_is_not_stored_under_another_key(strata, attach, run, directory):
    proxy, other = attach(engine := strata(), idle=3600), {"Authorization": "Bearer other"}
    proxy.chat(opening())
    assert proxy.request("/v1/chat/completions", {"messages": opening(1), "fail": True}, other).status == 500
    proxy.stop()
    assert [each["title"] for each in run("ls", directory)["conversations"]] == [opening()[1]["content"][:80]]
    engine.restarted()
    assert proxy.start().chat(opening(1), other).reused == 0


def test_a_500_in_its_next_turn_does_not_lose_an_unsaved_session(strata, attach):
    proxy = attach(engine := strata(), idle=3600)
    messages = went_on(opening(), proxy.chat(opening()))
    assert proxy.request("/v1/chat/completions", {"messages": messages, "fail": True}).status == 500
    proxy.stop()
    engine.restarted()
    assert proxy.start().chat(messages).read < NEW_TOKENS
