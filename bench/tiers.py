"""Promotion and demotion between each pair of tiers, beside that hop's own limit."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import threading
import time
from pathlib import Path

import numpy as np

from strata_tiers import Parked, TieredCache
from strata_tiers.blocks.moves import Move, bytes_of
from strata_tiers.blocks.promotion import Load

from .common import (
    STATE_BYTES,
    TOKEN_BYTES,
    TOKENS,
    Bench,
    PlainFile,
    Trial,
    in_new_process,
    make_cold,
    open_cache,
    random_rows,
    random_state,
    random_tokens,
    timed,
)

SIZE = TOKENS * TOKEN_BYTES + STATE_BYTES
PROMPT = random_tokens(TOKENS + 1)


class Conversation:
    def __init__(self) -> None:
        self.kv = random_rows(TOKENS)
        self.state = random_state()

    def park(self, cache: TieredCache, salt: str = "") -> Parked:
        parked = cache.park(PROMPT[:-1], self.kv, self.state, salt=salt)
        assert parked.tokens == TOKENS
        return parked

    def restore(self, cache: TieredCache, tier: str) -> float:
        started = time.perf_counter()
        restored = cache.restore(PROMPT, self.kv, self.state)
        assert getattr(restored.usage, f"{tier}_bytes") == SIZE, restored
        return time.perf_counter() - started

    def cold_restore(self, cache: TieredCache) -> Trial:
        def trial() -> float:
            make_cold(cache)
            return self.restore(cache, "disk")

        return trial


def promotion(cache: TieredCache) -> Trial:
    """A trial that reads every entry from the disk into RAM, and copies none on to an engine."""

    def trial() -> float:
        make_cold(cache)
        moves = [Move(entry) for entry in cache._manager._shared.tree.entries.values() if entry.size]
        started = time.perf_counter()
        assert bytes_of(cache._manager.load(moves, Load()).done) == SIZE
        return time.perf_counter() - started

    return trial


def with_busy_thread(trial: Trial) -> Trial:
    def busy() -> float:
        running = True

        def spin() -> None:
            while running:
                pass

        thread = threading.Thread(target=spin)
        thread.start()
        try:
            return trial()
        finally:
            running = False
            thread.join()

    return busy


def reading(bench: Bench, scratch: Path) -> None:
    conversation = Conversation()
    plain = PlainFile(scratch / "plain", SIZE)
    directory = scratch / "kv"
    with open_cache(directory, ram="2GiB") as large:
        conversation.park(large).wait()
        with (
            open_cache(directory, ram="256MiB") as small,
            open_cache(directory, ram="256MiB", disk_io="mapped") as mapped,
        ):
            seconds = bench.side_by_side(
                {
                    "plain": plain.read,
                    "promotion": promotion(large),
                    "restore": conversation.cold_restore(small),
                    "mapped": conversation.cold_restore(mapped),
                    "busy": with_busy_thread(conversation.cold_restore(small)),
                }
            )
    bench.speed("NVMe to RAM, cold / direct read", SIZE, seconds["promotion"], seconds["plain"], ">= 0.95")
    bench.speed("cold restore through 256 MiB / direct read", SIZE, seconds["restore"], seconds["plain"], ">= 0.80")
    bench.speed("the same, mapped / direct read", SIZE, seconds["mapped"], seconds["plain"], ">= 0.55")
    bench.speed("the same, with a busy Python thread / idle", SIZE, seconds["busy"], seconds["restore"], ">= 0.6")


def writing(bench: Bench, scratch: Path) -> None:
    conversation = Conversation()
    plain = PlainFile(scratch / "plain", SIZE)

    def park(from_ram: bool) -> float:
        shutil.rmtree(scratch / "kv", ignore_errors=True)
        with open_cache(scratch / "kv", ram="2GiB", save="shutdown" if from_ram else "park") as cache:
            os.sync()
            if from_ram:  # Only the wait is timed.
                parked = conversation.park(cache)
                return timed(parked.wait)
            return timed(lambda: conversation.park(cache).wait())

    seconds = bench.side_by_side({"plain": plain.write, "demotion": lambda: park(True), "park": lambda: park(False)})
    bench.speed("RAM to NVMe, durable / direct write and sync", SIZE, seconds["demotion"], seconds["plain"])
    bench.speed("first park until durable / direct write and sync", SIZE, seconds["park"], seconds["plain"], ">= 0.7")


def memory_copies(bench: Bench, scratch: Path) -> None:
    conversation = Conversation()
    source = np.ones(SIZE, np.uint8)
    target = np.ones(SIZE, np.uint8)
    with open_cache(None, ram="2GiB") as cache:

        def park() -> float:
            cache.drop(PROMPT[:1])
            return timed(lambda: conversation.park(cache))

        seconds = bench.side_by_side(
            {
                "memcpy": lambda: timed(lambda: np.copyto(target, source)),
                "park": park,
                "restore": lambda: conversation.restore(cache, "ram"),
            }
        )
    bench.speed("restore from RAM / memcpy", SIZE, seconds["restore"], seconds["memcpy"], ">= 0.8")
    bench.speed("park to RAM, hashed / memcpy", SIZE, seconds["park"], seconds["memcpy"], ">= 0.9")


def _after_churn(bench: Bench, scratch: Path, conversation: Conversation, plain: PlainFile) -> None:
    rng = np.random.default_rng(0)
    with open_cache(scratch / "kv", ram="256MiB", disk="3GiB") as cache:
        # Short conversations, used in a random order, so that eviction frees scattered slots.
        short = [random_tokens(int(rng.integers(100, 900)), seed + 1) for seed in range(360)]
        for tokens in short:
            cache.park(tokens, conversation.kv)
        for index in rng.permutation(len(short)):
            cache.park(short[index], conversation.kv).wait()
        conversation.park(cache).wait()
        end = cache._manager._flusher.requests.newest[0]
        records = [entry.record for entry in end.lineage() if entry.size]
        jumps = np.mean(np.abs(np.diff([record.slots[0] for record in records])) != 1)
        seconds = bench.side_by_side({"plain": plain.read, "restore": conversation.cold_restore(cache)})
    bench.speed(
        f"cold restore after churn ({jumps:.0%} of blocks jump) / direct read",
        SIZE,
        seconds["restore"],
        seconds["plain"],
    )


def _while_writing(bench: Bench, scratch: Path, conversation: Conversation) -> None:
    with open_cache(scratch / "busy", ram="4GiB", disk="6GiB", save="shutdown") as cache:
        conversation.park(cache).wait()
        salts = iter(range(1000))

        def busy() -> float:
            make_cold(cache)
            salt = str(next(salts))  # It makes the same rows new to the cache.
            parked = conversation.park(cache, salt)
            writer = threading.Thread(target=parked.wait)
            writer.start()
            time.sleep(0.03)
            seconds = conversation.restore(cache, "disk")
            assert writer.is_alive(), "the writes ended first, so this measured nothing"
            writer.join()
            cache.drop(PROMPT[:1], salt=salt)
            return seconds

        seconds = bench.side_by_side({"idle": conversation.cold_restore(cache), "busy": busy})
    bench.speed("cold restore while write-behind is busy / idle", SIZE, seconds["busy"], seconds["idle"])


def under_load(bench: Bench, scratch: Path) -> None:
    conversation = Conversation()
    plain = PlainFile(scratch / "plain", SIZE)
    _after_churn(bench, scratch, conversation, plain)
    _while_writing(bench, scratch, conversation)


def _peak_memory(directory: Path, disk_io: str) -> tuple[int, int]:
    """In a new process: how far its memory grows over a park, a restart and a restore; and the page cache used."""

    def status(name: str) -> int:
        return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    conversation = Conversation()
    before = status("VmRSS")
    with open_cache(directory, ram="256MiB", disk_io=disk_io) as cache:
        conversation.park(cache).wait()
    cached = subprocess.check_output(["fincore", "-nb", "-oRES", *directory.glob("*.slab")])
    with open_cache(directory, ram="256MiB", disk_io=disk_io) as cache:
        conversation.restore(cache, "disk")
    return status("VmHWM") - before, sum(map(int, cached.split()))


def footprint(bench: Bench, scratch: Path) -> None:
    for disk_io in ("auto", "mapped"):
        peak, cached = in_new_process(_peak_memory, scratch / disk_io, disk_io)
        detail = f"{cached / 1e6:.0f} MB of page cache after writing 1.6 GB"
        bench.report(
            f"peak memory beyond a 256 MiB RAM tier, {disk_io} (MB)", (peak - (256 << 20)) / 1e6, "<= 100", detail
        )


if __name__ == "__main__":
    Bench(__doc__).run(reading, writing, memory_copies, under_load, footprint)
