"""ik_llama.cpp's server behind `serve`. Its own cache changes answers, so the oracle is its cold read."""

import os
import random

import numpy as np
import pytest

from strata_tiers.engines.ik import slot_file
from strata_tiers.engines.ik.codec import IkCodec
from strata_tiers.engines.servers.file_bytes import UnknownLayout

from ..support import gguf_models, servers
from ..support.servers import logprob_gap, text
from ..test_format import unpack
from . import random_requests
from .chats import ROUNDING, assert_same, opening, went_on
from .conftest import engine_arguments
from .random_scenarios import IK_SCENARIOS

KINDS = ["dense", "ik hybrid"]


def cold(server, messages, **more):
    return server.chat(messages, cache_prompt=False, **more)


@pytest.fixture
def keeps_thinking(tmp_path):
    """Flags with which a chat's next prompt begins with the very tokens of the last reply."""
    (template := tmp_path / "template").write_text(gguf_models.TEMPLATE_THAT_KEEPS_THINKING)
    return ["--chat-template-file", template]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("flags", ["", "-fa on -ctk q8_0 -ctv q8_0"])
def test_a_conversation_outlives_a_restart_as_rows(ik, serve, engine, kind, flags):
    proxy, plain, messages = serve(kind, flags), engine(kind, flags), opening(length=3000)
    assert "kept as rows" in proxy.output()
    for _ in range(2):
        messages = went_on(messages, proxy.chat(messages))
        answer = proxy.saved().restart().chat(messages)
        assert proxy.last_reused() >= 0.95 * answer.prompt
        assert_same(answer, cold(plain, messages), 0.12 if flags else ROUNDING)


@pytest.mark.parametrize("kind", KINDS)
def test_a_reply_is_reused_with_its_last_token_which_the_bare_engine_leaves_out(
    ik, serve, engine, kind, keeps_thinking
):
    proxy, plain = serve(kind, keeps_thinking, idle=3600), engine(kind, keeps_thinking)
    first = proxy.chat(opening(), max_tokens=600)
    plain.chat(opening(), max_tokens=600)
    messages = went_on(opening(), first, 5)
    answer, bare, expected = proxy.chat(messages), plain.chat(messages), cold(plain, messages)
    assert logprob_gap(bare.logprobs, expected.logprobs) > ROUNDING, "the engine no longer has this fault"
    assert_same(answer, expected)
    assert proxy.last_reused(2) > first.prompt + 500


def test_a_reply_in_other_tokens_than_its_text_makes_does_not_end_the_hits(ik, serve, keeps_thinking):
    proxy, messages = serve("merging", keeps_thinking, idle=3600), opening()
    first = proxy.chat(messages, max_tokens=40)
    assert len(proxy.call("/tokenize", {"content": first.text})["tokens"]) < 40
    messages = went_on(messages, first, 3000)
    messages = went_on(messages, proxy.chat(messages))
    proxy.stop()
    answer = proxy.start().chat(messages)
    assert proxy.last_reused() >= 0.95 * answer.prompt


def test_an_edit_of_nothing_but_spaces_is_read(ik, serve, engine):
    proxy, plain = serve(), engine()
    proxy.chat([{"role": "user", "content": f"{text(50)} {text(200, 1)}"}])
    edited = [{"role": "user", "content": f"{text(50)}    {text(200, 1)}"}]
    assert_same(proxy.chat(edited), cold(plain, edited))


def test_a_retry_after_a_restore_does_not_start_over(ik, serve):
    proxy = serve("ik hybrid", idle=3600)
    proxy.chat(opening())
    proxy.stop()
    answers = [proxy.start().chat(opening()), proxy.chat(opening())]
    assert_same(*answers)
    assert proxy.last_reused(2) >= answers[0].prompt - 16


@pytest.mark.parametrize("kind", KINDS)
def test_an_engine_on_one_core_which_loses_most_answers_is_cached(ik, proxy, engine, models, kind):
    core = min(os.sched_getaffinity(0))
    arguments = engine_arguments(models(kind), "", ik)
    served = proxy(["--", "taskset", "-c", core, *servers.command_of(ik), *arguments])
    messages = went_on(opening(), served.chat(opening()))
    answer = served.saved().restart().chat(messages)
    assert served.last_reused() >= 0.9 * answer.prompt
    assert_same(answer, cold(engine(kind), messages))


def test_a_restart_of_an_engine_that_we_did_not_start_is_noticed(ik, engine, attach):
    proxy = attach(upstream := engine())
    first = proxy.chat(opening())
    proxy.saved()
    upstream.kill()
    upstream.start()
    proxy.chat(went_on(opening(), first))
    assert proxy.last_reused(2) >= first.prompt - 4


