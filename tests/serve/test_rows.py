"""Each kind of model comes back after a crash, with the answer that the engine would have given."""

import base64
import io
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from PIL import Image

from strata_tiers.engines.llama import slot_file
from strata_tiers.engines.servers import mapping

from ..support.gguf_models import TEMPLATE, TEMPLATE_THAT_KEEPS_THINKING, WINDOW
from ..support.servers import likeliest_tokens, logprob_gap, text
from ..support.waiting import in_background
from .chats import (
    FLASH,
    QUANTISED,
    ROUNDING,
    SYSTEM,
    TOOLS,
    assert_same,
    opening,
    rounding_with,
    tool_step,
    user,
    went_on,
)

KINDS = [
    ("dense", FLASH), ("dense", "-ctk f16 -ctv f16"), ("dense", QUANTISED), ("dense", "-np 2 -kvu"), ("window", FLASH),
    ("window", "-np 2"), ("hybrid", ""), ("hybrid", f"{QUANTISED} -np 2"), ("recurrent", ""),
]  # fmt: skip


@pytest.mark.parametrize(("kind", "flags"), KINDS)
def test_a_conversation_survives_kill_9_of_both_processes(serve, engine, kind, flags):
    proxy, plain = serve(kind, flags), engine(kind, flags)
    assert "kept as rows" in proxy.output()
    messages = went_on(opening(), first := proxy.chat(opening()))
    assert_same(first, plain.chat(opening()), rounding_with(flags))
    answer = proxy.saved().restart().chat(messages)
    assert first.prompt - 4 <= answer.reused
    assert_same(answer, plain.chat(messages), rounding_with(flags))
    assert f"{answer.prompt:,} = {answer.reused:,} reused + {answer.read} read, from disk" in proxy.lines(1)[0]


@pytest.mark.parametrize("flags", [FLASH, "-np 2"])
def test_so_does_one_with_an_indexer(version_4, serve, engine, flags):
    test_a_conversation_survives_kill_9_of_both_processes(serve, engine, "qwen4exp", flags)


@pytest.mark.parametrize("kind", ["dense", "window", "hybrid"])
def test_a_switch_loses_nothing_and_a_new_chat_starts_from_the_system_prompt(serve, engine, kind):
    proxy, plain = serve(kind, idle=3600), engine(kind)
    answers = [proxy.chat(opening(seed)) for seed in range(3)]
    assert_same(answers[2], plain.chat(opening(2)))
    assert answers[2].reused >= len(SYSTEM["content"])
    for seed, first in enumerate(answers):
        answer = proxy.chat(messages := went_on(opening(seed), first))
        assert answer.reused >= first.prompt - 4
        assert_same(answer, plain.chat(messages))
    assert all("from RAM" in line for line in proxy.lines(6)[3:])


@pytest.mark.parametrize("kind", ["window", "hybrid"])
@pytest.mark.parametrize("crashes", ["before each request", "after the tool loop"])
def test_a_template_that_drops_thinking_hits_in_a_tool_loop_and_after_it(serve, engine, kind, crashes):
    is_each = crashes == "before each request"
    proxy, plain, messages = serve(kind, idle=0 if is_each else 3600, checkpoints=2), engine(kind), opening()
    first = last = proxy.chat(messages, tools=TOOLS)
    for number in range(3):
        if is_each:
            proxy.saved().restart()
        answer = proxy.chat(messages := [*messages, *tool_step(number)], tools=TOOLS)
        assert answer.reused >= last.prompt - 4
        last = answer
    proxy.stop()
    answer = proxy.start().chat(messages := went_on(messages, last), tools=TOOLS)
    assert first.prompt - 4 <= proxy.last_reused() < first.prompt
    assert_same(answer, plain.chat(messages, tools=TOOLS))


@pytest.mark.parametrize(
    "is_agent", [False, True], ids=["a chat that drops thinking", "an agent that keeps its replies"]
)
def test_states_stay_few_however_many_turns_there_are(serve, run, directory, tmp_path, is_agent):
    template = TEMPLATE_THAT_KEEPS_THINKING if is_agent else TEMPLATE
    (path := tmp_path / "template.jinja").write_text(template)
    proxy, messages = serve("hybrid", ["--chat-template-file", path], checkpoints=3), opening()
    for _ in range(10):
        messages = went_on(messages, proxy.saved().chat(messages, **{"tools": TOOLS} if is_agent else {}), 150)
    proxy.stop()
    assert sum(each["states"] for each in run("ls", directory)["conversations"]) <= 5


def test_an_operator_sees_titles_counts_and_a_trace(serve, run, directory, tmp_path):
    proxy, messages, answers = serve(trace=str(tmp_path / "trace")), opening(), []
    for _ in range(4):
        answers.append(proxy.saved().chat(messages))
        messages = went_on(messages, answers[-1])
    proxy.stop()
    assert [each["title"] for each in run("ls", directory)["conversations"]] == [messages[1]["content"][:80]]
    stats = run("stats", directory)
    assert (stats["requests"], stats["misses"]) == (4, {"miss": 1})
    assert (stats["reused_tokens"], stats["read_tokens"]) == (
        sum(a.reused for a in answers),
        sum(a.read for a in answers),
    )
    assert run("replay", tmp_path / "trace", "--capacity-tokens", "1M")["requests"] == 4


