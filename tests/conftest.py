"""The fixtures that tests in every folder share."""

import gc
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from strata_tiers.blocks import invariants
from strata_tiers.cli import main
from strata_tiers.transfer.machine import best_copier
from strata_tiers.transfer.portable import PortableCopier

from .support import s3
from .support.engine import Engine
from .support.network import Network

# The same tests run on every machine, so a card is hidden from them and their children. `make test-gpu` uses it.
if os.environ.get("STRATA_TEST_CUDA") != "real":
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
# Hundreds of tests start the program, and compiling the package would double each start.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("starts_first"))


@pytest.fixture(autouse=True)
def private_digest_memo(tmp_path_factory, monkeypatch):
    """Keeps the remembered digests of model files out of the user's own cache folder."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path_factory.getbasetemp() / "memo")


@pytest.fixture(autouse=True)
def no_collection_within_a_short_deadline(request):
    """With torch loaded, a full collection stops every thread for longer than such a deadline."""
    if request.node.get_closest_marker("short_deadline"):
        gc.disable()
        request.addfinalizer(gc.enable)


@pytest.fixture
def directory(tmp_path, request):
    """A cache directory that does not exist yet. With a short deadline it is in RAM, where syncs are quick."""
    if request.node.get_closest_marker("short_deadline") and os.access("/dev/shm", os.W_OK) and os.name == "posix":
        with tempfile.TemporaryDirectory(dir="/dev/shm") as in_memory:
            yield Path(in_memory, "kv")
    else:
        yield tmp_path / "kv"


@pytest.fixture
def start(directory):
    """Opens engines on the test's directory. Each that is still open at the end has its invariants checked."""
    engines = []

    def start(*arguments, **settings):
        engine = Engine(settings.pop("directory", directory), *arguments, **settings)
        engines.append(engine)
        return engine

    yield start
    for engine in engines:
        try:
            if engine.cache._gate.is_open and engine.check_at_end:
                invariants.check(engine.manager, idle=False)
        finally:
            engine.close()


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    pytest.importorskip("obstore")
    if not s3.WEED:
        pytest.skip("needs SeaweedFS's weed on PATH")
    with s3.seaweed(tmp_path_factory.mktemp("seaweed")) as port:
        yield port


@pytest.fixture
def bucket(s3_port, monkeypatch):
    """A prefix of the test's own on the S3 server. Ask for it before the engines, so that it outlasts them."""
    with Network(s3_port) as network:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in s3.environment(network.url).items():
            monkeypatch.setenv(name, value)
        yield s3.Bucket(s3_port, network)


@pytest.fixture(params=[best_copier, PortableCopier], ids=["native", "portable"])
def copier(request):
    return request.param


@pytest.fixture
def small_file_system(tmp_path):
    """A folder with room for 1 MiB."""
    folder = tmp_path / "small"
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder]
    if sys.platform != "linux" or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a file system")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def run(capsys):
    """Runs a subcommand, and returns its one JSON object."""

    def run(*arguments, code=0):
        assert main([*map(str, arguments), "--json"]) == code
        return json.loads(capsys.readouterr().out)

    return run
