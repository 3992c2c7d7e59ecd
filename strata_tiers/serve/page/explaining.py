"""Says in a user's words why a prompt had to be read again, and what to do about it."""

from __future__ import annotations

import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...config.sizes import format_size
from ...engines.servers.connection import EngineError
from ...engines.servers.engine import TokenEngine
from ...engines.servers.tokens import IMAGE_TOKEN, Tokens
from ...upkeep.identities import OtherIdentity, in_words
from ..slots.prompts import Prompts
from ..slots.turn import Turn

_QUOTED_TOKENS = 24
_LEAST_READ_TOKENS = 64  # Every turn parts from the last one's reply somewhere. That is of no interest if it is cheap.
_SYSTEM_PROMPT_CHANGED = (
    "The system prompt or the tools differ here, so all that follows was read again. If this text changes often, move "
    "it to the end of the prompt, or hold it still with --steady-prompts and a rule in prompt_rules."
)
_HISTORY_CHANGED = (
    "An earlier message differs here, so all that follows was read again. That is normal after an edit, a retry or a "
    "summary. If it happens in every turn, the client or the chat template is rewriting the history."
)
_NEW_CONVERSATION = "This is a new conversation, which begins like an earlier one. There is nothing to do."


@dataclass(frozen=True)
class ChangedText:
    """The text around the token at which a prompt parts from the closest earlier one."""

    token: int
    before: str
    old: str
    new: str


@dataclass(frozen=True)
class Explanation:
    change: ChangedText | None = None
    advice: str = ""


async def explain(turn: Turn, engine: TokenEngine, prompts: Prompts, advice: str) -> Explanation:
    """Call it once the turn has ended. `advice` is what `--steady-prompts` would have done, or empty."""
    parting = turn.outcome.parting
    read_tokens = (turn.client.reply.prompt_tokens or 0) - turn.reused_tokens
    if not parting or not turn.prompt or read_tokens < _LEAST_READ_TOKENS:
        return Explanation(advice=advice)

    async def text_of(tokens: Tokens, start: int, end: int) -> str:
        ids = tokens.ids[max(0, start) : end]
        return await engine.detokenize(turn.connection, Tokens(ids[ids != IMAGE_TOKEN]))

    with suppress(EngineError):
        change = ChangedText(
            token=parting.at,
            before=await text_of(turn.prompt.tokens, parting.at - _QUOTED_TOKENS, parting.at),
            old=await text_of(parting.earlier, 0, _QUOTED_TOKENS),
            new=await text_of(turn.prompt.tokens, parting.at, parting.at + _QUOTED_TOKENS),
        )
        return Explanation(change, advice or await _general_advice(turn, prompts, parting.at))
    return Explanation(advice=advice)


async def _general_advice(turn: Turn, prompts: Prompts, parted_at: int) -> str:
    conversation = turn.conversation
    # The opening has at least a byte for each token. This test spares the engine a call for most turns.
    if parted_at < conversation.opening_bytes and parted_at < await prompts.system_prompt_end(turn):
        return _SYSTEM_PROMPT_CHANGED
    return _NEW_CONVERSATION if conversation.chat and not conversation.has_reply else _HISTORY_CHANGED


def about_other_identity(model: str, other: OtherIdentity, directory: Path) -> str:
    what = in_words(other.differences, "there", "now") or "an earlier release stored them, without their settings"
    command = shlex.join(["strata-tiers", "prune", str(directory), "--identity", other.id])
    return (
        f"{model} has {format_size(other.bytes)} of conversations under another identity, which no longer hit: {what}. "
        f"Go back to the earlier setup to use them, or free the space with `{command}`"
    )
