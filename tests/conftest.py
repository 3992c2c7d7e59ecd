import json

import pytest

from strata_tiers.blocks import invariants
from strata_tiers.cli import main

from .support.engine import Engine


@pytest.fixture(autouse=True)
def private_digest_memo(tmp_path_factory, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path_factory.getbasetemp() / "memo")


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "kv"


@pytest.fixture
def start(directory):
    """Opens engines on the test's directory. Each that is still open at the end has its invariants checked."""
    engines = []

    def start(*arguments, **settings):
        engines.append(Engine(settings.pop("directory", directory), *arguments, **settings))
        return engines[-1]

    yield start
    for engine in engines:
        try:
            if engine.cache._accepting and engine.check_at_end:
                invariants.check(engine.manager, idle=False)
        finally:
            engine.close()


@pytest.fixture
def run(capsys):
    """Runs a subcommand, and returns its one JSON object."""

    def run(*arguments, code=0):
        assert main([*map(str, arguments), "--json"]) == code
        return json.loads(capsys.readouterr().out)

    return run
