"""The tokens that the engine will make of a request, and where the conversation's next prompt will part from them.

They are only ever a guess, and a wrong one costs a hit: the engine matches the prompt against the slot again, and a
park uses the tokens in the engine's file.
"""

from __future__ import annotations

import hashlib
import json
from collections import OrderedDict
from collections.abc import Iterator, Sequence

from ...config.prompt_rules import DATE, PromptRule
from ...engines.servers.connection import EngineError, Json
from ...engines.servers.engine import TokenEngine
from ...engines.servers.tokens import Tokens
from ...identity import Media
from ..clients import chats, made_up, steady
from ..clients.dialects import Dialect
from ..stores.notes import Notes
from ..stores.rows import Stop
from .turn import Turn, TurnPrompt

_MOST_CLOSING_TOKENS = 8  # After an image, such as <|vision_end|>.
# Where no template tells, the next prompt is taken to share all but this many of the last tokens.
UNSETTLED_TOKENS = 16
_MOST_OPENINGS = 64


def _image_keys(turn: Turn, chat: Json) -> Iterator[bytes]:
    """An image's tokens can depend on the images before it."""
    digest = hashlib.sha256(b"image" + turn.salt)
    for part in chats.media_of(chat):
        digest.update(json.dumps(part[part["type"]], sort_keys=True).encode())
        yield digest.digest()


def _end_of_image(held: Tokens, start: int, text: Tokens) -> int | None:
    """Where the text after an image begins. One image can be several tiles, with tokens between them."""
    for tile in held.media:
        if tile.start >= start:
            tile_end = tile.start + tile.length
            for end in range(tile_end, min(tile_end + _MOST_CLOSING_TOKENS, len(held)) + 1):
                if held.cut(end, end + len(text)).common(text) == len(text):
                    return end
    return None


