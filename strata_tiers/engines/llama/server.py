"""llama-server, as one class for each version of its slot files. docs/serve-internals.md lists the traps."""

from __future__ import annotations

import json
from http import HTTPStatus
from typing import Any

from ..servers.actions import SlotActions
from ..servers.connection import Connection, EngineError, Json
from ..servers.engine import Activity, Adapters, Api, Engine, Memory, TokenEngine
from ..servers.kind import Kind, Surroundings
from ..servers.scratch import ScratchFile
from ..servers.tokens import Tokens
from . import calls
from .probing import Findings, probe

# These routes convert and check a request as its own route does, and need no slot.
_DRY_RUNS = {
    Api.CHAT: "/apply-template",
    Api.MESSAGES: "/v1/messages/count_tokens",
    Api.RESPONSES: "/v1/responses/input_tokens",
}
# How many tokens before a prompt's end the engine takes its checkpoints, with the default batch size.
_CHECKPOINT_OFFSETS = (516, 4)


class LlamaServer(TokenEngine):
    """What all versions do alike."""

    def __init__(self, findings: Findings, actions: SlotActions) -> None:
        super().__init__(findings.description, actions)
        self._findings = findings

    @property
    def starts_empty(self) -> bool:
        return True

    @property
    def memory(self) -> Memory:
        rows = self.description.rows
        if not rows:
            return Memory.STATE
        if rows.codec.has_only_windows:
            return Memory.WINDOW
        return Memory.STATE if rows.codec.has_state else Memory.ROWS

    def can_pin(self, api: Api) -> bool:
        if api is Api.MESSAGES:
            return self._findings.takes_extra_params
        return api is not Api.OTHER

    def pin(self, api: Api, body: Json, slot: int | None, *, may_reuse: bool, adapters: Adapters | None) -> Json:
        fields: Json = {}
        if slot is not None:
            fields["id_slot"] = slot
        if not may_reuse:
            fields["cache_prompt"] = False
        if adapters is not None:
            # --cache-reuse moves rows that were computed after other text. It can come from a file that we do not
            # see, so it is turned off whatever the command says.
            fields["n_cache_reuse"] = 0
        if adapters:
            fields["lora"] = adapters  # Otherwise a POST to /lora-adapters could change them before the request runs.
        if api in (Api.MESSAGES, Api.RESPONSES) and self._findings.takes_extra_params:
            extra = body.get("extra_params")
            return body | {"extra_params": (extra if isinstance(extra, dict) else {}) | fields}
        return body | fields

    async def erase(self, connection: Connection, slot: int) -> bool:
        await self.actions.erase(connection, slot)
        return True

    async def _read_one_token(self, connection: Connection, slot: int, adapters: Adapters) -> None:
        """An erase leaves a slot's checkpoints and LoRA scales. Only a request resets those, so this sends one."""
        await self.actions.erase(connection, slot)
        await calls.read(connection, slot, Tokens.of([0]), adapters)

    async def activity(self, connection: Connection) -> list[Activity]:
        return [Activity(slot.get("id_task"), slot["is_processing"]) for slot in await connection.call("/slots")]

    async def adapters(self, connection: Connection, requested: Any) -> Adapters:
        if not self.description.has_adapters:
            return []
        listed = requested or await connection.call("/lora-adapters")
        scales = {each["id"]: float(each.get("scale") or 0) for each in listed}
        return [{"id": number, "scale": scale} for number, scale in sorted(scales.items())]

    async def refusal(self, connection: Connection, api: Api, body: Json) -> EngineError | None:
        if api in _DRY_RUNS:
            try:
                await connection.call(_DRY_RUNS[api], body)
            except EngineError as error:
                if error.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.INTERNAL_SERVER_ERROR):
                    return error
        return None

    async def tokenize_chat(self, connection: Connection, chat: Json) -> list[Tokens]:
        rendered = await calls.render(connection, chat)
        marker = self._findings.media_marker
        first, *later = rendered.split(marker) if marker else [rendered]
        pieces = [await calls.tokenize(connection, first)]
        for text in later:
            pieces.append(await calls.tokenize(connection, text, is_start=False))
        return pieces

    async def tokenize(self, connection: Connection, text: str) -> Tokens:
        return await calls.tokenize(connection, text)

    async def detokenize(self, connection: Connection, tokens: Tokens) -> str:
        text_tokens = tokens.ids[tokens.ids >= 0].tolist()
        return str((await connection.call("/detokenize", {"tokens": text_tokens}))["content"])

    async def read(
        self, connection: Connection, slot: int, tokens: Tokens, adapters: Adapters, *, rewinds: bool
    ) -> int:
        self.actions.refuse_if_ended()
        reused = len(tokens)
        if rewinds and self.must_prepare_rewind:
            reused = await self.prepare_rewind(connection, slot, tokens, adapters)
        return min(reused, await calls.read(connection, slot, tokens, adapters))

    async def save_earlier(
        self,
        connection: Connection,
        slot: int,
        tokens: Tokens,
        adapters: Adapters,
        expected_bytes: int,
        put_back: ScratchFile | None,
    ) -> ScratchFile | None:
        await self.read(connection, slot, tokens, adapters, rewinds=True)
        file = await self.save(connection, slot, expected_bytes)
        try:
            if put_back:
                # This is not `self.restore`: the checkpoints that are left in the slot are of the same tokens, and
                # the conversation's next turn will need them.
                await self.actions.restore(connection, slot, put_back)
        except BaseException:
            if file:
                file.remove()
            raise
        return file

    def checkpoints_of(self, prompt_tokens: int) -> list[int]:
        return [max(0, prompt_tokens - offset) for offset in _CHECKPOINT_OFFSETS]


