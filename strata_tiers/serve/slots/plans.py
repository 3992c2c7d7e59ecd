"""The decisions about slots: which one, whether to restore, and which states to keep. None of them calls the engine."""

from __future__ import annotations

import enum
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ...engines.servers.engine import Memory
from ...engines.servers.tokens import Tokens
from ..clients.conversation import Conversation
from ..clients.threads import Purpose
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
# The engine takes a checkpoint this far before a prompt's end, or where it begins to read if that is later.
NEAR_END_TOKENS = 516
_SPARE_CELLS = 512  # What the engine keeps of a sliding window beyond its size: one batch.
_TOKENS_AFTER_HANG_UP = 512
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
    earlier = slot.turns[-1]
    shared, thread, earlier_thread = turn.shared_messages(earlier), turn.request.thread, earlier.request.thread
    if thread and earlier_thread and turn.owner == earlier.owner:
        # Two sessions may begin with the same question. Only one that was forked from the other has its replies too.
        is_fork = turn.continues(earlier) and earlier.conversation.has_reply
        return shared + 1 if thread == earlier_thread or is_fork else 0
    if turn.continues(earlier):
        return shared + 1
    return shared if shared >= turn.conversation.first_question_end else 0


class _Need(enum.IntEnum):
    """How much a slot's content is still needed. A turn takes the slot with the least."""

    EMPTY = 0
    FINISHED = 1  # A side request, or a subagent that has given its answer.
    IN_USE = 2
    ABOUT_TO_GO_ON = 3  # The main conversation of the very session that this side request or subagent works for.


def _need(slot: Slot, turn: Turn) -> _Need:
    if isinstance(slot.state, Empty):
        return _Need.EMPTY
    if not slot.turns:
        return _Need.IN_USE
    earlier = slot.turns[-1]
    thread, earlier_thread = turn.request.thread, earlier.request.thread
    if not earlier_thread:
        # With no id to go by, one question with no tools is most often a request for a title, or the like.
        conversation = earlier.conversation
        is_one_question = conversation.chat and not conversation.has_tools and not conversation.has_reply
        return _Need.FINISHED if is_one_question else _Need.IN_USE
    if earlier.purpose is Purpose.MAIN:
        return _Need.ABOUT_TO_GO_ON if thread and thread.session == earlier_thread.session else _Need.IN_USE
    return _Need.IN_USE if earlier.client.reply.calls_tool else _Need.FINISHED


def choose_slot(turn: Turn, slots: Sequence[Slot], taken: Collection[Slot], answering: Collection[Slot]) -> Slot | None:
    """Its conversation's own, else the least needed. Of equals it is the first of `slots`: the least recently used.

    None means that it has to wait. It waits for its own slot, too, while that is taken but not `answering`: such a
    slot is only being saved, or is about to be released.
    """
    asked = turn.request.field("id_slot")
    if type(asked) is int and asked >= 0:
        candidates = [slot for slot in slots if slot.number == asked % len(slots)]
    else:
        candidates = [slot for slot in slots if slot not in taken or (slot not in answering and _kinship(turn, slot))]

    def preference(slot: Slot) -> tuple[int, bool, int]:
        return _kinship(turn, slot), slot not in taken, -_need(slot, turn)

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
    if (
        has_state
        and max(content.checkpoints, default=0) < (content.turn.client.reply.prompt_tokens or 0) - NEAR_END_TOKENS
    ):
        return None  # If the client has not sent the very tokens of the reply, the engine would go a long way back.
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


def overlap(content: Content, held: Tokens, prompt: Tokens, memory: Memory, checkpoint_margin: int = 0) -> Overlap:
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
    usable = [at for at in content.checkpoints if at + checkpoint_margin <= common]
    return Overlap(max(usable, default=0), may_have_all)


def restore_pays(stored_tokens: int, held_tokens: int) -> bool:
    return stored_tokens - held_tokens > _LEAST_GAIN_TOKENS + stored_tokens // _RESTORE_SPEEDUP


def save_pays(tokens: int, stored_tokens: int) -> bool:
    """Whether reading the unsaved tokens again would take longer than a save, which is about as quick as a restore."""
    return restore_pays(tokens, held_tokens=stored_tokens)


def sharing_pays(gain_tokens: int, tokens_to_save: int) -> bool:
    """Whether to wait for another conversation's tokens. Saving one takes about as long as restoring one."""
    return gain_tokens > _LEAST_GAIN_TOKENS + (gain_tokens + tokens_to_save) // _RESTORE_SPEEDUP


def after_reading(before: Content | None, after: Content, reused_tokens: int, new: Sequence[int]) -> Content:
    """`after` with the places that the engine can go back to. Reading a prompt drops the checkpoints past what it
    reused, and takes `new` ones in what it reads. One that would lie before that is taken where the reading begins."""
    kept = [at for at in before.checkpoints if at <= reused_tokens] if before else []
    checkpoints = sorted({*kept, *(max(at, reused_tokens) for at in new)})[-_MOST_CHECKPOINTS:]
    return replace(after, checkpoints=checkpoints, restored_at=min(before.restored_at, reused_tokens) if before else 0)


# Which states to keep.


def is_worth_a_state(tokens: int, stored_tokens: int) -> bool:
    """Whether to park a state that a file has anyway, given the last one that is stored before it."""
    return tokens - stored_tokens >= LEAST_STATE_TOKENS and restore_pays(tokens, stored_tokens)


def shared_places(openings: Collection[int], fork: int, have_tokens: int, prompt: Tokens) -> list[int]:
    """Where to take a state for other conversations, on the way from `have_tokens` to the prompt's end.

    New sessions of the same client will part from this prompt at the `openings`. At `fork`, a stored conversation does.
    That may be chance, so it needs more tokens before it to be worth a state.
    """
    chosen = []
    for place in sorted({*openings, fork}):
        is_worth = is_worth_a_state(place, have_tokens) and (place in openings or place - have_tokens >= place // 8)
        if is_worth and place < len(prompt) - 1 and not prompt.cut(0, place).media:
            chosen.append(place)
            have_tokens = place
    return chosen


def can_go_back_cheaply(content: Content, tokens: int) -> bool:
    """Whether the engine has a checkpoint at this token, or not far before it."""
    return any(0 <= tokens - at <= NEAR_END_TOKENS + LEAST_STATE_TOKENS for at in (0, *content.checkpoints))


def most_tokens_after_cancel(prompt_tokens: int, deltas: int) -> int:
    """An upper bound of what a slot holds whose client hung up after `deltas` events of its reply.

    An event can hold several tokens, and the engine goes on for up to a second before it notices.
    """
    return prompt_tokens + 2 * deltas + _TOKENS_AFTER_HANG_UP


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


def is_near_end(stop: Stop, prompt_tokens: int) -> bool:
    return stop.tokens >= prompt_tokens - GENERATION_PROMPT_TOKENS


def stop_to_rewind_to(stops: Sequence[Stop], prompt_tokens: int, trusted: int) -> Stop | None:
    """One place that serves all the stops near a prompt's end."""
    near = [stop for stop in stops if is_near_end(stop, prompt_tokens)]
    if not near or trusted < prompt_tokens:
        return None
    # A state at the very end would not serve the same prompt again, of which the engine has to read one token.
    tokens = min(prompt_tokens - 1, *(stop.tokens for stop in near))
    return Stop(tokens, keep=any(stop.keep for stop in near)) if tokens > 0 else None
