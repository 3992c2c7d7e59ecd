"""The remote tier against a real S3 server on this machine. Needs SeaweedFS's `weed` on PATH."""

from __future__ import annotations

import asyncio
import multiprocessing
import os
import shutil
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import obstore.store

from strata_tiers import TieredCache
from tests.support import s3
from tests.support.network import Network

from .common import (
    BLOCK,
    LAYOUT,
    ROWS_ONLY,
    STATE_BYTES,
    TOKEN_BYTES,
    TOKENS,
    Bench,
    open_cache,
    random_rows,
    random_state,
    random_tokens,
    randomise,
    timed,
)

DELAY_S = 0.02
PLAIN_WIDTH = 32  # The requests that a baseline has in flight.
TURN_TOKENS = 500
TURNS = 40
HITS_A_TRIAL = 4
OVERHEAD_ROUNDS = 31  # Fewer cannot show 5%. Many more would fill the server, which keeps what is deleted for a while.
SIZE = TOKENS * TOKEN_BYTES + STATE_BYTES
URL = f"s3://{s3.BUCKET}/bench"


@contextmanager
def server(scratch: Path) -> Iterator[int]:
    folder = scratch / "seaweed"
    folder.mkdir()
    with s3.seaweed(folder) as port:
        reach(port)
        yield port


def reach(port: int) -> None:
    """Have the S3 clients that are made from now on use this port."""
    os.environ.update(s3.environment(f"http://127.0.0.1:{port}"))


def _relay(listener: socket.socket, port: int) -> None:
    """Holds each request back. The kernel moves the replies, so that this takes little of the shared CPUs."""

    def requests(client: socket.socket, upstream: socket.socket) -> None:
        with suppress(OSError):
            while data := client.recv(1 << 20):
                time.sleep(DELAY_S)
                upstream.sendall(data)
            upstream.shutdown(socket.SHUT_RDWR)

    def replies(client: socket.socket, upstream: socket.socket) -> None:
        out, into = os.pipe()
        with client, upstream, suppress(OSError):
            while size := os.splice(upstream.fileno(), into, 1 << 20):
                while size:
                    size -= os.splice(out, client.fileno(), size)
        os.close(out)
        os.close(into)

    while True:
        client, _ = listener.accept()
        upstream = socket.create_connection(("127.0.0.1", port))
        for source, forward in ((client, requests), (upstream, replies)):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=forward, args=(client, upstream), daemon=True).start()


@contextmanager
def delayed(port: int) -> Iterator[int]:
    """Gives a port that leads to `port`, with DELAY_S added to each request."""
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        process = multiprocessing.get_context("spawn").Process(target=_relay, args=(listener, port))
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.kill()


def _in_parallel(worker: Callable[[], Awaitable[None]]) -> float:
    async def run() -> None:
        await asyncio.gather(*(worker() for _ in range(PLAIN_WIDTH)))

    return timed(lambda: asyncio.run(run()))