def test_a_turn_writes_only_its_new_rows(serve):
    proxy, messages = serve(), opening(length=3000)
    answer = proxy.chat(messages)
    before = proxy.saved().metrics()["strata_disk_written_bytes_total"]
    proxy.restart().chat(went_on(messages, answer))
    assert 0 < proxy.saved().metrics()["strata_disk_written_bytes_total"] < before / 20


def test_a_window_that_is_not_full_yet(each_version, serve, engine):
    proxy, plain = serve("window"), engine("window")
    messages = went_on([user(40)], first := proxy.chat([user(40)]), 5)
    answer = proxy.saved().restart().chat(messages)
    assert first.prompt < WINDOW and answer.reused >= first.prompt - 5 and "from disk" in proxy.lines(1)[0]
    assert_same(answer, plain.chat(messages))


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_plain_prompts_hit_and_one_that_equals_the_slot_does_not_abort_the_engine(serve, kind):
    def complete(prompt):
        return proxy.call("/completion", {"prompt": prompt, "n_predict": 6, "temperature": 0})

    proxy = serve(kind)
    held = text(400) + complete(text(400))["content"][:-1]
    assert proxy.saved().restart() and complete(held + "x" * 20)["timings"]["cache_n"] == len(held)
    proxy.call("/completion", {"prompt": list(held.encode()), "n_predict": 0})
    assert proxy.saved() and complete(list(held.encode()))["content"]
    assert "starting it again" not in proxy.output()


def test_a_prompt_that_equals_the_slot_gets_its_whole_window_after_other_slots_have_taken_its_spare_cells(
    each_version, serve, engine
):
    proxy, body = serve("window", "-np 2 -kvu", idle=3600), {"prompt": text(400), "n_predict": 1, "n_probs": 8}
    proxy.call("/completion", body)
    proxy.chat([user(2000, 1)])
    replies = [server.call("/completion", body | {"temperature": 0}) for server in (proxy, engine("window"))]
    assert logprob_gap(*(likeliest_tokens(reply["completion_probabilities"]) for reply in replies)) <= ROUNDING


@pytest.mark.parametrize("other", [{}, {"n": 2}], ids=["a chat", "several replies"])
def test_going_back_in_a_shared_window_after_another_slot_has_filled_does_not_abort_the_engine(serve, engine, other):
    proxy, long = serve("window", "-np 3 -kvu", idle=3600), opening(length=1500)
    proxy.chat(long)
    proxy.chat([user(900, 1)], **other)
    edited = [SYSTEM, {"role": "user", "content": long[1]["content"][:-450]}]
    assert_same(proxy.chat(edited), engine("window").chat(edited))
    assert "starting it again" not in proxy.output()


def test_a_restored_hybrid_answers_the_same_chat_again_and_again(serve):
    (proxy := serve("hybrid", idle=3600)).chat(opening(), max_tokens=1)
    proxy.stop()
    proxy.start()
    assert len({proxy.chat(opening(), max_tokens=1).text for _ in range(3)}) == 1
    assert "starting it again" not in proxy.output() and all(" = 0 reused" not in line for line in proxy.lines(3))


@pytest.mark.parametrize("dropped", [4, 6])
def test_a_rewind_to_the_very_place_of_a_checkpoint_does_not_abort_the_engine(serve, tmp_path, dropped):
    template = TEMPLATE.replace('assistant\\n<think></think>"', f'assistant\\n{"<think>" * dropped}"')
    (path := tmp_path / "template.jinja").write_text(template)
    first = (proxy := serve("hybrid", ["--chat-template-file", path])).chat(opening())
    assert "starting it again" not in proxy.saved().output()
    assert proxy.restart().chat(went_on(opening(), first)).reused >= first.prompt - 516


def test_a_template_that_refuses_our_made_up_turns_still_gets_its_state(each_version, serve, tmp_path):
    refusal = '{%- for m in messages if m.content == "~" -%}{{ raise_exception("no") }}{%- endfor -%}'
    (path := tmp_path / "template.jinja").write_text(refusal + TEMPLATE)
    first = (proxy := serve("hybrid", ["--chat-template-file", path])).chat(opening(), tools=TOOLS)
    assert "cannot" not in proxy.saved().output()
    assert proxy.restart().chat(went_on(opening(), first), tools=TOOLS).reused >= first.prompt - 516 > 0


def test_a_raw_prompt_whose_end_is_rewritten_hits_on_a_hybrid(each_version, serve):
    proxy, history = serve("hybrid", "--metrics", idle=3600), text(900)
    proxy.call("/completion", {"prompt": f"{history}<think>\n\n</think>\n\n", "n_predict": 4})
    proxy.stop()
    before = proxy.start().tokens_read()
    proxy.call("/completion", {"prompt": f"{history}an answer, and more", "n_predict": 1})
    assert proxy.tokens_read() - before < 40


