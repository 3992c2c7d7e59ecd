"""ik_llama.cpp's server, with one slot.

reader.py has the traps of its prompts, and says what a *phantom* and a *sound* rest are. actions.py has the traps of
its saves and restores.
"""

from __future__ import annotations

import asyncio
import json

from ..llama.probing import Findings
from ..llama.server import LlamaKind, LlamaServer
from ..servers.actions import SlotActions
from ..servers.connection import Connection, EngineError, Json
from ..servers.engine import Activity, Adapters, Api, Description, Engine
from ..servers.kind import Surroundings
from ..servers.scratch import ScratchFile, with_suffix
from ..servers.tokens import Tokens
from . import probing, slot_file
from .actions import IkActions, activity_of
from .reader import IkReader

_CHECKPOINT_OFFSET = 5  # How many tokens before a prompt's end it takes a checkpoint, by default.


class IkServer(LlamaServer):
    def __init__(self, description: Description, actions: IkActions, reader: IkReader) -> None:
        # Findings requires a slot file version. Only LlamaKind reads it, to choose a class, so any value does here.
        findings = Findings(description, version=3, media_marker=None, takes_extra_params=False, may_have_state=True)
        super().__init__(findings, actions)
        self._reader = reader

    @property
    def saves_checkpoints(self) -> bool:
        return True

    def checkpoints_of(self, prompt_tokens: int) -> list[int]:
        return [max(0, prompt_tokens - _CHECKPOINT_OFFSET)]

    def can_pin(self, api: Api) -> bool:
        return api is not Api.OTHER

    def pin(self, api: Api, body: Json, slot: int | None, *, may_reuse: bool, adapters: Adapters | None) -> Json:
        """Every request runs in the one slot."""
        return body if may_reuse else body | {"cache_prompt": False}

    async def activity(self, connection: Connection) -> list[Activity]:
        return [await activity_of(connection)]

    async def after_request(self, connection: Connection, *, has_begun: bool, is_complete: bool) -> None:
        self._reader.note_request(is_sound=has_begun)

    async def erase(self, connection: Connection, slot: int) -> bool:
        await self.actions.check_run(connection)
        await self._reader.empty(connection)
        return True

    async def save(self, connection: Connection, slot: int, expected_bytes: int) -> ScratchFile | None:
        await self.actions.check_run(connection)
        await self._reader.drop_unsound_rest(connection)
        return None if self._reader.is_empty else await super().save(connection, slot, expected_bytes)

    async def restore(self, connection: Connection, slot: int, file: ScratchFile, adapters: Adapters) -> None:
        listed = await asyncio.to_thread(_add_tokens_file, file)
        if not with_suffix(file.path, slot_file.CHECKPOINTS_SUFFIX).exists():
            await self.erase(connection, slot)  # The engine would keep the checkpoints of the slot's last conversation.
        self._reader.note_restore(Tokens(), may_have_more=True)  # If the restore fails, we know none of the slot.
        await self.actions.restore(connection, slot, file)
        computed = listed.tokens.cut(0, len(listed.tokens) - 1) if listed.may_have_phantom else listed.tokens
        self._reader.note_restore(computed, may_have_more=listed.may_have_phantom)

    async def read(
        self, connection: Connection, slot: int, tokens: Tokens, adapters: Adapters, *, rewinds: bool
    ) -> int:
        self.actions.refuse_if_ended()
        read_tokens = await self._reader.read_exactly(connection, tokens, next_token=None)
        if read_tokens is None:
            raise EngineError("the engine makes other tokens of this kind of request than we do")
        return max(0, len(tokens) - read_tokens)

    @property
    def must_prepare_rewind(self) -> bool:
        return True

    @property
    def must_prepare_every_request(self) -> bool:
        return True

    async def prepare_rewind(self, connection: Connection, slot: int, prompt: Tokens, adapters: Adapters) -> int:
        """Has the engine read all of the prompt but its last token. This engine needs that before every request."""
        self.actions.refuse_if_ended()
        context = self.description.context
        if not len(prompt) or (context and len(prompt) >= context):  # The engine will cut the prompt, or refuse it.
            return len(prompt)
        all_but_last = prompt.cut(0, len(prompt) - 1)
        read_tokens = await self._reader.read_exactly(connection, all_but_last, next_token=int(prompt.ids[-1]))
        return max(0, len(prompt) - (read_tokens or 0))


def _add_tokens_file(file: ScratchFile) -> slot_file.Listed:
    """Writes the file of tokens that a restore needs beside the slot's."""
    listed = slot_file.listed_in(file.path)
    slot_file.write_tokens_file(file.path, listed.tokens)
    return listed


class IkKind(LlamaKind):
    name = "ik_llama.cpp"

    def recognises(self, props: Json) -> bool:
        return {"default_generation_settings", "system_prompt", "model_path", "n_ctx"} <= props.keys()

    async def run_of(self, connection: Connection, props: Json) -> str:
        """A restart leaves all this as it was, so `IkActions.check_run` looks further."""
        shown = [props.get(name) for name in ("model_path", "model_alias", "n_ctx", "total_slots", "system_prompt")]
        return json.dumps([*shown, await probing.additions_of(connection)])

    async def may_be_new_run(self, connection: Connection) -> bool:
        try:
            return (await activity_of(connection)).task == -1  # Its slot has had no request.
        except EngineError:
            return False

    async def identify(
        self, connection: Connection, props: Json, actions: SlotActions, surroundings: Surroundings
    ) -> Engine:
        await probing.refuse_what_cannot_be_cached(connection, props)
        own_actions = IkActions(actions.run, self.run_of, actions.scratch)
        reader = await probing.new_reader(connection, surroundings)
        description = await probing.describe(connection, props, own_actions, reader, surroundings)
        return IkServer(description, own_actions, reader)
