"""The decisions about slots: which one, whether to restore, and which states to keep. None of them calls the engine."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ...engines.servers.engine import Memory
from ...engines.servers.tokens import Tokens
from ..clients.conversation import Conversation
from ..stores.rows import Stop
from .slot import Content, Empty, Foreign, Slot
from .turn import Placement, Turn

# Restoring this many tokens takes about as long as reading one.
_RESTORE_SPEEDUP = 32
_LEAST_GAIN_TOKENS = 8
# Tokenizing a long prompt takes as long as reading about this much new text, which is all that a restore could add.
_SMALL_STEP_BYTES = 4096
# A template's opening of the reply, which it may leave out of later turns, is no longer than this.
GENERATION_PROMPT_TOKENS = 64
# A shorter prefix or reply is read again sooner than a state of its own is saved and restored.
LEAST_STATE_TOKENS = 64
_SPARE_CELLS = 512  # What the engine keeps of a sliding window beyond its size: one batch.
_MOST_CHECKPOINTS = 32  # The engine's own limit.


# Which slot.


def must_wait_for(turn: Turn, earlier: Turn) -> bool:
    """Whether a turn cannot run beside an earlier one, which is running or waiting."""
    if earlier.placement is Placement.STRAY and turn.placement is not Placement.STRAY:
        return True  # Until a stray request has ended, nobody knows which slots it has.
    # Where the engine chooses the slot, it could choose one with another key's tokens.
    are_both_pinned = turn.placement is earlier.placement is Placement.PINNED
    return turn.owner != earlier.owner and not are_both_pinned


def _kinship(turn: Turn, slot: Slot) -> int:
    """How much a slot has of this very conversation. A system prompt alone does not count: it can be restored."""
    if not turn.is_cached:
        return int(slot.state == Foreign(turn.owner, turn.request.api))
    if not slot.turns:
        return 0
    shared = turn.shared_messages(slot.turns[-1])
    if turn.continues(slot.turns[-1]):
        return shared + 1
    return shared if shared >= turn.conversation.first_question_end else 0


def choose_slot(turn: Turn, slots: Sequence[Slot], taken: Collection[Slot], answering: Collection[Slot]) -> Slot | None:
    """Its conversation's own, else an empty one, else the first of `slots`, which are in the order of their last use.

    None means that it has to wait. It waits for its own slot, too, while that is taken but not `answering`: such a
    slot is only being saved, or is about to be released.
    """
    asked = turn.request.field("id_slot")
    if type(asked) is int and asked >= 0:
        candidates = [slot for slot in slots if slot.number == asked % len(slots)]
    else:
        candidates = [slot for slot in slots if slot not in taken or (slot not in answering and _kinship(turn, slot))]

    def preference(slot: Slot) -> tuple[int, bool, bool]:
        return _kinship(turn, slot), slot not in taken, isinstance(slot.state, Empty)

    best = max(candidates, key=preference, default=None)
    return None if best in taken else best


# Whether to restore.


def small_step_bytes(content: Content, turn: Turn, *, has_state: bool) -> int | None:
    """The new text of a turn that goes on from the slot's own reply, if there is too little for a restore to pay.

    Such a turn is not even tokenized.
    """
    now, last = turn.conversation, content.turn.conversation
    if not (content.is_answered and now.chat and turn.continues(content.turn)):
        return None
    if has_state and last.is_in_tool_loop and not now.is_in_tool_loop:
        return None  # The template may now drop the thinking of the whole tool loop.
    known = len(last.digests)
    new_roles = now.roles[known:]
    if "assistant" in new_roles[1:]:
        return None  # It has gone on elsewhere, and the cache may have those turns.
    if has_state and new_roles in ([], ["assistant"]):
        return None  # The slot may hold the whole prompt.
    if new_roles[:1] == ["assistant"]:
        known += 1
    new_bytes = now.ends[-1] - now.ends[known - 1]
    return new_bytes if new_bytes < min(_SMALL_STEP_BYTES, now.ends[-1] // 2) else None


@dataclass(frozen=True)
class Overlap:
    """What a slot has of a prompt."""

    usable_tokens: int = 0  # What the engine can take from it.
    may_have_all: bool = False  # Whether the slot's state, or one of its checkpoints, may be at the prompt's very end.


def overlap(content: Content, held: Tokens, prompt: Tokens, memory: Memory) -> Overlap:
    """`held` is the content's tokens if they are known, and otherwise those of its prompt, without the reply."""
    common = held.common(prompt)
    goes_past_held = common == len(held) < len(prompt)
    if goes_past_held:
        may_have_all = len(prompt) <= content.length
    elif content.is_answered and len(prompt) == content.turn.client.reply.prompt_tokens:
        # The same prompt again. The engine took no checkpoint at its end, so only the live state can be there.
        may_have_all = common == len(prompt) and content.length <= len(prompt) + 2
    else:
        may_have_all = common == len(prompt)
    is_in_window = memory is Memory.WINDOW and common >= max(content.restored_at, content.length - _SPARE_CELLS)
    if memory is Memory.ROWS or goes_past_held or is_in_window:
        return Overlap(common, may_have_all)
    return Overlap(max((at for at in content.checkpoints if at <= common), default=0), may_have_all)


