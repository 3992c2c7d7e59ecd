"""What Strata can go on from by itself, as far as we can tell from the requests that it has answered.

A restore replaces all of that for the conversation with one checkpoint, and takes a second or two. So it is made only
if the cache has more of a prompt. Nothing here calls the engine, and a wrong guess costs only time.

*Parked* here always means in Strata's own RAM, and never in our cache.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..clients.conversation import Conversation
from ..stores.turn_index import key_of, requests_after

# Strata has six checkpoints for a conversation. One stays at the end of the system prompt.
_REMEMBERED_REQUESTS = 5
_MOST_PARKED = 64

# The keys of the last requests of one conversation, at whose ends Strata has checkpoints. The latest is last.
Checkpoints = list[bytes]


def usable_requests(conversation: Conversation, *, drops_thinking: bool) -> list[int]:
    """The earlier requests whose prompts this one's prompt begins with. Each is given by its number of messages.

    A template that drops thinking writes a tool loop anew once the person speaks. The prompts of that loop's requests
    are then of no use, though their messages are all still there.
    """
    question = conversation.last_question
    rewritten_before = question.message if question and drops_thinking else 0
    return [
        messages
        for messages in requests_after(conversation, 0)
        if messages > rewritten_before or not conversation.was_in_tool_loop(messages)
    ]


class EarlierRequests:
    """The `usable_requests` of one request, with the keys by which checkpoints are known."""

    def __init__(self, conversation: Conversation, salt: bytes, usable: Sequence[int]) -> None:
        self.messages = usable  # How many each of them had.
        self._messages_by_key = {key_of(conversation, salt, messages): messages for messages in usable}

    def usable_of(self, checkpoints: Checkpoints) -> Checkpoints:
        return [key for key in checkpoints if key in self._messages_by_key]

    def messages_in(self, checkpoints: Checkpoints) -> int:
        """How many of the request's messages Strata need not read, given these checkpoints."""
        return max((self._messages_by_key.get(key, 0) for key in checkpoints), default=0)


class OwnMemory:
    def __init__(self) -> None:
        self._in_slot: Checkpoints = []
        self._parked: list[Checkpoints] = []  # In Strata's own RAM, the latest last.

    @property
    def has_conversation_in_slot(self) -> bool:
        return bool(self._in_slot)

    def messages_in_slot(self, earlier: EarlierRequests) -> int:
        return earlier.messages_in(self._in_slot)

    def messages_parked(self, earlier: EarlierRequests) -> int:
        return max(map(earlier.messages_in, self._parked), default=0)

    def keep_parked(self, conversations: int) -> None:
        """Strata says that it has so many. It gives up the oldest first."""
        self._parked = self._parked[-conversations:] if conversations else []

    def note_switch(self) -> None:
        """Strata has left the slot's conversation for another. It parks that one, unless parking is off."""
        if self._in_slot:
            self._parked = [*self._parked[-_MOST_PARKED:], self._in_slot]
        self._in_slot = []

    def note_restore(self, key: bytes) -> None:
        self._in_slot = [key]

    def note_answer(self, earlier: EarlierRequests, key: bytes) -> None:
        """Strata has read the prompt of the request with this key."""
        if self.messages_parked(earlier) > self.messages_in_slot(earlier):
            resumed = max(self._parked, key=earlier.messages_in)
            self._parked.remove(resumed)
            self.note_switch()
            self._in_slot = resumed
        elif not self.messages_in_slot(earlier):
            self.note_switch()
        older = [each for each in earlier.usable_of(self._in_slot) if each != key]
        self._in_slot = [*older, key][-_REMEMBERED_REQUESTS:]

    def forget(self) -> None:
        self._in_slot = []
        self._parked = []
