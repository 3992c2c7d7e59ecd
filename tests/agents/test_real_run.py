"""`strata-tiers run` with the real clients, for a user who has each of them set up for a cloud."""

import json

import pytest

from .clients import CLAUDE, CODEX, OPENCODE, User
from .mock_server import MODEL, MockServer

KEY = "made-up-key"
SECRET = "made-up-cloud-secret"


def set_up_claude(user, cloud_url):
    variables = {
        "ANTHROPIC_BASE_URL": cloud_url,
        "ANTHROPIC_API_KEY": SECRET,
        "ANTHROPIC_AUTH_TOKEN": SECRET,
        "ANTHROPIC_CUSTOM_HEADERS": f"X-Gateway-Key: {SECRET}",
        "ANTHROPIC_MODEL": "large",
        "ANTHROPIC_SMALL_FAST_MODEL": "small",
        "CLAUDE_CODE_OAUTH_TOKEN": SECRET,
        "CLAUDE_CODE_SUBAGENT_MODEL": "small",
        "CLAUDE_CODE_USE_BEDROCK": "1",
        "CLAUDE_CODE_SKIP_BEDROCK_AUTH": "1",
        "ANTHROPIC_BEDROCK_BASE_URL": cloud_url,
    }
    user.environment |= variables
    settings = {"model": "large", "apiKeyHelper": f"echo {SECRET}", "env": variables}
    login = {"accessToken": SECRET, "refreshToken": SECRET, "expiresAt": 4e12, "scopes": ["user:inference"]}
    return {
        ".claude/settings.json": settings,
        ".claude/.credentials.json": {"claudeAiOauth": login},
        "project/.claude/settings.local.json": settings,
    }


def set_up_codex(user, cloud_url):
    user.environment |= {"OPENAI_API_KEY": SECRET, "CODEX_API_KEY": SECRET, "OPENAI_BASE_URL": f"{cloud_url}/v1"}
    config = f"""
        model = "large"
        model_provider = "cloud"
        [model_providers.cloud]
        name = "cloud"
        base_url = "{cloud_url}/v1"
        env_key = "OPENAI_API_KEY"
    """
    return {".codex/config.toml": config, ".codex/auth.json": {"OPENAI_API_KEY": SECRET}}


def set_up_opencode(user, cloud_url):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{cloud_url}/v1", "apiKey": SECRET},
        "models": {"large": {}, "small": {}},
    }
    config = {
        "$schema": "https://opencode.ai/config.json",  # OpenCode adds this to a file that lacks it.
        "model": "cloud/large",
        "small_model": "cloud/small",
        "agent": {"build": {"model": "cloud/large"}, "general": {"model": "cloud/small"}},
        "provider": {"cloud": provider},
    }
    user.environment |= {"OPENCODE_CONFIG_CONTENT": json.dumps(config), "OPENCODE_DISABLE_MODELS_FETCH": "1"}
    return {".config/opencode/opencode.json": config, "project/opencode.json": config}


SET_UP = {"claude": set_up_claude, "codex": set_up_codex, "opencode": set_up_opencode}


@pytest.fixture
def server():
    with MockServer(KEY) as server:
        yield server


@pytest.fixture
def cloud():
    with MockServer() as cloud:
        yield cloud


@pytest.fixture
def user_of(server, cloud, tmp_path):
    """Makes a user of that client. At the end, their files must be as they were, and hold nothing of our settings."""
    contents = {}

    def user_of(client):
        user = User(client, server, tmp_path)
        user.environment["LLAMA_API_KEY"] = KEY
        for name, content in SET_UP[client.name](user, cloud.url).items():
            user.write(name, content)
            contents[name] = (tmp_path / name).read_bytes()
        return user

    yield user_of
    assert {name: (tmp_path / name).read_bytes() for name in contents} == contents
    config_files = [path for pattern in ("*.json", "*.jsonc", "*.toml") for path in tmp_path.rglob(pattern)]
    for ours in (KEY, server.url):
        assert [path for path in config_files if path.is_file() and ours.encode() in path.read_bytes()] == []


def test_every_chat_goes_to_the_server_with_its_key_and_no_other(client, user_of, server, cloud):
    user = user_of(client)
    user.environment["HTTP_PROXY"] = cloud.url
    chats = user.ask_for_a_subagent("How many files are there?")
    assert len({frozenset(chat.tool_names) for chat in chats if chat.tool_names}) == 2, "a subagent has its own tools"
    assert {(chat.body["model"], chat.headers["authorization"]) for chat in chats} == {(MODEL, f"Bearer {KEY}")}
    assert SECRET not in str(server.requests)
    # Codex also tries its maker's servers through the proxy, as it does without `run`.
    assert [request.path for request in cloud.requests if request.method != "CONNECT"] == []


def test_claude_sends_no_stamp(user_of):
    [chat] = user_of(CLAUDE).ask("Hello?")
    assert "x-anthropic-billing-header" not in str(chat.body)


def test_claude_keeps_the_users_permissions(user_of, server):
    user = user_of(CLAUDE)
    user.write("project/.claude/settings.json", {"permissions": {"deny": ["Bash(echo:*)"]}})
    server.calls = [CLAUDE.shell_call]
    [result] = user.ask("Hello?")[-1].body["messages"][-1]["content"]
    assert "denied" in result["content"]


def test_codex_keeps_our_settings_beside_the_users_own_overrides(user_of):
    user = user_of(CODEX)
    user.write(".codex/work.config.toml", 'model = "large"\nmodel_provider = "cloud"\n')
    [chat] = user.ask("Hello?", arguments=["--profile", "work", "-c", 'model_reasoning_effort="low"'])
    assert (chat.body["model"], chat.body["reasoning"]["effort"]) == (MODEL, "low")


def test_opencode_does_not_take_a_resumed_session_back_to_its_cloud(user_of, cloud):
    user = user_of(OPENCODE)
    user.call(["opencode", "run", "Is this the cloud?"])
    assert cloud.requests
    cloud.requests.clear()
    [chat] = user.ask("And now?", resume=True)
    assert "Is this the cloud?" in str(chat.body)
    assert cloud.requests == []
