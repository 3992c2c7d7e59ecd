"""Strata has one slot, shows no tokens, and checks a file's model and settings itself.

It is two programs. A web server stays up, and starts the engine proper as its child: at once, or for the first request,
and again after an unload or a crash. docs/serve-internals.md lists the traps.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from ...errors import ConfigError
from ...identity import Identity
from ..servers.actions import SlotActions, refusal_of_unknown_action
from ..servers.connection import Connection, EngineError, Json
from ..servers.engine import Adapters, Api, Description, Engine, OwnParking, SessionEngine
from ..servers.kind import Kind, Surroundings
from ..servers.scratch import ScratchFile
from . import launch

_EMPTY_SLOT = b"no complete session"  # In its refusal to save.
_SHORTEST_CHAT: Json = {"messages": [{"role": "user", "content": "."}], "max_tokens": 1}


@dataclass(frozen=True)
class _Use:
    """How far Strata has been used. A request changes both, and a load or a slot action only the time."""

    requests: int
    latest_at: int | None  # In our own note of it, None means that the time is not known.


async def _use_of(connection: Connection) -> _Use:
    activity = (await connection.call("/v1/status")).get("activity") or {}
    return _Use(activity.get("requests") or 0, activity.get("last_request_at"))


class Strata(SessionEngine):
    def __init__(self, description: Description, actions: SlotActions, *, drops_thinking: bool) -> None:
        super().__init__(description, actions)
        self._drops_thinking = drops_thinking
        self._own_use: _Use | None = None  # As it stood after our own last call. None if that is not known.

    @property
    def drops_thinking(self) -> bool:
        return self._drops_thinking

    def can_pin(self, api: Api) -> bool:
        return api is not Api.OTHER

    def pin(self, api: Api, body: Json, slot: int | None, *, may_reuse: bool, adapters: Adapters | None) -> Json:
        """Every request runs in the one slot as it is."""
        return body

    async def erase(self, connection: Connection, slot: int) -> bool:
        return False

    async def restore(self, connection: Connection, slot: int, file: ScratchFile, adapters: Adapters) -> None:
        try:
            await self.actions.restore(connection, slot, file)
        finally:
            await self._note_own_use(connection)

    async def save(self, connection: Connection, slot: int, expected_bytes: int) -> ScratchFile | None:
        await self.actions.check_run(connection)
        if self._own_use and (await _use_of(connection)).requests > self._own_use.requests:
            return None  # It has answered somebody else, so what it holds is not ours to store.
        try:
            return await self.actions.save(connection, slot, expected_bytes)
        except EngineError as error:
            if _EMPTY_SLOT in error.content:
                return None
            raise
        finally:
            await self._note_own_use(connection)

    async def after_request(self, connection: Connection, *, has_begun: bool, is_complete: bool) -> None:
        await self._note_own_use(connection)
        if self._own_use and not is_complete:  # Strata will note the time again when it notices the cancel.
            self._own_use = _Use(self._own_use.requests, latest_at=None)

    async def _note_own_use(self, connection: Connection) -> None:
        self._own_use = None
        with suppress(EngineError):
            self._own_use = await _use_of(connection)

    async def was_used_by_others(self, connection: Connection) -> bool:
        """No route tells one run of the engine proper from the next. But loading it again counts as a use."""
        if not self._own_use:
            return False
        own, now = self._own_use, await _use_of(connection)
        return now.requests > own.requests or own.latest_at not in (None, now.latest_at)

    async def own_parking(self, connection: Connection) -> OwnParking | None:
        try:
            cache = (await connection.call("/metrics")).get("conversation_cache") or {}
        except EngineError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return None
        return OwnParking(int(cache.get("parked") or 0)) if cache.get("enabled") else None

    async def park_in_own_ram(self, connection: Connection) -> None:
        """Strata parks a conversation only when a request for another one arrives, so this sends the shortest."""
        self.actions.refuse_if_ended()
        try:
            await connection.call("/v1/chat/completions", _SHORTEST_CHAT)
        finally:
            await self._note_own_use(connection)


class StrataKind(Kind):
    name = "Strata"

    def recognises(self, props: Json) -> bool:
        if "build_info" in props:
            return "strata" in str(props["build_info"]).lower()
        return "is_sleeping" in props and "models_autoload" in props  # It has not loaded its model yet.

    async def props_while_down(self, connection: Connection) -> Json | None:
        """After a crash of the engine proper, the server waits for a request before it starts that again."""
        with suppress(EngineError):
            health = await connection.call("/health")
            if isinstance(health, dict) and health.get("service") == "strata":
                return {"build_info": "Strata", "is_sleeping": True}
        return None

    def must_be_loaded(self, props: Json) -> bool:
        return bool(props.get("is_sleeping"))

    async def load(self, connection: Connection) -> None:
        await connection.call("/load", {})

    async def check_key(self, connection: Connection) -> None:
        """Not every build asks for the key at /props."""
        try:
            await connection.call("/v1/status")
        except EngineError as error:
            if error.is_unauthorized:
                raise

    async def run_of(self, connection: Connection, props: Json) -> str:
        status = await connection.call("/v1/status")
        return repr([status["started"], props.get("model_path"), props.get("model_alias"), props.get("build_info")])

    async def identify(
        self, connection: Connection, props: Json, actions: SlotActions, surroundings: Surroundings
    ) -> Engine:
        refusal = await refusal_of_unknown_action(connection)
        if refusal and refusal.status == HTTPStatus.NOT_IMPLEMENTED:
            raise ConfigError('set "slot_save_path" in its config, and leave "parallel" out')
        name = Path(str(props.get("model_path") or props.get("model_alias") or "model")).name
        identity = Identity("Strata", name=name, build=props.get("build_info"))._named(name)
        command = surroundings.command
        description = Description(name, identity, sleep_after_s=launch.unloads_after_s(command) if command else None)
        return Strata(description, actions, drops_thinking=await _drops_thinking(connection))

    async def leaves_slots_alone(self, connection: Connection, path: str) -> bool:
        """It cannot be asked, because it acts on an empty body too. Only its three chat routes use the slot."""
        return True


async def _drops_thinking(connection: Connection) -> bool:
    """Whether an earlier reply has as many tokens with its thinking as without."""

    async def tokens_with(*blocks: Json) -> int:
        question = {"role": "user", "content": "Why?"}
        reply = {"role": "assistant", "content": [*blocks, {"type": "text", "text": "Because."}]}
        counted = await connection.call("/v1/messages/count_tokens", {"messages": [question, reply, question]})
        return int(counted["input_tokens"])

    try:
        return await tokens_with() == await tokens_with(
            {"type": "thinking", "thinking": "Let me see.", "signature": ""}
        )
    except EngineError as error:
        if error.is_unavailable:
            raise
        return False  # It has no such route.
