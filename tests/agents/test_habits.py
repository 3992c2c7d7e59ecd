"""What `serve` relies on in the clients' requests. A failure here means that a client has changed."""

import json
import re

from .clients import CODEX, SUBAGENT_TASK, User
from .mock_server import THOUGHT, MockServer
from .recording import FIRST_QUESTION, NEXT_DAY_QUESTION, OTHER_QUESTION, SECOND_QUESTION

CLAUDE_STAMP = (
    r"x-anthropic-billing-header: cc_version=[\d.]+\.[0-9a-f]{3}; cc_entrypoint=[\w-]+;( cc_is_subagent=true;)?"
)
OPENCODE_DATE = re.compile(r"^  Today's date: \w{3} \w{3} \d\d \d{4}$", re.MULTILINE)


def messages(request):
    return request.body.get("messages") or request.body["input"]


def roles(request):
    return [message.get("role") or message["type"] for message in messages(request)]


def texts(message):
    """A message's content is a string or a list of blocks, and Claude Code changes one into the other."""
    content = message.get("content") or []
    if isinstance(content, str):
        return [content]
    return [block["text"] for block in content if "text" in block]


def history(request):
    return [(role, texts(message)) for role, message in zip(roles(request), messages(request), strict=True)]


def goes_on_from(later, earlier):
    return (
        later.body["tools"] == earlier.body["tools"]
        and later.body.get("system") == earlier.body.get("system")
        and history(later)[: len(messages(earlier))] == history(earlier)
    )


def main_session(recording):
    return [
        recording.first,
        recording.tool_step,
        recording.resumed,
        recording.next_day,
        recording.summary,
        recording.compacted,
    ]


# All three.


def test_chats_are_streamed_from_one_route(client, recording):
    assert {(chat.route, chat.body["stream"]) for chat in recording.chats} == {(client.route, True)}


def test_a_tool_step_and_a_resumed_session_only_add_to_the_prompt(recording):
    assert goes_on_from(recording.tool_step, recording.first)
    assert goes_on_from(recording.resumed, recording.tool_step)
    assert SECOND_QUESTION in texts(messages(recording.resumed)[-1])[-1]


def test_thinking_is_sent_back(recording):
    assert THOUGHT in json.dumps(recording.tool_step.body)
    assert json.dumps(recording.resumed.body).count(THOUGHT) == 2


def test_a_subagent_has_fewer_tools(recording):
    assert 0 < len(recording.subagent.tool_names) < len(recording.first.tool_names)


# Claude Code.


def stamp(request):
    return request.body["system"][0]["text"]


def test_claude_begins_with_a_stamp_that_is_kept_within_a_session(claude):
    assert [stamp(chat) for chat in claude.chats if not re.fullmatch(CLAUDE_STAMP, stamp(chat))] == []
    assert stamp(claude.first) == stamp(claude.resumed) == stamp(claude.next_day) == stamp(claude.summary)
    assert stamp(claude.other_session) != stamp(claude.first)
    assert stamp(claude.subagent).endswith("cc_is_subagent=true;")


def test_claude_asks_in_the_last_block_after_its_reminders(claude):
    for request, question in [(claude.first, FIRST_QUESTION), (claude.other_session, OTHER_QUESTION)]:
        *reminders, last = texts(messages(request)[0])
        assert last == question
        assert {text.partition("\n")[0] for text in reminders} == {"<system-reminder>"}


def test_claude_has_a_system_message_with_the_date_after_the_first_question(claude):
    assert roles(claude.first) == ["user", "system"]
    [text] = texts(messages(claude.first)[1])
    assert text.startswith("# Environment")
    assert re.search(r"Today's date is \d{4}-\d\d-\d\d\.$", text)


def test_claude_appends_a_new_date_as_a_system_message(claude):
    assert goes_on_from(claude.next_day, claude.resumed)
    *_, question, notice = messages(claude.next_day)
    assert texts(question) == [NEXT_DAY_QUESTION]
    assert notice["role"] == "system"
    assert re.search(r"date is now \d{4}-\d\d-\d\d", texts(notice)[0])


def test_claude_names_its_session_and_its_subagent(claude):
    header = "x-claude-code-session-id"
    for chat in claude.chats:
        assert json.loads(chat.body["metadata"]["user_id"])["session_id"] == chat.headers[header]
    assert {chat.headers[header] for chat in [*main_session(claude), claude.subagent]} == {claude.first.headers[header]}
    assert claude.other_session.headers[header] != claude.first.headers[header]
    assert [chat for chat in claude.chats if "x-claude-code-agent-id" in chat.headers] == [claude.subagent]
    assert claude.subagent.body["system"][-1] != claude.first.body["system"][-1]


def test_claude_asks_for_a_title_under_the_sessions_id(claude):
    assert claude.title.headers["x-claude-code-session-id"] == claude.other_session.headers["x-claude-code-session-id"]
    assert "title" in claude.title.body["output_config"]["format"]["schema"]["properties"]
    assert roles(claude.title) == ["user"]


def test_claude_asks_for_a_summary_after_the_same_prefix(claude):
    assert goes_on_from(claude.summary, claude.resumed)
    assert "<summary>" in texts(messages(claude.summary)[-1])[-1]


# Codex.


def turn_metadata(request):
    return json.loads(request.headers["x-codex-turn-metadata"])


def codex_date(message):
    return re.search(r"<current_date>(\d{4}-\d\d-\d\d)</current_date>", texts(message)[-1])[1]


