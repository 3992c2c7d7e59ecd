"""Coding agents' sessions through `serve`, on a model that thinks, answers and calls a tool."""

import re

import pytest

from strata_tiers.engines.servers.engine import Api
from strata_tiers.serve.clients.answers import answer_of
from strata_tiers.serve.clients.reply import Reply

from ..support import servers
from ..support.agent_model import LENIENT_TEMPLATE, STRICT_TEMPLATE, TEXT_TOKENS, agent_model
from ..support.agent_sessions import CLIENTS, ClaudeCode, Codex, OpenCode
from ..support.servers import ENGINE_FLAGS, text
from ..support.waiting import eventually
from .chats import assert_same, opening, user
from .conftest import engine_arguments

QUESTION = "Why does the build fail?"
FEW = 80  # Tokens: a short question, and what the template puts around it.
KEEPING_TEMPLATE = LENIENT_TEMPLATE.replace("loop.index0 > latest.user", "true")


@pytest.fixture
def serve_agents(program, proxy, tmp_path):
    """With the defaults of `serve`."""

    def serve_agents(kind, *ours, flags="", template=LENIENT_TEMPLATE, **more):
        model = agent_model(tmp_path / f"{kind}.gguf", kind, template)
        command = [program, *ENGINE_FLAGS, *engine_arguments(model, f"--metrics -c 12288 {flags}")]
        return proxy(["--", *command], **{"idle": None, "ours": ours} | more)

    return serve_agents


@pytest.fixture
def bare_engine(program, started, tmp_path):
    def bare_engine(kind):
        model = agent_model(tmp_path / f"bare-{kind}.gguf", kind)
        started.append(servers.engine(engine_arguments(model, ""), tmp_path, program))
        return started[-1].start()

    return bare_engine


def reads(server, session, *, ends_loop=False):
    """The tokens that the engine reads for the session's next request."""
    before = server.tokens_read()
    session.send(server, ends_loop=ends_loop)
    return server.tokens_read() - before


def loop(server, session, steps, result_tokens=200):
    for _ in range(steps):
        session.send(server)
        session.add_result(text(result_tokens, len(session.history)))
    return session


def count(proxy, name):
    return proxy.metrics()[f"strata_{name}_total"]


def assert_no_fault(proxy):
    assert not re.findall(r".*(?:failed|cannot|starting it again|we made).*", proxy.output())


# --steady-prompts


def test_steady_prompts_get_each_client_past_a_strict_template_with_nothing_read_twice(each_version, serve_agents):
    proxy = serve_agents("hybrid", "--steady-prompts", template=STRICT_TEMPLATE)
    for client in (ClaudeCode, Codex):
        session = loop(proxy, client(QUESTION), 2)
        assert reads(proxy, session.add_note("A task has finished.")) < 200 + 2 * FEW
    request = ClaudeCode("Another session has another stamp.").request()
    counted = proxy.call("/v1/messages/count_tokens", request.body)["input_tokens"]
    before = proxy.tokens_read()
    usage = proxy.call(request.path, request.body, headers=request.headers)["usage"]
    assert counted == usage["input_tokens"] + usage["cache_read_input_tokens"]
    assert proxy.tokens_read() - before < counted // 4

    loop(proxy, session := OpenCode(QUESTION), 2).send(proxy, ends_loop=True)
    assert_no_fault(proxy.prepared().saved())
    assert reads(proxy.restart(), session.ask_next_day("Good morning.")) < 3 * FEW
    proxy.stop()
    assert reads(proxy.start(), session.add_result("ok")) < FEW
    assert "--steady-prompts" not in proxy.output()


def test_a_stamp_that_a_configs_rule_holds_still_does_not_end_the_shared_opening(serve):
    rule = {"name": "mine", "kind": "stamp", "pattern": r"id \d+", "replacement": "id 0"}
    proxy = serve("hybrid", ours=["--steady-prompts"], prompt_rules=[rule])
    for number in range(2):
        system, reply = (
            {"role": "system", "content": f"id {number} {text(900)}"},
            {"role": "assistant", "content": "No."},
        )
        proxy.saved().chat([system, user(700, number), reply, user(30)])
    assert proxy.last_reused(2) > 900


