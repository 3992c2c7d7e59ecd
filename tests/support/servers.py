"""A real llama-server and a real `strata-tiers serve`, each a process on a loopback port."""

import json
import math
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil

from strata_tiers.serve.process import free_port

from .waiting import LONG_S, eventually

LLAMA_SERVER = os.environ.get("STRATA_TEST_LLAMA_SERVER") or shutil.which("llama-server")
# `make llama-4` builds this, outside the checkout so that every clone shares it.
_BUILT = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "strata_tiers")
LLAMA_SERVER_4 = os.environ.get("STRATA_TEST_LLAMA_SERVER_4") or shutil.which(_BUILT / "llama-4/bin/llama-server")
IK_SERVER = os.environ.get("STRATA_TEST_IK_SERVER")  # `make test-ik` sets it.
# ik_llama.cpp loses a thread with each answer to a slot action that it loses, which for tiny files is often.
IK_FLAGS = ["--jinja", "-t", "1", "-tb", "1", "-fa", "off", "--threads-http", "200"]
ENGINE_FLAGS = ["--offline", "--no-ui", "--fit", "off", "-t", "1", "-tb", "1"]
# With these, logprobs hardly depend on how a prompt was cut into batches.
EXACT_FLAGS = ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]
TOP_LOGPROBS = 8
_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def text(length, seed=0):
    rng = random.Random(seed)
    return "".join(" " if index % 7 == 5 else chr(rng.randint(97, 122)) for index in range(length - 1)) + "."


class Server:
    def __init__(self, command, port, folder, key="", environment=None):
        self.command, self.port, self.key = [*map(str, command)], port, key
        self.url, self.folder = f"http://127.0.0.1:{port}", Path(tempfile.mkdtemp(dir=folder))
        private = {"XDG_CACHE_HOME": str(folder), "LLAMA_CACHE": str(folder / "downloads"), "MKL_NUM_THREADS": "1"}
        quiet = {"OMP_NUM_THREADS": "1", "GGML_NO_BACKTRACE": "1"}  # An engine that aborts would start a debugger.
        self.environment = os.environ | private | quiet | (environment or {})
        self.process, self.popen_options = None, {}

    def start(self, patience_s=LONG_S):
        with open(self.folder / "out", "wb") as out, open(self.folder / "err", "wb") as err:
            self.process = subprocess.Popen(
                self.command, stdout=out, stderr=err, env=self.environment, **self.popen_options
            )
        eventually(lambda: self.process.poll() is not None or self.is_ready(), patience_s)
        assert self.process.poll() is None, self.output() + self.output("err")[-3000:]
        return self

    def is_ready(self):
        with suppress(OSError):
            return self.request("/health").status == 200

    def output(self, stream="out"):
        return (self.folder / stream).read_text("utf-8", "replace")

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def request(self, path, body=None, headers=None, method=None):
        content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        own = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        try:
            return _http.open(
                urllib.request.Request(self.url + path, content, own | (headers or {}), method=method),
                timeout=300,
            )
        except urllib.error.HTTPError as error:
            return error

    def call(self, path, body=None, **more):
        response = self.request(path, body, **more)
        content = response.read()
        assert response.status == 200, content
        return json.loads(content)

    def tokens_read(self):
        """By the engine's own count, which needs --metrics. A reply counts as reused what `serve` had it read ahead."""
        metrics = self.request("/metrics").read().decode()
        return int(float(re.search(r"^llamacpp:prompt_tokens_total (\S+)", metrics, re.MULTILINE)[1]))

    def chat(self, messages, headers=None, **more):
        body = {
            "messages": messages,
            "temperature": 0,
            "max_tokens": 12,
            "logprobs": True,
            "top_logprobs": TOP_LOGPROBS,
        }
        return Answer(self.call("/v1/chat/completions", body | more, headers=headers))


def likeliest_tokens(positions):
    """For each token of a reply, the logprobs of the likeliest ones by their ids, the likeliest first."""
    return [{each["id"]: each["logprob"] for each in position["top_logprobs"]} for position in positions]


