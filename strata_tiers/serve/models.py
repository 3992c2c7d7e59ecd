"""Finds the loaded model that a request is for, and notices when it is no longer the one that was probed."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from ..config import Config
from ..engines.llama.chats import Json
from ..engines.llama.flags import Flags
from ..errors import ConfigError, StrataError
from ..keyed import KeyedCache
from .actions import EngineChanged
from .control import Control, EngineError
from .journal import Journal
from .model import Forward, Model
from .probing import Prober
from .process import Supervisor, flags_of_listener
from .scratch import Scratch
from .tasks import describe, unless
from .turn import Turn

log = logging.getLogger("strata_tiers")

_RETRY_S = 30.0
_LONGEST_START_S = 600.0
_POLL_S = 0.02
_ATTEMPTS = 3


class NotCached(StrataError):
    """Why this engine's requests only pass through."""


@dataclass
class _Refusal:
    reason: str
    until: float


class Models:
    def __init__(
        self, cache: KeyedCache, config: Config, scratch: Scratch, journal: Journal, supervisor: Supervisor | None,
        idle_s: float,
    ) -> None:  # fmt: skip
        self._cache, self._config, self._scratch, self._journal = cache, config, scratch, journal
        self._supervisor, self._idle_s = supervisor, idle_s
        self._loaded: dict[str, tuple[Model, Control]] = {}  # By instance.
        self.refusals: dict[str, _Refusal] = {}
        self._probing = asyncio.Lock()
        self._is_router = False
        self._passing = 0  # Requests in the engine that no scheduler knows of.

    @property
    def all(self) -> list[Model]:
        return [model for model, _ in self._loaded.values()]

    async def serve(self, turn: Turn, forward: Forward) -> None:
        named = turn.control
        for _ in range(_ATTEMPTS):
            try:
                model = await self.find(named, turn.gone)
            except Exception as error:
                turn.leave_uncached(describe(error))
                log.debug("no model was found", exc_info=True)
                break
            turn.control, turn.tokens = self._addressed(named), None
            with suppress(EngineChanged):
                return await model.serve(turn, forward)
        self._passing += 1
        try:
            await forward(turn.content)
        finally:
            self._passing -= 1
            await self._journal.add(turn, None, 0.0)

    def _addressed(self, control: Control) -> Control:
        return control if self._is_router else replace(control, model="")

    async def find(self, control: Control, gone: asyncio.Event) -> Model:
        try:
            props = await unless(gone, self._props(self._addressed(control)))
            if props.get("role") == "router" and not self._is_router:
                self._is_router = True
                props = await unless(gone, self._props(control))
            if props.get("role") == "router":  # It may use any model's slots.
                await self.save_all()
                raise EngineError("it names no model")
            instance = await (control := self._addressed(control)).instance(props)
            if props.get("is_sleeping"):
                self._retire(lambda model: model.engine.actions.instance == instance)
            if (known := self._loaded.get(instance)) and await known[0].is_current(control):
                return known[0]
        except EngineError as error:
            if not 400 <= error.status < 500:  # The engine may yet take this request, in any slot.
                self._retire(lambda model: True)
            raise
        async with self._probing:
            if (known := self._loaded.get(instance)) and not known[0].engine.actions.is_retired:
                return known[0]
            return await self._probe(control, props, instance)

    async def _props(self, control: Control) -> Json:
        """Waits while our own engine starts, and has a router load the model."""
        deadline = time.monotonic() + _LONGEST_START_S
        while True:
            try:
                return await control.call("/props")
            except EngineError as error:
                if control.model and error.status in (400, 500) and "not found" not in str(error):
                    await self.save_all()  # Loading one model can unload another.
                    return await control.call("/props", load=True)
                if not self._supervisor or error.status not in (0, 503) or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(_POLL_S)

    def _retire(self, is_stale: Callable[[Model], bool]) -> None:
        for instance, (model, _) in list(self._loaded.items()):
            if is_stale(model):
                model.engine.actions.is_retired = True
                del self._loaded[instance]

    async def _probe(self, control: Control, props: Json, instance: str) -> Model:
        if (refusal := self.refusals.get(instance)) and (time.monotonic() < refusal.until or self._passing):
            raise NotCached(refusal.reason)
        for model, its_control in list(self._loaded.values()):
            try:
                await model.engine.actions.check(its_control)
            except (EngineChanged, EngineError):
                model.engine.actions.is_retired = True
        self._retire(lambda model: model.engine.actions.is_retired)
        try:
            flags = await self._flags(control)
            findings = await Prober(self._cache, self._config, self._scratch, control, props, instance).run(flags)
            await (model := Model(findings, self._config, self._journal, self._idle_s)).open(self._cache)
        except Exception as error:
            until = math.inf if isinstance(error, ConfigError) else time.monotonic() + _RETRY_S
            self.refusals = dict([*self.refusals.items()][-8:]) | {instance: _Refusal(describe(error), until)}
            raise
        self.refusals = {key: each for key, each in self.refusals.items() if control.model and key != instance}
        self._loaded[instance] = model, control
        how, count = "rows" if model.keeps_rows else "whole files", model.engine.slots
        log.info("%s: %d slot%s, kept as %s", model.engine.name, count, "s" * (count > 1), how)
        for warning in model.warnings:
            log.warning("%s: %s", model.engine.name, warning)
        return model

    async def _flags(self, control: Control) -> Flags | None:
        return self._supervisor.flags if self._supervisor else await asyncio.to_thread(flags_of_listener, control.url)

    async def save_all(self) -> None:
        await asyncio.gather(*(model.save_all() for model in self.all))