def test_with_the_switch_a_malformed_request_gets_the_engines_own_answer(serve_agents, bare_engine):
    proxy, bare, system = serve_agents("dense", "--steady-prompts"), bare_engine("dense"), {"role": "system"}
    for path, key in (("/v1/messages", "messages"), ("/v1/chat/completions", "messages"), ("/v1/responses", "input")):
        for items in (7, [7], [{}], [system], [system | {"content": 7}], [system | {"content": [{"text": 7}]}]):
            body = {key: items, "max_tokens": 1, "max_output_tokens": 1}
            assert proxy.request(path, body).status == bare.request(path, body).status, (path, items)
    assert "cannot steady" not in proxy.output()


def test_without_the_switch_the_log_says_once_what_it_would_have_saved(serve_agents):
    proxy, session = serve_agents("dense", idle=0), OpenCode(QUESTION)
    for number in range(3):
        ClaudeCode(f"Question {number}").send(proxy.saved())
        session.send(proxy.saved(), ends_loop=True)
        session.ask_next_day(text(400, number))
    proxy.lines(6)
    advice = re.findall(r"this prompt has (.*), and .* saved reading ([\d,]+) tokens", proxy.output())
    assert [habit for habit, _ in advice] == ["Claude Code's stamp", "OpenCode's date"]
    stamp_tokens, date_tokens = (int(tokens.replace(",", "")) for _, tokens in advice)
    assert 500 < stamp_tokens < 600, "the rest of the system prompt"
    assert 300 < date_tokens < 400, "the rest of the system prompt, and the first turn"


def test_without_the_switch_a_strict_template_refuses_and_the_log_names_the_switch(serve_agents):
    proxy, request = serve_agents("dense", template=STRICT_TEMPLATE), Codex(QUESTION).request()
    assert {proxy.request(request.path, request.body).status for _ in range(3)} <= {400, 500}
    proxy.lines(3)
    eventually(lambda: proxy.output().count("template refuses that: --steady-prompts") == 1)


# Sessions.


def test_a_session_keeps_its_slot_and_is_one_row(serve_agents, run, directory):
    proxy = serve_agents("hybrid", flags="-np 3 -no-kvu -c 24576")
    first, second = Codex(QUESTION), Codex("Write the release notes.")
    for session in (first, second):
        loop(proxy, session, 1)
    for question in ("Look here.", "Look there."):
        Codex(question, parent=first).send(proxy, ends_loop=True)
    restores = count(proxy, "slot_restores")
    for session in (first, second, first):
        assert reads(proxy, session) < 200 + FEW
        session.add_result(text(200))
    assert count(proxy, "slot_restores") == restores
    proxy.stop()

    rows = {row["title"]: row for row in run("ls", directory)["conversations"]}
    assert set(rows) == {QUESTION, "Write the release notes."}
    assert [thread["kind"] for thread in rows[QUESTION]["threads"]].count("subagent") == 2
    run("rm", directory, rows[QUESTION]["id"])
    assert reads(proxy.start(), second) < 200 + FEW
    assert reads(proxy, Codex("A third session shares the state after the opening.")) < 2 * FEW
    assert reads(proxy, first) > 2 * 200


def ask_for_title(proxy, session):
    request = session.title_request()
    proxy.call(request.path, request.body, headers=request.headers)


def test_side_requests_leave_the_main_conversation_its_slot(serve_agents):
    proxy = serve_agents("dense", flags="-np 2 -no-kvu")
    loop(proxy, session := OpenCode(QUESTION), 1)
    for number in range(3):
        ask_for_title(proxy, session)
        ask_for_title(proxy, OpenCode(text(30, number)))
    session.send(proxy)
    assert re.search(r"slot 0: .* from the slot", proxy.lines(8)[-1])


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_with_one_slot_the_main_conversation_is_put_back_after_a_side_request(serve_agents, kind):
    proxy = serve_agents(kind)
    loop(proxy, session := OpenCode(QUESTION), 2).send(proxy, ends_loop=True)
    for is_read_ahead_first in (False, True):
        if is_read_ahead_first:
            proxy.prepared()
        ask_for_title(proxy, session)
        restores = count(proxy.prepared(), "slot_restores")
        assert reads(proxy, session.ask("And now?"), ends_loop=True) < FEW
        assert count(proxy, "slot_restores") == restores
    assert_no_fault(proxy)


