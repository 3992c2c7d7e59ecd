import functools
import json
import string

import pytest

from ..support import gguf_models, servers
from ..support.servers import EXACT_FLAGS, IK_SERVER, LLAMA_SERVER, LLAMA_SERVER_4, Proxy

MERGED_PAIRS = [first + second for first in string.ascii_lowercase for second in "aeioustnrg"]


@pytest.fixture
def program(request):
    """The llama-server that a test runs: the one on PATH, unless it asks for `version_4`, `each_version` or `ik`."""
    if "each_version" in request.fixturenames:
        return request.getfixturevalue("each_version")
    if "ik" in request.fixturenames:
        return request.getfixturevalue("ik")
    if "version_4" in request.fixturenames:
        return request.getfixturevalue("version_4")
    if not LLAMA_SERVER:
        pytest.skip("needs llama-server on PATH")
    return LLAMA_SERVER


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Gives the path of a model by its kind, and a seed after that for other weights."""
    folder = tmp_path_factory.mktemp("models")

    @functools.cache
    def model(kind, seed=0):
        path = folder / f"{kind}{seed or ''}.gguf"
        if kind in ("adapter", "projector"):
            return gguf_models.adapter(path) if kind == "adapter" else gguf_models.projector(path, seed)
        if kind == "ik hybrid":
            return gguf_models.language_model(path, "hybrid", seed, state_head=gguf_models.IK_STATE_HEAD)
        if kind == "half characters":  # In UTF-8, these bytes only ever continue a character.
            return gguf_models.language_model(path, "dense", seed, says=range(0x80, 0xC0))
        if kind == "merging":
            return gguf_models.language_model(path, "dense", seed, merged=MERGED_PAIRS)
        if kind == "dense":  # Most tests use it. Two layers are the fewest in which a row depends on earlier tokens.
            return gguf_models.language_model(path, kind, seed, layers=2)
        return gguf_models.language_model(path, kind, seed)

    return model


@pytest.fixture(scope="session")
def version_of(models, tmp_path_factory):
    """Gives the version of the slot files that a llama-server writes."""

    @functools.cache
    def version_of(program):
        engine = servers.engine(["-m", models("dense"), "-c", 512], tmp_path_factory.mktemp("version"), program).start()
        try:
            engine.call("/slots/0?action=save", {"filename": "empty"})
        finally:
            engine.kill()
        return (engine.slots / "empty").read_bytes()[4]

    return version_of


@pytest.fixture
def version(version_of, program):
    return version_of(program)


def program_of_version(version, version_of):
    for program in (LLAMA_SERVER, LLAMA_SERVER_4):
        if program and version_of(program) == version:
            return program
    pytest.skip(f"needs a llama-server that writes version {version}: see docs/testing.md")


@pytest.fixture
def version_4(version_of):
    return program_of_version(4, version_of)


@pytest.fixture
def ik():
    return IK_SERVER or pytest.skip("needs ik_llama.cpp: make test-ik")


@pytest.fixture(params=[2, 4], ids=["version 2", "version 4"])
def each_version(request, version_of):
    return program_of_version(request.param, version_of)


@pytest.fixture
def started():
    yield (running := [])
    for server in reversed(running):
        print(server.output()[-4000:])
        if server.command[0] == IK_SERVER:  # Once it has lost a thread, it no longer ends when it is asked to.
            server.kill()
        elif server.process.poll() is None:
            server.stop()


def engine_arguments(model, flags, program=None):
    exact = [] if program and program == IK_SERVER else EXACT_FLAGS  # ik_llama.cpp is exact as it is.
    return ["-m", model, "-c", 8192, "-np", 1, *exact, *(flags.split() if isinstance(flags, str) else flags)]


@pytest.fixture
def engine(program, models, started, tmp_path):
    def engine(kind="dense", flags="", seed=0, **more):
        started.append(
            servers.engine(
                ["-cram", 0, *engine_arguments(models(kind, seed), flags, program)], tmp_path, program, **more
            )
        )
        return started[-1].start()

    return engine


@pytest.fixture
def proxy(started, tmp_path, directory):
    """`settings` are the config's. `ours` and `options` are the command's.

    Unless a test asks otherwise, each turn is saved at once, and what the engine reads does not depend on the clock.
    """

    def proxy(options, idle=0, ours=("--no-read-ahead",), key="", environment=None, **settings):
        defaults = {"directory": str(directory), "block": "64KiB", "ram": "32MiB", "disk": "256MiB", "warm": False}
        (config := tmp_path / f"config{len(started)}.json").write_text(json.dumps(defaults | settings))
        own = [*ours] if idle is None else ["--idle", idle, *ours]
        started.append(Proxy(["--config", config, *own, *options], tmp_path, key=key, environment=environment))
        return started[-1].start()

    return proxy


@pytest.fixture
def serve(program, proxy, models):
    def serve(kind="dense", flags="", seed=0, **more):
        return proxy(
            ["--", *servers.command_of(program), *engine_arguments(models(kind, seed), flags, program)], **more
        )

    return serve


@pytest.fixture
def attach(proxy):
    return lambda engine, **more: proxy(["--upstream", engine.url, "--slot-dir", engine.slots], **more)


@pytest.fixture
def strata(started, tmp_path):
    def strata(key="", config=None, **stand_in):
        started.append(servers.StrataStandIn(tmp_path, key, config, **stand_in))
        return started[-1].start()

    return strata
