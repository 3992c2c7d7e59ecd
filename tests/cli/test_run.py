"""`strata-tiers run`, against a mock server and with fake agents. tests/agents has it with the real ones."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from strata_tiers.cli import main
from strata_tiers.cli.agents import AGENTS
from strata_tiers.cli.run import run as run_command

from ..agents.mock_server import CONTEXT_TOKENS, MODEL, MockServer, Page

ROOT = Path(__file__).parents[2]
KEY = "made-up-key"
REPORTS_ITSELF = """
import json, os, sys
print(json.dumps({"pid": os.getpid(), "arguments": sys.argv[1:], "environment": dict(os.environ)}))
"""
posix_only = pytest.mark.skipif(os.name != "posix", reason="the fake agents are scripts")


@pytest.fixture(autouse=True)
def none_of_the_developers_settings(monkeypatch):
    for name in list(os.environ):
        if re.fullmatch(r"(ANTHROPIC|CLAUDE|OPENCODE|LLAMA)_.*|.*_PROXY", name.upper()):
            monkeypatch.delenv(name)


@pytest.fixture
def server():
    with MockServer() as server:
        yield server


@pytest.fixture
def settings(server, capsys):
    """The settings that `run` would use with these words before its agent's name."""

    def settings(*words):
        assert main(["run", "--url", server.url, "--json", *words]) == 0
        return json.loads(capsys.readouterr().out)

    return settings


@pytest.fixture
def error(server, capsys):
    """What a dry run with these words says as it fails."""

    def error(*words, code=1):
        assert main(["run", "--url", server.url, "--dry-run", *words]) == code
        printed = capsys.readouterr()
        assert printed.out == ""
        return printed.err

    return error


@pytest.fixture
def launch(server, tmp_path):
    """Starts `run` as a process. The only agents on its PATH are scripts with the given text."""

    def launch(*words, script=REPORTS_ITSELF, interpreter=sys.executable, environment=None):
        for name in AGENTS:
            (tmp_path / name).write_text(f"#!{interpreter}\n{script}")
            (tmp_path / name).chmod(0o700)
        own = {"PATH": str(tmp_path), "HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
        command = [sys.executable, "-m", "strata_tiers", "run", "--url", server.url, *words]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, env=own | (environment or {}), stdin=pipe, stdout=pipe, text=True)

    return launch


