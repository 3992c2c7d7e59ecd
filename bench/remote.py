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

DELAY_S, PLAIN_WIDTH, TURN_TOKENS, TURNS = 0.02, 32, 500, 40
OVERHEAD_ROUNDS = 31  # Fewer cannot show 5%. Many more would fill the server, which keeps what is deleted for a while.
SIZE = TOKENS * TOKEN_BYTES + STATE_BYTES
URL = f"s3://{s3.BUCKET}/bench"


@contextmanager
def server(scratch: Path) -> Iterator[int]:
    (folder := scratch / "seaweed").mkdir()
    with s3.seaweed(folder) as port:
        reach(port)
        yield port


def reach(port: int) -> None:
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
        os.close(out), os.close(into)

    while True:
        pair = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for each, run in zip(pair, (requests, replies), strict=True):
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=run, args=pair, daemon=True).start()


@contextmanager
def delayed(port: int) -> Iterator[int]:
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
    pending, block = iter(range(SIZE // BLOCK)), randomise(np.empty(BLOCK, np.uint8))

    async def writer() -> None:
        for number in pending:
            await store.put_async(str(number), block)

    return _in_parallel(writer)


def plain_reads(names: list[str], into: np.ndarray | None) -> float:
    """The same client and objects, with no index and no check."""
    store, pending = obstore.store.from_url(URL, client_options={"allow_http": True}), iter(enumerate(names))

    async def reader() -> None:
        for number, name in pending:
            data = np.frombuffer(await (await store.get_async(name)).bytes_async(), np.uint8)
            if into is not None:
                into[number, : len(data)] = data

    return _in_parallel(reader)


def restore(bench: Bench, scratch: Path) -> None:
    ids, kv, state = random_tokens(TOKENS + 100), random_rows(TOKENS + 100), random_state()

    def ours(ram: str = "2GiB") -> float:
        with open_cache(scratch / "reader", ram=ram, remote=URL) as cache:
            seconds = timed(lambda: results.append(cache.restore(ids, kv, state)))
        assert (results[-1].tokens, results[-1].missing) == (TOKENS, {})
        shutil.rmtree(scratch / "reader")
        os.sync()
        return seconds

    with server(scratch) as port, delayed(port) as slow_port:
        with open_cache(scratch / "writer", ram="2GiB", remote=URL) as cache:
            (parked := cache.park(ids[:TOKENS], kv, state)).wait()
            upload_s = np.array([timed(lambda: parked.wait(remote=True))])
        bench.speed("first upload / plain writes", SIZE, upload_s, np.array([plain_writes()]))
        listed = obstore.store.from_url(URL, client_options={"allow_http": True}).list().collect()
        names, results = [each["path"] for each in listed if "/data/" in each["path"]], []
        memory = np.ones((len(names), max(each["size"] for each in listed)), np.uint8)
        trials = {"ours": ours, "small": lambda: ours("64MiB")}
        trials |= {"plain": lambda: plain_reads(names, None), "kept": lambda: plain_reads(names, memory)}
        for label, each in (("", port), (", 20 ms away", slow_port)):
            reach(each)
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
    ids, kv, start = random_tokens(length), random_rows(length), length - TURNS * TURN_TOKENS
    with server(scratch) as port:
        with open_cache(scratch / "writer", ROWS_ONLY, ram="1GiB", remote=URL) as cache:
            cache.park(ids[:start], kv).wait(remote=True)
        with Network(port) as network:
            reach(network.server_port)
            with open_cache(scratch / "writer", ROWS_ONLY, ram="1GiB", remote=URL) as cache:
                _turns(bench, cache, network, ids, kv, start)
            with open_cache(None, ROWS_ONLY, ram="8GiB", remote=URL) as cache:
                counts, others = [], random_tokens(length, 1)
                for at in (0, *np.random.default_rng(0).integers(300, length, 100)):
                    network.take()
                    assert cache.match(np.concatenate([ids[:at], others[at:]])).matched == at
                    counts.append(len(network.take()))
                bench.report("requests of a miss at 262k tokens", counts[0], "<= 15")
                bench.report("requests to find where such a prompt parts from a stored one", counts[1:], "<= 15")


def _turns(bench: Bench, cache: TieredCache, network: Network, ids: np.ndarray, kv: dict, start: int) -> None:
    (parked := cache.park(ids[:start], kv)).wait(remote=True)
    bench.report("requests to check a conversation, after a start and then hourly", len(network.take()))
    sizes, counts = [], []
    for end in range(start + TURN_TOKENS, len(ids) + 1, TURN_TOKENS):
        (parked := cache.park(ids[:end], kv, base=parked)).wait(remote=True)
        counts.append(len(requests := network.take()))
        sizes.append(sum(request.size for request in requests) / (TURN_TOKENS * TOKEN_BYTES))
    bench.report("a 500-token turn: bytes uploaded / new bytes", sizes, "<= 1.5", f"mean {np.mean(sizes):.2f}")
    bench.report("a 500-token turn: requests", counts, "<= 10", f"mean {np.mean(counts):.1f}")


def overhead(bench: Bench, scratch: Path) -> None:
    """Each trial ends with everything at rest, so that one cache's uploads do not slow the other."""
    ids, kv = random_tokens(TOKENS + 200 * TURN_TOKENS), random_rows(TOKENS + 200 * TURN_TOKENS)
    state, first_tokens = random_state(), 16_384
    bench.options.repeats = OVERHEAD_ROUNDS
    with (
        server(scratch),
        open_cache(scratch / "on", LAYOUT, ram="5GiB", remote=URL) as on,
        open_cache(scratch / "off", LAYOUT, ram="5GiB") as off,
    ):
        latest = {cache: cache.park(ids[:TOKENS], kv, state) for cache in (on, off)}

        def at_rest(cache: TieredCache, seconds: float) -> float:
            cache._backend.come_to_rest()
            os.sync()
            return seconds

        def turn(cache: TieredCache) -> float:
            base = latest[cache]
            end = ids[: base.tokens + TURN_TOKENS]
            return at_rest(cache, timed(lambda: latest.update({cache: cache.park(end, kv, state, base=base)})))

        def hit(cache: TieredCache) -> float:
            """Both from one arena, because where its pages lie changes a copy's speed by more than the target."""
            with mock.patch.object(on._context, "elsewhere", cache._context.elsewhere):
                return (
                    timed(lambda: [on.restore(ids[: latest[on].tokens + TURN_TOKENS], kv, state) for _ in range(4)]) / 4
                )

        def first(cache: TieredCache) -> float:
            own = random_tokens(first_tokens, 1)
            seconds = at_rest(cache, timed(lambda: cache.park(own, kv)))
            cache.drop(own[:1])
            return at_rest(cache, seconds)

        at_rest(on, at_rest(off, 0))
        for name, trial in (
            ("a turn's park", turn),
            ("a local hit before 500 new tokens", hit),
            ("a first park", first),
        ):
            seconds = bench.side_by_side({"on": lambda t=trial: t(on), "off": lambda t=trial: t(off)})
            detail = f"{np.median(seconds['on']) * 1e3:.0f} against {np.median(seconds['off']) * 1e3:.0f} ms"
            bench.report(f"{name}: with the tier / without", seconds["on"] / seconds["off"], "<= 1.05", detail)


if __name__ == "__main__":
    Bench(__doc__).run(restore, requests, overhead)