def test_a_tool_loop_that_is_put_back_twice_is_not_read_ahead(serve_agents):
    proxy = serve_agents("hybrid")
    loop(proxy, session := OpenCode(QUESTION), 1)
    for _ in range(2):
        ask_for_title(proxy, session)
        proxy.prepared()
    assert count(proxy, "read_ahead_tokens") == 0
    assert reads(proxy, session) < 200 + FEW


# Saving.


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_a_tool_loop_is_saved_seldom_and_three_quarters_survive_a_crash(each_version, serve_agents, kind):
    proxy, session = serve_agents(kind), OpenCode(QUESTION)
    loop(proxy, session, 1)
    eventually(lambda: not proxy.metrics()["strata_parks_under_way"])
    saves = count(proxy, "slot_saves")
    loop(proxy, session, 18, result_tokens=100)
    assert 2 <= count(proxy, "slot_saves") - saves <= 5
    eventually(lambda: not any(map(proxy.metrics().get, ("strata_parks_under_way", "strata_unsaved_bytes"))))
    assert_no_fault(proxy)
    del session.history[-2:]  # The last request again.
    prompt = session.send(proxy.restart())["usage"]["prompt_tokens"]
    assert proxy.last_reused() >= 0.75 * prompt


def test_an_engine_that_is_never_idle_is_saved(serve_agents):
    proxy, session = serve_agents("dense", flags="-np 2 -no-kvu"), OpenCode(QUESTION)
    body = {"prompt": "a", "stream": True, "ignore_eos": True, "logit_bias": [["a", 1000]], "n_predict": 1 << 20}
    with proxy.request("/completion", body | {"n_probs": 1}) as endless:
        endless.readline()
        loop(proxy, session, 1)
        eventually(lambda: proxy.metrics()["strata_disk_written_bytes_total"] > 2000 * 1024)
        assert any(slot["is_processing"] for slot in proxy.call("/slots"))


@pytest.mark.slow
def test_an_idle_engine_saves_the_rest_of_a_tool_loop(serve_agents):
    proxy = serve_agents("hybrid")
    loop(proxy, session := OpenCode(QUESTION), 2, result_tokens=300)
    assert proxy.metrics()["strata_unsaved_slots"]
    assert reads(proxy.saved().restart(), session) < 300 + FEW


# States.


def test_an_edit_of_the_last_question_after_a_quick_tool_loop_and_a_restart(each_version, serve_agents):
    for template in (LENIENT_TEMPLATE, KEEPING_TEMPLATE):
        proxy = serve_agents("hybrid", "--no-read-ahead", template=template)
        loop(proxy, session := OpenCode(text(30, template)), 3, result_tokens=300).send(proxy, ends_loop=True)
        loop(proxy, session.ask(text(150)), 1)
        proxy.stop()
        assert reads(proxy.start(), session.edit_last_question("No.")) < FEW + TEXT_TOKENS + 50
        assert_no_fault(proxy)
        proxy.stop()


@pytest.mark.parametrize("client", CLIENTS)
def test_a_new_session_goes_on_from_the_end_of_the_opening(each_version, serve_agents, client):
    proxy = serve_agents("hybrid")
    first_reads = reads(proxy, first := CLIENTS[client](QUESTION))
    proxy.stop()
    second_reads = reads(proxy.start(), CLIENTS[client]("Write the release notes."))
    if client == "Claude Code":  # Its stamp follows the tools.
        assert second_reads < first_reads - first.tool_bytes // 13
    else:
        assert second_reads < FEW
    if client == "OpenCode":
        assert reads(proxy, OpenCode("Tomorrow's session.", date=first.ask_next_day("").date)) < 200 + 2 * FEW


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/chat/completions"])
def test_after_esc_the_next_turn_needs_no_save_and_no_restore(each_version, serve, engine, path):
    def calls():
        return [count(proxy, name) for name in ("slot_saves", "slot_restores")]

    proxy, messages = serve("hybrid", idle=3600), [user(900)]
    with proxy.request(path, {"messages": messages, "stream": True, "max_tokens": 4000, "temperature": 0}) as stream:
        for _ in range(20):
            stream.readline()
    proxy.lines(1)
    before, messages = calls(), [*messages, {"role": "assistant", "content": "I will"}, user(20, 1)]
    assert_same(proxy.chat(messages), engine("hybrid").chat(messages))
    assert calls() == before and proxy.last_reused(2) > 900