def test_codex_has_two_developer_messages_and_asks_in_the_second_user_message(codex):
    assert not codex.first.body.get("instructions")
    for request, question in [(codex.first, FIRST_QUESTION), (codex.other_session, OTHER_QUESTION)]:
        assert roles(request) == ["developer", "developer", "user", "user"]
        instructions, environment = texts(messages(request)[2])
        assert instructions.startswith("# AGENTS.md")
        assert environment.startswith("<environment_context>")
        assert texts(messages(request)[3]) == [question]


def test_codex_appends_a_new_date_as_a_user_message(codex):
    assert goes_on_from(codex.next_day, codex.resumed)
    *_, notice, question = messages(codex.next_day)
    assert notice["role"] == "user"
    assert texts(notice)[0].startswith("<environment_context>")
    assert codex_date(notice) > codex_date(messages(codex.first)[2])
    assert texts(question) == [NEXT_DAY_QUESTION]


def test_codex_names_its_thread_and_a_subagents_parent(codex):
    thread = codex.first.headers["thread-id"]
    for chat in codex.chats:
        assert chat.body["client_metadata"]["thread_id"] == chat.headers["thread-id"]
    assert {chat.headers["thread-id"] for chat in main_session(codex)} == {thread}
    assert codex.other_session.headers["thread-id"] != thread
    assert [chat for chat in codex.chats if "x-codex-parent-thread-id" in chat.headers] == [codex.subagent]
    assert codex.subagent.headers["thread-id"] != thread
    assert codex.subagent.headers["x-codex-parent-thread-id"] == thread
    assert codex.subagent.headers["session-id"] == codex.subagent.body["prompt_cache_key"] == thread


def test_codex_asks_for_a_title_in_a_thread_that_names_no_parent(codex):
    assert turn_metadata(codex.title)["thread_source"] == "thread_title"
    assert codex.other_session.headers["thread-id"] not in json.dumps([codex.title.headers, codex.title.body])
    assert texts(messages(codex.title)[-1])[0].endswith(OTHER_QUESTION)


def test_codex_asks_for_a_summary_after_the_same_input_but_without_tools(codex):
    assert turn_metadata(codex.summary)["request_kind"] == "compaction"
    assert history(codex.summary)[: len(messages(codex.next_day))] == history(codex.next_day)
    assert roles(codex.summary)[-1] == "user"
    assert not codex.summary.tool_names


def test_codex_moves_its_second_developer_message_behind_the_old_questions_when_it_compacts(codex):
    first, second, *_ = history(codex.first)
    assert history(codex.compacted)[:2] == [first, ("user", [FIRST_QUESTION])]
    assert second in history(codex.compacted)[2:]


def test_codex_appends_a_developer_message_when_its_permissions_change(tmp_path):
    with MockServer() as server:
        user = User(CODEX, server, tmp_path)
        [first] = user.ask(FIRST_QUESTION, arguments=["--sandbox", "read-only"])
        [resumed] = user.ask(SECOND_QUESTION, resume=True, arguments=["--sandbox", "workspace-write"])
    assert history(resumed)[: len(messages(first))] == history(first)
    assert "developer" in roles(resumed)[len(messages(first)) : -1]


# OpenCode.


def system_prompt(request):
    return messages(request)[0]["content"]


def test_opencode_has_one_system_message_and_asks_in_the_first_user_message(opencode):
    assert roles(opencode.first) == ["system", "user"]
    assert texts(messages(opencode.other_session)[1]) == [OTHER_QUESTION]
    assert [chat for chat in opencode.chats if {"system", "developer"} & set(roles(chat)[1:])] == []


def test_opencode_rewrites_the_date_in_its_system_prompt_and_nothing_else(opencode):
    before, after = system_prompt(opencode.resumed), system_prompt(opencode.next_day)
    assert before != after
    assert len(OPENCODE_DATE.findall(before)) == 1
    assert OPENCODE_DATE.sub("", before) == OPENCODE_DATE.sub("", after)
    assert history(opencode.next_day)[1 : len(messages(opencode.resumed))] == history(opencode.resumed)[1:]


def test_opencode_names_its_session_and_a_subagents_parent(opencode):
    session = opencode.first.headers["x-session-id"]
    for chat in opencode.chats:
        assert chat.headers["x-opencode-session-id"] == chat.headers["x-session-id"]
    assert {chat.headers["x-session-id"] for chat in main_session(opencode)} == {session}
    assert opencode.other_session.headers["x-session-id"] != session
    assert [chat for chat in opencode.chats if "x-parent-session-id" in chat.headers] == [opencode.subagent]
    assert opencode.subagent.headers["x-session-id"] != session
    assert opencode.subagent.headers["x-parent-session-id"] == session
    assert history(opencode.subagent) == [history(opencode.first)[0], ("user", [SUBAGENT_TASK])]


def test_opencode_asks_for_a_title_under_the_sessions_id(opencode):
    assert opencode.title.headers["x-session-id"] == opencode.other_session.headers["x-session-id"]
    assert roles(opencode.title) == ["system", "user", "user"]


def test_opencode_asks_for_a_summary_with_the_history_in_one_message(opencode):
    assert roles(opencode.summary) == ["system", "user"]
    assert system_prompt(opencode.summary) != system_prompt(opencode.next_day)
    assert FIRST_QUESTION in texts(messages(opencode.summary)[1])[0]
    assert not opencode.summary.tool_names
