"""A caller's mistake gets an error that names it, and changes nothing."""

import os
import pickle

import ml_dtypes
import numpy as np
import pytest

from strata_tiers import (
    Config,
    ConfigError,
    Identity,
    Layout,
    Media,
    Part,
    StrataError,
    TieredCache,
    UsageError,
    identity,
)
from strata_tiers.stress import synthetic

from ..support.engine import HYBRID, tokens

IDS = tokens(40)
KV = synthetic.blank_rows(HYBRID, 40)
STATE = synthetic.blank_state(HYBRID)


@pytest.mark.parametrize("call", ["park", "restore"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kv": {"k": KV["k"]}}, "lacks the part 'v'"),
        ({"kv": KV | {"x": KV["k"]}}, "'x', which is not in the layout"),
        ({"kv": [KV["k"]]}, "must map part names"),
        ({"kv": KV | {"v": KV["v"][:10]}}, r"kv\['v'\] has 10 rows"),
        ({"kv": KV | {"v": KV["v"][:, :1]}}, r"has shape \(40, 1, 4, 8\)"),
        ({"kv": KV | {"v": KV["v"].view("int16")}}, "has dtype int16"),
        ({"kv": KV | {"v": KV["v"].view(">f2")}}, "has dtype >f2"),
        ({"kv": KV | {"v": [1.0]}}, "numpy, torch or cupy"),
        ({"state": STATE | {"position": np.zeros(1, "int64")}}, r"state\['position'\] has shape"),
        ({"state": {}}, "lacks the part"),
        ({"tokens": [IDS]}, "flat run of integers"),
        ({"tokens": np.array([IDS])}, "one-dimensional"),
        ({"tokens": [1.5]}, "integers"),
        ({"tokens": [[1], 2]}, "integers"),
        ({"tokens": "text"}, "not a str"),
        ({"tokens": [-1]}, "from 0 to"),
        ({"tokens": [2**32]}, "from 0 to"),
        ({"tokens": range(10**12)}, "past the limit"),
        ({"media": [Media(30, 11, b"x")]}, "past the 40 tokens"),
        ({"media": [Media(3, 5, b"x"), Media(7, 1, b"y")]}, "overlap"),
        ({"media": [(3, 5, b"x")]}, "list of Media"),
        ({"media": Media(3, 5, b"x")}, "list of Media"),
        ({"salt": 7}, "salt"),
    ],
)
def test_wrong_arguments(start, call, change, message):
    engine = start(HYBRID)
    engine.park(IDS[:30]).wait()
    stored = set(engine.shared.tree.entries)
    arguments = {"tokens": IDS, "kv": KV, "state": STATE} | change
    with pytest.raises(UsageError, match=message):
        getattr(engine.cache, call)(arguments.pop("tokens"), **arguments)
    assert set(engine.shared.tree.entries) == stored
    assert set(KV["k"].tobytes()) == {0xA5}  # The byte that blank rows are filled with.
    engine.check()


def test_a_restore_needs_somewhere_to_write(start):
    cache = start(HYBRID).cache
    with pytest.raises(UsageError, match="pass arrays for it"):
        cache.restore(IDS, KV)
    with pytest.raises(UsageError, match="read-only"):
        cache.restore(IDS, KV | {"k": np.broadcast_to(KV["k"][0], KV["k"].shape)}, STATE)


def test_a_base_must_be_a_result_for_this_identity(start):
    with pytest.raises(UsageError, match="base must be a result"):
        start().park(IDS, base=30)
    with pytest.raises(UsageError, match="another identity"):
        start().park(IDS, base=start(model="other").park(IDS))


def test_use_after_close(start):
    engine = start()
    parked = engine.park(IDS)
    sequence = engine.cache.open(IDS)
    assert engine.close() == engine.close()
    parked.wait()
    for call in (lambda: engine.park(IDS), lambda: engine.reach(IDS), engine.stats, lambda: sequence.truncate(0)):
        with pytest.raises(UsageError, match="closed"):
            call()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Layout({}), "at least one required part"),
        (lambda: Layout({"k": ((2, 0), "int8")}), "part 'k': a shape"),
        (lambda: Layout({"k": (4, "int8")}), "part 'k': a shape"),
        (lambda: Layout({"k": ((4,), "int7")}), "unknown dtype"),
        (lambda: Layout({"k": ((4,), None)}), "unknown dtype"),
        (lambda: Layout({"k": ((4,), object)}), "not a plain number"),
        (lambda: Layout({"k": "int8"}), r"\(shape, dtype\)"),
        (lambda: Layout({"k": ((10**6, 10**6), "int8")}), "the limit is"),
        (lambda: Layout({str(i): ((1,), "int8") for i in range(5000)}), "the limit is"),
        (lambda: Layout({"k": ((4,), "int8")}, {"s": Part((4,), "int8", optional=True)}), "cannot be optional"),
        (lambda: Part((4,), "int8", every=0), "every"),
        (lambda: Identity(""), "non-empty"),
        (lambda: Identity("m", scale=float("nan")), "'scale' is not a JSON value"),
        (lambda: Identity("m", dtype=np.int8), "'dtype' is not a JSON value"),
        (lambda: Identity.from_files(["no-such-file"]), "no-such-file"),
        (lambda: Identity.from_files([]), "at least one"),
        (lambda: Media(0, 0, b"x"), "length"),
        (lambda: Media(0, 1, "hex"), "bytes"),
        (lambda: TieredCache(Config(), "model", HYBRID), "identity must be"),
    ],
)
def test_wrong_descriptions(make, message):
    with pytest.raises(StrataError, match=message):
        make()


def test_wrong_directories_and_quotas(start, tmp_path):
    (tmp_path / "file").write_text("mine")
    for path in (tmp_path / "file", tmp_path / "file" / "below"):
        with pytest.raises(ConfigError, match="cannot be the cache directory"):
            start(directory=path)
    with pytest.raises(ConfigError, match="cannot hold a block"):
        start(disk=5000)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_descriptions_can_be_sent_to_another_process():
    for value in (HYBRID, Identity("m", a=[1]), Config("kv", ram="1GiB")):
        assert pickle.loads(pickle.dumps(value)) == value


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "bool", "complex64"])
def test_torch_and_numpy_arrays_are_interchangeable(start, dtype):
    torch = pytest.importorskip("torch")
    cache = start(Layout({"k": ((3, 5), getattr(torch, dtype))})).cache
    source = torch.randn(5, 40, 3).to(getattr(torch, dtype)).permute(1, 2, 0)
    out = np.zeros((40, 3, 5), getattr(ml_dtypes, dtype, dtype))
    cache.park(torch.tensor(IDS), {"k": source})
    assert cache.restore([*IDS, 0], {"k": out}).tokens == 40
    assert out.tobytes() == source.contiguous().view(torch.uint8).numpy().tobytes()


def test_weights_are_hashed_once_and_again_when_one_changes(tmp_path, monkeypatch):
    path = tmp_path / "model.safetensors"
    hashed = []
    original = identity._hash_file

    def hash_and_note(path):
        hashed.append(path)
        return original(path)

    monkeypatch.setattr(identity, "_hash_file", hash_and_note)
    path.write_bytes(bytes(1000))
    first = Identity.from_files([path], kv_type="int8")
    assert Identity.from_files([path], kv_type="int8") == first
    assert len(hashed) == 1
    times = path.stat().st_atime_ns, path.stat().st_mtime_ns
    path.write_bytes(bytes(500) + b"\1" + bytes(499))
    if os.name == "posix":  # There the change time still tells.
        os.utime(path, ns=times)
    assert Identity.from_files([path], kv_type="int8") != first
