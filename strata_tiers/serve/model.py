"""Takes each request for one loaded model through a slot. Start reading at `Model.serve`."""

from __future__ import annotations

import asyncio
import hashlib
import logging
from contextlib import suppress
from dataclasses import replace

from ..backend import Backend
from ..cache import TieredCache
from ..config import Config
from ..config.prompt_rules import BUILT_IN_RULES, DATE
from ..engines.llama.codec import UnexpectedWindow
from ..engines.llama.probing import FULL_WINDOW
from ..engines.servers.actions import EngineChanged
from ..engines.servers.connection import Connection, EngineError
from ..engines.servers.engine import Api, Engine, SessionEngine, TokenEngine
from ..engines.servers.file_bytes import WHOLE_FILES, UnknownLayout
from ..upkeep.identities import OtherIdentity
from .advice import Adviser
from .clients.keys import client_name, salt_of
from .clients.request import encoded
from .clients.threads import Purpose
from .page.explaining import explain
from .page.journal import Journal
from .settings import Settings
from .slots import timing
from .slots.ending import Ending
from .slots.idler import Idler
from .slots.loading import FileLoader, Loader, RowLoader
from .slots.parking import FileParker, Occasion
from .slots.prompts import Prompts
from .slots.reading import Reader
from .slots.reading_ahead import ReadAhead
from .slots.row_parking import RowParker
from .slots.saver import Saver
from .slots.scheduler import Scheduler
from .slots.sessions import SessionLoader, SessionParker
from .slots.slot import Empty, Slot, Unknown, holds_only
from .slots.stages import Stage
from .slots.steering import Steering
from .slots.strays import Strays
from .slots.turn import Placement, Turn
from .slots.waiting import attend
from .stores.files import FileStore
from .stores.notes import Notes
from .stores.rows import RowStore
from .stores.sessions import SessionStore
from .tasks import describe, reported

log = logging.getLogger("strata_tiers")

_READ_TIME, _GAVE_UP = b"seconds a token", b"whole files"  # The keys of two notes.
_LEAST_TIMED_TOKENS = 256