class Prompts:
    """Works out the tokens of a request's prompt.

    The engine tokenizes text when asked, but only a saved slot file shows the tokens of an image. So `images` keeps
    what such files have shown, for later prompts with the same image.
    """

    def __init__(self, engine: TokenEngine, images: Notes, rules: Sequence[PromptRule]) -> None:
        self._engine, self._images, self._rules = engine, images, rules
        self._opening_ends: OrderedDict[bytes, list[int]] = OrderedDict()  # By the digest of the first question.

    async def of(self, turn: Turn) -> TurnPrompt:
        if turn.prompt is None:
            conversation = turn.conversation
            if conversation.chat:
                turn.prompt = await self._of_chat(turn, conversation.chat)
            elif isinstance(conversation.raw, str):
                turn.prompt = TurnPrompt(await self._engine.tokenize(turn.connection, conversation.raw))
            else:
                turn.prompt = TurnPrompt(Tokens.of(conversation.raw))
        return turn.prompt

    async def shared(self, turn: Turn, tokens: Tokens) -> int:
        """How many tokens a turn's prompt shares with these. A request that the engine refuses shares none."""
        try:
            return (await self.of(turn)).tokens.common(tokens)
        except EngineError as error:
            if error.is_unavailable:
                raise
            return 0

    async def _texts(self, turn: Turn, chat: Json) -> list[Tokens]:
        return await self._engine.tokenize_chat(turn.connection, chats.without_media_data(chat))

    async def _of_chat(self, turn: Turn, chat: Json) -> TurnPrompt:
        first, *texts = await self._texts(turn, chat)
        pieces = [first]
        for key, text in zip(_image_keys(turn, chat), texts, strict=False):
            note = await self._images.get(key) if self._engine.description.caches_images else None
            if not note:
                break
            tiles = [Media(start, length, bytes.fromhex(digest)) for start, length, digest in note["tiles"]]
            pieces += [Tokens(Tokens.of(note["ids"]).ids, tiles), text]
        return TurnPrompt(Tokens.joined(pieces), is_whole=len(pieces) == 1 + 2 * len(texts))

    async def learn_images(self, turn: Turn, held: Tokens) -> None:
        """`held` is what the slot has after this turn."""
        chat = turn.conversation.chat
        if (await self.of(turn)).is_whole or not chat or not self._engine.description.caches_images:
            return
        first, *texts = await self._texts(turn, chat)
        start = len(first)
        if held.common(first) < start:
            return
        for key, text in zip(_image_keys(turn, chat), texts, strict=False):
            end = _end_of_image(held, start, text)
            if end is None:
                break
            image = held.cut(start, end)
            tiles = [(tile.start, tile.length, tile.digest.hex()) for tile in image.media]
            await self._images.put(key, {"ids": image.ids.tolist(), "tiles": tiles}, of=turn.label)
            start = end + len(text)
        turn.prompt = None

    async def _tokens_of_made_up(self, turn: Turn, chat: Json) -> Tokens | None:
        """None if the template refuses that chat."""
        try:
            return (await self._of_chat(turn, chat)).tokens
        except EngineError as error:
            if error.is_unavailable:
                raise
            return None

    async def _shared_with(self, turn: Turn, other: Json) -> int | None:
        """The tokens that a made-up chat shares with the turn's prompt. None if the template refuses that chat."""
        prompt, tokens = await self.of(turn), await self._tokens_of_made_up(turn, other)
        return None if tokens is None else prompt.tokens.common(tokens)

    async def system_prompt_end(self, turn: Turn) -> int:
        """Where its system prompt and tools end, or 0."""
        chat = turn.conversation.chat
        return (chat and await self._shared_with(turn, made_up.with_other_opening(chat))) or 0

    async def start_of_match(self, turn: Turn, rule: PromptRule) -> int:
        """Where the text that a rule matches begins, or 0."""
        chat = turn.conversation.chat
        if not chat or not steady.find(Dialect(), chat, rule):
            return 0
        other = steady.replaced(Dialect(), made_up.with_other_opening(chat), rule, made_up.OTHER_TEXT)
        return await self._shared_with(turn, other) or 0

    async def opening_ends(self, turn: Turn) -> list[int]:
        """Where the same client's other sessions will part from this prompt, in order.

        That is at a date if they are of another day, after the system prompt if they are in another folder, and
        otherwise at the question. A stamp differs in each session, so nothing after one is shared.
        """
        conversation = turn.conversation
        if not conversation.chat or not conversation.first_question:
            return []
        key = conversation.digests[conversation.first_question.message]
        if (ends := self._opening_ends.get(key)) is None:
            other_question = made_up.with_other_question(conversation.chat, conversation.first_question)
            places = {await self.system_prompt_end(turn), await self._shared_with(turn, other_question) or 0}
            starts = {rule: await self.start_of_match(turn, rule) for rule in self._rules}
            places.update(starts.values())
            stamps = [start for rule, start in starts.items() if start and rule.kind != DATE]
            ends = sorted(place for place in places if 0 < place <= min(stamps, default=place))
            self._opening_ends[key] = ends
            if len(self._opening_ends) > _MOST_OPENINGS:
                self._opening_ends.popitem(last=False)
        return ends

    async def last_question_start(self, turn: Turn) -> int:
        """Where the person's last words begin, which are those that people edit, or 0."""
        chat, question = turn.conversation.chat, turn.conversation.last_question
        return (chat and question and await self._shared_with(turn, made_up.with_other_question(chat, question))) or 0

    async def next_turn(self, turn: Turn, answer: str) -> Tokens | None:
        """The prompt that follows this answer, up to the person's next words. None if the template refuses it."""
        assert turn.conversation.chat
        next_chats = made_up.with_answer(turn.conversation.chat, answer)
        one, other = [await self._tokens_of_made_up(turn, chat) for chat in next_chats]
        return None if one is None or other is None else one.cut(0, one.common(other))

    async def next_turn_stops(self, turn: Turn) -> list[Stop]:
        """Where the next prompt will part from this one, after a user's message and after a tool's result."""
        conversation, length = turn.conversation, len((await self.of(turn)).tokens)
        guess = max(0, length - UNSETTLED_TOKENS)
        if not conversation.chat:
            return [Stop(guess)]
        after_user = await self._shared_with(turn, made_up.with_user_turn(conversation.chat))
        if after_user is None:
            after_user = await self._shared_with(turn, made_up.without_generation_prompt(conversation.chat))
        # The cache keeps only a few states of a conversation, and each tool step adds one. The next user's turn
        # resumes from before all those steps, so in a chat with tools that state is exempt from removal.
        stops = [Stop(guess if after_user is None else after_user, keep=conversation.has_tools)]
        if conversation.has_tools:
            shared = [await self._shared_with(turn, chat) for chat in made_up.with_tool_turns(conversation.chat)]
            stops.append(Stop(min((each for each in shared if each is not None), default=guess)))
        if conversation.roles[-1] == "assistant":  # The client has begun the reply, and may do so again in a retry.
            stops.append(Stop(length))
        return stops

    async def drops_tool_loop(self, turn: Turn) -> bool:
        """Whether the template will rewrite this tool loop once the user speaks, as one that drops thinking does."""
        chat = turn.conversation.chat
        assert chat
        now = await self._shared_with(turn, made_up.without_generation_prompt(chat))
        later = await self._shared_with(turn, made_up.with_user_turn(chat))
        return now is None or later is None or later < now
