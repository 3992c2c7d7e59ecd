"""A coding agent's working day: on the bare engine, behind `serve`, and behind `serve --steady-prompts`.

It counts tokens and saves, and takes no times. It needs llama-server on PATH, and also runs that of `make llama-4`.
"""

from __future__ import annotations

import argparse
import itertools
import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from os.path import commonprefix
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from tests.support import servers
from tests.support.agent_model import LENIENT_TEMPLATE, STRICT_TEMPLATE, agent_model
from tests.support.agent_sessions import CLIENTS, Reply, Session, filler

from .common import Bench

LONG_LOOP_STEPS = 18
TOOL_S = 2.5  # In the long loop. That is longer than the idle time after which an answer to the person is saved.
_SLOT_TOKENS = 20_480
_RESULT_BYTES = (400, 6000, 1500, 200, 3000, 9000, 800, 2000)
_STAMP, _DATE = re.compile(r"x-anthropic-billing-header:( \S+;)+"), re.compile(r"(?<=  Today's date: ).{15}")


@dataclass(frozen=True)
class Case:
    version: int
    program: str
    kind: str
    client: str
    slots: int

    def __str__(self) -> str:
        return f"{self.client}, {self.kind}, version {self.version}"


@dataclass(frozen=True)
class Seen:
    """A request as the engine had it."""

    prompt: str
    generated: str


@dataclass
class Tally:
    waited_tokens: int = 0  # What the engine read while a client waited, or while a tool ran.
    idle_tokens: int = 0  # What it read while the person typed.
    morning_tokens: int = 0  # What it read for the first request of the second day.
    morning_index: int = 0
    loop_saves: int = 0
    replies: list[Reply] = field(default_factory=list)
    seen: list[Seen] = field(default_factory=list)  # Only on the bare engine.


class Day:
    def __init__(self, client: type[Session], server: servers.Server) -> None:
        self.client, self.server, self.tally = client, server, Tally()
        self.proxy = server if isinstance(server, servers.Proxy) else None
        self.counted_tokens, self.results = server.tokens_read(), itertools.count()

    def run(self) -> Tally:
        first = self.begin("Why does the build fail on a clean machine?")
        self.loop(first, 1, tool_s=TOOL_S)
        saves_before = self.saves()
        self.loop(first, LONG_LOOP_STEPS, tool_s=TOOL_S)
        self.tally.loop_saves = self.saves() - saves_before
        self.answer(first)
        self.work(first.ask("Find every caller of that function, and tell me which can be removed."), 3, delegates=True)
        self.work(first.ask("Remove the first two."), 2)
        self.work(first.edit_last_question("Remove only the second, and keep its test."), 2)
        self.restart(is_killed=False)
        second = self.begin("Write the release notes from the last ten commits.")
        self.work(second, 4, delegates=True)
        self.loop(first.ask("Now run the tests."), 2)
        self.work(first.add_note("A task in the background has finished."), 1)
        self.restart(is_killed=True)
        self.tally.morning_index, before = len(self.tally.replies), self.tally.waited_tokens
        self.loop(first.ask_next_day("Good morning. Which tests still fail?"), 1)
        self.tally.morning_tokens = self.tally.waited_tokens - before
        self.work(first, 2)
        self.work(second.ask_next_day("Add yesterday's change to the notes."), 2)
        return self.tally

    def begin(self, question: str) -> Session:
        session = self.client(question)
        if request := session.title_request():
            self.server.call(request.path, request.body, headers=request.headers)
            self.note_request(Reply("", "", calls_tool=False))
        return session

    def work(self, session: Session, steps: int, *, delegates: bool = False) -> None:
        self.loop(session, steps, delegates=delegates)
        self.answer(session)

    def loop(self, session: Session, steps: int, *, tool_s: float = 0.0, delegates: bool = False) -> None:
        for step in range(steps):
            self.send(session, ends_loop=False)
            if delegates and step == 1:
                subagent = self.client(filler(1200, session.history[0].text), parent=session)
                self.loop(subagent, 3)
                self.send(subagent, ends_loop=True)
            time.sleep(tool_s if self.proxy else 0)
            number = next(self.results)
            session.add_result(filler(_RESULT_BYTES[number % len(_RESULT_BYTES)], number))

    def answer(self, session: Session) -> None:
        """The model ends its loop, and the person takes as long to type as `serve` takes to prepare."""
        self.send(session, ends_loop=True)
        if self.proxy:
            self.proxy.prepared().saved()  # These wait until it has read ahead, and saved.
        self.tally.idle_tokens += self.newly_read()

    def send(self, session: Session, *, ends_loop: bool) -> None:
        session.send(self.server, ends_loop=ends_loop)
        self.note_request(session.history[-1])

    def note_request(self, reply: Reply) -> None:
        self.tally.waited_tokens += self.newly_read()
        self.tally.replies.append(reply)
        if not self.proxy:
            slot = max(self.server.call("/slots"), key=lambda slot: slot.get("id_task", -1))
            self.tally.seen.append(Seen(slot["prompt"], slot["generated"]))

    def newly_read(self) -> int:
        before, self.counted_tokens = self.counted_tokens, self.server.tokens_read()
        return self.counted_tokens - before

    def saves(self) -> int:
        return int(self.proxy.metrics()["strata_slot_saves_total"]) if self.proxy else 0

    def restart(self, *, is_killed: bool) -> None:
        if self.proxy and is_killed:
            self.proxy.restart()  # With kill -9.
        else:
            self.server.stop()
            self.server.start()
        self.counted_tokens = self.server.tokens_read()


