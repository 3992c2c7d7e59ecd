"""`Config`: its values, its files, an engine's flags, and the sizes that it picks by itself."""

import argparse
import contextlib
import dataclasses
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata_tiers import Config, ConfigError
from strata_tiers.config.flags import FLAGS
from strata_tiers.tiers import capacity

MIB = 1 << 20
GIB = 1 << 30
ENGINE_ARGS = [
    "--model",
    "m.gguf",
    "--kv-persist",
    "--kv-persist-dir",
    "~/kv",
    "--kv-persist-max-mib=1024",
    "--kv-persist-identity",
    "build 7",
    "--conversation-cache-mib",
    "8192",
    "--conversation-cache-min-free-mib",
    "100",
    "--conversation-cache-min-tokens",
    "512",
    "--kv-resident",
    "32768",
    "--prompt-cache",
    "4",
    "--prompt-cache-every=8192",
    "--kv-type",
    "int8",
    "--prompt",
    "hello",
]
SPILL = ["--conversation-spill-dir", "spill/", "--conversation-spill-mib", "32768"]
ENGINE_CONFIG = Config(
    Path.home() / "kv",
    disk=GIB,
    identity_text="build 7",
    ram=8 * GIB,
    ram_min_free=100 * MIB,
    min_tokens=512,
    resident_tokens=32768,
    checkpoints=4,
    checkpoint_every=8192,
)


@pytest.fixture
def load(tmp_path):
    """Writes a file with this text, or with this document as JSON, and loads it."""

    def load(content, name="config.json", encoding="utf-8"):
        text = content if isinstance(content, str) else json.dumps(content, indent=1)
        (tmp_path / name).write_bytes(text.encode(encoding))
        return Config.load(tmp_path / name)

    return load


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("8GiB", 8 * GIB),
        ("8 gib", 8 * GIB),
        ("8G", 8 * GIB),
        ("8Gi", 8 * GIB),
        ("8GB", 8 * 10**9),
        (" 1.5 MiB ", 3 * MIB // 2),
        ("8\u00a0GiB", 8 * GIB),
        ("512", 512),
        ("512 bytes", 512),
        ("1_024k", MIB),
        (4096, 4096),
        (2e9, 2 * 10**9),
        ("AUTO", "auto"),
    ],
)
def test_sizes(text, size):
    assert Config(ram=text).ram == size


@pytest.mark.parametrize(
    "settings",
    [
        *(
            {"ram": value}
            for value in ("8 goats", "1,5GB", "", -1, 0.5, "0.5", True, None, float("nan"), "9" * 30 + "TB", [1])
        ),
        {"block": 5000},
        {"block": "auto"},
        {"disk_io": "mmap"},
        {"checkpoints": 0},
        {"checkpoints": "6"},
        {"warm": "no"},
        {"engine_close_s": -1},
        {"io_timeout_s": 0},
        {"directory": ""},
        {"directory": 3},
        {"save": None},
    ],
)
def test_a_bad_value_names_its_key(settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        Config(**settings)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_our_own_files(load, encoding):
    expected = Config("~/José", ram="2GiB", eviction="adaptive")
    assert expected.directory == Path.home() / "José"
    toml = 'directory = "~/José"\r\nram = "2 GiB"\r\neviction = "adaptive"\r\n'
    assert load(toml, "a.toml", encoding) == expected
    assert load("[strata_tiers]\n" + toml, "a.conf", encoding) == expected
    assert load({"directory": "~/José", "ram": 2 * GIB, "eviction": "adaptive"}, encoding=encoding) == expected


def test_an_engines_file(load):
    document = {"exe": "strata", "port": 8080, "engine_close_s": 20, "args": ENGINE_ARGS}
    assert load(document, encoding="utf-8-sig") == dataclasses.replace(ENGINE_CONFIG, engine_close_s=20)


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ([], Config()),
        (["--kv-persist"], Config("data/kv-cache", ram=0)),
        (["--kv-persist-dir", "kv"], Config()),
        (["--conversation-cache-mib", 64], Config(ram="64MiB")),
        (["--conversation-cache-save", "kv", "--conversation-cache-save-max-gib", "1.5"], Config("kv", disk="1536MiB")),
        (["--kv-persist", "--kv-persist-dir=kv/", "--conversation-cache-save=kv"], Config("kv", ram=0)),
        (["--kv-resident", "32768", "--batch", "2", "--kv-resident=8"], Config(resident_tokens=8)),
        (["--kv-resident", "0"], Config()),
        (["--kv-persist", "--kv-persist=false"], Config()),
        (
            [f"--conversation-cache-{name}=4" for name in ("slots", "park-gain", "rewind-keep", "swap-block-mib")],
            Config(),
        ),
        ([*SPILL, "--conversation-spill-persist"], Config("spill.strata-tiers", disk="32GiB")),
        ([*SPILL, "--conversation-spill-persist", "--conversation-spill-mib", "0"], Config()),
    ],
)
def test_what_flags_imply(load, args, expected):
    assert load({"args": args}) == expected


