"""The engine accepts any file of the right shape, so nothing may be restored that another model or setting computed."""

import shutil
import time

import pytest

from ..support.servers import ENGINE_FLAGS, text
from ..support.waiting import eventually
from .chats import SYSTEM, assert_same, opening, went_on
from .conftest import engine_arguments


def test_other_weights_or_settings_miss_and_other_slots_or_contexts_hit(serve):
    outcomes = []
    for changes in (
        {},
        {"seed": 1},
        {"flags": "--rope-freq-base 20000"},
        {"flags": "-ctk f16"},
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


def test_an_engine_that_sleeps_before_the_idle_save_gets_its_conversation_back(serve):
    proxy = serve("dense", "--sleep-idle-seconds 1", idle=3600)
    messages = went_on(opening(), proxy.chat(opening()))
    for wakes_first in (False, True):
        eventually(lambda: time.sleep(0.2) or proxy.call("/props")["is_sleeping"])
        if wakes_first:
            proxy.call("/tokenize", {"content": "a"})
        answer = proxy.chat(messages)
        assert answer.reused > 800
        messages = went_on(messages, answer)


def test_an_engine_whose_flag_for_sleep_is_hidden_is_kept_awake_until_it_is_saved(engine, attach, tmp_path):
    proxy = attach_unseen(engine("dense", "--sleep-idle-seconds 1"), attach, tmp_path, idle=2.5)
    messages = went_on(opening(), proxy.chat(opening()))
    eventually(lambda: time.sleep(0.2) or proxy.call("/props")["is_sleeping"])
    assert proxy.chat(messages).reused > 800


def test_a_router_swaps_models(program, proxy, models, tmp_path):
    (folder := tmp_path / "models").mkdir()
    for name, seed in [("one", 0), ("two", 1)]:
        shutil.copy(models("dense", seed), folder / f"{name}.gguf")
    flags = ["--models-dir", folder, "--models-max", 1, "-c", 4096, "-np", 1]
    router = proxy(["--", program, *ENGINE_FLAGS, *flags], idle=3600)
    firsts = {name: router.chat(opening(), model=name) for name in ("one", "two")}
    for name, first in firsts.items():
        assert first.reused == 0 and router.chat(went_on(opening(), first), model=name).reused >= first.prompt - 4
    for name, other, path, body in [
        ("two", "one", "/props?model=one", None),
        ("one", "two", "/tokenize", {"model": "two"}),
    ]:
        first = router.chat(opening(1), model=name)
        router.call(path, body)
        assert router.chat(went_on(opening(1), first), model=name).reused >= first.prompt - 4, (
            f"lost by loading {other}"
        )
    assert router.request("/v1/chat/completions", {"model": "three", "messages": opening()}).status in (400, 404)
    assert router.restart().chat(opening(), model="one").read == 1


def test_a_form_that_hides_its_model_from_us_gets_at_no_other_keys_tokens(version_4, proxy, models, tmp_path):
    (folder := tmp_path / "models").mkdir()
    shutil.copy(models("dense"), folder / "one.gguf")
    router = proxy(["--", version_4, *ENGINE_FLAGS, "--models-dir", folder, "-c", 512, "-np", 1], idle=3600)
    fields = {"model": "one", "prompt": text(400)}
    router.call("/completion", fields | {"n_predict": 1})
    form = "".join(f'--b\r\nContent-Disposition: form-data; name="{k}"\r\n\r\n{v}\r\n' for k, v in fields.items())
    headers = {"Content-Type": "multipart/form-data; boundary=b", "Authorization": "Bearer other"}
    assert router.call("/completion", f"{form}--b--\r\n".encode(), headers=headers)["timings"]["cache_n"] == 0
    assert router.call("/completion", fields | {"n_predict": 1})["timings"]["prompt_n"] == 1


def test_a_shifted_context_is_not_parked(serve, run, directory):
    proxy = serve("dense", "-c 512 --context-shift")
    proxy.call("/completion", {"prompt": text(400), "n_predict": 200, "n_keep": -1})
    assert "may have been shifted" in proxy.saved().lines(1)[0]
    assert run("ls", directory)["conversations"] == []


def attach_unseen(upstream, attach, tmp_path, **more):
    """Under another name the engine is not found, as one in a container is not."""
    upstream.kill()
    (renamed := tmp_path / "engine").symlink_to(upstream.command[0])
    upstream.command[0] = str(renamed)
    proxy = attach(upstream.start(), **more)
    assert "flags cannot be read" in proxy.output()
    return proxy


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_rows_are_never_moved_though_the_flag_for_that_is_hidden(program, proxy, engine, models, path):
    command = ["env", "LLAMA_ARG_CACHE_REUSE=16", program, *ENGINE_FLAGS, *engine_arguments(models("dense"), "")]
    served = proxy(["--", *command], idle=3600)
    whole, cut = text(100, 1) + text(200, 2) + text(300, 3), text(100, 1) + text(300, 3)
    for content in (whole, cut):
        messages = [{"role": "user", "content": content}]
        served.call(path, {"messages": messages, "input": content, "max_tokens": 2, "max_output_tokens": 2})
    served.stop()
    answer = served.start().chat(messages)
    assert answer.read == 1
    assert_same(answer, engine().chat(messages))


def test_the_full_window_flag_never_gives_a_wrong_answer(version, serve, engine):
    proxy, plain = serve("window", "--swa-full"), engine("window", "--swa-full")
    first = proxy.chat(opening())
    proxy.saved().restart().chat(went_on(opening(), first))
    edited = [SYSTEM, {"role": "user", "content": text(500)[:-30]}]
    assert_same(proxy.chat(edited), plain.chat(edited))
    assert ("remove --swa-full" in proxy.lines(2)[1]) == (version >= 4)


def test_a_full_window_whose_flag_cannot_be_seen_is_found_in_the_first_long_file(version_4, engine, attach, tmp_path):
    proxy = attach_unseen(engine("window", "--swa-full"), attach, tmp_path)
    assert "kept as rows" in proxy.output()
    first = proxy.chat(opening())
    assert "remove --swa-full" in proxy.saved().output()
    assert proxy.restart().chat(went_on(opening(), first)).reused == 0 and "remove --swa-full" in proxy.lines(1)[0]


def test_an_engine_whose_flags_cannot_be_seen_is_cached(engine, attach, tmp_path):
    proxy = attach_unseen(engine("window"), attach, tmp_path)
    first = proxy.chat(opening())
    assert proxy.saved().restart().chat(went_on(opening(), first)).reused >= first.prompt - 4


def test_a_layout_that_is_not_understood_is_kept_as_whole_files(serve, engine):
    flags = "--override-kv gemma3.attention.sliding_window=int:64"
    proxy, plain = serve("window", flags), engine("window", flags)
    assert "kept as whole files" in proxy.output()
    held = text(600) + proxy.call("/completion", {"prompt": text(600), "n_predict": 5, "temperature": 0})["content"]
    body = {"prompt": held + text(30), "n_predict": 8, "temperature": 0}
    answer = proxy.saved().restart().call("/completion", body)
    assert answer["timings"]["cache_n"] > 600 and answer["content"] == plain.call("/completion", body)["content"]
