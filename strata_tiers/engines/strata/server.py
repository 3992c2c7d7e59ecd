"""Strata has one slot, shows no tokens, and checks a file's model and settings itself."""

from __future__ import annotations

from http import HTTPStatus
from pathlib import Path

from ...errors import ConfigError
from ...identity import Identity
from ..servers.actions import SlotActions, refusal_of_unknown_action
from ..servers.connection import Connection, Json
from ..servers.engine import Adapters, Api, Description, Engine
from ..servers.kind import Kind, Surroundings
from ..servers.scratch import ScratchFile


class Strata(Engine):
    def can_pin(self, api: Api) -> bool:
        return api is not Api.OTHER

    def pin(self, api: Api, body: Json, slot: int | None, *, may_reuse: bool, adapters: Adapters | None) -> Json:
        """Every request runs in the one slot as it is."""
        return body

    async def erase(self, connection: Connection, slot: int) -> bool:
        return False

    async def restore(self, connection: Connection, slot: int, file: ScratchFile, adapters: Adapters) -> None:
        await self.actions.restore(connection, slot, file)


class StrataKind(Kind):
    def recognises(self, props: Json) -> bool:
        return "strata" in str(props.get("build_info")).lower()

    async def check_key(self, connection: Connection) -> None:
        """Its /props is open to all. It checks a slot action's key before it refuses an unknown action."""
        refusal = await refusal_of_unknown_action(connection)
        if refusal and refusal.is_unauthorized:
            raise refusal

    async def run_of(self, connection: Connection, props: Json) -> str:
        status = await connection.call("/v1/status")
        return repr([status["started"], props.get("model_path"), props.get("model_alias"), props["build_info"]])

    async def identify(
        self, connection: Connection, props: Json, actions: SlotActions, surroundings: Surroundings
    ) -> Engine:
        refusal = await refusal_of_unknown_action(connection)
        if refusal and refusal.status == HTTPStatus.NOT_IMPLEMENTED:
            raise ConfigError('set "slot_save_path" in its config, and leave "parallel" out')
        name = Path(str(props.get("model_path") or props.get("model_alias") or "model")).name
        identity = Identity("Strata", name=name, build=props["build_info"])._named(name)
        return Strata(Description(name, identity), actions)
