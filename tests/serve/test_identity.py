"""The engine accepts any file of the right shape, so nothing may be restored that another model or setting computed."""

import shutil
import time

import pytest

from ..support.servers import ENGINE_FLAGS, LLAMA_SERVER, text
from ..support.waiting import eventually
from .chats import SYSTEM, assert_same, opening, user, went_on


def test_other_weights_or_settings_miss_and_other_slots_or_contexts_hit(serve):
    outcomes = []
    for changes in (
        {},
        {"seed": 1},
        {"flags": "--rope-freq-base 20000"},
        {"flags": "-ctk q8_0"},
        {"flags": "-np 2 -c 4096"},
    ):
        outcomes.append((proxy := serve(**changes)).chat(opening()).reused > 0)
        proxy.stop()
    assert outcomes == [False, False, False, False, True]


def test_each_lora_setting_has_its_own_entries(serve, engine, models):
    flags = ["--lora", models("adapter")]
    proxy, plain, settings = serve("dense", flags), engine("dense", flags), [{}, {"lora": [{"id": 0, "scale": 0.2}]}]
    firsts = [proxy.chat(opening(), **setting) for setting in settings]
    assert [answer.reused for answer in firsts] == [0, 0]
    proxy.saved().restart()
    for setting, first in zip(settings, firsts, strict=True):
        answer = proxy.chat(messages := went_on(opening(), first), **setting)
        assert answer.reused >= first.prompt - 4
        assert_same(answer, plain.chat(messages, cache_prompt=False, **setting))
    proxy.call("/lora-adapters", [{"id": 0, "scale": 0.6}])
    assert proxy.chat(opening()).reused == 0


def test_an_engine_that_comes_back_with_another_model_is_noticed(engine, attach, models, tmp_path):
    upstream = engine("dense", ["-m", shutil.copy(models("dense"), path := tmp_path / "model.gguf")])
    proxy = attach(upstream)
    messages = went_on(opening(), proxy.chat(opening()))
    for seed, hits in [(1, False), (0, True)]:
        proxy.saved()
        upstream.kill()
        assert proxy.request("/v1/chat/completions", {"messages": messages}).status == 502
        shutil.copy(models("dense", seed), path)
        upstream.start()
        assert (proxy.chat(messages).reused > 0) == hits


def test_an_engine_that_slept_gets_its_conversation_back(serve):
    proxy = serve("dense", "--sleep-idle-seconds 1")
    messages = went_on(opening(), proxy.chat(opening()))
    for wakes_first in (False, True):
        eventually(lambda: time.sleep(0.2) or proxy.call("/props")["is_sleeping"])
        if wakes_first:
            proxy.call("/tokenize", {"content": "a"})
        answer = proxy.chat(messages)
        assert answer.reused > 800
        messages = went_on(messages, answer)


def test_a_router_swaps_models(proxy, models, tmp_path):
    (folder := tmp_path / "models").mkdir()
    for name, seed in [("one", 0), ("two", 1)]:
        shutil.copy(models("dense", seed), folder / f"{name}.gguf")
    flags = ["--models-dir", folder, "--models-max", 1, "-c", 4096, "-np", 1]
    router = proxy(["--", LLAMA_SERVER, *ENGINE_FLAGS, *flags], idle=3600)
    firsts = {name: router.chat(opening(), model=name) for name in ("one", "two")}
    for name, first in firsts.items():
        assert first.reused == 0 and router.chat(went_on(opening(), first), model=name).reused >= first.prompt - 4
    assert router.request("/v1/chat/completions", {"model": "three", "messages": opening()}).status in (400, 404)
    assert router.restart().chat(opening(), model="one").read == 1


def test_a_shifted_context_is_not_parked(serve, run, directory):
    proxy = serve("dense", "-c 512 --context-shift")
    proxy.call("/completion", {"prompt": text(400), "n_predict": 200, "n_keep": -1})
    assert "may have been shifted" in proxy.saved().lines(1)[0]
    assert run("ls", directory)["conversations"] == []


@pytest.mark.parametrize("sees_flags", [True, False], ids=["its flags are read", "it is probed"])
def test_rows_are_never_moved(engine, attach, tmp_path, sees_flags):
    upstream = engine("dense", "--cache-reuse 16")
    if not sees_flags:  # Under another name it is not found, as one in a container is not.
        upstream.kill()
        (renamed := tmp_path / "engine").symlink_to(LLAMA_SERVER)
        upstream.command[0] = str(renamed)
        upstream.start()
    proxy = attach(upstream)
    assert "remove --cache-reuse" in proxy.output() and ("flags cannot be read" in proxy.output()) != sees_flags
    proxy.chat([SYSTEM, user(100), user(300, 1)])
    assert proxy.chat([SYSTEM, user(300, 1)]).read >= 300


def test_the_full_window_flag_never_gives_a_wrong_answer(version, serve, engine):
    proxy, plain = serve("window", "--swa-full"), engine("window", "--swa-full")
    first = proxy.chat(opening())
    proxy.saved().restart().chat(went_on(opening(), first))
    edited = [SYSTEM, {"role": "user", "content": text(500)[:-30]}]
    assert_same(proxy.chat(edited), plain.chat(edited))
    assert ("remove --swa-full" in proxy.lines(2)[1]) == (version >= 4)


def test_a_layout_that_is_not_understood_is_kept_as_whole_files(serve, engine):
    flags = "--override-kv gemma3.attention.sliding_window=int:64"
    proxy, plain = serve("window", flags), engine("window", flags)
    assert "kept as whole files" in proxy.output()
    held = text(600) + proxy.call("/completion", {"prompt": text(600), "n_predict": 5, "temperature": 0})["content"]
    body = {"prompt": held + text(30), "n_predict": 8, "temperature": 0}
    answer = proxy.saved().restart().call("/completion", body)
    assert answer["timings"]["cache_n"] > 600 and answer["content"] == plain.call("/completion", body)["content"]
