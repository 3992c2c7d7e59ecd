"""The models and flags under which random_requests.py compares `serve` with the bare engine."""

import json
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from ..support import gguf_models, servers
from ..support.servers import EXACT_FLAGS, IK_SERVER
from .chats import INFILL_FLAGS


@dataclass(frozen=True)
class Scenario:
    kind: str
    slots: int = 1
    shares_context: bool = False
    keys: int = 1
    restarts: bool = False
    idle_s: float | None = 3600  # None is for the default, with chats that are long enough for it to matter.
    drops_thinking: bool = True
    hides_cache_reuse: bool = False  # A wrapper gives `serve`'s engine that flag. The bare one does without.
    has_adapter: bool = False
    shifts_context: bool = False
    names_sessions: bool = False  # As an agent does. A first question with no tools is then a side request.

    @property
    def is_like_for_like(self):
        """Whether the bare engine may keep all that `serve` may, so that the tokens that they read can be compared."""
        return self.keys == 1 and not self.restarts and not self.shifts_context

    def __str__(self):
        changed = [f"{name}={value}" for name, value in vars(self).items() if value != getattr(Scenario, name, value)]
        return " ".join([self.kind, *changed])


SCENARIOS = [
    Scenario("dense", hides_cache_reuse=True),
    Scenario("window"),
    Scenario("hybrid"),
    Scenario("dense", slots=3, shares_context=True, idle_s=0),
    Scenario("window", slots=2, idle_s=0, drops_thinking=False),
    Scenario("hybrid", slots=2, idle_s=0.02),
    Scenario("hybrid", idle_s=0, drops_thinking=False),
    Scenario("dense", slots=2, keys=2, restarts=True, idle_s=0.02, hides_cache_reuse=True, shifts_context=True),
    Scenario("dense", slots=2, keys=2, restarts=True, has_adapter=True),
    Scenario("window", slots=3, shares_context=True, keys=2, restarts=True, idle_s=0.02),
    Scenario("hybrid", slots=2, keys=3, restarts=True, idle_s=0),
    Scenario("recurrent", keys=2, restarts=True),
    Scenario("hybrid", idle_s=None, names_sessions=True),
    Scenario("window", slots=2, idle_s=None),
    Scenario("hybrid", slots=2, shares_context=True, keys=2, restarts=True, idle_s=None, names_sessions=True),
]
# ik_llama.cpp is cached with one slot. Its own cache changes answers, so there the bare engine reads every prompt cold.
IK_SCENARIOS = [
    Scenario("dense"),
    Scenario("hybrid"),
    Scenario("dense", keys=2, restarts=True, idle_s=0.02, shifts_context=True),
    Scenario("hybrid", keys=2, restarts=True, idle_s=0),
    Scenario("dense", idle_s=0, drops_thinking=False, restarts=True),
    Scenario("hybrid", idle_s=0.02, drops_thinking=False, restarts=True),
    Scenario("dense", idle_s=None, names_sessions=True),
    Scenario("hybrid", idle_s=None, names_sessions=True),
]


@contextmanager
def started(program, scenario, folder):
    """The bare engine, with its own prompt cache in RAM, and the same engine behind `serve`."""
    is_ik = program == IK_SERVER
    state_head = gguf_models.IK_STATE_HEAD if is_ik else 32
    model = gguf_models.language_model(folder / "model.gguf", scenario.kind, layers=2, state_head=state_head)
    slot_context = 2560 if scenario.shifts_context else 4096
    # A shared context has room for the longest chats that can run at once, and not for all that are idle.
    context = 10240 if scenario.shares_context else slot_context * scenario.slots
    keys = [f"key{number}" for number in range(scenario.keys)]
    flags = ["-m", model, "-c", context, "-np", scenario.slots, "--metrics"]
    if is_ik:  # It shifts its context unless it is told not to.
        flags += [word for key in keys for word in ("--api-key", key)]
    else:
        flags += [*EXACT_FLAGS, "--api-key", ",".join(keys), *INFILL_FLAGS]
        flags.append("-kvu" if scenario.shares_context else "-no-kvu")
    if not scenario.drops_thinking:
        (folder / "template").write_text(gguf_models.TEMPLATE_THAT_KEEPS_THINKING)
        flags += ["--chat-template-file", folder / "template"]
    if scenario.has_adapter:
        flags += ["--lora", gguf_models.adapter(folder / "adapter.gguf")]
    if scenario.shifts_context and not is_ik:
        flags.append("--context-shift")
    wrapper = ["env", "LLAMA_ARG_CACHE_REUSE=8"] if scenario.hides_cache_reuse else []
    options = ["--cache-dir", folder / "kv", "--ram", "64MiB", "--disk", "1GiB"]
    if scenario.idle_s is not None:
        options += ["--idle", scenario.idle_s]
    (folder / "config.json").write_text(json.dumps({"block": "64KiB"}))
    options += ["--config", folder / "config.json", "--", *wrapper, *servers.command_of(program), *flags]
    bare, proxy = servers.engine(flags, folder, program, key="key0"), servers.Proxy(options, folder, key="key0")
    with ExitStack() as stack:
        for server in (proxy, bare):
            server.start()
            stack.callback(server.kill)
        yield bare, proxy