@pytest.mark.parametrize(
    ("kind", "flags", "reason"),
    [("dense", "-np 2", "-np 1"), ("ik hybrid", "--ctx-checkpoints 0", "--ctx-checkpoints")],
)
def test_what_cannot_be_cached_is_answered_and_the_log_says_what_to_change(ik, serve, kind, flags, reason):
    proxy = serve(kind, flags)
    assert proxy.chat(opening()).text and reason in proxy.lines(1)[0]


def test_an_engine_that_is_started_again_as_the_log_says_is_cached(ik, engine, attach):
    proxy = attach(upstream := engine("ik hybrid", "--ctx-checkpoints 0"))
    assert proxy.chat(opening()).text and "not cached" in proxy.lines(1)[0]
    upstream.kill()
    del upstream.command[-2:]
    upstream.start()
    assert proxy.chat(opening()).text and "not cached" not in proxy.lines(2)[1]


def test_a_system_prompt_that_a_client_sets_for_the_whole_server_stops_the_caching(ik, serve):
    proxy = serve()
    proxy.call("/completion", {"prompt": text(100), "n_predict": 1, "system_prompt": "Be brief."})
    assert proxy.chat(opening()).text and "own system prompt" in proxy.lines(2)[1]


def test_an_adapters_new_scale_starts_afresh(ik, serve, models):
    proxy = serve("dense", ["--lora", models("adapter")])
    first = proxy.chat(opening())
    proxy.saved().call("/lora-adapters", [{"id": 0, "scale": 0.25}])
    changed = proxy.chat(opening())
    assert proxy.last_reused(2) == 0 and logprob_gap(first.logprobs, changed.logprobs) > ROUNDING


@pytest.mark.slow
@pytest.mark.parametrize("scenario", IK_SCENARIOS[2:4], ids=str)
def test_serve_answers_as_a_cold_read_does(ik, scenario, tmp_path):
    assert random_requests.run(ik, scenario, 1, 60, tmp_path).requests >= 60


# Files that the real engine wrote. These tests need no engine.


@pytest.fixture
def files(tmp_path):
    unpack("ik-slot-files", tmp_path / "files")
    return tmp_path / "files"


@pytest.mark.parametrize("name", ["dense", "dense-q8", "hybrid"])
def test_its_files_are_rebuilt_byte_for_byte_without_the_token_that_it_never_read(files, tmp_path, name):
    file = slot_file.read(files / name)
    IkCodec(file).check(file, np.fromfile(files / name, np.uint8), tmp_path / "rebuilt")
    listed, rebuilt = slot_file.listed_in(files / name), slot_file.listed_in(tmp_path / "rebuilt")
    assert (len(listed.tokens), listed.may_have_phantom) == (33, True)
    assert (len(rebuilt.tokens), rebuilt.may_have_phantom) == (32, False)


def test_a_checkpoint_is_written_as_the_engine_writes_it(files, tmp_path):
    codec = IkCodec(file := slot_file.read(files / "hybrid"))
    assert [len(codec.snapshot(file, limit).tokens) for limit in (32, 31)] == [32, 27] and not codec.snapshot(file, 26)
    snapshot = codec.snapshot(file, 27)
    codec.rebuild(tmp_path / "rebuilt", snapshot.tokens, False, snapshot.copy_into)
    ours = (tmp_path / "rebuilt.checkpoints").read_bytes()
    assert ours[16:] in (files / "hybrid.checkpoints").read_bytes()


@pytest.mark.parametrize("name", ["dense", "hybrid"])
def test_nothing_is_parked_from_past_a_token_that_has_no_cell(files, name):
    codec = IkCodec(slot_file.read(files / name))
    data = np.fromfile(files / name, np.uint8)
    slot_file.parse(data).body.positions[30:] += 1
    file = slot_file.parse(data, np.fromfile(files / "hybrid.checkpoints", np.uint8) if name == "hybrid" else None)
    assert len(codec.snapshot(file, 32).tokens) == (27 if name == "hybrid" else 30)


@pytest.mark.parametrize("name", ["dense", "hybrid"])
def test_a_cut_or_garbled_file_is_read_or_called_unknown(files, name):
    data, rng, unknown = np.fromfile(files / name, np.uint8), random.Random(0), 0
    for trial in range(600):
        garbled = data[: rng.randrange(len(data))] if trial % 3 == 0 else data.copy()
        if trial % 3:
            garbled[rng.randrange(500)] = rng.choice([0, 1, 2, 128, 255])
        try:
            slot_file.parse(garbled)
        except UnknownLayout:
            unknown += 1
    assert unknown > 200
