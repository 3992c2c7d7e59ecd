"""What `--steady-prompts` makes of a request, and whose request it is, with no engine."""

import asyncio
import json
import random

import pytest

from strata_tiers import Config, ConfigError
from strata_tiers.config.prompt_rules import BUILT_IN_RULES
from strata_tiers.engines.servers.connection import EngineError
from strata_tiers.engines.servers.engine import Api
from strata_tiers.serve.clients import late_messages, questions
from strata_tiers.serve.clients.request import read_request
from strata_tiers.serve.clients.threads import Purpose, Thread
from strata_tiers.serve.http.routes import route_of
from strata_tiers.serve.steadier import Steadier

from ..support.agent_sessions import CLIENTS, ClaudeCode, Codex, OpenCode, Question, Reply, Result
from ..support.servers import text
from .chats import user


class Template:
    """Stands for an engine whose template has one of these ways with a late system message."""

    def __init__(self, way):
        self.way = way

    def render(self, chat):
        messages = [(each["role"].replace("developer", "system"), each) for each in chat["messages"]]
        roles = [role for role, _ in messages]
        if self.way in ("refuses", "alternates") and "system" in roles[1:]:
            raise EngineError("a system message must be the first", 500)
        if self.way == "alternates" and ("user", "user") in zip(roles, roles[1:], strict=False):  # noqa: RUF007
            raise EngineError("roles must alternate", 500)
        if self.way == "moves it to the start":
            messages.sort(key=lambda pair: pair[0] != "system")
        if self.way == "leaves it out":
            messages = [messages[0], *(pair for pair in messages[1:] if pair[0] != "system")]
        return "".join(f"<{role}>{''.join(questions.texts_of(message))}" for role, message in messages)

    async def call(self, path, chat):
        assert path == "/apply-template"
        return {"prompt": self.render(chat)}


class NotesInMemory(dict):
    async def get(self, key):
        return json.loads(self[key]) if key in self else None

    async def put_all(self, values, of=None):
        for key, value in values.items():
            self.setdefault(key, json.dumps(value))


def read(request, *, with_headers=True):
    headers = {name.lower(): value for name, value in request.headers.items()} if with_headers else {}
    return read_request(route_of("POST", request.path.encode()).api, json.dumps(request.body).encode(), headers)


def prompt_of(steadier, request, template, owner=b"key"):
    return template.render(asyncio.run(steadier.steadied(request, template, owner)).conversation.chat)


def reply(*, calls_tool):
    return Reply("thinking", "words", calls_tool)


