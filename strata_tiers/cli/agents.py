"""The settings that point each coding agent at a served model. docs/agents.md shows the same ones, to copy by hand."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

from ..errors import ConfigError
from .served_model import JsonReply, ServedModel

# The name under which Codex and OpenCode list the server.
_PROVIDER = "strata-tiers"
# An engine sends nothing while it reads a prompt, and each agent would give up after some minutes and ask again.
_SILENCE_MS = 3_600_000
_MOST_REPLY_TOKENS = 32_000  # What the agents keep free for a reply by default.
_CONTEXT_PER_REPLY = 8


@dataclass(frozen=True)
class AgentSettings:
    """What is changed for the agent's process. A key goes in `variables`, because `ps` shows arguments to everyone."""

    variables: dict[str, str]
    removed_variables: list[str] = field(default_factory=list)
    arguments: list[str] = field(default_factory=list)  # They go before the user's.


@dataclass(frozen=True)
class Agent:
    npm_package: str
    configure: Callable[[ServedModel, Mapping[str, str]], AgentSettings]

    def settings(self, model: ServedModel, environment: Mapping[str, str]) -> AgentSettings:
        """What points this agent at `model`, if the user's variables are `environment`."""
        own = self.configure(model, environment)
        return replace(own, variables=own.variables | _proxy_exception(model.server.url, environment))


