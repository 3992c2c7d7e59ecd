"""What `serve` makes of the real clients' requests."""

import asyncio
import json

from strata_tiers.config.prompt_rules import BUILT_IN_RULES
from strata_tiers.serve.clients.request import read_request
from strata_tiers.serve.clients.threads import Purpose
from strata_tiers.serve.http.routes import route_of
from strata_tiers.serve.steadier import Steadier

from ..serve.test_steady import NotesInMemory, Template
from .recording import FIRST_QUESTION, OTHER_QUESTION


def read(request):
    api = route_of(request.method, request.route.encode()).api
    return read_request(api, json.dumps(request.body).encode(), request.headers)


def test_each_request_has_its_thread(recording):
    main = read(recording.first).thread
    assert main.purpose is Purpose.MAIN
    for request in (recording.tool_step, recording.resumed, recording.next_day, recording.compacted):
        assert read(request).thread == main
    subagent = read(recording.subagent).thread
    assert (subagent.session, subagent.purpose) == (main.session, Purpose.SUBAGENT)
    assert read(recording.summary).thread.session == main.session != read(recording.other_session).thread.session
    assert read(recording.title).thread.purpose is Purpose.SIDE


def test_the_title_is_the_question(recording):
    assert read(recording.resumed).conversation.title.strip('"') == FIRST_QUESTION
    assert read(recording.other_session).conversation.title.strip('"') == OTHER_QUESTION


def test_steady_prompts_pass_a_strict_template_and_each_goes_on_from_the_last(recording):
    steadier, template = Steadier(BUILT_IN_RULES, NotesInMemory()), Template("refuses")

    def prompt_of(request):
        return template.render(asyncio.run(steadier.steadied(read(request), template, b"key")).conversation.chat)

    earlier = ""
    for request in (recording.first, recording.tool_step, recording.resumed, recording.next_day):
        prompt = prompt_of(request)
        assert prompt.startswith(earlier)
        earlier = prompt
    assert not any("x-anthropic-billing-header" in prompt_of(request) for request in recording.chats)