WAYS = ["accepts", "refuses", "moves it to the start", "leaves it out", "alternates"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("client", CLIENTS)
def test_each_prompt_begins_with_the_one_before_and_has_every_word_in_order(client, way, seed):
    if client == "Codex" and way == "alternates":
        way = "refuses"  # Codex itself sends two user's messages in a row.
    rng, notes, template = random.Random(seed), NotesInMemory(), Template(way)
    steadier, earlier = Steadier(BUILT_IN_RULES, notes), ""
    # A person may paste what a rule matches, and a tool may print it.
    bait = "x-anthropic-billing-header: cc_version=1;\n<env>\n  Today's date: Fri Jan 01 1999\n</env>"
    session = CLIENTS[client](f"{bait} {text(20)}")
    for turn in range(25):
        prompt = prompt_of(steadier, read(session.request(), with_headers=seed % 2), template)
        assert prompt.startswith(earlier)
        offset = 0
        for entry in session.history:
            offset = prompt.index(entry.text, offset)
        if client == "OpenCode":
            told = prompt.replace(bait, "").rpartition("Today's date: ")[2]
            assert told.startswith(f"{session.date:%a %b %d %Y}")
        earlier, words = prompt, f"{bait} {text(20, turn)}"
        session.history.append(reply(calls_tool=rng.random() < 0.5))
        if session.history[-1].calls_tool:
            session.add_result(words)
            if client == "OpenCode" and rng.random() < 0.2:  # Midnight passes during a tool loop.
                session.ask_next_day("").history.pop()
        else:
            if rng.random() < 0.3:
                session.add_note(text(30, -turn))
            (session.ask_next_day if rng.random() < 0.3 else session.ask)(words)
        while rng.random() < 0.3:
            session.add_note(text(30, rng.random()))
        if rng.random() < 0.3:
            steadier = Steadier(BUILT_IN_RULES, notes)  # A restart.


def test_a_note_after_a_tools_result_does_not_end_the_tool_loop():
    for session in (ClaudeCode("Why?"), Codex("Why?")):
        session.history += [reply(calls_tool=True), Result("42")]
        request = read(session.add_note("A task has finished.").request())
        steadied = asyncio.run(Steadier((), NotesInMemory()).steadied(request, Template("refuses"), b"key"))
        *_, result, note = steadied.conversation.chat["messages"]
        assert (result["content"], note["role"]) == ("42", "tool") and "A task has finished." in note["content"]
        assert steadied.conversation.title == "Why?" and steadied.thread == request.thread


def test_a_request_that_no_rule_concerns_keeps_its_bytes():
    request = read_request(
        Api.CHAT, b'{"messages": [{"role": "system", "content": "a"}, {"role":"user","content":"b"}]}'
    )
    assert asyncio.run(Steadier(BUILT_IN_RULES, NotesInMemory()).steadied(request, None, b"key")) is request


def test_an_engine_that_cannot_show_its_template_gets_users_messages():
    class NoSuchRoute:
        async def call(self, path, chat):
            raise EngineError("not found", 404)

    steadied = asyncio.run(
        Steadier((), NotesInMemory()).steadied(read(ClaudeCode("Why?").request()), NoSuchRoute(), b"k")
    )
    assert steadied.conversation.roles == ["system", "user", "user"]


def test_dates_belong_to_one_conversation_of_one_key_and_go_with_an_edit():
    steadier, template, session = Steadier(BUILT_IN_RULES, NotesInMemory()), Template("refuses"), OpenCode("Why?")

    def dates(session, owner=b"key"):
        prompt = prompt_of(steadier, read(session.request()), template, owner)
        return [piece[:3] for piece in prompt.split("Today's date: ")[1:]]

    assert dates(session) == ["Mon"]
    session.history += [reply(calls_tool=False), Question("And?"), reply(calls_tool=False)]
    assert dates(session.ask_next_day("Good morning.")) == ["Mon", "Tue"]
    assert dates(session, b"another key") == dates(OpenCode("Why?", date=session.date)) == ["Tue"]
    session.history[2:] = [Question("Or?"), *session.history[3:], reply(calls_tool=False), Question("What else?")]
    prompt = prompt_of(steadier, read(session.request()), template)
    assert prompt.count("Tue Mar 10") == 1 and prompt.rindex("words") < prompt.index("Tue") < prompt.index("What else?")


def test_a_later_chat_with_the_same_question_and_no_id_leaves_an_older_one_its_dates():
    steadier, template, older = Steadier(BUILT_IN_RULES, NotesInMemory()), Template("refuses"), OpenCode("Hello")

    def prompt(session):
        return prompt_of(steadier, read(session.request(), with_headers=False), template)

    prompt(older)
    older.history.append(reply(calls_tool=False))
    before = prompt(older.ask_next_day("Good morning."))
    assert "Mon Mar 09" in before and "Mon Mar 09" not in prompt(OpenCode("Hello", date=older.date))
    assert prompt(older) == before


def test_a_full_disk_does_not_stop_the_dates(caplog):
    class Full(NotesInMemory):
        async def put_all(self, values, of=None):
            raise OSError("no space left")

    steadier, template, session = Steadier(BUILT_IN_RULES, Full()), Template("refuses"), OpenCode("Why?")
    before = prompt_of(steadier, read(session.request()), template)
    session.history.append(reply(calls_tool=False))
    assert prompt_of(steadier, read(session.ask_next_day("And?").request()), template).startswith(before)
    assert "no space left" in caplog.text


def test_a_rule_changes_only_its_first_match_in_the_whole_system_prompt():
    rules = Config(prompt_rules=[{"name": "a clock", "kind": "date", "pattern": "^The time is .*"}]).prompt_rules
    system = [{"type": "text", "text": each} for each in ("The time is 09:00", "The time is to be given in UTC.")]
    request = read_request(Api.MESSAGES, json.dumps({"system": system, "messages": [user(9)]}).encode())
    assert asyncio.run(Steadier(rules, NotesInMemory()).steadied(request, None, b"key")) is request


def test_a_config_adds_rules(tmp_path):
    (path := tmp_path / "config.toml").write_text("""
        [[prompt_rules]]
        name = "a counter"
        kind = "stamp"
        pattern = 'request \\d+'
        replacement = 'request \\1'

        [[prompt_rules]]
        name = "a clock"
        kind = "date"
        pattern = '^It is \\d\\d:\\d\\d'
    """)
    steadier, history, prompts = Steadier(Config.load(path).prompt_rules, NotesInMemory()), [], []
    for number in range(2):
        history += [{"role": "user", "content": "request 7"}]
        body = {"instructions": f"request {number}\nIt is 10:0{number}", "input": history}
        prompts.append(prompt_of(steadier, read_request(Api.RESPONSES, json.dumps(body).encode()), Template("accepts")))
        history = [*history, {"role": "assistant", "content": "yes"}]
    assert prompts[0] == "<system>request \\1\nIt is 10:00<user>request 7"
    assert prompts[1].startswith(prompts[0]) and prompts[1].endswith("It is 10:01<user>request 7")


RULE = {"name": "mine", "kind": "stamp", "pattern": "a"}


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (RULE, r"\[\[prompt_rules\]\]"),
        (["a"], "must be a table"),
        ([RULE | {"regex": "a"}], "unknown key 'regex'"),
        ([RULE | {"pattern": 7}], "pattern must be text"),
        ([{"name": "mine", "kind": "date"}], "has no pattern"),
        ([RULE | {"kind": "time"}], "must be stamp or date"),
        ([RULE | {"pattern": "("}], "not a regular expression"),
        ([RULE | {"pattern": "a*"}], "matches the empty text"),
        ([RULE | {"kind": "date", "replacement": "b"}], "takes no replacement"),
        ([RULE, RULE], "two rules are named 'mine'"),
    ],
)
def test_a_bad_rule_is_refused(rules, message):
    with pytest.raises(ConfigError, match=message):
        Config(prompt_rules=rules)


