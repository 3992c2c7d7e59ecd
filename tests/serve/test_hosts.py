"""`serve` under llama-swap and systemd, in front of a server that it does not know, and `doctor` on an engine."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from strata_tiers.cli import main
from strata_tiers.engines.llama.probing import TEXT

from ..support import servers
from ..support.servers import Proxy, is_running
from ..support.waiting import eventually
from .chats import opening, user
from .conftest import engine_arguments

GUIDE = (Path(__file__).parents[2] / "docs" / "hosts.md").read_text("utf-8")


def example(language):
    return re.search(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)[1]


# llama-swap in front. It runs a model's `cmd` in a process group of its own, polls /health, and signals that group.


class Swapped(Proxy):
    """The guide's own `cmd`, with this test's program, model and directory in it."""

    def __init__(self, engine_command, directory, folder):
        super().__init__([], folder)
        ours = re.search(r"cmd: strata-tiers (.*) -- llama-server", example("yaml"))[1]
        ours = ours.replace("/srv/kv", str(directory)).replace("${PORT}", str(self.port)).split()
        own = [*ours, "--ram", "32MiB", "--disk", "256MiB", "--idle", "3600"]
        self.command = ["setsid", sys.executable, "-m", "strata_tiers", *own, "--", *map(str, engine_command)]

    def is_ready(self):
        return servers.Server.is_ready(self)

    def signal_group(self, number):
        os.killpg(self.process.pid, number)


@pytest.fixture
def swapped(program, models, directory, started, tmp_path):
    def swapped(seed=0, flags=""):
        command = [*servers.command_of(program), *engine_arguments(models("dense", seed), flags)]
        started.append(Swapped(command, directory, tmp_path))
        return started[-1].start()

    return swapped


def test_models_that_run_side_by_side_and_are_swapped_share_one_directory(swapped):
    proxies = [swapped(seed) for seed in (0, 1)]
    firsts = [proxy.chat(opening()) for proxy in proxies]
    for proxy in proxies:
        proxy.signal_group(signal.SIGTERM)
    assert [proxy.process.wait(60) for proxy in proxies] == [0, 0] and firsts[0].text != firsts[1].text
    for proxy, first in zip(proxies, firsts, strict=True):
        again = proxy.start().chat(opening())
        assert (again.read, again.text) == (1, first.text)


def test_a_kill_during_an_unload_has_saved_the_most_valuable_slot_and_ends_the_engine(swapped, run, directory):
    proxy, lengths = swapped(flags="-np 3 -c 16384"), [300, 4000, 600]
    for seed, length in enumerate(lengths):
        proxy.chat([user(length, seed)])
    (engine,) = proxy.children()
    scratch = Path(engine.cmdline()[engine.cmdline().index("--slot-save-path") + 1])
    # The next file's name is known. The engine's second save will hang on this pipe, as a slow one would seem to.
    numbers = proxy.metrics()["strata_slot_saves_total"] + proxy.metrics()["strata_slot_restores_total"]
    os.mkfifo(scratch / f"{scratch.name}-{int(numbers) + 1}")
    proxy.signal_group(signal.SIGTERM)
    eventually(lambda: run("ls", directory)["conversations"])
    proxy.signal_group(signal.SIGKILL)
    eventually(lambda: not is_running(engine) and not scratch.exists())
    (saved,) = run("ls", directory)["conversations"]
    assert saved["tokens"] > 4000


# A server that we do not know.


@pytest.fixture
def other_server():
    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            content = self.rfile.read(int(self.headers.get("content-length", 0)))
            if self.command == "POST":
                server.posts.append((self.path, content))
            status, body = server.routes.get(self.path, (200, "{}") if self.command == "POST" else (404, "none"))
            self.send_response(status)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body.encode())

        do_GET = do_POST = respond

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.routes, server.url = [], {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("routes", "reason"),
    [
        ({}, "pass untouched"),
        ({"/props": (200, "<html>")}, "pass untouched"),
        ({"/props": (200, '{"name": "other"}')}, "pass untouched"),
        ({"/props": (400, "missing model"), "/running": (200, '{"running": []}')}, "cmd: strata-tiers serve"),
    ],
    ids=["no props", "a page", "other props", "llama-swap"],
)
def test_an_unknown_server_gets_its_requests_untouched_and_the_start_says_why(
    other_server, proxy, tmp_path, routes, reason
):
    other_server.routes = routes
    served = proxy(["--upstream", other_server.url, "--slot-dir", tempfile.mkdtemp(dir=tmp_path)])
    assert served.output().count(reason) == 1
    body = json.dumps({"messages": opening(), "model": "m"}, indent=3).encode()
    paths = ["/v1/chat/completions", "/upstream/m/slots/0?action=erase", "/api/generate"]
    assert [served.request(path, body).status for path in paths] == [200, 200, 200]
    assert other_server.posts == [(path, body) for path in paths]


# systemd.


def test_systemd_accepts_the_guides_unit(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze")
    installed = str(Path(sys.executable).with_name("strata-tiers"))
    (unit := tmp_path / "strata-tiers.service").write_text(
        example("ini").replace("/opt/strata/bin/strata-tiers", installed)
    )
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True, check=False)
    assert (result.returncode, [line for line in result.stderr.splitlines() if unit.name in line]) == (0, [])


# `doctor` on an engine.


def doctor(server, capsys, slots=None):
    code = main(["doctor", "--upstream", server.url, "--slot-dir", str(slots or server.slots), "--json"])
    output = capsys.readouterr()
    assert TEXT[:20] not in output.out + output.err and (slots or not list(server.slots.iterdir()))
    steps = {each["step"]: each for each in json.loads(output.out)["engine"]}
    assert code == any(not each["works"] for each in steps.values())
    return code, {name: each["detail"] for name, each in steps.items()}


def test_doctor_tries_strata(strata, capsys, monkeypatch):
    engine = strata("secret", {"lazy_load": True})
    assert "STRATA_API_KEY" in doctor(engine, capsys)[1]["engine"]
    monkeypatch.setenv("STRATA_API_KEY", "secret")
    code, steps = doctor(engine, capsys)
    assert (code, list(steps)) == (0, ["engine", "save", "rebuild", "restore", "next turn", "next save"])
    assert "kept as rows, of 92 bytes a token" in steps["rebuild"] and "Strata 1.0" in steps["engine"]


def test_doctor_says_what_is_wrong_with_strata(strata, capsys, tmp_path):
    code, steps = doctor(strata(file_version=2), capsys)
    assert code == 0 and "its version is 2" in steps["rebuild"]
    code, steps = doctor(strata(), capsys, slots=tmp_path)
    assert code == 1 and "give its own folder" in steps["save"]


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_doctor_tries_llama_server(each_version, engine, capsys, kind):
    code, steps = doctor(engine(kind), capsys)
    assert code == 0 and "kept as rows" in steps["rebuild"] and "were reused" in steps["next turn"]


def test_doctor_tries_ik(ik, engine, capsys):
    code, steps = doctor(engine(), capsys)
    assert code == 0 and "ik_llama.cpp" in steps["engine"]