def restore_pays(stored_tokens: int, held_tokens: int) -> bool:
    return stored_tokens - held_tokens > _LEAST_GAIN_TOKENS + stored_tokens // _RESTORE_SPEEDUP


def sharing_pays(gain_tokens: int, tokens_to_save: int) -> bool:
    """Whether to wait for another conversation's tokens. Saving one takes about as long as restoring one."""
    return gain_tokens > _LEAST_GAIN_TOKENS + (gain_tokens + tokens_to_save) // _RESTORE_SPEEDUP


def after_reading(before: Content | None, after: Content, reused_tokens: int, new: Sequence[int]) -> Content:
    """`after` with the places that the engine can go back to. Reading a prompt drops the checkpoints past what it
    reused, and takes `new` ones in what it reads."""
    kept = [at for at in before.checkpoints if at <= reused_tokens] if before else []
    checkpoints = [*kept, *(at for at in new if at >= reused_tokens)][-_MOST_CHECKPOINTS:]
    return replace(after, checkpoints=checkpoints, restored_at=min(before.restored_at, reused_tokens) if before else 0)


# Which states to keep.


def is_worth_a_state(tokens: int, stored_tokens: int) -> bool:
    """Whether to park a state that a file has anyway, given the last one that is stored before it."""
    return tokens - stored_tokens >= LEAST_STATE_TOKENS and restore_pays(tokens, stored_tokens)


def forks_worth_a_state(forks: Collection[int], have_tokens: int, prompt: Tokens) -> list[int]:
    """Of the places where other conversations part from a prompt, those at which to stop and save on the way past."""
    chosen = []
    for fork in sorted(forks):
        is_far_enough = fork - have_tokens >= max(LEAST_STATE_TOKENS, fork // 8)
        if is_far_enough and fork < len(prompt) - 1 and not prompt.cut(0, fork).media:
            chosen.append(fork)
            have_tokens = fork
    return chosen


def trusted_tokens(held: Tokens, prompt: Tokens, *, is_whole: bool, is_answered: bool) -> int:
    """How many of a file's tokens have rows that are known to be those of a cold read.

    The engine may shift the rows of a reply that fills the context. Only a finished reply shows that it did not.
    """
    common = held.common(prompt)
    if is_answered:
        # Trust the reply too if the file begins with our whole prompt. Otherwise trust only what they share.
        return len(held) if is_whole and common == len(prompt) else common
    return common if common in (len(held), len(prompt)) else 0


def is_reply_wanted(
    conversation: Conversation, stops: Sequence[Stop], prompt_tokens: int, reply_tokens: int, *, is_cut_short: bool
) -> bool:
    """Whether the next request may begin with this reply as it is, so that the state at its end would hit."""
    if is_cut_short and reply_tokens >= LEAST_STATE_TOKENS:
        return True  # The client may ask the model to continue.
    if not conversation.chat or conversation.has_tools:
        return True
    # A template that drops the model's thinking parts from this prompt before its end.
    return any(stop.tokens >= prompt_tokens for stop in stops)


def stop_to_rewind_to(stops: Sequence[Stop], prompt_tokens: int, trusted: int) -> Stop | None:
    """One place that serves all the stops near a prompt's end. Those further back were saved in their own turns."""
    near = [stop for stop in stops if stop.tokens >= prompt_tokens - GENERATION_PROMPT_TOKENS]
    if not near or trusted < prompt_tokens:
        return None
    # A state at the very end would not serve the same prompt again, of which the engine has to read one token.
    tokens = min(prompt_tokens - 1, *(stop.tokens for stop in near))
    return Stop(tokens, keep=any(stop.keep for stop in near)) if tokens > 0 else None
