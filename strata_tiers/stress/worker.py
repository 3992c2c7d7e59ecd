"""One process of a stress run. It takes its orders from stdin, stops when that closes, and reports on stdout."""

from __future__ import annotations

import json
import logging
import os
import sys
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np

from .. import Identity, Parked, TieredCache
from ..blocks import invariants
from ..transfer.machine import Machine
from .devices import CudaArrays, HostArrays
from .engine import SyntheticEngine, TokenArray
from .plan import Plan

_SHARED_TOKENS = 200
_THREADS = 2
_printing = threading.Lock()


class SyntheticTurn(NamedTuple):
    """A prompt of one conversation. With the conversation's seed, these two numbers give its tokens."""

    length: int
    branch_at: int = 0  # Where it leaves the conversation's other turns, if it does.


def report(event: str, **details: Any) -> None:
    with _printing:
        print(json.dumps({"event": event, **details}), flush=True)


def conversation(seed: int, length: int, branch_at: int = 0) -> TokenArray:
    """All begin with one system prompt. A branch leaves its conversation at `branch_at`."""
    tokens = np.random.default_rng(seed).integers(1, 150_000, length)
    tokens[:_SHARED_TOKENS] = np.arange(_SHARED_TOKENS)[:length]
    if branch_at:
        tokens[branch_at:] += 1
    return tokens


class Chatter:
    """One thread's conversations. With a roomy quota it reports what was acknowledged, and drops each at its end."""

    def __init__(self, cache: TieredCache, plan: Plan, most_tokens: int, roomy: bool) -> None:
        self._cache = cache
        self._most_tokens = most_tokens
        self._roomy = roomy
        self.arrays = CudaArrays(plan.layout) if plan.cuda else HostArrays()
        self._engine = SyntheticEngine(cache, plan.layout, self.arrays, most_tokens)

    def check(self, seed: int, length: int, branch_at: int) -> None:
        """A park that an earlier process acknowledged must come back whole."""
        prompt = np.append(conversation(seed, length, branch_at), 0)  # A restore leaves the last token to the engine.
        found = self._engine.restore(prompt[: self._most_tokens])
        if found.tokens != length:
            raise AssertionError(
                f"an acknowledged park of {length} tokens came back as {found.tokens} ({found.reason})"
            )
        report("recovered", bytes=found.usage.disk_bytes, seconds=found.usage.restore_s)

    def drop(self, seed: int) -> None:
        report("dropping", seed=seed)
        self._cache.drop(conversation(seed, _SHARED_TOKENS + 1))
        report("dropped", seed=seed)

    def park_longest(self, seed: int) -> None:
        tokens = conversation(seed, self._most_tokens - 1)
        report("began", seed=seed)
        parked = self._engine.park(tokens, self._engine.restore(tokens), keep=True)
        started = time.perf_counter()
        parked.wait()
        report("timed", bytes=parked.usage.written_bytes, seconds=parked.usage.commit_s + time.perf_counter() - started)
        report("acknowledged", seed=seed, length=len(tokens), branch_at=0)

    def _turn(self, tokens: TokenArray, rng: np.random.Generator, keep: bool) -> Parked | None:
        """Serve one prompt: by a restore and a park, or as a live sequence that is parked or cancelled."""
        way = rng.choice(["park", "stream", "cancel"], p=[0.6, 0.3, 0.1])
        if way != "park":
            parked = self._engine.stream(tokens, self._most_tokens // 16, rng, cancel=way == "cancel", keep=keep)
            report("cancelled" if parked is None else "streamed")
            if parked or way == "cancel":
                return parked
        restored = self._engine.restore(tokens)
        report("restored" if restored.tokens else "missed")
        if restored.reason in ("damaged", "timeout"):
            raise AssertionError(f"a restore on a healthy disk stopped with the reason {restored.reason!r}")
        parked = self._engine.park(tokens, restored, keep=keep)
        report("parked")
        return parked

    def _plan_turns(self, rng: np.random.Generator) -> list[SyntheticTurn]:
        """Five turns that grow, and then a branch from just after the second."""
        step = max(2, self._most_tokens // 64)
        longest_start = self._most_tokens - 6 * step
        start = max(_SHARED_TOKENS + 2, int(longest_start * 2 ** -rng.uniform(0, 4)))
        lengths = (start + np.cumsum(rng.integers(1, step, 5))).tolist()
        turns = [SyntheticTurn(length) for length in lengths]
        turns.append(SyntheticTurn(lengths[3], branch_at=lengths[1] + 1))
        return turns

    def converse(self, rng: np.random.Generator, stop: threading.Event) -> None:
        seed = int(rng.integers(1 << 62))
        turns = self._plan_turns(rng)
        report("began", seed=seed)
        promised = rng.choice(len(turns), 2, replace=False)  # These turns are waited for, and must survive a kill.
        for index, (length, branch_at) in enumerate(turns):
            if stop.is_set():
                break
            parked = self._turn(conversation(seed, length, branch_at), rng, keep=index in promised)
            report("branched" if branch_at else "turn", checked_bytes=self._engine.checked_bytes)
            self._engine.checked_bytes = 0
            report("evictions", blocks=self._cache.stats().disk.evictions)
            if parked and index in promised:
                parked.wait()
                if self._roomy:
                    report("acknowledged", seed=seed, length=length, branch_at=branch_at)
        if self._roomy and not stop.is_set():
            self.drop(seed)


def _serve(cache: TieredCache, plan: Plan, orders: dict[str, Any], thread: int, stop: threading.Event) -> None:
    """The first thread has the long conversations, and the orders that are carried out once."""
    is_first = thread == 0
    most_tokens = plan.tokens if is_first else max(plan.tokens // 8, 512)
    chatter = Chatter(cache, plan, most_tokens, orders["roomy"])
    rng = np.random.default_rng([orders["seed"], thread])
    with chatter.arrays.streams():
        if is_first:
            for seed, parks in orders["inherited"]:
                for length, branch_at in parks:
                    chatter.check(seed, length, branch_at)
                chatter.drop(seed)
            if orders["longest"]:
                chatter.park_longest(orders["seed"])
        while not stop.is_set():
            chatter.converse(rng, stop)


def run(orders: dict[str, Any], stop: threading.Event) -> None:
    """`Worker` in supervisor.py explains the orders."""
    plan = Plan(**orders["plan"])
    config = plan.config(roomy=orders["roomy"])
    machine = Machine(host_vram=not plan.cuda)
    with TieredCache(config, Identity("stress"), plan.layout, _machine=machine) as cache:
        with ThreadPoolExecutor(_THREADS) as pool:
            clients = [pool.submit(_serve, cache, plan, orders, thread, stop) for thread in range(_THREADS)]
            if wait(clients, return_when=FIRST_EXCEPTION).not_done:
                stop.set()
            for client in clients:
                client.result()
        cache._backend.come_to_rest()
        invariants.check(cache._manager)
        if refusals := cache.stats().disk.refusals:
            raise AssertionError(f"the disk tier refused work: {refusals}")
        if unsaved := cache.close().unsaved_bytes:
            raise AssertionError(f"close left {unsaved} bytes unsaved")


def main() -> None:
    logging.basicConfig()
    orders = json.loads(sys.stdin.readline())
    stop = threading.Event()

    def stop_at_end_of_input() -> None:
        os.read(sys.stdin.fileno(), 1)
        stop.set()

    if orders["churn"]:
        threading.Thread(target=stop_at_end_of_input, daemon=True).start()
    else:
        stop.set()
    run(orders, stop)


if __name__ == "__main__":
    main()
