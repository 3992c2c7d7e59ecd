"""These tests run the real clients. `make test-agents` installs them, and says where in STRATA_TEST_AGENTS."""

import os

import psutil
import pytest

from .clients import CLAUDE, CLIENTS, CODEX, OPENCODE, User
from .mock_server import MockServer
from .recording import record

if "STRATA_TEST_AGENTS" not in os.environ:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session", autouse=True)
def no_network():
    """The clients call their makers' servers if they can."""
    interfaces = [name for name, state in psutil.net_if_stats().items() if state.isup]
    if interfaces != ["lo"]:
        pytest.exit("the real clients may run only in a network namespace of their own: use `make test-agents`", 1)


def _recorded(client, tmp_path_factory):
    with MockServer() as server:
        return record(User(client, server, tmp_path_factory.mktemp(client.name)))


@pytest.fixture(scope="session")
def claude(tmp_path_factory):
    return _recorded(CLAUDE, tmp_path_factory)


@pytest.fixture(scope="session")
def codex(tmp_path_factory):
    return _recorded(CODEX, tmp_path_factory)


@pytest.fixture(scope="session")
def opencode(tmp_path_factory):
    return _recorded(OPENCODE, tmp_path_factory)


@pytest.fixture(params=CLIENTS.values(), ids=CLIENTS)
def client(request):
    return request.param


@pytest.fixture
def recording(client, request):
    """The `Recording` of each client in turn. The three fixtures above have one client's each."""
    return request.getfixturevalue(client.name)