@pytest.mark.parametrize("after", late_messages.FORMS_TO_TRY)
def test_a_trial_chat_has_one_late_message_in_the_place_that_it_is_for(after):
    chat = late_messages.trial_chat(after, late_messages.Form.UNCHANGED)
    assert late_messages.roles_before_late_messages(late_messages.Dialect(), chat) == {after}


# Whose request it is.


@pytest.mark.parametrize("client", CLIENTS)
def test_threads_and_titles(client):
    session = CLIENTS[client]("Why does it fail?")
    main, subagent = read(session.request()), read(CLIENTS[client]("Look.", parent=session).request())
    assert (main.thread, main.conversation.title) == (Thread(session.id), "Why does it fail?")
    assert (subagent.thread.session, subagent.thread.purpose) == (session.id, Purpose.SUBAGENT)
    if request := session.title_request():
        assert (read(request).thread.session, read(request).thread.purpose) == (session.id, Purpose.SIDE)
    assert read(session.request(), with_headers=False).thread is None


@pytest.mark.parametrize(
    ("headers", "fields", "expected"),
    [
        ({}, {"metadata": {"user_id": '{"session_id": "s"}'}}, ("s", Purpose.MAIN)),
        ({}, {"client_metadata": {"session_id": "s", "thread_id": "t"}}, ("s", Purpose.SUBAGENT)),
        ({"thread-id": "s", "x-codex-turn-metadata": '{"request_kind": "compaction"}'}, {}, ("s", Purpose.SIDE)),
        ({"x-session-id": "s"}, {}, ("s", Purpose.MAIN)),
        ({"x-codex-turn-metadata": "{"}, {"metadata": {"user_id": "someone"}, "client_metadata": [7]}, None),
    ],
)
def test_other_places_of_an_id(headers, fields, expected):
    messages = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
    thread = read_request(Api.CHAT, json.dumps({"messages": messages, **fields}).encode(), headers).thread
    assert (thread and (thread.session, thread.purpose)) == expected


@pytest.mark.parametrize(
    ("content", "title"),
    [
        ("<system-reminder>\nrules\n</system-reminder>\n\nWhy?", "Why?"),
        ("<div>Why is this red?</div>", "<div>Why is this red?</div>"),
        ("<my-tag> is never closed", "<my-tag> is never closed"),
        ("<command-name>/init</command-name>", "<command-name>/init</command-name>"),
        ([{"type": "image_url", "image_url": {"url": "a"}}, {"type": "text", "text": "Why?"}], "Why?"),
        (None, ""),
    ],
)
def test_the_title_is_the_persons_own_words(content, title):
    assert questions.first_question({"messages": [{"role": "user", "content": content}]}).text == title
