"""Slot files with no engine at hand. Real engines wrote those in formats/, whose rows were then replaced by patterns.

The directory beside them is a promise, as in test_format.py: what `serve` stored keeps hitting.
"""

import asyncio
import random
import shutil

import numpy as np
import pytest

from strata_tiers import Config, Identity
from strata_tiers.engines.llama import gguf, mapping, probe, slot_file
from strata_tiers.engines.llama.codec import Codec
from strata_tiers.engines.llama.row_store import RowStore
from strata_tiers.engines.llama.tokens import Tokens
from strata_tiers.keyed import KeyedCache
from strata_tiers.serve.control import Control
from strata_tiers.serve.scratch import Scratch
from strata_tiers.serve.turn import Turn

from ..support import gguf_models
from ..test_format import unpack
from .chats import opening

WINDOWS = {"2-window": 97, "2-hybrid": 0, "4-qwen4exp": 0, "4-draft": 0}


@pytest.fixture
def files(tmp_path):
    unpack("slot-files", tmp_path / "files")
    return {name: tmp_path / "files" / f"{name}.slot" for name in WINDOWS}


def row_store(cache, path):
    codec = Codec(file := slot_file.parse(mapping.mapped(path)), WINDOWS[path.stem])
    return RowStore(cache.for_tokens(Identity("fixture", probe=codec.digest), codec.layout), codec), file


def open_cache(directory):
    return KeyedCache(Config(directory, block=8192, ram="4MiB", disk="4MiB", warm=False), Identity("serve"))


def write_fixture(directory, files):
    cache = open_cache(directory)
    for path in files.values():
        store, file = row_store(cache, path)
        store.park(file, b"salt", {30: False, 32: False})
    cache.close()


@pytest.mark.parametrize("stored", ["now", "by the first release that had it"])
def test_files_are_rebuilt_byte_for_byte(files, directory, tmp_path, stored):
    write_fixture(directory, files) if stored == "now" else unpack("2-serve", directory)
    cache = open_cache(directory)
    for path in files.values():
        store, file = row_store(cache, path)
        prompt, rebuilt = Tokens.of([*file.tokens.ids, 0]), tmp_path / f"rebuilt-{path.name}"
        assert store.rebuild(prompt, b"salt", store.match(prompt, b"salt"), rebuilt).tokens == 32
        assert rebuilt.read_bytes() == path.read_bytes().partition(b"SCKP")[0]
        expected = {"4-qwen4exp": 28, "4-draft": 29}.get(path.stem, 0)
        assert store.match(prompt.cut(0, 30), b"salt").tokens == expected
    cache.close()


def test_what_goes_into_keys_stays_as_it_is():
    turn = Turn("chat", b"", {"messages": opening()}, Control(None, "", "key"), asyncio.Event())
    assert (turn.owner.hex()[:16], turn.chain[-1].hex()[:16]) == ("2c70e12b7a0646f9", "f65634fbc18c7f08")
    assert (len(probe.TEXT), probe.TEXT[:24], probe.TOKENS) == (360, "Seven grey herons waded ", 32)


def test_cells_in_any_order_give_the_same_rows(files):
    file = slot_file.parse(mapping.mapped(files["4-qwen4exp"]))
    codec, order = Codec(file, 0), np.random.default_rng(0).permutation(32)
    before = {name: rows.copy() for name, rows in codec.snapshot(file, 32).kv.items()}
    for array in (array for section in file.sections if section.streams for array in section.arrays):
        array[:] = array[order]
    assert all(np.array_equal(rows, before[name]) for name, rows in codec.snapshot(file, 32).kv.items())


def test_a_state_that_does_not_end_with_its_rows_is_not_parked(files):
    codec = Codec(file := slot_file.parse(mapping.mapped(files["2-hybrid"])), 0)
    file.sections[1].positions[:] += 1
    assert codec.snapshot(file, 32) is None


@pytest.mark.parametrize("name", WINDOWS)
def test_a_cut_or_garbled_file_is_read_or_called_unknown(files, name):
    data, rng, unknown = np.fromfile(files[name], np.uint8), random.Random(0), 0
    for trial in range(600):
        garbled = data[: rng.randrange(len(data))] if trial % 3 == 0 else data.copy()
        if trial % 3:
            garbled[rng.randrange(1100)] = rng.choice([0, 1, 2, 128, 255])
        try:
            slot_file.parse(garbled)
        except slot_file.UnknownLayout:
            unknown += 1
    assert unknown > 200


def test_a_models_window_and_shards(tmp_path):
    paths = [gguf_models.language_model(tmp_path / f"{kind}.gguf", kind) for kind in ("window", "qwen4exp")]
    assert list(map(gguf.sliding_window, paths)) == [gguf_models.WINDOW, 0]
    assert [path.name for path in gguf.shards(tmp_path / "m-00001-of-00002.gguf")][1:] == ["m-00002-of-00002.gguf"]


def test_a_scratch_file_that_does_not_fit_in_ram_goes_to_the_disk(tmp_path):
    scratch = Scratch(None, tmp_path / "spill")
    small, large = scratch.new(1), scratch.new(shutil.disk_usage(scratch.directory).total)
    for file in (small, large):
        (scratch.directory / file.name).write_bytes(b"rows")
    assert (small.path.parent, large.path.parent.parent) == (scratch.directory, tmp_path / "spill")
    assert large.path.read_bytes() == b"rows" and large.path.parent.stat().st_mode & 0o077 == 0
    scratch.close()
    assert not scratch.directory.exists() and list((tmp_path / "spill").iterdir()) == []