def report_of(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return json.loads(output)


def codex_config(command):
    """The settings in a command of the form `codex -c KEY=VALUE -c KEY=VALUE ...`."""
    assert set(command[1::2]) == {"-c"}
    return tomllib.loads("\n".join(command[2::2]))


def opencode_config(printed):
    return json.loads(printed["set"]["OPENCODE_CONFIG_CONTENT"])


# The agent's process.


@posix_only
@pytest.mark.parametrize("name", AGENTS)
def test_the_agent_takes_over_the_process_with_the_printed_settings(launch, settings, name, tmp_path):
    arguments = ["--model", "theirs", "--help", "--json", "--", "", "two words", "$HOME", "--dry-run"]
    process = launch(name, *arguments, environment={"EDITOR": "ed"})
    report = report_of(process)
    printed = settings(name)
    assert report["pid"] == process.pid
    assert report["arguments"] == [*printed["command"][1:], *arguments]
    assert report["environment"].items() >= (printed["set"] | {"EDITOR": "ed"}).items()
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(AGENTS)


def test_a_separator_after_the_name_is_dropped(settings):
    assert settings("claude", "--", "-p", "--", "hello")["command"] == ["claude", "-p", "--", "hello"]


@posix_only
def test_the_agent_has_the_input_and_gives_the_exit_status(launch):
    process = launch("codex", script="import sys; sys.exit(int(input()))")
    process.communicate("37\n")
    assert process.returncode == 37


@posix_only
@pytest.mark.parametrize("name", ["SIGTERM", "SIGPIPE"])
def test_a_signal_reaches_the_agent(launch, name):
    process = launch("claude", script="echo started; read line", interpreter="/bin/sh")
    assert process.stdout.readline() == "started\n"
    process.send_signal(signal.Signals[name])
    process.communicate()
    assert process.returncode == -signal.Signals[name]


@posix_only
def test_where_a_process_cannot_be_replaced_the_agent_is_a_child(server, tmp_path, monkeypatch):
    (tmp_path / "claude").write_text('#!/bin/sh\n[ "$ANTHROPIC_MODEL" = "$1" ] && exit 37')
    (tmp_path / "claude").chmod(0o700)
    as_on_windows = (
        "import shutil, sys; from strata_tiers.cli import main; program = shutil.which('claude'); "
        "shutil.which = lambda name: program; sys.platform = 'win32'; print(main(sys.argv[1:]))"
    )
    monkeypatch.setenv("PATH", str(tmp_path))
    command = [sys.executable, "-c", as_on_windows, "run", "--url", server.url, "claude", MODEL]
    assert subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout == "37\n"


@posix_only
def test_it_needs_none_of_the_packages_of_serve(launch, tmp_path):
    blocked = tmp_path / "blocked"
    blocked.mkdir()
    for package in ("aiohttp", "jinja2", "prometheus_client", "starlette", "uvicorn", "websockets"):
        (blocked / f"{package}.py").write_text("raise ModuleNotFoundError")
    report = report_of(launch("claude", environment={"PYTHONPATH": f"{blocked}:{ROOT}"}))
    assert report["environment"]["ANTHROPIC_MODEL"] == MODEL


def test_a_missing_agent_is_named_with_its_package(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["run", "--url", server.url, "codex"]) == 1
    assert re.search("codex is not on your PATH.*npm install -g @openai/codex", capsys.readouterr().err)


# The key.


@posix_only
@pytest.mark.parametrize("name", AGENTS)
def test_the_key_is_in_the_agents_environment_and_not_in_its_arguments(launch, server, name):
    server.key = KEY
    report = report_of(launch("--api-key", KEY, name))
    assert KEY in str(report["environment"])
    assert KEY not in str(report["arguments"])


@pytest.mark.parametrize("name", AGENTS)
def test_the_key_is_not_printed(settings, server, monkeypatch, name):
    server.key = KEY
    monkeypatch.setenv("LLAMA_API_KEY", f"{KEY},another")
    printed = str(settings(name))
    assert "YOUR_KEY" in printed
    assert KEY not in printed


def test_a_missing_key_and_a_wrong_one_are_told_apart(error, server, monkeypatch):
    server.key = KEY
    assert "needs an API key: set LLAMA_API_KEY" in error("claude")
    monkeypatch.setenv("LLAMA_API_KEY", KEY)
    assert "refuses the API key" in error("--api-key", "wrong", "claude")


def test_the_key_follows_no_redirect_and_uses_no_proxy(error, server, monkeypatch):
    with MockServer() as elsewhere:
        monkeypatch.setenv("http_proxy", elsewhere.url)
        server.pages["/props"] = Page({}, 307, location=f"{elsewhere.url}/props")
        assert "answers /props with status 307" in error("--api-key", KEY, "claude")
        assert elsewhere.requests == []


# The user's own settings.


@posix_only
def test_claude_code_loses_the_users_credentials_and_clouds(launch, server):
    theirs = [
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_AUTH_TOKEN",
        "ANTHROPIC_BASE_URL",
        "ANTHROPIC_CUSTOM_HEADERS",
        "ANTHROPIC_SMALL_FAST_MODEL",
        "ANTHROPIC_DEFAULT_HAIKU_MODEL",
        "ANTHROPIC_UNIX_SOCKET",
        "CLAUDE_CODE_OAUTH_TOKEN",
        "CLAUDE_CODE_API_KEY_FILE_DESCRIPTOR",
        "CLAUDE_CODE_AUTO_MODE_MODEL",
        "CLAUDE_CODE_USE_BEDROCK",
        "CLAUDE_CODE_USE_VERTEX",
        "CLAUDE_CODE_USE_A_FUTURE_CLOUD",
    ]
    harmless = dict.fromkeys(["CLAUDE_CODE_USE_POWERSHELL_TOOL", "CLAUDE_CODE_ATTRIBUTION_HEADER", "AWS_PROFILE"], "1")
    environment = report_of(launch("claude", environment=dict.fromkeys(theirs, "theirs") | harmless))["environment"]
    assert [name for name, value in environment.items() if value == "theirs"] == []
    assert environment.items() >= (harmless | {"ANTHROPIC_BASE_URL": server.url}).items()


def test_an_inline_opencode_config_keeps_all_but_its_models(settings, monkeypatch):
    theirs = {
        "model": "cloud/large",
        "enabled_providers": ["cloud"],
        "permission": {"bash": "ask"},
        "agent": {"plan": {"model": "cloud/large", "temperature": 0}},
    }
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", json.dumps(theirs))
    config = opencode_config(settings("opencode"))
    assert config["permission"] == {"bash": "ask"}
    assert config["agent"]["plan"] == {"model": f"strata-tiers/{MODEL}", "temperature": 0}
    assert "cloud" not in str(config)


@pytest.mark.parametrize(("text", "problem"), [("{,}", "not plain JSON"), ("[]", "not a JSON object")])
def test_an_inline_opencode_config_that_cannot_be_read_is_refused(error, monkeypatch, text, problem):
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", text)
    assert f"OPENCODE_CONFIG_CONTENT, which is {problem}" in error("opencode")


@pytest.mark.parametrize(("theirs", "ours"), [("", "127.0.0.1"), ("a.test", "a.test,127.0.0.1"), ("*", "*")])
def test_the_server_is_excepted_from_the_users_proxy(settings, server, monkeypatch, theirs, ours):
    assert "NO_PROXY" not in settings("codex")["set"]
    monkeypatch.setenv("HTTP_PROXY", server.url)
    monkeypatch.setenv("NO_PROXY", theirs)
    variables = settings("codex")["set"]
    assert variables["NO_PROXY"] == variables["no_proxy"] == ours


# The model and its context.


def make_a_router(server, **states):
    server.pages["/props"] = Page({"role": "router", "default_generation_settings": {"n_ctx": 0}})
    models = [{"id": name, "aliases": [name.upper()], "status": {"value": state}} for name, state in states.items()]
    server.pages["/v1/models"] = Page({"data": models})
    for name, tokens in [("small", 50_000), ("large", 90_000), ("LARGE", 90_000)]:
        server.pages[f"/props?model={name}"] = Page({"default_generation_settings": {"n_ctx": tokens}})


def model_and_context(printed):
    return printed["set"]["ANTHROPIC_MODEL"], int(printed["set"]["CLAUDE_CODE_MAX_CONTEXT_TOKENS"])


def test_the_model_and_its_context_are_the_servers_unless_given(settings):
    assert model_and_context(settings("claude")) == (MODEL, CONTEXT_TOKENS)
    assert model_and_context(settings("--model", "mine", "--context", "70000", "claude")) == ("mine", 70_000)


def test_a_router_is_asked_about_its_loaded_model_or_the_named_one(settings, server):
    make_a_router(server, large="unloaded", small="loaded")
    assert model_and_context(settings("claude")) == ("small", 50_000)
    assert model_and_context(settings("--model", "large", "claude")) == ("large", 90_000)
    assert model_and_context(settings("--model", "LARGE", "claude")) == ("LARGE", 90_000)


def test_a_routers_models_are_listed_when_none_is_the_obvious_one(error, server):
    make_a_router(server, large="unloaded", small="unloaded")
    assert "give --model with one of large, small" in error("claude")
    assert "has no model 'huge'. It has large, small" in error("--model", "huge", "claude")


@pytest.mark.parametrize("name", ["7", "true", 'a "b" \\c', "org/naïve-🦙:Q4"])
def test_any_model_name_reaches_codex_as_it_is(settings, name):
    assert codex_config(settings("--model", name, "codex")["command"])["model"] == name


def test_a_small_context_gets_a_warning(server, capsys):
    for tokens, is_warned in [("8192", True), ("65536", False)]:
        assert main(["run", "--url", server.url, "--context", tokens, "--dry-run", "claude"]) == 0
        assert ("little room" in capsys.readouterr().err) == is_warned


@pytest.mark.parametrize(
    ("pages", "message"),
    [
        ({"/props": Page({"error": {"message": "Loading model"}}, 503)}, "is still loading its model (Loading model)"),
        ({"/props": Page(b"", 502)}, "is starting or has stopped"),
        ({"/props": Page({"error": {"message": "\x1b[2J"}}, 500)}, "answers /props with status 500"),
        ({"/props": Page(b"<html>"), "/v1/models": Page([], 404)}, "is not `strata-tiers serve`"),
        ({"/props": Page({"build_info": "Strata"})}, "give --context"),
        ({"/props": Page({"default_generation_settings": {"n_ctx": "many"}})}, "give --context"),
        ({"/v1/models": Page({}, 404)}, "names no model: give --model"),
        ({"/v1/models": Page({"data": [7, {"id": None}, {"id": "a\0"}]})}, "names no model: give --model"),
    ],
)
def test_an_answer_that_cannot_be_used_is_explained(error, server, pages, message):
    server.pages |= pages
    printed = error("claude")
    assert message in printed
    assert "\x1b" not in printed


def test_a_server_that_is_not_there_is_explained(error):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        assert f"nothing listens at {url}: start `strata-tiers serve`" in error("--url", url, "claude")


def test_a_server_that_speaks_no_tls_is_explained(error, server):
    assert "does not answer" in error("--url", server.url.replace("http", "https"), "claude")


# The options.


def test_a_pasted_address_is_understood(settings, server):
    for url in (f"{server.url}/v1/", server.url.removeprefix("http://")):
        assert settings("--url", url, "claude")["set"]["ANTHROPIC_BASE_URL"] == server.url


@pytest.mark.parametrize("url", ["", "ftp://{}", "http://me:secret@{}", "http://{}/a b", "http://{}?a", "http://{}x"])
def test_a_bad_address_is_refused(error, server, url):
    printed = error("--url", url.format(server.url.removeprefix("http://")), "claude", code=2)
    assert "is not an address" in printed
    assert "secret" not in printed


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--api-key", "a\nb", "claude"], "API key has a space, or a character"),
        (["--model", "", "claude"], "is not a model's name"),
        (["--context", "0", "claude"], "--context"),
        (["emacs"], "'claude', 'codex', 'opencode'"),
    ],
)
def test_wrong_usage_is_explained(error, words, message):
    assert message in error(*words, code=2)