def test_a_reply_that_was_cut_short_can_be_continued_after_a_save(serve):
    first = (proxy := serve("hybrid")).chat(opening(), max_tokens=200)
    assert proxy.saved().chat([*opening(), first.message]).read < 10


def test_the_states_of_a_tool_loop_go_once_the_template_has_dropped_it(each_version, serve, run, directory):
    proxy, messages = serve("hybrid", checkpoints=3), opening(length=50)
    for _ in range(3):
        for number in range(3):
            proxy.saved().chat(messages, tools=TOOLS)
            messages = [*messages, *tool_step(number)]
        messages = went_on(messages, proxy.saved().chat(messages, tools=TOOLS))
    proxy.saved().chat(messages, tools=TOOLS)
    proxy.stop()
    # Of about 30 that were parked, these are of use: one for the system prompt, one before and one after each of the
    # four questions, and the last two of the newest dead branch, for a retry.
    assert 4 <= sum(each["states"] for each in run("ls", directory)["conversations"]) <= 11


def picture(colour):
    Image.new("RGB", (112, 84), colour).save(file := io.BytesIO(), "PNG")
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }


def with_pictures(*colours):
    content = [*map(picture, colours), {"type": "text", "text": text(200)}]
    return [SYSTEM, {"role": "user", "content": content}]


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_images(version_4, serve, engine, models, kind):
    flags = ["--mmproj", models("projector")]
    proxy, plain = serve(kind, flags), engine(kind, flags)
    first = proxy.chat(with_pictures("red", "blue"))
    answer = proxy.saved().restart().chat(messages := went_on(with_pictures("red", "blue"), first))
    assert answer.reused >= first.prompt - 4
    assert_same(answer, plain.chat(messages))
    other = proxy.saved().restart().chat(messages := with_pictures("red", "green"))
    assert other.read > 200 and "new image" in proxy.lines(1)[0]
    assert_same(other, plain.chat(messages))
    proxy.stop()
    assert serve(kind, ["--mmproj", models("projector", 1)]).chat(with_pictures("red", "blue")).reused == 0


def test_a_build_that_cannot_save_with_a_projector_says_so_and_still_answers(version, serve, models):
    if version >= 4:
        pytest.skip("this build can")
    proxy = serve("dense", ["--mmproj", models("projector")])
    assert proxy.chat(with_pictures("red")).text
    assert "--no-mmproj" in proxy.lines(1)[0]


def test_an_mtp_head_gets_its_rows_back(version_4, engine, attach):
    """Its weights are random, so its drafts are seldom accepted. But the engine's file shows its rows."""
    upstream = engine("mtp", "--spec-type draft-mtp")
    first = (proxy := attach(upstream)).chat(opening())
    answer = proxy.saved().restart().chat(messages := went_on(opening(), first))
    proxy.saved()
    upstream.call("/slots/0?action=save", {"filename": "after"})
    draft = slot_file.parse(mapping.mapped(upstream.slots / "after")).draft
    assert answer.reused >= first.prompt - 4 and len(draft.sections[0].positions) >= answer.prompt
    assert answer.text == upstream.chat(messages, cache_prompt=False).text


def test_a_draft_that_cannot_be_kept_is_named(version_4, serve, models):
    assert (
        "draft model's KV cannot be kept"
        in serve("dense", ["-md", models("hybrid"), "--spec-type", "draft-simple"]).output()
    )


def test_an_images_url_is_fetched_once(version_4, serve, models, tmp_path):
    Image.new("RGB", (112, 84), "red").save(tmp_path / "red.png")
    fetched = []

    class Pictures(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            fetched.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Pictures, directory=tmp_path)) as pictures:
        in_background(pictures.serve_forever)
        image = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{pictures.server_port}/red.png"}}
        messages = [SYSTEM, {"role": "user", "content": [image, {"type": "text", "text": text(200)}]}]
        proxy = serve("hybrid", ["--mmproj", models("projector"), "--media-allow-private-urls"])
        first = proxy.chat(messages)
        assert proxy.saved().restart().chat(went_on(messages, first)).reused >= first.prompt - 4
        pictures.shutdown()
    assert fetched == ["/red.png"] * 2


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_a_draft_model_goes_on_drafting(version_4, serve, models, kind):
    def accepted(messages):
        body = proxy.call("/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 40})
        assert body["timings"]["cache_n"] > 700
        return body["timings"]["draft_n_accepted"] / body["timings"]["draft_n"]

    flags = ["-md", models(kind), "--spec-type", "draft-simple", "--spec-draft-p-min", 0]
    first = (proxy := serve(kind, flags)).chat(opening())
    proxy.saved().restart()
    assert accepted(went_on(opening(), first)) > 0.8