class Version2(LlamaServer):
    """Builds such as b9222."""

    @property
    def saves_checkpoints(self) -> bool:
        return False

    async def restore(self, connection: Connection, slot: int, file: ScratchFile, adapters: Adapters) -> None:
        # A slot keeps its checkpoints across an erase and a restore, and the engine would then resume this conversation
        # from another's state. It drops them when it reads a prompt from the start.
        if self._findings.may_have_state or adapters:
            await self._read_one_token(connection, slot, adapters)
        await self.actions.restore(connection, slot, file)

    @property
    def must_prepare_rewind(self) -> bool:
        """The engine aborts if a recurrent state, or one of its checkpoints, is exactly at a prompt's end.

        With a sliding window that ends there, it reads the last token again without checking that the window's first
        cell is still there. Another slot may have taken that cell, and the answer is then wrong.
        """
        return self._findings.may_have_state

    async def prepare_rewind(self, connection: Connection, slot: int, prompt: Tokens, adapters: Adapters) -> int:
        """Once the engine has read the same prompt with another last token, no state is at this one's end."""
        self.actions.refuse_if_ended()
        other_token = 1 if prompt.ids[-1] == 0 else 0
        other = Tokens.joined([prompt.cut(0, len(prompt) - 1), Tokens.of([other_token])])
        return await calls.read(connection, slot, other, adapters)


class Version4(LlamaServer):
    """Builds such as commit f5e6915c2."""

    @property
    def saves_checkpoints(self) -> bool:
        return True

    @property
    def has_resumable_streams(self) -> bool:
        return True

    async def stop_stream(self, connection: Connection, stream_id: str) -> None:
        await connection.fetch("DELETE", "/v1/stream", conv_id=stream_id)

    async def restore(self, connection: Connection, slot: int, file: ScratchFile, adapters: Adapters) -> None:
        if adapters:  # The engine empties a slot whose last request had other adapters, even if it was just restored.
            await self._read_one_token(connection, slot, adapters)
        await self.actions.restore(connection, slot, file)


class LlamaKind(Kind):
    name = "llama-server"

    def recognises(self, props: Json) -> bool:
        return "default_generation_settings" in props

    async def check_key(self, connection: Connection) -> None:
        """Its /props needs the key."""

    async def run_of(self, connection: Connection, props: Json) -> str:
        """The marker that stands for an image in a prompt is random in each process."""
        return json.dumps([props.get(name) for name in ("media_marker", "model_path", "model_alias", "build_info")])

    async def identify(
        self, connection: Connection, props: Json, actions: SlotActions, surroundings: Surroundings
    ) -> Engine:
        findings = await probe(connection, props, actions, surroundings)
        return Version4(findings, actions) if findings.version >= 4 else Version2(findings, actions)

    async def leaves_slots_alone(self, connection: Connection, path: str) -> bool:
        """A route that exists refuses an empty body before it does anything."""
        try:
            await connection.fetch("POST", path)
        except EngineError as error:
            return error.status == HTTPStatus.NOT_FOUND
        return False
