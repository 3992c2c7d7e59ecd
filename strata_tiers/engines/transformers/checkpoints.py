"""Where in a prompt a model with a state should stop and park."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...cache import TieredCache
from .inputs import Inputs

# A template's options, such as those for thinking, may lengthen its generation prompt by about this much.
_SLACK_TOKENS = 32


def generation_prompt(tokenizer: Any) -> list[int]:
    """The tokens with which the chat template opens a reply."""
    if not getattr(tokenizer, "chat_template", None):
        return []
    text = getattr(tokenizer, "tokenizer", tokenizer)
    messages = [{"role": "user", "content": "x" if text is tokenizer else [{"type": "text", "text": "x"}]}]
    without, whole = (
        tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=add) for add in (False, True)
    )
    return text.encode(whole[len(without) :], add_special_tokens=False) if whole.startswith(without) else []


def _last_stops(prompt: Inputs, opening: list[int]) -> list[int]:
    """Templates may drop a reply's thinking from later prompts, so the last state that is sure to be matched again
    lies before the generation prompt."""
    if opening and prompt.tokens[-len(opening) :].tolist() == opening:
        return [prompt.length - len(opening)]
    openers = np.flatnonzero(prompt.tokens == opening[0])[-1:].tolist() if opening else []
    # One that lies far back may open something else.
    is_near = openers and openers[0] >= prompt.length - len(opening) - _SLACK_TOKENS
    return openers if is_near else [*openers, prompt.length - 1]


def stops(cache: TieredCache, prompt: Inputs, position: int, boundaries: list[int], opening: list[int]) -> list[int]:
    *earlier, end = _last_stops(prompt, opening)
    end = next((item.start for item in prompt.media if item.start < end < item.start + item.length), end)
    found = []
    while position < end:
        position = cache.next_checkpoint(position, end, boundaries=boundaries + earlier, media=prompt.media_before(end))
        found.append(position)
    return found
