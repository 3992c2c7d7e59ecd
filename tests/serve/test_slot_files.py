"""Slot files with no engine at hand. Real engines wrote those in formats/, whose rows were then replaced by patterns.

The directory beside them is a promise, as in test_format.py: what `serve` stored keeps hitting.
"""

import random
import shutil

import numpy as np
import pytest

from strata_tiers import Config, Identity, TieredCache
from strata_tiers.backend import Backend
from strata_tiers.engines.llama import gguf, probing, slot_file
from strata_tiers.engines.llama.codec import Codec
from strata_tiers.engines.llama.gguf import Window
from strata_tiers.engines.servers import mapping
from strata_tiers.engines.servers.file_bytes import UnknownLayout
from strata_tiers.engines.servers.scratch import Scratch
from strata_tiers.engines.servers.tokens import Tokens
from strata_tiers.serve.clients.conversation import Conversation
from strata_tiers.serve.clients.keys import owner_of
from strata_tiers.serve.stores.rows import RowStore, Stop

from ..support import gguf_models
from ..test_format import unpack
from .chats import opening

WINDOWS = {"2-window": Window(97), "2-hybrid": None, "4-qwen4exp": None, "4-draft": None}


@pytest.fixture
def files(tmp_path):
    unpack("slot-files", tmp_path / "files")
    return {name: tmp_path / "files" / f"{name}.slot" for name in WINDOWS}


@pytest.fixture
def all_files(files, tmp_path):
    unpack("more-slot-files", tmp_path / "more")
    return files | {path.stem: path for path in (tmp_path / "more").iterdir()}


def for_tokens(backend, identity, layout):
    return TieredCache(backend._config, identity, layout, _backend=backend)


def row_store(cache, path):
    codec = Codec(file := slot_file.parse(mapping.mapped(path)), WINDOWS[path.stem])
    return RowStore(for_tokens(cache, Identity("fixture", probe=codec.digest), codec.layout), codec), file


def open_cache(directory):
    return Backend(Config(directory, block=8192, ram="4MiB", disk="4MiB", warm=False))


def write_fixture(directory, files):
    cache = open_cache(directory)
    for path in files.values():
        store, file = row_store(cache, path)
        store.park(file, b"salt", [Stop(30), Stop(32)])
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


def test_what_the_first_release_stored_still_hits_unless_version_2_stored_a_state(all_files, directory, tmp_path, run):
    """That release parked each of these files under the identity that it gave it, as rows or else whole."""
    unpack("2-serve-identities", directory)
    cache, hits = open_cache(directory), {}
    for name, path in all_files.items():
        window = gguf_models.WINDOW if "window" in name else 32
        model = gguf_models.write(tmp_path / f"{name}.gguf", "any", {"attention.sliding_window": window}, {})
        examined = probing.examine(path, tmp_path / f"rebuilt-{name}", model, None)
        rows = examined.row_format(Identity(name), [])
        store = RowStore(for_tokens(cache, rows.identity, rows.codec.layout), rows.codec)
        if store.match(slot_file.parse(mapping.mapped(path)).tokens, b"salt", with_last_token=True).tokens == 32:
            hits[name] = "rows"
        elif cache.blobs(examined.files_identity(Identity(name), [])).get(b"salt key") == path.read_bytes():
            hits[name] = "whole"
    cache.close()
    as_rows = dict.fromkeys(["2-dense", "4-window", "4-qwen4exp", "4-draft", "4-mtp"], "rows")
    assert hits == as_rows | {"4-lfm2": "whole", "4-deepseek4": "whole"}
    assert {each["title"] for each in run("ls", directory)["conversations"]} == set(all_files)


