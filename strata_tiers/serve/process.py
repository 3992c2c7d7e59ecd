"""The engine as a process: our own child, or one that is already running."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil
from yarl import URL

from ..engines.llama.flags import LlamaLaunch
from ..engines.servers import janitor
from ..engines.servers.kind import Command
from ..engines.servers.launch import Launch
from ..engines.strata.launch import StrataLaunch, is_stratas
from ..errors import ConfigError
from . import windows
from .listening import LOOPBACK_NAMES

log = logging.getLogger("strata_tiers")

_GRACE_S = 5.0
_LONGEST_PAUSE_S = 30.0
_STDERR = 2


def launch_of(command: Command) -> Launch:
    """Any command that is not Strata's is taken for a llama-server's, which may be under a wrapper's name."""
    return StrataLaunch(command) if is_stratas(command) else LlamaLaunch(command)


def key_from_environment() -> str:
    """For an engine that is already running, whose command is not ours to read."""
    llamas = LlamaLaunch(Command([], dict(os.environ), Path.cwd())).api_key()
    return llamas or os.environ.get("STRATA_API_KEY", "")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def command_of_listener(url: str) -> Command | None:
    """None unless it is an engine that this user can look at, which one in a container is not."""
    address = URL(url)
    if address.host not in LOOPBACK_NAMES:
        return None
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):  # Windows has processes whose names nobody may ask for.
            command = Command(process.cmdline())
            is_llama_server = process.name().startswith("llama") and "swap" not in process.name()
            if is_llama_server or is_stratas(command):
                sockets = process.net_connections("tcp")
                if any(each.status == psutil.CONN_LISTEN and each.laddr.port == address.port for each in sockets):
                    return Command(command.arguments, process.environ(), Path(process.cwd()))
    return None


@contextmanager
def janitor_for(stems: Sequence[Path]) -> Iterator[IO[str]]:
    command = [sys.executable, "-I", "-S", janitor.__file__, *map(str, stems)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, text=True, start_new_session=True, creationflags=windows.IGNORE_CTRL_C
    ) as process:
        assert process.stdin
        yield process.stdin


class Supervisor:
    def __init__(self, command: Command, to_janitor: IO[str]) -> None:
        self.command = command
        self.has_worked = False
        self._to_janitor = to_janitor

    async def run(self) -> None:
        """Keeps the engine running until this is cancelled. Raises if it fails before it has ever answered."""
        windows.end_children_with_us()  # The janitor is running already, and so outlives us.
        pause_s = 0.0
        while True:
            started, code = time.monotonic(), await self._run_once()
            if not self.has_worked:
                raise ConfigError(f"the engine ended with code {code} before it was ready: see its output above")
            has_run_long = time.monotonic() > started + _LONGEST_PAUSE_S
            pause_s = 0 if has_run_long else min(2 * pause_s + 0.1, _LONGEST_PAUSE_S)
            log.warning("the engine ended with code %d: starting it again", code)
            await asyncio.sleep(pause_s)

    async def _run_once(self) -> int:
        arguments, environment = self.command.arguments, self.command.environment
        try:
            # The last two arguments keep Ctrl-C from ending it before its slots are saved.
            engine = await asyncio.create_subprocess_exec(
                *arguments, env=environment, stdin=subprocess.DEVNULL, stdout=_STDERR,
                start_new_session=True, creationflags=windows.IGNORE_CTRL_C,
            )  # fmt: skip
        except OSError as error:
            raise ConfigError(f"cannot start {arguments[0]}: {error.strerror}") from error
        self._tell_janitor(str(engine.pid))
        try:
            return await engine.wait()
        finally:
            await _end_with_its_children(engine)
            self._tell_janitor("")

    def _tell_janitor(self, line: str) -> None:
        with suppress(BrokenPipeError):  # Someone has killed it. The next start removes the scratch files.
            print(line, file=self._to_janitor, flush=True)


async def _end_with_its_children(engine: asyncio.subprocess.Process) -> None:
    """An engine that is asked to end takes its children along. One that has to be killed, as on Windows, cannot."""
    if engine.returncode is not None:  # It has died, and its children may still hold the GPU.
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(engine.pid, signal.SIGKILL)
        return
    children: list[psutil.Process] = []
    with suppress(psutil.Error):
        children = psutil.Process(engine.pid).children(recursive=True)
    with suppress(ProcessLookupError):
        engine.terminate()
        try:
            await asyncio.wait_for(engine.wait(), _GRACE_S)
        except TimeoutError:
            engine.kill()
            await engine.wait()
    for child in children:
        with suppress(psutil.Error):
            child.kill()