def run_day(case: Case, folder: Path, *options: str, template: str = LENIENT_TEMPLATE, is_bare: bool = False) -> Tally:
    """`options` are those of `serve`. The bare engine has its defaults, and so its own prompt cache in RAM."""
    folder = Path(mkdtemp(dir=folder))
    model = agent_model(folder / "model.gguf", case.kind, template)
    flags = ["-m", model, "-c", _SLOT_TOKENS * case.slots, "-np", case.slots, *servers.EXACT_FLAGS, "--metrics"]
    if is_bare:
        server = servers.engine(flags, folder, case.program, environment={"LLAMA_SERVER_SLOTS_DEBUG": "1"})
    else:
        (folder / "config.json").write_text(json.dumps({"block": "64KiB", "ram": "128MiB", "disk": "512MiB"}))
        own = ["--config", folder / "config.json", "--cache-dir", folder / "kv", *options]
        server = servers.Proxy([*own, "--", case.program, *servers.ENGINE_FLAGS, *flags], folder)
    try:
        return Day(CLIENTS[case.client], server.start()).run()
    except Exception:
        print(f"{case} failed:", server.output()[-3000:], server.output("err")[-3000:], sep="\n", file=sys.stderr)
        raise
    finally:
        server.stop()


def each_token_once(tokenizer: servers.Server, day: list[Seen]) -> int:
    """What a perfect prefix cache would read: of each prompt, what no earlier prompt and reply began with."""
    earlier: list[list[int]] = []
    total = 0
    for seen in day:
        prompt, generated = (tokens_of(tokenizer, each) for each in (seen.prompt, seen.generated))
        total += len(prompt) - max((len(commonprefix([prompt, each])) for each in earlier), default=0)
        earlier.append(prompt + generated[:-1])  # The engine does not read the last token that it generates.
    return total


def tokens_of(tokenizer: servers.Server, text: str) -> list[int]:
    return tokenizer.call("/tokenize", {"content": text, "parse_special": True})["tokens"]


def held_still(seen: Seen) -> Seen:
    """As if the client had no stamp, and never changed the date in its system prompt."""
    return Seen(_DATE.sub("Mon Mar 09 2026", _STAMP.sub("", seen.prompt)), seen.generated)


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    target: str
    detail: str = ""


def compare(case: Case, folder: Path) -> list[Figure]:
    bare = run_day(case, folder, is_bare=True)
    plain = run_day(case, folder)
    steady = run_day(case, folder, "--steady-prompts", template=STRICT_TEMPLATE)
    model = agent_model(Path(mkdtemp(dir=folder)) / "model.gguf", case.kind)
    tokenizer = servers.engine(["-m", model, "-c", 512], folder, case.program).start()
    try:
        once = each_token_once(tokenizer, bare.seen)
        once_if_steady = each_token_once(tokenizer, [held_still(seen) for seen in bare.seen])
        morning_prompt = len(tokens_of(tokenizer, bare.seen[bare.morning_index].prompt))
    finally:
        tokenizer.stop()

    figures = [Figure("bare: read / each token once", bare.waited_tokens / once, "", f"{bare.waited_tokens:,}")]
    for name, tally, least in (("serve", plain, once), ("steady", steady, once_if_steady)):
        waited, total = tally.waited_tokens, tally.waited_tokens + tally.idle_tokens
        figures += [
            Figure(
                f"{name}: read while waiting / each token once", waited / least, "<= 1.03", f"{waited:,} / {least:,}"
            ),
            Figure(f"{name}: all read / each token once", total / least, "", f"{total:,}"),
            Figure(f"{name}: all read / bare", total / bare.waited_tokens, "<= 1"),
            Figure(f"{name}: saves in {LONG_LOOP_STEPS} tool steps", tally.loop_saves, "<= 5"),
        ]
    different = sum(ours != theirs for ours, theirs in zip(plain.replies, bare.replies, strict=True))
    detail = f"of {len(bare.replies)}, among which {len(set(bare.replies))} are distinct"
    return [
        *figures,
        Figure("steady: reused the next morning", 1 - steady.morning_tokens / morning_prompt, ">= 0.95"),
        Figure("serve: answers unlike the bare engine's", different, "0", detail),
    ]


def agents(bench: Bench, scratch: Path) -> None:
    options: Any = bench.options
    programs = {2: servers.LLAMA_SERVER, 4: servers.LLAMA_SERVER_4}
    cases = [
        Case(version, program, kind, client, options.slots)
        for version, program in programs.items() if program
        for kind in ("dense", "hybrid") for client in CLIENTS
    ]  # fmt: skip
    cases = [case for case in cases if re.search(options.case, str(case))]
    if not cases:
        raise SystemExit("There is no such case, or no llama-server on PATH.")
    with ThreadPoolExecutor(options.jobs) as pool:
        for case, figures in zip(cases, pool.map(lambda case: compare(case, scratch), cases), strict=True):
            for figure in figures:
                bench.report(f"{case}: {figure.name}", figure.value, figure.target, figure.detail)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--case", default="", help='run only the cases that this matches, as in "Codex, hybrid"')
    parser.add_argument("--slots", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=4, help="cases at a time: they mostly wait for tools")


if __name__ == "__main__":
    Bench(__doc__, add_options).run(agents)