def logprob_gap(ours, theirs):
    """The largest difference between two greedy replies' logprobs, up to the first token at which they part.

    Rounding can tip a near tie. A token that only one reply lists was no likelier in the other than its last.
    """
    assert ours and theirs
    gap = 0.0
    for one, other in zip(ours, theirs, strict=False):
        for listed, rival in [(one, other), (other, one)]:
            gap = max(gap, *(logprob - rival.get(token, min(rival.values())) for token, logprob in listed.items()))
        if max(one, key=one.get) != max(other, key=other.get):
            return gap
    return gap if len(ours) == len(theirs) else math.inf


class Answer:
    def __init__(self, body):
        choice, timings = body["choices"][0], body["timings"]
        self.text, self.read = choice["message"]["content"], timings["prompt_n"]
        self.reused = timings["cache_n"] if "cache_n" in timings else body["usage"]["prompt_tokens"] - self.read
        self.logprobs = likeliest_tokens((choice.get("logprobs") or {}).get("content", ()))
        self.message, self.prompt = {"role": "assistant", "content": self.text}, self.reused + self.read
        self.thinking = choice["message"].get("reasoning_content", "")


def command_of(program):
    return [program, *(IK_FLAGS if program == IK_SERVER else ENGINE_FLAGS)]


def engine(arguments, folder, program=None, **more):
    """On its own, with a folder for its slots."""
    port, slots = free_port(), tempfile.mkdtemp(dir=folder)
    ours = ["--host", "127.0.0.1", "--port", port, "--slot-save-path", f"{slots}/"]
    server = Server([*command_of(program or LLAMA_SERVER), *ours, *arguments], port, folder, **more)
    server.slots = Path(slots)
    return server


class Proxy(Server):
    def __init__(self, options, folder, **more):
        port = free_port()
        super().__init__(
            [sys.executable, "-m", "strata_tiers", "serve", "--port", port, *options], port, folder, **more
        )

    def is_ready(self):
        return " ready\n" in self.output()

    def children(self, name="llama-server"):
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                if name in " ".join(child.cmdline()):
                    found.append(child)
        return found

    def metrics(self):
        lines = self.request("/strata/metrics").read().decode().splitlines()
        return {
            name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines if line.startswith("strata"))
        }

    def saved(self):
        """Wait until everything is on disk, and in the bucket if there is one."""
        gauges = ("strata_unsaved_slots", "strata_unsaved_bytes", "strata_unsent_parks")
        eventually(lambda: not any(map(self.metrics().get, gauges)))
        return self

    def prepared(self):
        """Wait until it has read ahead."""
        eventually(lambda: not self.metrics()["strata_reading_ahead"])
        return self

    def lines(self, count):
        """Those of its first requests."""

        def found():
            return re.findall(r"^\S+ ((?:chat|completion|messages|responses|').*)", self.output(), re.MULTILINE)

        eventually(lambda: len(found()) >= count)
        return found()

    def last_reused(self, requests=1):
        """By our own line for the last of that many requests. A reply also counts what we had the engine read."""
        return int(re.search(r"= ([\d,]+) reused", self.lines(requests)[-1])[1].replace(",", ""))

    def restart(self):
        """The hard way."""
        children = self.children("")
        self.kill()
        eventually(lambda: not any(map(is_running, children)))
        return self.start()


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def strata_command(config):
    return [sys.executable, "-m", "tests.support.strata_standin", "--engine", "strata", "--config", config]


def crash_engine_proper(server):
    """Kills the child of the Strata stand-in that `server` is, or has started."""
    children = psutil.Process(server.process.pid).children(recursive=True)
    (child,) = [child for child in children if "The engine proper" in " ".join(child.cmdline())]
    child.kill()
    eventually(lambda: not server.call("/health")["loaded"])


class StrataStandIn(Server):
    """On its own, with a folder for its slots. `config` has Strata's own keys, and `stand_in` the stand-in's."""

    def __init__(self, folder, key="", config=None, **stand_in):
        port, self.slots = free_port(), Path(tempfile.mkdtemp(dir=folder))
        self.config_path = self.slots.with_suffix(".json")
        self.config = {"args": [], "api_key": key, "slot_save_path": str(self.slots), "stand_in": stand_in}
        self.config |= config or {}
        super().__init__([*strata_command(self.config_path), "--port", port], port, folder, key)

    def start(self):
        self.config_path.write_text(json.dumps(self.config))
        return super().start()

    def restarted(self, **stand_in):
        self.kill()
        self.config["stand_in"] |= stand_in
        return self.start()

    def tokens_read(self):
        return self.call("/metrics")["read_tokens"]