def test_paths_are_relative_to_the_engines_cwd(load, tmp_path):
    assert load({"cwd": str(tmp_path), "args": ["--kv-persist"]}).directory == tmp_path / "data/kv-cache"
    assert load({"cwd": "/srv", "args": ["--conversation-cache-save", str(tmp_path)]}).directory == tmp_path


@pytest.mark.parametrize(
    ("args", "warning"),
    [(SPILL, "needs --conversation-spill-persist"), (["--conversation-cache-compression"], "is ignored")],
)
def test_a_flag_that_has_no_effect_is_named(load, caplog, args, warning):
    assert load({"args": args}) == Config()
    assert warning in caplog.text


def test_an_engines_file_may_have_a_section_of_ours(load):
    assert load({"args": ["--kv-persist"], "strata_tiers": {"ram": "1GiB"}}) == Config("data/kv-cache", ram=GIB)


def test_the_flags_on_a_command_line():
    parser = argparse.ArgumentParser()
    Config.add_arguments(parser)
    arguments, _ = parser.parse_known_args(ENGINE_ARGS[:-2])
    assert Config.from_arguments(arguments) == ENGINE_CONFIG
    assert Config.from_arguments(parser.parse_args([]), vram=0) == Config(vram=0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"direktory": "kv"}, "'direktory'; did you mean 'directory'"),
        ({"args": ["--kv-presist"]}, "--kv-presist; did you mean --kv-persist"),
        ({"args": ["--kv_persist_dir", "x"]}, "did you mean --kv-persist-dir"),
        ({"args": ["--kv-persist-dir x"]}, "two strings"),
        ({"args": [], "engine_close": 3}, "did you mean 'engine_close_s'"),
        (
            {"args": ["--kv-persist-dir", "a", "--conversation-cache-save", "b"]},
            "--kv-persist-dir a conflicts with --conversation-cache-save b",
        ),
        ({"args": ["--kv-persist-max-mib", "1", "--conversation-cache-save-max-gib", "1"]}, "max-mib 1 conflicts with"),
        ({"args": ["--prompt-cache=2"], "strata_tiers": {"checkpoints": 3}}, "checkpoints = 3 conflicts"),
        ({"args": ["--kv-resident", "--other"]}, "--kv-resident needs a value"),
        ({"args": ["--kv-resident", "many"]}, "--kv-resident needs a whole number"),
        ({"args": "--kv-persist"}, "list"),
        ({"args": SPILL, "strata_tiers": {"directory": "spill/kv"}}, "which the engine manages"),
        ({"args": ["--conversation-cache-save", "kv"], "slot_save_path": "kv"}, "folder of slot_save_path"),
        ({"args": ["--kv-persist"], "cwd": 7}, "cwd must be a path"),
        ('{"ram": 1, "ram": 2}', "'ram' is given twice"),
        ('{"directory": "C:\\new"}', "Windows path"),
        ("[1]", "one object"),
        ("{", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        (" " * (MIB + 1), "at most"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_in_a_file_is_named(load, content, message):
    with pytest.raises(ConfigError, match=rf"config\.json: .*{message}"):
        load(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"nowhere\.toml: cannot be read"):
        Config.load(tmp_path / "nowhere.toml")


KEYS = st.sampled_from([*(item.name for item in dataclasses.fields(Config)), "args", "strata_tiers"])
WORDS = st.sampled_from([*FLAGS, "--kv-persist", "auto", "1GiB", "12", "~nobody", "-", "="]) | st.text(max_size=12)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)
DOCUMENTS = st.dictionaries(KEYS, VALUES, max_size=3) | st.fixed_dictionaries({"args": st.lists(WORDS, max_size=5)})


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(data=DOCUMENTS.map(lambda document: json.dumps(document).encode()) | st.binary(max_size=40))
def test_garbage_is_a_config_or_a_config_error(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "garbage"
    path.write_bytes(data)
    with contextlib.suppress(ConfigError):
        config = Config.load(path)
        assert dataclasses.replace(config) == config


@pytest.mark.parametrize(
    ("line", "files"),
    [
        (
            "0::/pod/app",
            {
                "pod/memory.max": 100,
                "pod/memory.current": 70,
                "pod/memory.stat": "inactive_file 20",
                "pod/app/memory.max": "max",
            },
        ),
        (
            "4:memory:/docker/1",
            {
                "memory/memory.limit_in_bytes": 100,
                "memory/memory.usage_in_bytes": 70,
                "memory/memory.stat": "total_inactive_file 20",
            },
        ),
    ],
)
def test_free_ram_is_within_the_containers_limit(tmp_path, line, files):
    for name, value in (files | {"membership": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    # The limit is 100 and 70 are in use, of which the kernel can reclaim 20.
    assert capacity.free_ram_bytes(tmp_path, tmp_path / "membership") == 50


@pytest.mark.parametrize(("free", "quota"), [(500 * GIB, 30 * GIB), (20 * GIB, 18 * GIB), (GIB, GIB // 2)])
def test_the_default_quota_is_what_safely_fits(tmp_path, monkeypatch, free, quota):
    monkeypatch.setattr("shutil.disk_usage", lambda path: argparse.Namespace(free=free))
    assert capacity.auto_quota_bytes(tmp_path / "not" / "yet") == quota