def plain_writes() -> float:
    store = obstore.store.from_url(f"{URL}-plain", client_options={"allow_http": True})
    pending = iter(range(SIZE // BLOCK))
    block = randomise(np.empty(BLOCK, np.uint8))

    async def writer() -> None:
        for number in pending:
            await store.put_async(str(number), block)

    return _in_parallel(writer)


def names_in(folder: str) -> list[str]:
    listed = obstore.store.from_url(URL, client_options={"allow_http": True}).list().collect()
    return [each["path"] for each in listed if f"/{folder}/" in each["path"]]


def plain_reads(names: list[str], into: np.ndarray | None) -> float:
    """The same client and objects, with no index and no check."""
    store = obstore.store.from_url(URL, client_options={"allow_http": True})
    pending = iter(enumerate(names))

    async def reader() -> None:
        for number, name in pending:
            reply = await store.get_async(name)
            data = np.frombuffer(await reply.bytes_async(), np.uint8)
            if into is not None:
                into[number, : len(data)] = data

    return _in_parallel(reader)


def restore(bench: Bench, scratch: Path) -> None:
    ids = random_tokens(TOKENS + 100)
    kv = random_rows(TOKENS + 100)
    state = random_state()
    results = []

    def ours(ram: str = "2GiB") -> float:
        with open_cache(scratch / "reader", ram=ram, remote=URL) as cache:
            seconds = timed(lambda: results.append(cache.restore(ids, kv, state)))
        assert results[-1].tokens == TOKENS
        assert results[-1].missing == {}
        shutil.rmtree(scratch / "reader")
        os.sync()
        return seconds

    with server(scratch) as port, delayed(port) as slow_port:
        with open_cache(scratch / "writer", ram="2GiB", remote=URL) as cache:
            parked = cache.park(ids[:TOKENS], kv, state)
            parked.wait()
            upload_s = np.array([timed(lambda: parked.wait(remote=True))])
        bench.speed("first upload / plain writes", SIZE, upload_s, np.array([plain_writes()]))
        listed = obstore.store.from_url(URL, client_options={"allow_http": True}).list().collect()
        names = [each["path"] for each in listed if "/data/" in each["path"]]
        memory = np.ones((len(names), max(each["size"] for each in listed)), np.uint8)
        trials = {
            "ours": ours,
            "small": lambda: ours("64MiB"),
            "plain": lambda: plain_reads(names, None),
            "kept": lambda: plain_reads(names, memory),
        }
        for label, trial_port in (("", port), (", 20 ms away", slow_port)):
            reach(trial_port)
            seconds = bench.side_by_side(trials)
            bench.speed(
                f"restore of 1.6 GB{label} / plain reads into memory", SIZE, seconds["ours"], seconds["kept"], ">= 0.8"
            )
            bench.speed("the same / plain reads that are thrown away", SIZE, seconds["ours"], seconds["plain"])
            bench.speed(
                "through a RAM tier of 64 MiB / plain reads into memory", SIZE, seconds["small"], seconds["kept"]
            )


def requests(bench: Bench, scratch: Path) -> None:
    """Counted by a proxy, at the longest context."""
    length = 262_144
    ids = random_tokens(length)
    kv = random_rows(length)
    start = length - TURNS * TURN_TOKENS
    with server(scratch) as port:
        with open_cache(scratch / "writer", ROWS_ONLY, ram="1GiB", remote=URL) as cache:
            cache.park(ids[:start], kv).wait(remote=True)
        with Network(port) as network:
            reach(network.server_port)
            with open_cache(scratch / "writer", ROWS_ONLY, ram="1GiB", remote=URL) as cache:
                _turns(bench, cache, network, ids, kv, start)
            with open_cache(None, ROWS_ONLY, ram="8GiB", remote=URL) as cache:
                counts = []
                others = random_tokens(length, 1)
                for at in (0, *np.random.default_rng(0).integers(300, length, 100)):
                    network.take()
                    assert cache.match(np.concatenate([ids[:at], others[at:]])).matched == at
                    counts.append(len(network.take()))
                bench.report("requests of a miss at 262k tokens", counts[0], "<= 15")
                bench.report("requests to find where such a prompt parts from a stored one", counts[1:], "<= 15")


def _turns(bench: Bench, cache: TieredCache, network: Network, ids: np.ndarray, kv: dict, start: int) -> None:
    parked = cache.park(ids[:start], kv)
    parked.wait(remote=True)
    bench.report("requests to check a conversation, after a start and then hourly", len(network.take()))
    sizes = []
    counts = []
    for end in range(start + TURN_TOKENS, len(ids) + 1, TURN_TOKENS):
        parked = cache.park(ids[:end], kv, base=parked)
        parked.wait(remote=True)
        made = network.take()
        counts.append(len(made))
        sizes.append(sum(request.size for request in made) / (TURN_TOKENS * TOKEN_BYTES))
    bench.report("a 500-token turn: bytes uploaded / new bytes", sizes, "<= 1.5", f"mean {np.mean(sizes):.2f}")
    bench.report("a 500-token turn: requests", counts, "<= 10", f"mean {np.mean(counts):.1f}")


def overhead(bench: Bench, scratch: Path) -> None:
    """Each trial ends with everything at rest, so that one cache's uploads do not slow the other."""
    ids = random_tokens(TOKENS + 200 * TURN_TOKENS)
    kv = random_rows(TOKENS + 200 * TURN_TOKENS)
    state = random_state()
    first_tokens = 16_384
    bench.options.repeats = OVERHEAD_ROUNDS
    with (
        server(scratch),
        open_cache(scratch / "on", LAYOUT, ram="5GiB", remote=URL) as on,
        open_cache(scratch / "off", LAYOUT, ram="5GiB") as off,
    ):
        latest = {cache: cache.park(ids[:TOKENS], kv, state) for cache in (on, off)}

        def come_to_rest(cache: TieredCache) -> None:
            cache._backend.come_to_rest()
            os.sync()

        def turn(cache: TieredCache) -> float:
            base = latest[cache]
            longer = ids[: base.tokens + TURN_TOKENS]

            def park() -> None:
                latest[cache] = cache.park(longer, kv, state, base=base)

            seconds = timed(park)
            come_to_rest(cache)
            return seconds

        def hit(cache: TieredCache) -> float:
            """Both sides restore from `on`, and differ only in whether it has the remote tier.

            Where an arena's pages lie changes a copy's speed by more than the target.
            """

            def restores() -> None:
                for _ in range(HITS_A_TRIAL):
                    on.restore(ids[: latest[on].tokens + TURN_TOKENS], kv, state)

            with mock.patch.object(on._context, "elsewhere", cache._context.elsewhere):
                return timed(restores) / HITS_A_TRIAL

        def first(cache: TieredCache) -> float:
            own = random_tokens(first_tokens, 1)
            seconds = timed(lambda: cache.park(own, kv))
            come_to_rest(cache)
            cache.drop(own[:1])
            come_to_rest(cache)
            return seconds

        come_to_rest(off)
        come_to_rest(on)
        for name, trial in (
            ("a turn's park", turn),
            ("a local hit before 500 new tokens", hit),
            ("a first park", first),
        ):
            seconds = bench.side_by_side({"on": partial(trial, on), "off": partial(trial, off)})
            detail = f"{np.median(seconds['on']) * 1e3:.0f} against {np.median(seconds['off']) * 1e3:.0f} ms"
            bench.report(f"{name}: with the tier / without", seconds["on"] / seconds["off"], "<= 1.05", detail)


if __name__ == "__main__":
    Bench(__doc__).run(restore, requests, overhead)
