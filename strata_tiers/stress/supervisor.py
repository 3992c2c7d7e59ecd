"""Runs the stress workers, kills and restarts them, and keeps the books on what they promised."""

from __future__ import annotations

import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..blocks import invariants
from ..blocks.manager import BlockManager
from ..tiers.directory import bytes_used
from ..transfer.machine import Machine
from ..upkeep.directory import DirectoryPlace, DirectorySnapshot
from ..upkeep.erasing import Erasing
from .devices import STAND_IN, cuda_devices
from .plan import Plan

Promises = dict[int, list[tuple[int, int]]]  # By conversation: the length and branch point of each acknowledged park.
_POLL_S = 0.05
_GRACE_S = 600.0  # A worker that takes this much longer than it should is taken to hang.
_ERROR_CHARACTERS = 1500


class Worker:
    """One worker process, and a thread that listens to its reports."""

    def __init__(
        self, run: Run, inherited: Promises, *, roomy: bool, churn: bool = False, longest: bool = False
    ) -> None:
        """Start the process.

        With a `roomy` quota nothing is evicted, so the worker first checks that the `inherited` parks are there.
        With `longest`, it parks the longest conversation. With `churn`, it goes on conversing until it is ended.
        """
        self._run = run
        self.promises = dict(inherited)
        self.is_busy = threading.Event()  # Set once it has done enough for a kill to be of interest.
        self._evictions = 0
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115 - `end` closes it.
        self.process = subprocess.Popen(
            [sys.executable, "-m", "strata_tiers.stress.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
        )
        run.running.add(self.process)
        orders = {
            "plan": asdict(run.plan),
            "roomy": roomy,
            "churn": churn,
            "longest": longest,
            "seed": run.rng.getrandbits(62),
            "inherited": list(inherited.items()) if roomy else [],
        }
        assert self.process.stdin
        print(json.dumps(orders), file=self.process.stdin, flush=True)
        self._listener = threading.Thread(target=self._listen)
        self._listener.start()

    def _listen(self) -> None:
        assert self.process.stdout
        for line in self.process.stdout:
            if line.endswith("\n"):  # A kill can cut the last one short.
                self._note(**json.loads(line))

    def _note(self, event: str, seed: int = 0, **details: Any) -> None:
        if event in ("acknowledged", "branched"):
            self.is_busy.set()
        if event in ("began", "dropping"):
            self.promises[seed] = []
        elif event == "dropped":
            del self.promises[seed]
        elif event == "acknowledged":
            self.promises[seed].append((details["length"], details["branch_at"]))
        with self._run.lock:
            self._run.counts[event] += 1
            self._run.counts["checked_bytes"] += details.get("checked_bytes", 0)
            if event == "evictions":
                self._run.counts["evicted_blocks"] += max(0, details["blocks"] - self._evictions)
                self._evictions = max(self._evictions, details["blocks"])
            if event in ("timed", "recovered"):
                self._run.speeds.setdefault(event, details["bytes"] / details["seconds"])

    def end(self, *, kill: bool) -> Promises:
        """Kill it, or ask it to stop. Returns what it has promised, for the next worker to check."""
        killed = kill and self.process.poll() is None
        try:
            if not killed and self.process.stdin:
                self.process.stdin.close()
            self.process.wait(0 if killed else _GRACE_S)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._run.running.remove(self.process)
        self._listener.join()
        with self.process:  # Closes its pipes.
            pass
        with self._errors:
            self._errors.seek(0)
            errors = self._errors.read()
        if (self.process.returncode and not killed) or "Traceback" in errors:
            last_errors = errors[-_ERROR_CHARACTERS:].strip()
            self._run.failures.append(f"a worker ended with {self.process.returncode}: {last_errors}")
        return self.promises


class Run:
    """A whole stress run. `all` carries it out, and leaves the results in `counts`, `speeds` and `failures`."""

    def __init__(self, plan: Plan, seed: int, progress: Callable[[float], object]) -> None:
        self.plan = plan
        self.rng = random.Random(seed)
        self._progress = progress
        self._path = Path(plan.directory)
        self.lock = threading.Lock()
        self.counts: Counter[str] = Counter()
        self.speeds: dict[str, float] = {}
        self.failures: list[str] = []
        self.running: set[subprocess.Popen[str]] = set()

    def all(self, seconds: float) -> None:
        steps: list[Callable[[], object]] = [
            self._ordering,
            self._longest_across_a_restart,
            lambda: self._churn(seconds / 2, roomy=True),
            self._audit,
            lambda: self._churn(seconds / 2, roomy=False),
            self._audit,
            self._give_back,
        ]
        try:
            for step in steps:
                if not self.failures:
                    step()
        except (AssertionError, OSError) as error:
            self.failures.append(repr(error))
        finally:
            for process in self.running:  # They would go on writing to a directory that is about to be removed.
                process.kill()
                process.wait()

    def _ordering(self) -> None:
        if self.plan.cuda:
            from . import ordering

            delay = (lambda: None) if STAND_IN in cuda_devices() else ordering.spinning_kernel()
            for scenario in ordering.SCENARIOS:
                try:
                    scenario(delay)
                    self.counts["ordering"] += 1
                except AssertionError as error:
                    self.failures.append(f"{scenario.__name__}: {error}")

    def _longest_across_a_restart(self) -> None:
        """Alone on the machine, so these two give the report its throughput."""
        promises = Worker(self, {}, roomy=True, longest=True).end(kill=False)
        Worker(self, promises, roomy=True).end(kill=False)

    def _churn(self, seconds: float, *, roomy: bool) -> None:
        """Goes on past its time until everything has happened, so that a slow machine cannot pass by doing little."""
        until = time.time() + seconds
        quota = int(self.plan.config(roomy=roomy).disk)
        before = self.counts.copy()
        needed = ("restored", "streamed", "branched", "cancelled", "killed", "recovered" if roomy else "evicted_blocks")
        life_s = min(seconds / 3, 1 + self.plan.row_bytes / 1e8)
        workers = [Worker(self, {}, roomy=roomy, churn=True) for _ in range(self.plan.processes)]
        lives = [self.rng.uniform(0, 2 * life_s) for _ in workers]  # The busy seconds until each is killed.
        finished = False
        while not finished and not self.failures:
            time.sleep(_POLL_S)
            self._progress(_POLL_S if time.time() < until else 0.0)
            used = bytes_used(self._path)
            if used > quota:
                self.failures.append(f"the directory took {used} bytes of a quota of {quota}")
            for index, worker in enumerate(workers):
                if worker.is_busy.is_set():
                    lives[index] -= _POLL_S
                if lives[index] < 0 or worker.process.poll() is not None:
                    self.counts["killed"] += 1
                    workers[index] = Worker(self, worker.end(kill=True), roomy=roomy, churn=True)
                    lives[index] = self.rng.uniform(0, 2 * life_s)
            lacking = [event for event in needed if self.counts[event] == before[event]]
            finished = time.time() > until and not lacking
            if time.time() > until + _GRACE_S:
                self.failures.append(f"the workers hang or are too slow: nothing was {', '.join(lacking)}")
        left: Promises = {}
        for worker in workers:
            left |= worker.end(kill=not finished)
        if roomy and not self.failures:
            Worker(self, left, roomy=True).end(kill=False)

    def _audit(self) -> None:
        """Open with the tight quota, which the first time shrinks the directory, and check everything."""
        manager = BlockManager(self.plan.config(roomy=False), Machine(threads=False))
        try:
            manager.come_to_rest()
            invariants.check(manager)
        finally:
            manager.close()
        snapshot = DirectorySnapshot(self._path)
        damaged = len(snapshot.damaged(lambda size: None))
        if damaged or snapshot.broken_rows:
            self.failures.append(f"{damaged} entries and {snapshot.broken_rows} catalog rows are damaged")

    def _give_back(self) -> None:
        DirectoryPlace(self._path).apply(Erasing(everything=True))
        if leaked := [path.name for path in self._path.iterdir() if path.suffix in (".slab", ".holds", ".alive")]:
            self.failures.append(f"files are left after everything was removed: {leaked}")
