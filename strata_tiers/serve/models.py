"""Finds the loaded model that a request is for, and notices when it is no longer the one that was identified."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path

from ..backend import Backend
from ..config import Config
from ..config.prompt_rules import BUILT_IN_RULES
from ..engines.servers.actions import EngineChanged, SlotActions
from ..engines.servers.connection import Connection, EngineError, Json
from ..engines.servers.kind import Kind, Surroundings
from ..engines.servers.scratch import Scratch
from ..errors import ConfigError, StrataError
from ..identity import Identity
from .advice import Adviser
from .clients.request import SHAPE_ERRORS, ClientRequest
from .kinds import kind_of, props_while_down, why_unknown
from .model import Model
from .page.explaining import about_other_identity
from .page.journal import Journal
from .process import Supervisor, command_of_listener
from .settings import Settings
from .slots.stages import Stage
from .slots.turn import Turn
from .steadier import Steadier
from .stores.notes import Notes
from .tasks import describe, reported, unless

log = logging.getLogger("strata_tiers")

_RETRY_S = 30.0
_LONGEST_START_S = 600.0
_POLL_S = 0.02
_ATTEMPTS = 3
_MOST_REFUSALS = 8
# What a server with no /props answers. The status is 200 if it gives its web page for any path.
_NO_PROPS_STATUSES = (HTTPStatus.OK, HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED)


class NotCached(StrataError):
    """Why this engine's requests only pass through."""


@dataclass(frozen=True)
class _Refusal:
    reason: str
    until: float


@dataclass(frozen=True)
class _Loaded:
    model: Model
    connection: Connection  # That of the request which found it.


def _is_router(props: Json) -> bool:
    return props.get("role") == "router"