def test_a_dry_run_prints_commands_for_a_shell(server, settings, monkeypatch, capsys):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "theirs")
    words = ["--model", "it's mine", "claude", "-p", "two words"]
    assert main(["run", "--url", server.url, "--dry-run", *words]) == 0
    unset, *exports, command = [shlex.split(line) for line in capsys.readouterr().out.splitlines()]
    assert unset == ["unset", "ANTHROPIC_API_KEY"]
    assert exports == [["export", f"{name}={value}"] for name, value in settings(*words)["set"].items()]
    assert command == ["claude", "-p", "two words"]


# docs/agents.md.


def documented(heading, language):
    """The first code block in this language under a heading of docs/agents.md."""
    section = (ROOT / "docs/agents.md").read_text("utf-8").partition(f"\n### {heading}\n")[2]
    return re.search(f"```{language}\n(.*?)```", section, re.DOTALL)[1]


def documented_variables(heading):
    words = shlex.split(documented(heading, "sh"), comments=True)
    return dict(word.split("=", 1) for word in words if "=" in word)


def test_the_page_has_the_settings_that_run_uses(settings, server):
    default_url = next(option.default for option in run_command.params if option.name == "url")

    def in_the_example(name):
        printed = settings("--model", "my-model", "--context", "131072", name)
        return json.loads(json.dumps(printed).replace(server.url, default_url))

    claude = in_the_example("claude")
    codex = in_the_example("codex")
    opencode = in_the_example("opencode")
    assert documented_variables("Claude Code") == claude["set"]
    assert documented_variables("Codex") == codex["set"]
    assert tomllib.loads(documented("Codex", "toml")) == codex_config(codex["command"])
    assert json.loads(documented("OpenCode", "json")) == opencode_config(opencode)
    del opencode["set"]["OPENCODE_CONFIG_CONTENT"]
    assert documented_variables("OpenCode") == opencode["set"]
