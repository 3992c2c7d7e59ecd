"""The native core against the portable path."""

import ctypes
import os
import random
import subprocess
import sys

import google_crc32c
import numpy as np
import pytest
import xxhash

from strata_tiers import Layout
from strata_tiers.tiers.disk import Disk, SlabFile
from strata_tiers.tiers.ram import RamArena, memory_at
from strata_tiers.transfer import jobs
from strata_tiers.transfer.jobs import Job, Pattern, Piece, runs_of
from strata_tiers.transfer.machine import Machine
from strata_tiers.transfer.native import NATIVE_DIRECTORY, NativeCopier, load_core
from strata_tiers.transfer.portable import PortableCopier
from strata_tiers.transfer.views import Views, describe

from ..support.arrays import strided
from ..support.engine import EVERYTHING, tokens

pytestmark = pytest.mark.skipif(isinstance(load_core(), str), reason="no native core")
SIZE = 128 << 10


@pytest.fixture(params=["native", "portable"])
def copier(request):
    copier = NativeCopier(load_core()) if request.param == "native" else PortableCopier(Disk())
    yield copier
    copier.close()


@pytest.mark.parametrize("gathered", ["all", "some", "none"])
def test_digests_are_xxh3s_however_an_entry_is_cut(copier, gathered):
    """`gathered` says how many of a block's two pieces the job must copy in. The rest is in the block already."""
    rng = random.Random(0)
    arena = RamArena(40, 8192)
    # The core hashes entries of over 240 bytes. XXH3 works in stripes of 64 bytes and in blocks of 1024.
    sizes = [241, 255, 256, 257, 1023, 1024, 1025, 1088, 8192, 8193, 8192 + 63, 300_000]
    for size in [*sizes, *(rng.randint(241, 30_000) for _ in range(40))]:
        width = rng.choice([1, 7, 64, 200, 4096])
        rows = -(-size // width)  # Rounded up.
        padded = np.random.default_rng(size).integers(0, 256, (rows, width + 1), np.uint8)
        view = padded[:, :width]
        data = view.tobytes()[:size]
        batch = []
        for address, start in zip(rng.sample(arena.addresses(), 40), range(0, size, 8192), strict=False):
            used = min(8192, size - start)
            cut = rng.randrange(used)
            pieces = [Piece(0, 0, cut, start), Piece(0, cut, used - cut, start + cut)]
            if gathered == "all":
                memory_at(address, used)[:] = 0
            else:
                memory_at(address, used)[:] = np.frombuffer(data, np.uint8, used, start)
            pieces_to_gather = {"all": 2, "some": 1, "none": 0}[gathered]
            pattern = Pattern(pieces[:pieces_to_gather])
            batch.append(Job(jobs.DIGEST_MORE if start else jobs.DIGEST, address, used, pattern))
        outcome = copier.submit(batch, Views({0: describe(view).view})).finish(60)
        assert not any(outcome.statuses)
        assert outcome.digests[:16] == xxhash.xxh3_128_digest(data)
        assert b"".join(memory_at(job.address, job.size).tobytes() for job in batch) == data


def test_the_digest_without_avx2_is_the_same(tmp_path, monkeypatch):
    flags = ["-std=c++17", "-O1", "-pthread", "-shared", "-fPIC", "-DWITHOUT_AVX2"]
    subprocess.run(["g++", *flags, *NATIVE_DIRECTORY.glob("*.cpp"), "-o", tmp_path / "plain.so"], check=True)
    monkeypatch.setenv("STRATA_TIERS_NATIVE", str(tmp_path / "plain.so"))
    test_digests_are_xxh3s_however_an_entry_is_cut(NativeCopier(load_core.__wrapped__()), "all")


def test_touching_changes_no_byte(copier):
    arena = RamArena(1, 1 << 20)
    memory_at(arena.address, 4096)[:] = 7
    outcome = copier.submit([Job(jobs.TOUCH, arena.address, arena.size)]).finish(60)
    assert list(outcome.statuses) == [jobs.DONE]
    assert memory_at(arena.address, arena.size).sum() == 7 * 4096


def test_strided_copies_are_numpys(copier):
    rng = random.Random(0)
    arena = RamArena(1, 1 << 20)
    block = memory_at(arena.address, arena.size)
    for _ in range(300):
        view = strided(rng)
        flat = np.frombuffer(view.tobytes(), np.uint8).copy()
        start = rng.randrange(len(flat))
        offset = rng.choice([0, 16, rng.randrange(64)])
        size = rng.randint(1, len(flat) - start)
        pattern = Pattern([Piece(2, offset, size, start - 10, 5, 4), Piece(1, 0, 9, 0)])  # View 1 is not given.
        for op in (jobs.GATHER, jobs.SCATTER):
            job = Job(op, arena.address, 0, pattern, origin=9)
            outcome = copier.submit([job], Views({2: describe(view).view})).finish(60)
            assert list(outcome.statuses) == [jobs.DONE]
            assert view.tobytes() == flat.tobytes()
            assert np.array_equal(block[offset : offset + size], flat[start : start + size])
            block[offset : offset + size] += 1
            flat[start : start + size] += 1


@pytest.mark.parametrize("disk_io", ["mapped", "direct", "auto"])
def test_blocks_are_written_padded_and_read_checked(copier, tmp_path, disk_io):
    sizes = [1, 7, 4096, 3 * 8192 - 1, 3 * 8192, 3 * 8192 + 9, SIZE]
    arena = RamArena(len(sizes), SIZE)
    path = tmp_path / "slab"
    memory = memory_at(arena.address, arena.size).reshape(-1, SIZE)
    data = np.random.default_rng(0).integers(1, 256, memory.shape, np.uint8)
    memory[:] = data
    Disk().create(path, arena.size)
    file = SlabFile(path, disk_io, SIZE)
    writes = [
        Job(jobs.WRITE, arena.addresses()[i], size, file=file, offset=i * SIZE, seed=2**32 - 1 - i)
        for i, size in enumerate(sizes)
    ]
    statuses, checksums, _ = copier.submit(writes, background=True).finish(60)
    assert not any(statuses)
    assert list(checksums) == [
        google_crc32c.extend(job.seed, row[: job.size]) for job, row in zip(writes, data, strict=True)
    ]
    assert path.read_bytes() == b"".join(
        row[:size].tobytes().ljust(SIZE, b"\0") for row, size in zip(data, sizes, strict=True)
    )

    reads = [job._replace(op=jobs.READ, checksum=checksum) for job, checksum in zip(writes, checksums, strict=True)]
    reads[1] = reads[1]._replace(seed=0)  # The second block fails its checksum.
    os.truncate(path, arena.size - SIZE)  # The last block is cut off.
    memory[:] = 0
    statuses = copier.submit(reads).finish(60).statuses
    assert list(statuses) == [jobs.DONE, jobs.MISMATCH, jobs.DONE, jobs.DONE, jobs.DONE, jobs.DONE, jobs.SHORT]
    assert all(np.array_equal(memory[i, :size], data[i, :size]) for i, size in enumerate(sizes[:-1]))


def cached_pages(file):
    """How many of the file's pages are in the page cache."""
    pages = np.zeros(file.size // 4096, np.uint8)
    error = ctypes.CDLL(None).mincore(ctypes.c_void_p(file.mapping), ctypes.c_size_t(file.size), pages.ctypes)
    assert not error
    return int((pages & 1).sum())


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's page cache")
def test_a_cold_mapped_read_of_part_of_a_block_leaves_nothing_in_the_page_cache(tmp_path):
    block = 2 << 20
    size = 2_000_000
    (tmp_path / "slab").write_bytes(b"x" * 2 * block)
    file = SlabFile(tmp_path / "slab", "mapped", block)
    arena = RamArena(1, block)
    Disk().sync(file)
    if cached_pages(file):
        pytest.skip("this file system keeps its files in memory")
    read = Job(jobs.READ, arena.address, size, file=file, offset=block, checksum=google_crc32c.value(b"x" * size))
    assert list(NativeCopier(load_core()).submit([read]).finish(60).statuses) == [jobs.DONE]
    assert cached_pages(file) < 64  # Small pages that a CPU has only just added cannot be dropped.


def test_a_batch_that_is_given_up_never_touches_the_arrays_again(copier, tmp_path):
    out = np.zeros((2000, SIZE // 16), np.uint8)
    (tmp_path / "slab").write_bytes(b"x" * SIZE)
    file = SlabFile(tmp_path / "slab", "direct", SIZE)
    read = Job(jobs.READ, 0, SIZE, file=file, checksum=google_crc32c.value(b"x" * SIZE))
    arena = RamArena(len(out), SIZE)
    arena.never_free()
    pattern = Pattern([Piece(0, 0, out.shape[1], 0, out.shape[1])])
    reads = [
        read._replace(address=address, pattern=pattern, origin=row) for row, address in enumerate(arena.addresses())
    ]
    statuses = np.array(copier.submit(reads, Views({0: describe(out).view})).finish(0).statuses)
    copier.submit([read._replace(address=arena.addresses()[-1])]).finish(60)
    assert jobs.NOT_RUN in statuses
    assert np.array_equal(out.any(1), statuses == jobs.DONE)


@pytest.mark.parametrize("order", [1, -1])
def test_each_path_reads_what_the_other_wrote(start, order):
    writer, reader = [Machine(), Machine(copier=PortableCopier)][::order]
    start(EVERYTHING, machine=writer).park(tokens(90)).wait()
    assert start(EVERYTHING, machine=reader).reach(tokens(90)) == 90


@pytest.mark.parametrize("source", ["int nothing;", 'extern "C" long table_words() { return 1; }'])
def test_a_build_of_other_source_is_not_used(tmp_path, monkeypatch, source):
    subprocess.run(
        ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "old.so"], input=source.encode(), check=True
    )
    monkeypatch.setenv("STRATA_TIERS_NATIVE", str(tmp_path / "old.so"))
    assert "install the package again" in load_core.__wrapped__()


def test_the_core_imports_nothing_heavy_and_says_when_it_is_portable():
    code = (
        "import sys, strata_tiers as s, strata_tiers.cli;"
        "s.TieredCache(s.Config(), s.Identity('m'), s.Layout({'k': ((1,), 'int8')})).close();"
        "assert not {'torch', 'cupy', 'transformers', 'matplotlib'} & set(sys.modules)"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"STRATA_TIERS_NATIVE": "0"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "using the portable path" in result.stderr


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32"])
@pytest.mark.parametrize("width", [16, 75, 3000])
def test_a_transposed_array_has_the_same_bytes_and_digests(start, dtype, width):
    rows = np.random.default_rng(0).integers(0, 250, (200, width)).astype(dtype)
    cache = start(Layout({"v": ((width,), dtype)}), ram="8MiB", disk="16MiB").cache
    out = np.zeros_like(rows, order="F")
    assert cache.park(tokens(200), {"v": np.asfortranarray(rows)}).tokens == 200
    assert cache.park(tokens(200), {"v": rows}).usage.written_bytes == 0
    assert cache.restore(tokens(201), {"v": out}).tokens == 200
    assert np.array_equal(out, rows)


@pytest.mark.parametrize("count", [0, 1, 3000])
def test_runs_are_copied_as_numpy_would(copier, count):
    rng = np.random.default_rng(count)
    sizes = rng.choice([1, 15, 256, 512, 777, 9000, 40_000], count)
    source = rng.integers(0, 256, 1 << 20, np.uint8)
    target = np.zeros(int(sizes.sum()) + 3 * count, np.uint8)
    starts = rng.integers(0, len(source) - 40_000, count)
    places = np.cumsum(sizes + 3) - sizes
    expected = target.copy()
    for place, start, size in zip(places, starts, sizes, strict=True):
        expected[place : place + size] = source[start : start + size]
    copier.copy_runs(runs_of(target.ctypes.data + places, source.ctypes.data + starts, sizes))
    assert np.array_equal(target, expected)