def test_continue_and_a_prefill_hit_after_a_restart(each_version, serve):
    def read_after_restart(messages):
        proxy.stop()
        answer = proxy.start().chat(messages, max_tokens=100)
        return answer, answer.prompt - proxy.last_reused()  # The engine's own count soon has what is read ahead too.

    proxy = serve("hybrid", "--metrics", idle=None, ours=())
    cut_short = proxy.chat(opening(), max_tokens=200)
    continued, read = read_after_restart([*opening(), cut_short.message])
    assert read < 10
    whole = {"role": "assistant", "content": cut_short.text + continued.text.removeprefix(cut_short.text)}
    assert read_after_restart([*opening(), whole])[1] < 10
    for seed in range(2):
        prefill = [*opening(), {"role": "assistant", "content": text(150, seed)}]
        assert read_after_restart(prefill)[1] < 150 + 10
    assert read_after_restart(prefill)[1] < 10


# Reading ahead.


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_the_next_turn_is_read_ahead_and_is_answered_as_by_the_bare_engine(
    each_version, serve_agents, bare_engine, kind
):
    proxy, bare = serve_agents(kind), bare_engine(kind)
    for client in (ClaudeCode, Codex) if kind == "dense" else (OpenCode,):
        ours, theirs = client(QUESTION), client(QUESTION)
        for server, session in ((proxy, ours), (bare, theirs)):
            loop(server, session, 2).send(server, ends_loop=True)
        assert reads(proxy.prepared(), ours.ask("And now?")) < FEW
        theirs.ask("And now?").send(bare)
        assert ours.history == theirs.history
    assert_no_fault(proxy)


def test_a_retry_of_the_last_step_still_hits_after_reading_ahead(each_version, serve_agents):
    proxy = serve_agents("hybrid")
    loop(proxy, session := OpenCode(QUESTION), 2, result_tokens=100).send(proxy, ends_loop=True)
    assert count(proxy.prepared(), "read_ahead_tokens") > 2 * 100
    session.history.pop()
    assert reads(proxy, session, ends_loop=True) < FEW


def test_a_request_ends_the_reading_ahead_within_one_batch(serve_agents):
    proxy = serve_agents("dense", flags="-b 64 -ub 64")
    loop(proxy, session := OpenCode(QUESTION), 1, result_tokens=4000).send(proxy, ends_loop=True)
    before = proxy.tokens_read()
    eventually(lambda: proxy.tokens_read() > before)
    proxy.chat([{"role": "user", "content": "Another chat."}], max_tokens=1)
    assert 0 < count(proxy, "read_ahead_tokens") < 3000 and count(proxy, "read_ahead_tokens") % 64 == 0
    assert reads(proxy, session.ask("And now?")) < 4200 - count(proxy, "read_ahead_tokens") + FEW
    assert_no_fault(proxy)


@pytest.mark.parametrize(
    ("options", "template"), [(["--no-read-ahead"], LENIENT_TEMPLATE), ([], KEEPING_TEMPLATE)], ids=["off", "no need"]
)
def test_nothing_is_read_ahead(serve_agents, options, template):
    proxy = serve_agents("dense", *options, template=template)
    loop(proxy, OpenCode(QUESTION), 2).send(proxy, ends_loop=True)
    before = proxy.tokens_read()
    assert proxy.prepared().tokens_read() == before


def test_a_stream_gives_the_same_answer_as_a_whole_body(each_version, bare_engine):
    bare = bare_engine("dense")
    for api, client in ((Api.MESSAGES, ClaudeCode), (Api.RESPONSES, Codex), (Api.CHAT, OpenCode)):
        for ends_loop in (True, False):
            request = (session := client(QUESTION)).request(ends_loop=ends_loop)
            expected = session.reply_in(bare.call(request.path, request.body)).text
            for is_stream in (False, True):
                content, reply = bare.request(request.path, request.body | {"stream": is_stream}).read(), Reply()
                for start in range(0, len(content), 1000):
                    reply.note_chunk(content[start : start + 1000])
                assert answer_of(api, reply.content, is_stream=is_stream) == expected
                assert reply.calls_tool != ends_loop
                assert reply.deltas >= TEXT_TOKENS or not is_stream