class Models:
    def __init__(
        self, backend: Backend, config: Config, scratch: Scratch, journal: Journal, supervisor: Supervisor | None,
        settings: Settings,
    ) -> None:  # fmt: skip
        self._backend, self._config, self._scratch, self._journal = backend, config, scratch, journal
        self._supervisor, self._settings = supervisor, settings
        rules = (*BUILT_IN_RULES, *config.prompt_rules)
        notes = Notes(backend.blobs(Identity("serve")))  # Those that belong to no one model.
        self._steadier = Steadier(rules, notes) if settings.steadies_prompts else None
        self._adviser = None if settings.steadies_prompts else Adviser(rules)
        self._loaded: dict[str, _Loaded] = {}  # By the engine's run, as are the refusals.
        self._refusals: dict[str, _Refusal] = {}
        self._identifying = asyncio.Lock()
        self._passing = 0  # Requests in the engine that no scheduler knows of.
        self._why_unknown = ""
        self.is_router = False
        self.is_unknown = False  # Whether the server behind us is of no kind that we know.

    @property
    def all(self) -> list[Model]:
        return [loaded.model for loaded in self._loaded.values()]

    @property
    def refusals(self) -> list[str]:
        if self.is_unknown and self._why_unknown:
            return [self._why_unknown]
        return [refusal.reason for refusal in self._refusals.values()]

    # Before a request's body is read.

    async def admit(self, connection: Connection, *, waits: bool = True) -> Json | None:
        """Raises EngineError if the engine refuses this key, or does not answer. Returns its /props, if it has any.

        If it `waits`, it does so while an engine of our own starts.
        """
        props = await self._props(connection, waits=waits)
        if props is None:
            return None
        kind = kind_of(props)
        self.is_router = _is_router(props)
        self.is_unknown = not kind and not self.is_router
        if kind:
            await kind.check_key(connection)
            if kind.must_be_loaded(props):  # The run that we knew has ended, and its slots with it.
                for model in self.all:
                    model.engine.actions.has_ended = True
        return props

    async def _props(self, connection: Connection, *, waits: bool) -> Json | None:
        """They are empty for a server that has none. None means that it cannot give them now."""
        deadline = time.monotonic() + _LONGEST_START_S
        while True:
            try:
                props = await connection.call("/props")
                return props if isinstance(props, dict) else {}
            except EngineError as error:
                if error.status in _NO_PROPS_STATUSES:
                    return {}
                if error.status == HTTPStatus.SERVICE_UNAVAILABLE and (props := await props_while_down(connection)):
                    return props
                if not (waits and self._supervisor and error.is_unavailable and time.monotonic() < deadline):
                    if error.is_unauthorized or error.status is None or (error.is_unavailable and not waits):
                        raise
                    return None
            await asyncio.sleep(_POLL_S)

    @staticmethod
    def must_be_loaded(props: Json | None) -> bool:
        """Whether the engine is up without its model. Only a client's request makes us load that."""
        kind = kind_of(props or {})
        return kind is not None and kind.must_be_loaded(props or {})

    # Requests that use no slot.

    async def leaves_slots_alone(self, connection: Connection, props: Json | None, path: str) -> bool:
        kind = kind_of(props or {})
        return kind is not None and await kind.leaves_slots_alone(connection, path)

    async def before_naming(self, connection: Connection) -> None:
        """A router loads the model that any request names, and may unload another to make room for it."""
        if self.is_router and connection.model:
            with suppress(EngineError):
                await self._props_of_model(connection, autoload="false")

    async def steadied(
        self, request: ClientRequest, connection: Connection, owner: bytes | None, run: str = ""
    ) -> ClientRequest:
        """The request as --steady-prompts has it. One that cannot be edited goes to the engine as it is."""
        if self._steadier:
            # A malformed body is passed on unedited, so that the client gets the engine's own error for it.
            with reported("cannot steady a prompt"), suppress(*SHAPE_ERRORS):
                return await self._steadier.steadied(request, connection, owner, run)
        return request

    async def save_all(self, *, with_busy: bool = False) -> None:
        await asyncio.gather(*(model.save_all(with_busy=with_busy) for model in self.all))

    def doubt_slots(self) -> None:
        for model in self.all:
            model.doubt_slots()

    # Requests that may use a slot.

    async def serve(self, turn: Turn, props: Json | None, autoload: str) -> None:
        """`props` are from `admit`. `autoload` is what the request's query says of that."""
        with self._journal.while_running(turn):
            await self._serve(turn, props, autoload)

    async def _serve(self, turn: Turn, props: Json | None, autoload: str) -> None:
        named, as_sent = turn.connection, turn.request
        for attempt in range(_ATTEMPTS):
            try:
                if attempt:
                    props = await unless(turn.client.gone, self.admit(replace(named, model="")))
                turn.connection = named if self.is_router else replace(named, model="")
                model = await self.find(turn.connection, props, autoload, turn.client.gone)
                turn.request = await self.steadied(as_sent, turn.connection, turn.owner, model.engine.actions.run)
                await model.serve(turn)
                return
            except EngineChanged as error:
                turn.why_uncached = describe(error)
            except Exception as error:
                if turn.client.reply.is_sent:
                    raise
                turn.why_uncached = describe(error)
                log.debug("a request is not cached", exc_info=True)
                break
        turn.request = await self.steadied(as_sent, turn.connection, turn.owner)
        await self._pass_around(turn)

    async def _pass_around(self, turn: Turn) -> None:
        """Send a request that no model has taken. It may still reach the slots of one that we know."""
        reached = list(self._loaded.values())
        # If we could read the body, it reaches only the model that it names. A form or a compressed one may reach any.
        if self.is_router and turn.request.body is not None:
            reached = [loaded for loaded in reached if loaded.connection.model == turn.connection.model]
        for loaded in reached:
            with reported("the cache failed", turn.outcome.notes.append):
                await loaded.model.saver.evict_all(loaded.connection)
        try:
            await self.pass_by(turn)
        finally:
            if not turn.client.reply.is_refused:
                for loaded in reached:
                    loaded.model.forget_slots()

    async def pass_by(self, turn: Turn) -> None:
        """Send a request as it is."""
        turn.why_uncached = turn.why_uncached or turn.request.why_uncached
        self._passing += 1
        turn.outcome.timeline.enter(Stage.READING)
        try:
            await turn.client.forward(turn.request.content)
        finally:
            self._passing -= 1
            with reported("cannot report a request"):
                await self._journal.add(turn, None, None, 0.0)

    async def find(self, connection: Connection, props: Json | None, autoload: str, gone: asyncio.Event) -> Model:
        if props and _is_router(props):
            if not connection.model:
                raise NotCached("it names no model")
            props = await unless(gone, self._props_of_model(connection, autoload))
        if props is None:
            # An engine that fails to say what it is has not changed by that. Its slots may still hold unsaved work,
            # and each save and restore checks the run for itself.
            if known := self._last_known(connection):
                return known
            raise NotCached("the engine's /props does not answer")
        kind = kind_of(props)
        if not kind:
            self._why_unknown = self._why_unknown or await why_unknown(connection)
            raise NotCached(self._why_unknown)
        if kind.must_be_loaded(props):
            await unless(gone, kind.load(connection))
            props = await connection.call("/props")
        try:
            run = await kind.run_of(connection, props)
        except EngineError as error:
            if error.is_unavailable:
                return await self.find(connection, None, autoload, gone)
            raise
        if loaded := self._loaded.get(run):
            loaded.model.engine.actions.has_ended |= bool(props.get("is_sleeping"))
            try:
                is_current = await loaded.model.check_for_new_run(connection)
            except EngineError:
                is_current = not loaded.model.engine.actions.has_ended
            if is_current:
                return loaded.model
        async with self._identifying:
            loaded = self._loaded.get(run)
            if loaded and not loaded.model.engine.actions.has_ended:
                return loaded.model
            return await self._identify(kind, connection, props, run)

    def _last_known(self, connection: Connection) -> Model | None:
        for loaded in self._loaded.values():
            if loaded.connection.model == connection.model and not loaded.model.engine.actions.has_ended:
                return loaded.model
        return None

    async def _props_of_model(self, connection: Connection, autoload: str) -> Json | None:
        """Has a router load the model, unless `autoload` or its own flags forbid that. All slots are saved first."""
        try:
            props: Json = await connection.call("/props")
        except EngineError as error:
            if error.status == HTTPStatus.SERVICE_UNAVAILABLE and self._last_known(connection):
                return None
            if error.status is None or error.is_unauthorized or b"not found" in error.content:
                raise
            await self.save_all()
            props = await connection.call("/props", autoload=autoload)
        return props

    async def _forget_ended_runs(self) -> None:
        for run, loaded in list(self._loaded.items()):
            actions = loaded.model.engine.actions
            try:
                with suppress(EngineChanged):
                    await actions.check_run(loaded.connection)
            except EngineError as error:  # A router refuses a call for a model that it has unloaded.
                actions.has_ended |= not error.is_unavailable
            if actions.has_ended:
                del self._loaded[run]

    async def _identify(self, kind: Kind, connection: Connection, props: Json, run: str) -> Model:
        refusal = self._refusals.get(run)
        if refusal:
            is_too_soon = time.monotonic() < refusal.until and not await kind.may_be_new_run(connection)
            if is_too_soon or self._passing:
                raise NotCached(refusal.reason)
        await self._forget_ended_runs()
        try:
            command = self._supervisor.command if self._supervisor else None
            if not command:
                command = await asyncio.to_thread(command_of_listener, connection.url)
            surroundings = Surroundings(command, has_identity_text=bool(self._config.identity_text))
            engine = await kind.identify(connection, props, SlotActions(run, kind.run_of, self._scratch), surroundings)
            model = Model(engine, self._backend, self._config, self._settings, self._journal, self._adviser)
            await model.open()
        except Exception as error:
            until = math.inf if isinstance(error, ConfigError) else time.monotonic() + _RETRY_S
            self._refusals = dict([*self._refusals.items()][-_MOST_REFUSALS:]) | {run: _Refusal(describe(error), until)}
            raise
        # A router's other models keep their refusals.
        self._refusals = {other: each for other, each in self._refusals.items() if self.is_router and other != run}
        self._loaded[run] = _Loaded(model, connection)
        name, slots = model.description.name, model.description.slots
        how = "rows" if model.keeps_rows else "whole files"
        log.info("%s: %d %s, kept as %s", name, slots, "slot" if slots == 1 else "slots", how)
        for warning in model.description.warnings:
            log.warning("%s: %s", name, warning)
        for other in model.other_identities:
            log.warning("%s", about_other_identity(name, other, Path(self._config.directory or "")))
        return model
