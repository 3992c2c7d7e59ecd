"""Conversations for the tests."""

import http.client

from ..support.servers import logprob_gap, text

FLASH, QUANTISED = "-fa on -ctk f16 -ctv f16", "-fa on -ctk q8_0 -ctv q4_0"
# How far the engine's logprobs move with the way its batches are cut, by its flags. test_comparison.py shows that
# different conversations lie further apart.
ROUNDING, _ROUNDING_WITH = 0.005, {"q4_0": 0.25, "-fa on": 0.12, "f16": 0.02}
# The tiny models have no tokens for an infill, so three that no chat uses stand in.
_INFILL_TOKENS = {"pre": 258, "suf": 259, "mid": 260}
INFILL_FLAGS = [
    "--override-kv",
    ",".join(f"tokenizer.ggml.fim_{k}_token_id=int:{v}" for k, v in _INFILL_TOKENS.items()),
]
SYSTEM = {"role": "system", "content": text(300, 1000)}
TOOLS = [{"type": "function", "function": {"name": "read", "description": "Reads", "parameters": {"type": "object"}}}]


def user(length, seed=0):
    return {"role": "user", "content": text(length, seed)}


def opening(seed=0, length=500):
    return [SYSTEM, user(length, seed)]


def went_on(messages, answer, length=40):
    return [*messages, answer.message, user(length, len(messages))]


def tool_step(number):
    call = {"id": f"call{number}", "type": "function", "function": {"name": "read", "arguments": '{"line":1}'}}
    thought = {"role": "assistant", "content": "", "reasoning_content": text(90, number), "tool_calls": [call]}
    return [thought, {"role": "tool", "tool_call_id": call["id"], "content": text(100, number)}]


def rounding_with(flags):
    return next((gap for flag, gap in _ROUNDING_WITH.items() if flag in flags), ROUNDING)


def assert_same(answer, expected, tolerance=ROUNDING):
    assert answer.prompt == expected.prompt
    assert logprob_gap(answer.logprobs, expected.logprobs) <= tolerance


def endless(server, messages, headers=None):
    """A stream that has begun, and would take minutes."""
    body = {"messages": messages, "stream": True, "ignore_eos": True, "temperature": 0}
    response = server.request("/v1/chat/completions", body, headers)
    assert response.readline().startswith(b"data:")
    return response


def raw(server, method, target, body=None, headers=None):
    """A request exactly as it is given."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.request(method, target, body, headers or {})
    return connection.getresponse()
