"""Where in a prompt a model with a state should stop and park.

A recurrent or sliding-window state can be restored only at a token where it was saved. So the prompt is read in
pieces, and the state is parked at the end of each piece. Such an end is a stop.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...cache import TieredCache
from .inputs import Inputs

# A template's options, such as those for thinking, may lengthen its generation prompt by about this much.
_SLACK_TOKENS = 32


def generation_prompt(tokenizer: Any) -> list[int]:
    """The tokens with which the chat template opens a reply, or none if they cannot be told.

    `tokenizer` may also be a processor, or None.
    """
    if not getattr(tokenizer, "chat_template", None):
        return []
    text_tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    is_processor = text_tokenizer is not tokenizer
    messages = [{"role": "user", "content": [{"type": "text", "text": "x"}] if is_processor else "x"}]
    chat = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=False)
    opened_chat = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    if not opened_chat.startswith(chat):
        return []
    return text_tokenizer.encode(opened_chat.removeprefix(chat), add_special_tokens=False)


def _last_stops(prompt: Inputs, opening: list[int]) -> list[int]:
    """The stop before the generation prompt, or two stops if it is not clear where that begins.

    Templates may drop a reply's thinking from later prompts. So the last state that is sure to be matched again lies
    before the generation prompt.
    """
    before_last_token = prompt.length - 1
    if not opening:
        return [before_last_token]
    usual_start = prompt.length - len(opening)
    if prompt.tokens[-len(opening) :].tolist() == opening:
        return [usual_start]
    possible_starts = np.flatnonzero(prompt.tokens == opening[0]).tolist()
    if not possible_starts:
        return [before_last_token]
    start = possible_starts[-1]
    if start >= usual_start - _SLACK_TOKENS:
        return [start]
    # So far back, the token may open some other message than the reply.
    return [start, before_last_token]


def stops(cache: TieredCache, prompt: Inputs, position: int, boundaries: list[int], opening: list[int]) -> list[int]:
    """The stops after `position`, in order. `boundaries` are the caller's, and `opening` is the generation prompt."""
    *earlier, end = _last_stops(prompt, opening)
    for image in prompt.media:
        if image.start < end < image.start + image.length:  # An image cannot be read in two pieces.
            end = image.start
            break
    found = []
    while position < end:
        position = cache.next_checkpoint(position, end, boundaries=boundaries + earlier, media=prompt.media_before(end))
        found.append(position)
    return found
