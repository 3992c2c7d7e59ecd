"""Takes a client through the things that people do with it, and keeps what it sent for each."""

import json
from dataclasses import dataclass

from .clients import SUBAGENT_TASK
from .mock_server import CONTEXT_TOKENS, Request

FIRST_QUESTION = "What is in this folder?"
SECOND_QUESTION = "How many files are there?"
NEXT_DAY_QUESTION = "What day is it now?"
OTHER_QUESTION = "Is this another session?"
# These time zones are 24 hours apart, so the date always differs.
FIRST_DAY, NEXT_DAY = "Etc/GMT+12", "Etc/GMT-12"


@dataclass(frozen=True)
class Recording:
    """The first seven requests are of one session, in this order. Each question is asked by a new process."""

    first: Request  # It asks FIRST_QUESTION.
    tool_step: Request  # It brings the result of a shell command.
    resumed: Request  # It asks SECOND_QUESTION.
    subagent: Request  # It asks SUBAGENT_TASK.
    next_day: Request  # It asks NEXT_DAY_QUESTION.
    summary: Request  # The context is nearly full, so it asks for the summary with which to compact.
    compacted: Request  # It goes on from that summary.
    other_session: Request  # It asks OTHER_QUESTION, in a terminal, in the same folder.
    title: Request  # It asks for that other session's title.
    chats: list[Request]  # These and all the others, in the order in which they came.


def record(user):
    server = user.server
    user.finish_first_start()
    user.environment["TZ"] = FIRST_DAY
    user.environment["CLAUDE_CODE_ATTRIBUTION_HEADER"] = "1"  # People who do not use `run` send the stamp.

    server.calls = [user.client.shell_call]
    first, tool_step = [chat for chat in user.ask(FIRST_QUESTION) if chat.tool_names]

    resumed, *later = user.ask_for_a_subagent(SECOND_QUESTION, resume=True)
    [subagent] = [chat for chat in later if _mentions(chat, SUBAGENT_TASK) and not _mentions(chat, SECOND_QUESTION)]

    user.environment["TZ"] = NEXT_DAY
    server.calls = [user.client.shell_call]
    server.prompt_tokens = [CONTEXT_TOKENS * 9 // 10]
    next_day, summary, *later = user.ask(NEXT_DAY_QUESTION, resume=True)
    compacted = later[-1]  # Claude Code asks twice for a summary, because the mock's answer is none.

    chats = user.ask_in_a_terminal(OTHER_QUESTION, chats=2)
    other_session = next(chat for chat in chats if chat.tool_names)
    title = next(chat for chat in chats if not chat.tool_names)

    every_chat = [request for request in server.requests if request.is_chat]
    return Recording(
        first, tool_step, resumed, subagent, next_day, summary, compacted, other_session, title, every_chat
    )


def _mentions(request, words):
    return words in json.dumps(request.body)
