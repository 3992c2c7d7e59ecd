"""Conversations for the tests."""

import pytest

from ..support.servers import text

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


def assert_same(answer, expected, tolerance=0.05):
    """Rounding depends on how the engine's batches are cut. A near tie can then end the comparison early."""
    shared = next(
        (at for at, pair in enumerate(zip(answer.text, expected.text, strict=True)) if len(set(pair)) > 1), 11
    )
    assert answer.logprobs[: shared + 1] == pytest.approx(expected.logprobs[: shared + 1], abs=tolerance)
