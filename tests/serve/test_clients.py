"""Each API through its official client, with tools, across a switch and a crash."""

import re

import anthropic
import openai
import pytest

from ..support.servers import text
from .chats import SYSTEM, TOOLS, opening, tool_step

FUNCTION, QUESTION, RESULT = TOOLS[0]["function"], text(400), text(200, 1)


def chat(url, turn, stream):
    messages = [
        SYSTEM,
        {"role": "user", "content": QUESTION},
        *(each for step in range(turn) for each in tool_step(step)),
    ]
    more = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0)
    result = client.chat.completions.create(model="m", messages=messages, tools=TOOLS, max_tokens=8, **more)
    usage = (list(result)[-1] if stream else result).usage
    return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens


def completions(url, turn, stream):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0)
    result = client.completions.create(model="m", prompt=QUESTION + RESULT * turn, max_tokens=8, stream=stream)
    timings = (list(result)[-1] if stream else result).timings
    return timings["cache_n"] + timings["prompt_n"], timings["cache_n"]


def responses(url, turn, stream):
    items = [{"role": "user", "content": QUESTION}]
    for step in range(turn):
        items += [
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text(50)}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Let me look."}]},
            {"type": "function_call", "call_id": f"c{step}", "name": "read", "arguments": '{"path": "é"}'},
            {"type": "function_call_output", "call_id": f"c{step}", "output": RESULT},
        ]
    result = openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0).responses.create(
        model="m", instructions=SYSTEM["content"], input=items, tools=[{"type": "function", **FUNCTION}],
        max_output_tokens=8, stream=stream,
    )  # fmt: skip
    usage = (list(result)[-1].response if stream else result).usage
    return usage.input_tokens, usage.input_tokens_details.cached_tokens


def messages(url, turn, stream, key="key", question=QUESTION):
    history = [{"role": "user", "content": question}]
    for step in range(turn):
        thought = {"type": "thinking", "thinking": text(50), "signature": ""}
        use = {"type": "tool_use", "id": f"c{step}", "name": "read", "input": {"path": "é", "line": 1}}
        result = {"type": "tool_result", "tool_use_id": use["id"], "content": [{"type": "text", "text": RESULT}]}
        marker = {"cache_control": {"type": "ephemeral"}} if step == turn - 1 else {}
        history += [{"role": "assistant", "content": [thought, use]}, {"role": "user", "content": [result | marker]}]
    stamp = f"x-anthropic-billing-header: cc_version=2; cch={turn:05};"
    request = {
        "model": "m", "max_tokens": 8, "messages": history,
        "system": [{"type": "text", "text": stamp}, {"type": "text", "text": SYSTEM["content"]}],
        "tools": [{"name": "read", "description": "Reads", "input_schema": {"type": "object"}}],
    }  # fmt: skip
    api = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0).messages
    usage = list(api.create(**request, stream=True))[0].message.usage if stream else api.create(**request).usage  # noqa: RUF015
    return usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("api", [chat, completions, responses, messages])
def test_across_a_switch_and_a_crash(serve, api):
    proxy = serve("dense" if api is completions else "hybrid", "--api-key key", key="key")
    length, _ = api(proxy.url, 0, True)
    for turn, interruption in enumerate([lambda: proxy.chat(opening(9)), lambda: proxy.saved().restart()], 1):
        interruption()
        (length, reused), before = api(proxy.url, turn, turn == 2), length
        # The reply also counts as reused what we had the engine read ahead, which our line does not.
        line = proxy.lines(3 if turn == 1 else 1)[-1].replace(",", "")
        assert before - 4 <= int(re.search(rf" {length} = (\d+) reused", line)[1]) <= reused < length
    assert "from disk" in line
    assert "we made" not in proxy.output()


def test_anthropic_messages_find_their_own_slots(serve):
    proxy = serve("dense", "-np 2")
    agents = [{"question": text(400, seed)} for seed in range(3)] + [{"question": text(400, 0), "key": "other"}]
    lengths = [messages(proxy.url, 0, True, **agent)[0] for agent in agents]
    assert "= 0 reused" in proxy.lines(4)[3]
    for agent in agents:
        messages(proxy.url, 1, False, **agent)
    reused = [int(line.split()[5].replace(",", "")) for line in proxy.lines(8)[4:]]
    assert all(length - 4 <= count < length + 20 for length, count in zip(lengths, reused, strict=True))