class Model:
    def __init__(
        self, engine: Engine, backend: Backend, config: Config, settings: Settings, journal: Journal,
        adviser: Adviser | None,
    ) -> None:  # fmt: skip
        """Call `open` next."""
        self.engine, self.description, self._journal = engine, engine.description, journal
        self.refusal = ""  # Why it cannot be cached after all.
        self._backend, self._config, self._adviser = backend, config, adviser
        self._files = backend.blobs(self.description.identity)
        self._notes = Notes(backend.blobs(self.description.identity, is_shared=False))
        slots = [
            Slot(number, Empty() if engine.starts_empty else Unknown()) for number in range(self.description.slots)
        ]
        self._scheduler = Scheduler(slots, one_at_a_time=self.description.fills_one_slot_only)
        file_store = FileStore(self._files, config)
        self._file_parker = FileParker(engine, file_store)
        when_to_save = timing.Timing(settings.idle_s, self.description.sleep_after_s)
        self.saver = Saver(engine, self._scheduler, self._file_parker, when_to_save, self._give_up_rows)
        self._file_loader = FileLoader(engine, self.saver, file_store)
        self._loader: Loader = self._file_loader
        if isinstance(engine, SessionEngine):
            sessions = SessionStore(backend, config, self.description.identity, engine.actions.scratch)
            self.saver.parker = SessionParker(engine, file_store, sessions)
            self._loader = SessionLoader(engine, self.saver, file_store, sessions)
        self._strays = Strays(engine, self._scheduler, self.saver)
        # Only an engine that shows its tokens has these.
        self._prompts: Prompts | None = None
        self._reader: Reader | None = None
        self._steering: Steering | None = None
        self._rows: RowStore | None = None
        if isinstance(engine, TokenEngine):
            images = Notes(self._files)  # Other machines need these notes too.
            # Sessions differ at a stamp only if it is not held still. They always differ at a date.
            rules = (*BUILT_IN_RULES, *config.prompt_rules)
            varying = [rule for rule in rules if rule.kind == DATE or not settings.steadies_prompts]
            self._prompts = Prompts(engine, images, varying)
            self._reader = Reader(engine, self._prompts)
            self._steering = Steering(engine, self._scheduler, self.saver, self._prompts, self._reader)
        self.read_ahead: ReadAhead | None = None
        if settings.reads_ahead:
            self.read_ahead = ReadAhead(
                engine, self._scheduler, self.saver, lambda: self._loader, self._prompts, self._reader
            )
        self._ending = Ending(engine, self._scheduler, self.saver, self._prompts, self._reader, self._steering)
        self._idler = Idler(engine, self._scheduler, self.saver, self.read_ahead)
        self._last_task, self._token_s = 0, 0.0
        self.other_identities: list[OtherIdentity] = []  # What it has stored that it can no longer use.

    async def open(self) -> None:
        self._note_read_time(await self._notes.get(_READ_TIME) or 0.0)
        await self._open_rows()
        files, rows = self.description.identity, self.description.rows if self._rows else None
        self.other_identities = await asyncio.to_thread(
            self._backend.other_identities, files, rows.identity if rows else files, rows.codec.layout if rows else None
        )

    async def _open_rows(self) -> None:
        engine, rows, prompts, reader = self.engine, self.description.rows, self._prompts, self._reader
        if not (rows and prompts and reader and isinstance(engine, TokenEngine)):
            return
        gave_up = await self._notes.get(self._gave_up_key())
        if gave_up:
            self.description.warnings.append(gave_up)
            self.refusal = FULL_WINDOW if gave_up == FULL_WINDOW else ""
        else:
            cache = TieredCache(self._config, rows.identity, rows.codec.layout, _backend=self._backend)
            self._rows = store = RowStore(cache, rows.codec)
            self.saver.parker = RowParker(engine, store, prompts)
            # The first release kept whole files for some models that are now kept as rows, and those must still hit.
            # Such a model has another identity for its files, or the first release has left a note under the plain
            # key _GAVE_UP.
            had_whole_files = rows.identity != self.description.identity or await self._notes.get(_GAVE_UP)
            whole_files = self._file_loader if had_whole_files else None
            self._loader = RowLoader(engine, self.saver, self._scheduler, store, prompts, reader, whole_files)

    def _note_read_time(self, token_s: float) -> None:
        self._token_s = token_s
        if self.read_ahead:
            self.read_ahead.token_s = token_s

    @property
    def keeps_rows(self) -> bool:
        parker = self.saver.parker
        return parker.keeps_rows if isinstance(parker, SessionParker) else self._rows is not None

    def _gave_up_key(self) -> bytes:
        """The note is about one layout, so a release that understands the model better tries again."""
        assert self.description.rows
        return _GAVE_UP + hashlib.sha256(repr(self.description.rows.codec.layout).encode()).digest()

    async def _give_up_rows(self, error: UnknownLayout) -> None:
        """A slot file's layout differs from the one that was probed at the start, so fall back to whole files."""
        if not self._rows:
            return
        self._rows, self._loader, self.saver.parker = None, self._file_loader, self._file_parker
        if isinstance(error, UnexpectedWindow) and self.description.rewinds_past_window:
            reason = self.refusal = FULL_WINDOW
        else:
            reason = WHOLE_FILES.format(error)
            for slot in self._scheduler.slots:
                if slot.content:
                    slot.mark_unsaved(replace(slot.content, stored_tokens=0))
            self._idler.begin()
        self.description.warnings.append(reason)
        log.warning("%s: %s", self.description.name, reason)
        await self._notes.put(self._gave_up_key(), reason)

    async def check_for_new_run(self, connection: Connection) -> bool:
        """Ends this run if the engine shows a sign of another that /props does not. Returns whether it goes on."""
        actions = self.engine.actions
        if not (actions.has_ended or self._scheduler.has_requests or self._scheduler.taken):
            if await self.engine.was_used_by_others(connection):
                await self.save_all(with_busy=False)  # The slots may also be just as we left them.
                # A request that has begun during that save is using this run. A later one will look again.
                actions.has_ended |= not self._scheduler.has_requests
            # Sleep empties the slots, and may load other weights. Task numbers show it, since they begin again.
            activity = await self.engine.activity(connection)
            if activity:
                latest = max(-1 if slot.task is None else slot.task for slot in activity)
                actions.has_ended |= latest < self._last_task
                self._last_task = latest
        return not actions.has_ended

    async def save_all(self, *, with_busy: bool) -> None:
        """Before the model is unloaded. `with_busy` also waits for the running requests, and saves their slots."""
        self._idler.stop()
        await self.saver.save_all(with_busy=with_busy)

    def doubt_slots(self) -> None:
        """A WebSocket session that passed by us may have emptied any."""
        for slot in self._scheduler.free:
            slot.doubt()

    def forget_slots(self) -> None:
        """A request that passed by us may have used any."""
        for slot in self._scheduler.slots:
            slot.forget()

    # A request.

    async def serve(self, turn: Turn) -> None:
        """Raises EngineChanged, with nothing sent, if the engine changed while the request was queued."""
        self._place(turn)
        turn.outcome.timeline.enter(Stage.QUEUED)
        slot = None
        try:
            with self._scheduler.queued(turn):
                attending = asyncio.create_task(attend(turn, self.engine, self._scheduler, self._prompts))
                try:
                    has_waited = self._scheduler.is_waiting(turn)
                    slot = await self._scheduler.slot_of(turn)
                    if has_waited:
                        await self._check_run(turn)
                    await (self._serve_in_slot(slot, turn) if slot else self._serve_stray(turn))
                finally:
                    attending.cancel()
        finally:
            self._idler.begin()
            if turn.client.reply.is_sent:
                with reported("cannot report a request"):
                    await self._report(slot, turn)

    def _place(self, turn: Turn) -> None:
        request = turn.request
        turn.why_uncached, turn.prompt = request.why_uncached or self.refusal, None
        if request.fits_one_slot and self.engine.can_pin(request.api):
            turn.placement = Placement.PINNED
            return
        if turn.is_cached:
            turn.why_uncached = self._steering.why_not(turn) if self._steering else "it cannot name its slot"
        turn.placement = Placement.STEERED if turn.is_cached else Placement.STRAY

    async def _check_run(self, turn: Turn) -> None:
        try:
            await self.engine.actions.check_run(turn.connection)
        except EngineError as error:
            # It has died, and the request must wait for its next run. Strata's server then answers 503.
            if error.status is None or (error.is_unavailable and isinstance(self.engine, SessionEngine)):
                raise EngineChanged from error

    async def _serve_stray(self, turn: Turn) -> None:
        async with self._strays.running(turn) as may_reuse:
            await self._send(turn, None, may_reuse=may_reuse)

    async def _serve_in_slot(self, slot: Slot, turn: Turn) -> None:
        if turn.is_cached:
            await self._choose_salt(turn)
        with reported("the cache failed", turn.outcome.notes.append):
            await self._prepare(slot, turn)
        may_reuse = self._may_reuse(slot, turn)
        slot.begin(turn)
        try:
            await self._send(turn, slot, may_reuse=may_reuse)
        finally:
            await self._ending.settle(slot, turn, was_reusable=may_reuse)
            self._loader.after_turn(turn)
            if self.read_ahead:
                self.read_ahead.after_turn(slot, turn)

    async def _send(self, turn: Turn, slot: Slot | None, *, may_reuse: bool) -> None:
        if self.engine.actions.has_ended:
            raise EngineChanged
        request, client, content = turn.request, turn.client, turn.request.content
        if request.body is not None:
            adapters = turn.adapters if turn.is_cached else None
            number = slot.number if slot else None
            body = self.engine.pin(request.api, request.body, number, may_reuse=may_reuse, adapters=adapters)
            if body != request.body:
                content = encoded(body)
        is_resumable = bool(self.engine.has_resumable_streams and client.stream_id and request.field("stream"))
        # A stray turn waits until every taken slot is answering. This one is about to, so look at the queue again.
        asyncio.get_running_loop().call_soon(self._scheduler.dispatch)
        turn.outcome.timeline.enter(Stage.READING)
        try:
            await client.forward(content, outlives_client=is_resumable)
        finally:
            turn.outcome.timeline.stop()
            if is_resumable and client.gone.is_set() and not client.reply.is_complete:
                with suppress(EngineError):
                    await self.engine.stop_stream(turn.connection, client.stream_id)
            has_begun, is_complete = client.reply.status is not None, client.reply.is_complete
            await self.engine.after_request(turn.connection, has_begun=has_begun, is_complete=is_complete)

    # Before it is sent.

    @staticmethod
    def _may_reuse(slot: Slot, turn: Turn) -> bool:
        """A cached turn may reuse only rows of its own salt, because they will be parked under that salt.

        Any other turn may reuse whatever its own key left.
        """
        return holds_only(slot.state, turn.salt) if turn.is_cached else slot.is_private_to(turn.owner)

    async def _prepare(self, slot: Slot, turn: Turn) -> None:
        turn.outcome.timeline.enter(Stage.SAVING)
        if self.description.fills_one_slot_only:
            await self.saver.evict_all(turn.connection)
        if self.read_ahead and turn.purpose is Purpose.SIDE:
            self.read_ahead.before_side_request(slot, turn)
        await self._save_what_would_be_lost(slot, turn)
        if not self._may_reuse(slot, turn):
            await self.saver.erase(slot, turn.connection)
        if not turn.is_cached:
            return
        steering = self._steering if turn.placement is Placement.STEERED else None
        if steering:
            await steering.clear_the_way(turn)
        turn.outcome.timeline.enter(Stage.RESTORING)
        with reported("the cache failed", turn.outcome.notes.append):
            await self._loader.load(slot, turn)
        if steering:
            await steering.steer(slot, turn)
        elif self._reader:
            await self._reader.prepare_rewind(slot, turn)

    async def _choose_salt(self, turn: Turn) -> None:
        requested = None if turn.request.api is Api.MESSAGES else turn.request.field("lora")
        try:
            turn.adapters = await self.engine.adapters(turn.connection, requested)
        except (EngineError, KeyError, TypeError, ValueError, AttributeError) as error:
            turn.why_uncached = f"its LoRA settings are not known: {describe(error)}"
            return
        scales = [(adapter["id"], adapter["scale"]) for adapter in turn.adapters if adapter["scale"]]
        turn.salt = salt_of(turn.owner, scales)
        self._journal.note_salt(turn.owner, turn.salt)

    async def _save_what_would_be_lost(self, slot: Slot, turn: Turn) -> None:
        def goes_on_from(earlier: Turn) -> bool:
            return turn.continues(earlier) and turn.salt == earlier.salt

        if not any(map(goes_on_from, slot.turns)):
            content = slot.content if slot.needs_saving else None
            if not (content and await self.saver.parker.may_leave_unsaved(content, turn)):
                await self.saver.save(slot, Occasion.LEAVING)
            return
        # After an error or a cancel we do not know the slot's tokens. Saving it gives a file that lists them.
        if not slot.content or (slot.needs_saving and await self.saver.parker.must_save_before(slot.content, turn)):
            await self.saver.save(slot, Occasion.STAYING)
        await self.saver.save_if_overdue(slot)

    # After it has ended.

    async def _report(self, slot: Slot | None, turn: Turn) -> None:
        reply, outcome = turn.client.reply, turn.outcome
        saved_s = (
            max(0.0, (turn.reused_tokens - outcome.held) * self._token_s - outcome.restore_s)
            if outcome.restored
            else 0.0
        )
        if turn.is_cached and reply.prompt_tokens:
            client = client_name(turn.owner)
            self._backend.count_request(reply.prompt_tokens, turn.reused_tokens, outcome.reason, saved_s, client)
        record = await self._journal.add(turn, slot.number if slot else None, self.engine, saved_s)
        await self._measure_reading(turn)
        if self._prompts and isinstance(self.engine, TokenEngine):
            advice = await self._adviser.advise(turn, self._prompts) if self._adviser else ""
            record.explanation = await explain(turn, self.engine, self._prompts, advice)
        if turn.is_cached and reply.prompt_tokens and self._config.trace and self._rows and self._prompts:
            await asyncio.to_thread(self._rows.trace, (await self._prompts.of(turn)).tokens, turn.salt)

    async def _measure_reading(self, turn: Turn) -> None:
        """Some engines read nearly all of a prompt in a call of ours, before the request itself is sent."""
        reply, outcome = turn.client.reply, turn.outcome
        read_tokens, read_s = (reply.prompt_tokens or 0) - reply.reused_tokens, reply.read_s
        if outcome.read_by_us > read_tokens:
            read_tokens, read_s = outcome.read_by_us, outcome.read_by_us_s
        if read_tokens >= _LEAST_TIMED_TOKENS and read_s:
            self._note_read_time(read_s / read_tokens)
            await self._notes.put(_READ_TIME, self._token_s)