@pytest.mark.parametrize("name", ["4-lfm2", "4-deepseek4", "4-mtp"])
def test_sections_without_layers_or_cells_go_through_the_cache(all_files, directory, tmp_path, name):
    original = slot_file.parse(mapping.mapped(all_files[name]))
    codec, cache = Codec(original, None if name == "4-mtp" else Window(32)), open_cache(directory)
    store, prompt = (
        RowStore(for_tokens(cache, Identity(name), codec.layout), codec),
        Tokens.of([*original.tokens.ids, 0]),
    )
    store.park(original, b"salt", [Stop(32)])
    assert store.rebuild(prompt, b"salt", store.match(prompt, b"salt"), path := tmp_path / "rebuilt").tokens == 32
    cache.close()
    sections, _, draft = path.read_bytes().partition(b"SDFT")
    assert sections == all_files[name].read_bytes().partition(b"SCKP")[0]
    # The drafter's own state is left out, so the last number, which is its size, is 0.
    assert bool(draft) == (name == "4-mtp") and draft[:-8] in all_files[name].read_bytes()


def test_what_goes_into_keys_stays_as_it_is():
    digest = Conversation.of_chat({"messages": opening()}).digests[-1]
    assert (owner_of(b"key").hex()[:16], digest.hex()[:16]) == ("2c70e12b7a0646f9", "f65634fbc18c7f08")
    assert (len(probing.TEXT), probing.TEXT[:24], probing.TOKENS) == (360, "Seven grey herons waded ", 32)


def test_cells_in_any_order_give_the_same_rows(files):
    file = slot_file.parse(mapping.mapped(files["4-qwen4exp"]))
    codec, order = Codec(file, None), np.random.default_rng(0).permutation(32)
    before = {name: rows.copy() for name, rows in codec.snapshot(file, 32).kv.items()}
    for array in (array for section in file.sections if section.streams for array in section.arrays):
        array[:] = array[order]
    assert all(np.array_equal(rows, before[name]) for name, rows in codec.snapshot(file, 32).kv.items())


def test_a_state_that_does_not_end_with_its_rows_is_not_parked(files):
    codec = Codec(file := slot_file.parse(mapping.mapped(files["2-hybrid"])), None)
    file.sections[1].positions[:] += 1
    assert codec.snapshot(file, 32) is None


@pytest.mark.parametrize("name", [*WINDOWS, "4-lfm2", "4-deepseek4"])
def test_a_cut_or_garbled_file_is_read_or_called_unknown(all_files, name):
    data, rng, unknown = np.fromfile(all_files[name], np.uint8), random.Random(0), 0
    for trial in range(600):
        garbled = data[: rng.randrange(len(data))] if trial % 3 == 0 else data.copy()
        if trial % 3:
            garbled[rng.randrange(1100)] = rng.choice([0, 1, 2, 128, 255])
        try:
            slot_file.parse(garbled)
        except UnknownLayout:
            unknown += 1
    assert unknown > 200


def test_a_models_window_and_shards(tmp_path):
    paths = [gguf_models.language_model(tmp_path / f"{kind}.gguf", kind) for kind in ("window", "qwen4exp")]
    assert list(map(gguf.sliding_window, paths)) == [Window(gguf_models.WINDOW), None]
    assert [path.name for path in gguf.shards(tmp_path / "m-00001-of-00002.gguf")][1:] == ["m-00002-of-00002.gguf"]


def test_a_scratch_file_that_does_not_fit_in_ram_goes_to_the_disk(tmp_path):
    scratch = Scratch(None, tmp_path / "spill", lambda: 1 << 40)
    small, large = scratch.new(1), scratch.new(shutil.disk_usage(scratch.directory).total)
    for file in (small, large):
        (scratch.directory / file.name).write_bytes(b"rows")
    assert (small.path.parent, large.path.parent.parent) == (scratch.directory, tmp_path / "spill")
    assert large.path.read_bytes() == b"rows" and large.path.parent.stat().st_mode & 0o077 == 0
    scratch.close()
    assert not scratch.directory.exists() and list((tmp_path / "spill").iterdir()) == []


def test_scratch_files_that_are_not_written_yet_count_against_the_free_ram(tmp_path):
    scratch = Scratch(None, tmp_path / "spill", lambda: 3000)
    first, second, third = (scratch.new(1000) for _ in range(3))
    assert [file.path.parent == scratch.directory for file in (first, second, third)] == [True, True, False]
    first.remove()
    assert scratch.new(1000).path.parent == scratch.directory
    scratch.close()
