"""`run`: start a coding agent with the settings that point it at a running `serve`."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

import click

from ..errors import ConfigError
from .agents import AGENTS, AgentSettings
from .common import server_url
from .served_model import PLACEHOLDER_KEY, Server, find_model, is_model_name

_KEY_VARIABLE = "LLAMA_API_KEY"
_HIDDEN_KEY = "YOUR_KEY"
# An agent's instructions and tools take about 10,000 tokens. And Claude Code compacts its conversation once that comes
# within 13,000 tokens of the share that it keeps free for a reply.
_SMALLEST_USEFUL_CONTEXT_TOKENS = 49_152


def _chosen_key(option: str | None) -> str:
    # llama-server reads the same variable, as a list of keys with commas between them.
    first_in_variable = os.environ.get(_KEY_VARIABLE, "").split(",")[0]
    key = (option or first_in_variable).strip()
    if not key:
        return PLACEHOLDER_KEY
    if not (key.isascii() and key.isprintable()) or " " in key:
        raise click.UsageError("The API key has a space, or a character that is not printable ASCII.")
    return key


def _warn_of_small_context(agent_name: str, context_tokens: int) -> None:
    if context_tokens < _SMALLEST_USEFUL_CONTEXT_TOKENS:
        click.echo(
            f"Warning: a context of {context_tokens:,} tokens leaves {agent_name} little room to work in. "
            f"Give the engine a -c that makes it {_SMALLEST_USEFUL_CONTEXT_TOKENS:,} or more for each slot.",
            err=True,
        )


def _print_settings(settings: AgentSettings, command: Sequence[str], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"unset": settings.removed_variables, "set": settings.variables, "command": command}))
        return
    for name in settings.removed_variables:
        print(f"unset {name}")
    for name, value in settings.variables.items():
        print(f"export {name}={shlex.quote(value)}")
    print(shlex.join(command))


def _become(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Replaces this process with the agent, which so gets the terminal and the signals, and gives the exit status."""
    if sys.platform == "win32":
        # Windows cannot replace a process. Its console sends Ctrl-C to the agent as well, which decides what it means.
        signal.signal(signal.SIGINT, lambda *_: None)
        return subprocess.call(command, env=environment)
    # Python ignores these two signals, and the agent would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execve(command[0], list(command), environment)


@click.command(
    short_help="Start a coding agent against a running `serve`.", context_settings={"allow_interspersed_args": False}
)
@click.option("--url", default="http://127.0.0.1:8080", show_default=True, metavar="URL", help="Where `serve` listens.")
@click.option("--api-key", metavar="KEY", help=f"The engine's key. Prefer ${_KEY_VARIABLE}, which `ps` does not show.")
@click.option("--model", "model_name", metavar="NAME", help="By default the server's only model, or its loaded one.")
@click.option(
    "--context",
    "context_tokens",
    type=click.IntRange(min=1024),
    metavar="TOKENS",
    help="The length of the context, within which the agent compacts. By default the server's.",
)
@click.option("--dry-run", is_flag=True, help="Print the settings as shell commands, and start nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print the settings as one JSON object, and start nothing.")
@click.argument("name", type=click.Choice(list(AGENTS)))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(
    url: str,
    api_key: str | None,
    model_name: str | None,
    context_tokens: int | None,
    dry_run: bool,
    as_json: bool,
    name: str,
    arguments: Sequence[str],
) -> int:
    """Start a coding agent against a running `serve`. The settings are for that process alone, and no file is changed.

    The options here go before the agent's name. All that follows the name is passed to the agent.
    """
    server = Server(server_url(url, "--url"), _chosen_key(api_key))
    if model_name is not None and not is_model_name(model_name):
        raise click.BadParameter(f"{model_name!r} is not a model's name", param_hint="--model")
    if arguments and arguments[0] == "--":
        arguments = arguments[1:]
    agent = AGENTS[name]
    only_prints = dry_run or as_json
    program = name if only_prints else shutil.which(name)
    if program is None:
        raise ConfigError(f"{name} is not on your PATH: install it, as with `npm install -g {agent.npm_package}`")

    model = find_model(server, model_name, context_tokens)
    _warn_of_small_context(name, model.context_tokens)
    if only_prints and server.key != PLACEHOLDER_KEY:
        model = replace(model, server=replace(server, key=_HIDDEN_KEY))
    settings = agent.settings(model, os.environ)
    command = [program, *settings.arguments, *arguments]
    if only_prints:
        _print_settings(settings, command, as_json)
        return 0
    inherited = {key: value for key, value in os.environ.items() if key not in settings.removed_variables}
    return _become(command, inherited | settings.variables)
