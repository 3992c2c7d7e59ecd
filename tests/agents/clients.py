"""Runs the real clients through `strata-tiers run`, each for a made-up user with an empty environment."""

import json
import os
import pty
import select
import shutil
import signal
import subprocess
import sys
import termios
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import strata_tiers

from .mock_server import ANSWER, ToolCall

SUBAGENT_TASK = "Count the files."
_DEADLINE_S = 180


@dataclass(frozen=True)
class Client:
    name: str
    route: str
    headless: list[str]  # The arguments that come before a question, so that it answers and exits.
    resume: list[str]  # With these after them, it goes on with the last session.
    interactive: list[str]  # The arguments that come before a question, so that it opens its screen and asks.
    shell_call: ToolCall
    subagent_call: ToolCall


CLAUDE = Client(
    name="claude",
    route="/v1/messages",
    headless=["--allowedTools", "Bash,Agent", "-p"],
    resume=["-c"],
    interactive=[],
    shell_call=ToolCall("Bash", {"command": "echo hello"}),
    subagent_call=ToolCall(
        "Agent", {"description": "Count", "prompt": SUBAGENT_TASK, "subagent_type": "general-purpose"}
    ),
)
CODEX = Client(
    name="codex",
    route="/v1/responses",
    headless=["exec"],
    resume=["resume", "--last"],
    interactive=[],
    shell_call=ToolCall("exec_command", {"cmd": "echo hello"}),
    subagent_call=ToolCall("spawn_agent", {"message": SUBAGENT_TASK}, namespace="multi_agent_v1"),
)
OPENCODE = Client(
    name="opencode",
    route="/v1/chat/completions",
    headless=["run"],
    resume=["-c"],
    interactive=["--prompt"],
    shell_call=ToolCall("bash", {"command": "echo hello", "description": "Greet"}),
    subagent_call=ToolCall("task", {"description": "Count", "prompt": SUBAGENT_TASK, "subagent_type": "general"}),
)
CLIENTS = {client.name: client for client in (CLAUDE, CODEX, OPENCODE)}


class User:
    """Has a home, with one project in it, and works with one client against one server."""

    def __init__(self, client, server, home):
        self.client, self.server, self.home = client, server, home
        self.project = home / "project"
        self.write("project/AGENTS.md", "Be brief.\n")
        self.write("project/CLAUDE.md", "Be brief.\n")
        (home / "tmp").mkdir()
        programs = [os.environ["STRATA_TEST_AGENTS"], str(Path(shutil.which("node")).parent), os.defpath]
        self.environment = {
            "HOME": str(home),
            "TMPDIR": str(home / "tmp"),
            "PATH": os.pathsep.join(programs),
            "PYTHONPATH": str(Path(strata_tiers.__file__).parent.parent),
            "TERM": "xterm-256color",
        }
        subprocess.run(["git", "init", "-q"], cwd=self.project, env=self.environment, check=True)

    def write(self, name, content):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))

    def finish_first_start(self):
        """Gives the answers for which a client would wait when it first opens its screen."""
        trusted = {str(self.project): {"hasTrustDialogAccepted": True}}
        self.write(".claude.json", {"hasCompletedOnboarding": True, "projects": trusted})
        self.write(".codex/config.toml", f'[projects."{self.project}"]\ntrust_level = "trusted"\n')

    def ask(self, question, resume=False, arguments=()):
        """Returns the chats that the server got meanwhile."""
        before = len(self.server.requests)
        resuming = self.client.resume if resume else []
        output = self.call(self._through_run(*self.client.headless, *arguments, *resuming, question))
        assert ANSWER in output
        return self._chats_since(before)

    def ask_for_a_subagent(self, question, resume=False):
        self.server.calls = [self.client.subagent_call]
        if self.client is CODEX:
            # Codex would exit before its subagent had sent anything.
            self.server.calls.append(ToolCall("exec_command", {"cmd": "sleep 5"}))
        return self.ask(question, resume)

    def call(self, command):
        done = subprocess.run(
            command,
            cwd=self.project,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_DEADLINE_S,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def ask_in_a_terminal(self, question, chats):
        """Starts the client as a person would, and ends it once the server has got that many chats."""
        before = len(self.server.requests)
        terminal, device = pty.openpty()
        termios.tcsetwinsize(device, (40, 120))
        process = subprocess.Popen(
            self._through_run(*self.client.interactive, question),
            cwd=self.project,
            env=self.environment,
            stdin=device,
            stdout=device,
            stderr=device,
            start_new_session=True,
        )
        screen = b""
        deadline = time.monotonic() + _DEADLINE_S
        try:
            while len(self._chats_since(before)) < chats:
                assert process.poll() is None and time.monotonic() < deadline, screen[-3000:].decode(errors="replace")
                if select.select([terminal], [], [], 0.1)[0]:
                    screen += os.read(terminal, 65536)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            os.close(terminal)
            os.close(device)
        return self._chats_since(before)

    def _through_run(self, *arguments):
        return [sys.executable, "-m", "strata_tiers", "run", "--url", self.server.url, self.client.name, *arguments]

    def _chats_since(self, count):
        return [request for request in self.server.requests[count:] if request.is_chat]
