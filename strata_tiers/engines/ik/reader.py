"""Has ik_llama.cpp read prompts in such a way that its slot holds what a cold read would have left.

Left to itself, the engine goes wrong in four ways:

1. It lists the last token that it sampled as a part of the slot, but never reads that token. A prompt that goes on with
   it is answered as if the token were not there. We call it the *phantom*.
2. If a model has a state, and the slot has read all of a prompt and no more, it reads the last token a second time.
3. It compares a prompt with the slot as text, and may ignore spaces. The slot then has other tokens than the prompt.
4. If a connection closes while it reads, it keeps cells whose rows it has not computed.

One remedy avoids the first three. We send the part of the prompt that the slot is known to have right, followed by a
*decoy*: a token with which the prompt does not go on. The engine drops all that follows that part. We also make the
phantom of each of our own reads a decoy. For the fourth, we read in batches, and let a batch end before we hang up.
"""

from __future__ import annotations

import asyncio
from collections.abc import Mapping

from ..servers.connection import Connection, EngineError
from ..servers.tokens import Tokens

# A first batch of one token would leave a graph that resets the state, which the engine may use again for the next.
_LEAST_TOKENS = 2


class IkReader:
    """It is for the engine's one slot, and must be told of everything else that changes that."""

    def __init__(self, decoys: Mapping[int, str], batch_tokens: int) -> None:
        """`decoys` are two tokens, each with its text, which is one visible character."""
        self._decoy_texts = decoys
        self._decoys = list(decoys)
        self._batch_tokens = batch_tokens
        self._known = Tokens()  # The slot begins with these, and has computed them.
        self._may_have_more = True  # Whether anything but `_phantom` may follow them.
        self._phantom: int | None = None
        self._is_rest_sound = False  # Whether the engine has computed all that follows them, but for a phantom.
        self.is_empty = False

    def note_restore(self, known: Tokens, *, may_have_more: bool) -> None:
        self._note(known, phantom=None)
        self._may_have_more = may_have_more

    def note_request(self, *, is_sound: bool) -> None:
        """A client's request has run in the slot. It `is_sound` unless its connection closed before any answer."""
        self._may_have_more = True
        self._is_rest_sound = is_sound
        self.is_empty = False

    def _note(self, known: Tokens, phantom: int | None) -> None:
        self._known = known
        self._phantom = phantom
        self._may_have_more = False
        self._is_rest_sound = True
        self.is_empty = False

    def _decoy_for(self, token: int | None) -> int:
        return self._decoys[1] if token == self._decoys[0] else self._decoys[0]

    async def empty(self, connection: Connection) -> None:
        """Overwrites the slot with a few decoys. An erase is so quick that the engine often loses its answer."""
        await self._send(connection, Tokens.of([self._decoys[0]] * _LEAST_TOKENS), self._decoys[1], reuses=False)
        self.is_empty = True

    async def drop_unsound_rest(self, connection: Connection) -> None:
        """Call it before a save. If the slot may have wrong rows past the tokens that we know, it cuts those off."""
        if not self._is_rest_sound and await self.read_exactly(connection, self._known, next_token=None) is None:
            await self.empty(connection)

    async def read_exactly(self, connection: Connection, tokens: Tokens, next_token: int | None) -> int | None:
        """Leaves exactly these tokens in the slot, with a phantom other than `next_token`. Returns how many it read.

        It returns None, and does nothing, if the slot shows that the engine makes other tokens of a request than we do.
        """
        if len(tokens) < _LEAST_TOKENS:
            await self.empty(connection)
            return len(tokens)
        shared = self._known.common(tokens)
        follows = int(tokens.ids[shared]) if shared < len(tokens) else next_token
        meets_phantom = self._phantom is not None and follows == self._phantom
        read_tokens = 0
        if self._may_have_more or shared < len(self._known) or meets_phantom:
            kept = await self._tokens_to_keep(connection, tokens, shared)
            if kept is None:
                return None
            shared = min(kept, len(tokens) - 1)
            read_tokens += await self._cut(connection, tokens, shared)
        while shared < len(tokens):
            shared = min(shared + max(self._batch_tokens, _LEAST_TOKENS), len(tokens))
            follows = int(tokens.ids[shared]) if shared < len(tokens) else next_token
            read_tokens += await self._send(connection, tokens.cut(0, shared), self._decoy_for(follows))
        return read_tokens

    async def _cut(self, connection: Connection, tokens: Tokens, kept: int) -> int:
        """Drops all of the slot but so many of these tokens. Returns how many the engine read."""
        if kept == 0:
            await self.empty(connection)
            return 0
        decoy = self._decoy_for(int(tokens.ids[kept]))
        return await self._send(connection, Tokens.joined([tokens.cut(0, kept), Tokens.of([decoy])]), decoy)

    async def _tokens_to_keep(self, connection: Connection, tokens: Tokens, shared: int) -> int | None:
        """They are the `shared` ones that we know of, or the model's last reply too if it comes back as it was said."""
        if not self._may_have_more:
            return shared
        try:
            slot = (await connection.call("/slots/list"))[0]
            listed_tokens, listed_text = int(slot["token_count"]), str(slot["prompt"])
            shared_text = await _text_of(connection, tokens.cut(0, shared))
            # The last token may be a part of a character, which would not show as it does in the slot.
            if not _without_spaces(listed_text).startswith(_without_spaces(shared_text)[:-1]):
                return None
            goes_past_known = shared == len(self._known)
            has_room_for_reply = shared < listed_tokens <= len(tokens)
            if self._is_rest_sound and goes_past_known and has_room_for_reply:
                reply = await _text_of(connection, tokens.cut(shared, listed_tokens))
                if listed_text.endswith(reply) and _without_spaces(listed_text) == _without_spaces(shared_text + reply):
                    return listed_tokens - 1  # The last is the phantom.
        except EngineError as error:
            # It answers 500 if a text ends inside a character. The reply is then read again.
            if error.is_unavailable:
                raise
        return shared

    async def _send(self, connection: Connection, tokens: Tokens, phantom: int, *, reuses: bool = True) -> int:
        """Returns how many of the tokens the engine read. If it is cancelled, it first waits for the engine."""
        reading = asyncio.create_task(self._read(connection, tokens, phantom, reuses))
        try:
            return await asyncio.shield(reading)
        except asyncio.CancelledError:
            await asyncio.gather(reading, return_exceptions=True)
            raise

    async def _read(self, connection: Connection, tokens: Tokens, phantom: int, reuses: bool) -> int:
        body = {
            "prompt": tokens.ids.tolist(),
            "n_predict": 0,
            "cache_prompt": reuses,
            "temperature": 0,
            # The engine samples one token all the same. A logit_bias would choose it too, but would then stay in force
            # for the client's request.
            "grammar": f'root ::= "{self._decoy_texts[phantom]}"',
        }
        self._known = self._known.cut(0, self._known.common(tokens) if reuses else 0)
        self.note_request(is_sound=False)  # That stands if the call fails.
        answer = await connection.call("/completion", body)
        self._note(tokens, phantom)
        return int(answer["timings"]["prompt_n"])


async def _text_of(connection: Connection, tokens: Tokens) -> str:
    return str((await connection.call("/detokenize", {"tokens": tokens.ids.tolist()}))["content"])


def _without_spaces(text: str) -> str:
    """With some tokenizers, the text that the engine lists for its slot lacks the spaces before punctuation."""
    return text.replace(" ", "")