def _proxy_exception(url: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Variables that exempt the server from the user's proxy, if there is one.

    The agents would send even a request for a loopback address, with its prompt and key, to that proxy.
    """
    if not any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in environment):
        return {}
    hosts = [environment[name] for name in ("no_proxy", "NO_PROXY") if environment.get(name)]
    hosts.append(urlsplit(url).hostname or "")
    value = "*" if "*" in hosts else ",".join(dict.fromkeys(hosts))  # Most programs honour a * only if it is alone.
    return {"no_proxy": value, "NO_PROXY": value}


def _reply_tokens(model: ServedModel) -> int:
    """An agent keeps this much of the context free for a reply. Its default would take most of a small context."""
    return min(_MOST_REPLY_TOKENS, model.context_tokens // _CONTEXT_PER_REPLY)


# Claude Code.

# The variables that choose another provider, address or model, or that hold a credential. Each new cloud gets a
# CLAUDE_CODE_USE_ switch, so all of those go, except for the ones that are known to mean something else.
_CLAUDE_ROUTING = re.compile(
    r"""ANTHROPIC_\w+
    | CLAUDE_CODE_USE_(?!POWERSHELL_TOOL|NATIVE_FILE_SEARCH|COWORK_PLUGINS)\w+
    | CLAUDE_CODE_(OAUTH|API_KEY|HOST_AUTH|HOST_CREDS)_\w+
    | CLAUDE_CODE_\w+_MODEL""",
    re.VERBOSE,
)


def _claude(model: ServedModel, environment: Mapping[str, str]) -> AgentSettings:
    variables = {
        # Without this, an address, a cloud or a key in one of the user's settings files would override ours.
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
        "ANTHROPIC_BASE_URL": model.server.url,
        # Claude Code would ask before it used an ANTHROPIC_API_KEY, and write the answer to the user's config.
        "ANTHROPIC_AUTH_TOKEN": model.server.key,
        "ANTHROPIC_MODEL": model.name,
        "ANTHROPIC_DEFAULT_FABLE_MODEL": model.name,
        "ANTHROPIC_DEFAULT_OPUS_MODEL": model.name,
        "ANTHROPIC_DEFAULT_SONNET_MODEL": model.name,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": model.name,
        "CLAUDE_CODE_SUBAGENT_MODEL": model.name,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(model.context_tokens),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(_reply_tokens(model)),
        "API_TIMEOUT_MS": str(_SILENCE_MS),
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(_SILENCE_MS),
        "API_FORCE_IDLE_TIMEOUT": "0",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        # This header is a stamp at the start of the prompt. It differs between sessions, so they would share nothing.
        "CLAUDE_CODE_ATTRIBUTION_HEADER": environment.get("CLAUDE_CODE_ATTRIBUTION_HEADER", "0"),
    }
    removed = sorted(name for name in environment if _CLAUDE_ROUTING.fullmatch(name) and name not in variables)
    return AgentSettings(variables, removed)


# Codex.

_CODEX_KEY_VARIABLE = "STRATA_TIERS_API_KEY"


def _codex(model: ServedModel, environment: Mapping[str, str]) -> AgentSettings:
    config = {
        "model_provider": _PROVIDER,
        "model": model.name,
        "review_model": model.name,
        "model_context_window": model.context_tokens,
        "model_auto_compact_token_limit": model.context_tokens - _reply_tokens(model),
        f"model_providers.{_PROVIDER}.name": _PROVIDER,
        f"model_providers.{_PROVIDER}.base_url": f"{model.server.url}/v1",
        f"model_providers.{_PROVIDER}.wire_api": "responses",
        f"model_providers.{_PROVIDER}.env_key": _CODEX_KEY_VARIABLE,
        f"model_providers.{_PROVIDER}.stream_idle_timeout_ms": _SILENCE_MS,
    }
    arguments = []
    for name, value in config.items():
        # Codex reads the value as TOML, which writes numbers and printable strings as JSON does.
        arguments += ["-c", f"{name}={json.dumps(value, ensure_ascii=False)}"]
    return AgentSettings({_CODEX_KEY_VARIABLE: model.server.key}, arguments=arguments)


# OpenCode.

_OPENCODE_CONFIG_VARIABLE = "OPENCODE_CONFIG_CONTENT"
# The user's config may give any of these built-in agents a model of its own.
_OPENCODE_AGENTS = ("build", "plan", "general", "explore", "title", "summary", "compaction")


def _opencode(model: ServedModel, environment: Mapping[str, str]) -> AgentSettings:
    full_name = f"{_PROVIDER}/{model.name}"
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {
            "baseURL": f"{model.server.url}/v1",
            "apiKey": model.server.key,
            "headerTimeout": _SILENCE_MS,
            "chunkTimeout": _SILENCE_MS,
        },
        "models": {model.name: {"limit": {"context": model.context_tokens, "output": _reply_tokens(model)}}},
    }
    config = {
        # With no other provider, a resumed session or an agent of the user's cannot go back to its cloud model.
        "enabled_providers": [_PROVIDER],
        "model": full_name,
        "small_model": full_name,
        "agent": {name: {"model": full_name} for name in _OPENCODE_AGENTS},
        "provider": {_PROVIDER: provider},
    }
    merged = _merged(_inline_opencode_config(environment), config)
    return AgentSettings({_OPENCODE_CONFIG_VARIABLE: json.dumps(merged), "OPENCODE_DISABLE_MODELS_FETCH": "1"})


def _inline_opencode_config(environment: Mapping[str, str]) -> JsonReply:
    """The config that the user has in the same variable. It may hold permissions, so it must not be dropped."""
    try:
        config = json.loads(environment.get(_OPENCODE_CONFIG_VARIABLE) or "{}")
    except ValueError as error:
        raise ConfigError(f"cannot add to {_OPENCODE_CONFIG_VARIABLE}, which is not plain JSON: {error}") from error
    if not isinstance(config, dict):
        raise ConfigError(f"cannot add to {_OPENCODE_CONFIG_VARIABLE}, which is not a JSON object")
    return config


def _merged(theirs: Any, ours: Any) -> Any:
    """Objects are merged key by key. For any other value, ours wins."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return theirs | {name: _merged(theirs.get(name), value) for name, value in ours.items()}
    return ours


# By the name of the program.
AGENTS = {
    "claude": Agent("@anthropic-ai/claude-code", _claude),
    "codex": Agent("@openai/codex", _codex),
    "opencode": Agent("opencode-ai", _opencode),
}
