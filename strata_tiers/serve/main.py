"""Starts the parts of `serve`, and stops them in order: requests, slots, cache, engine."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import ssl
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs
import uvicorn

from ..backend import Backend
from ..config import Config, files
from ..engines.servers.connection import EngineError
from ..engines.servers.kind import Command
from ..engines.servers.launch import Front, Launch
from ..engines.servers.scratch import Scratch
from ..errors import ConfigError
from ..results import Closed
from .http.app import Proxy
from .http.upstream import Upstream, new_session
from .listening import address_of, listener_on
from .models import Models
from .page.journal import Journal
from .page.status import Status
from .process import Supervisor, free_port, janitor_for, key_from_environment, launch_of
from .settings import Settings
from .tasks import reported

log = logging.getLogger("strata_tiers")

_DEFAULT_HOST, _DEFAULT_PORT = "127.0.0.1", 8080
_SAVING_SHARE = 0.7  # Of `engine_close_s`. The rest is for writing out what the engine has saved.
_POLL_S = 0.05


@dataclass(frozen=True)
class Options:
    config: Config
    host: str | None  # Without these two, the engine's command says where to listen.
    port: int | None
    settings: Settings
    command: Sequence[str]  # Of the engine to start. Without one, the next two name an engine that is running.
    upstream: str | None
    slot_directory: Path | None
    free_ram_bytes: Callable[[], int]


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would wait for every reply to end.


def _new_server(proxy: Proxy, front: Front) -> _Server:
    settings = uvicorn.Config(
        proxy, interface="asgi3", lifespan="off", log_config=None, log_level="error", access_log=False,
        server_header=False, date_header=False, proxy_headers=False, timeout_graceful_shutdown=1,
        http="h11",  # The other parser, httptools, loses the body of a request that offers an upgrade to HTTP/2.
        ssl_keyfile=front.key_file, ssl_certfile=front.certificate_file,
    )  # fmt: skip
    try:
        settings.load()
    except (OSError, ssl.SSLError, AssertionError) as error:
        raise ConfigError(f"cannot use the engine's --ssl-key-file and --ssl-cert-file: {error}") from error
    return _Server(settings)


def _event_on_signals() -> asyncio.Event:
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(event.set))
    return event


def _scratch_for(launch: Launch, options: Options) -> Scratch:
    slot_directory = options.slot_directory
    if own := launch.own_slot_directory():
        if options.config.directory:
            files.refuse_inside(options.config.directory, {files.SLOTS: own})
        try:
            own.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"cannot make the engine's folder for slots, {own}: {error.strerror}") from error
        slot_directory = own
    spill_folder = platformdirs.user_cache_path("strata_tiers") / "scratch"
    scratch = Scratch(slot_directory, spill_folder, options.free_ram_bytes, launch.room_in_one_folder)
    if os.name == "posix" and scratch.directory.stat().st_mode & 0o044:
        log.warning("other users can read the prompts that pass through %s: chmod 700 it", scratch.directory)
    if scratch.directory.parent == spill_folder:
        log.warning("RAM or /dev/shm is short, so slot files pass through %s, which wears that disk", spill_folder)
    return scratch


async def _greet(upstream: Upstream, models: Models, supervisor: Supervisor | None, launch: Launch) -> None:
    """Identify the engine as soon as it is ready, so that the first request need not."""
    has_said_so = bool(supervisor)
    while True:
        try:
            await upstream.connection({}).fetch("GET", "/health")
            break
        except EngineError as error:
            if not error.is_unavailable:
                break
            if not has_said_so:
                log.info("waiting for the engine at %s", upstream.url)
            has_said_so = True
        await asyncio.sleep(_POLL_S)
    if supervisor:
        supervisor.has_worked = True
    with reported("requests are not cached"):
        key = launch.api_key() if supervisor else key_from_environment()
        connection = upstream.connection({"Authorization": f"Bearer {key}"} if key else {})
        try:
            props = await models.admit(connection)
        except EngineError as error:
            if not error.is_unauthorized:  # Otherwise the first request will bring a key.
                raise
        else:
            if not models.is_router and not models.must_be_loaded(props):
                await models.find(connection, props, "", asyncio.Event())
    log.info("ready")


async def _save_and_close(
    models: Models, backend: Backend, engine: asyncio.Task[object], seconds: float | None
) -> Closed:
    started = time.monotonic()
    try:
        async with asyncio.timeout(None if seconds is None else seconds * _SAVING_SHARE):
            await models.save_all(with_busy=True)
    except TimeoutError:
        log.warning("engine_close_s ran out before every slot was saved")
    engine.cancel()
    left_s = None if seconds is None else max(0.0, started + seconds - time.monotonic())
    return await asyncio.to_thread(backend.close, left_s)


async def run(options: Options) -> dict[str, float]:
    """Until a signal. Returns the totals."""
    stopping, config, journal = _event_on_signals(), options.config, Journal()
    launch = launch_of(Command(options.command, dict(os.environ), Path.cwd()))
    front = launch.front() if options.command else Front()
    hosts = [options.host] if options.host else front.hosts or [_DEFAULT_HOST]
    port = next(each for each in (options.port, front.port, _DEFAULT_PORT) if each is not None)
    async with AsyncExitStack() as stack:
        listeners = [stack.enter_context(listener_on(host, port)) for host in hosts]
        scratch = _scratch_for(launch, options)
        stack.callback(scratch.close)
        to_janitor, supervisor, url = stack.enter_context(janitor_for(scratch.stems)), None, options.upstream
        if not url:
            engine_port = free_port()
            url = f"http://127.0.0.1:{engine_port}"
            supervisor = Supervisor(launch.behind_proxy(engine_port, scratch.directory), to_janitor)
        backend = await asyncio.to_thread(Backend, config, counts_restores=False)
        stack.callback(backend.close)
        # The engine has yet to load its model, and the first request is likely to go on with the latest conversation.
        backend.warm_latest()
        upstream = Upstream(await stack.enter_async_context(new_session()), url, front.api_prefix)
        models = Models(backend, config, scratch, journal, supervisor, options.settings)
        own_names = {host.lower() for host in hosts}
        status = Status(upstream.connection({}), models, journal, backend, config, own_names)
        proxy = Proxy(upstream, models, status, own_names, shows_slots=front.shows_slots)
        server = _new_server(proxy, front)

        serving = asyncio.create_task(server.serve(listeners))
        for host, listener in zip(hosts, listeners, strict=True):
            address = address_of(host, listener, has_tls=bool(front.certificate_file))
            log.info("listening on %s, with its status at /strata", address)
        engine: asyncio.Task[object] = asyncio.create_task(supervisor.run() if supervisor else asyncio.Event().wait())
        greeting = asyncio.create_task(_greet(upstream, models, supervisor, launch))
        await asyncio.wait([engine, serving, asyncio.create_task(stopping.wait())], return_when=asyncio.FIRST_COMPLETED)

        greeting.cancel()
        proxy.stop()
        closed = await _save_and_close(models, backend, engine, config.engine_close_s)
        server.should_exit = True
        await serving
        with suppress(asyncio.CancelledError):
            await engine
    reused, total = journal.reused_tokens, journal.reused_tokens + journal.read_tokens
    log.info("%s", f"stopped: {reused:,} of {total:,} prompt tokens were reused")
    return {
        "requests": journal.requests.total(), "reused_tokens": journal.reused_tokens,
        "read_tokens": journal.read_tokens, "saved_s": journal.saved_s, "unsaved_bytes": closed.unsaved_bytes,
        "unsent_bytes": closed.unsent_bytes,
    }  # fmt: skip
