import functools
import json

import pytest

from ..support import gguf_models, servers
from ..support.servers import ENGINE_FLAGS, LLAMA_SERVER, Proxy


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Gives the path of a model by its kind, and a seed after that for other weights."""
    if not LLAMA_SERVER:
        pytest.skip("needs llama-server on PATH")
    folder = tmp_path_factory.mktemp("models")

    @functools.cache
    def model(kind, seed=0):
        path = folder / f"{kind}{seed or ''}.gguf"
        if kind in ("adapter", "projector"):
            return gguf_models.adapter(path) if kind == "adapter" else gguf_models.projector(path, seed)
        return gguf_models.language_model(path, kind, seed)

    return model


@pytest.fixture(scope="session")
def version(models, tmp_path_factory):
    """Of the engine's slot files."""
    engine = servers.engine(["-m", models("dense"), "-c", 512], tmp_path_factory.mktemp("version")).start()
    try:
        engine.call("/slots/0?action=save", {"filename": "empty"})
    finally:
        engine.kill()
    return (engine.slots / "empty").read_bytes()[4]


@pytest.fixture
def version_4(version):
    if version < 4:
        pytest.skip("needs a llama-server that writes version 4: `make test-llama-4`")


@pytest.fixture
def started():
    yield (running := [])
    for server in reversed(running):
        print(server.output()[-4000:])
        if server.process.poll() is None:
            server.stop()


def engine_arguments(model, flags):
    return ["-m", model, "-c", 8192, "-np", 1, *(flags.split() if isinstance(flags, str) else flags)]


@pytest.fixture
def engine(models, started, tmp_path):
    def engine(kind="dense", flags="", seed=0, **more):
        started.append(servers.engine(["-cram", 0, *engine_arguments(models(kind, seed), flags)], tmp_path, **more))
        return started[-1].start()

    return engine


@pytest.fixture
def proxy(started, tmp_path, directory):
    """`settings` are the config's, and `options` the command's."""

    def proxy(options, idle=0, key="", environment=None, **settings):
        defaults = {"directory": str(directory), "block": "64KiB", "ram": "32MiB", "disk": "256MiB", "warm": False}
        (config := tmp_path / f"config{len(started)}.json").write_text(json.dumps(defaults | settings))
        started.append(
            Proxy(["--config", config, "--idle", idle, *options], tmp_path, key=key, environment=environment)
        )
        return started[-1].start()

    return proxy


@pytest.fixture
def serve(proxy, models):
    def serve(kind="dense", flags="", seed=0, **more):
        return proxy(["--", LLAMA_SERVER, *ENGINE_FLAGS, *engine_arguments(models(kind, seed), flags)], **more)

    return serve


@pytest.fixture
def attach(proxy):
    return lambda engine, **more: proxy(["--upstream", engine.url, "--slot-dir", engine.slots], **more)
