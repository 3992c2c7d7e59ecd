"""Takes each trap's remedy out of a copy of the package in turn, and requires that the tests then fail.

    python -m tests.serve.remove_each_remedy [WORD_OF_A_TRAP ...]

It needs both versions of llama-server.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ..support.servers import LLAMA_SERVER, LLAMA_SERVER_4

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "strata_tiers"
_MOST_REQUESTS = 300


@dataclass(frozen=True)
class Remedy:
    trap: str
    version: int
    file: str
    code: str
    without: str
    # The number of a scenario of the random test. For a trap that random requests cannot reach, the name of a test.
    shown_by: int | str


_SERVER, _CODEC, _MODEL = "engines/llama/server.py", "engines/llama/codec.py", "serve/model.py"
REMEDIES = [
    Remedy("stale checkpoints", 2, _SERVER, "if self._findings.may_have_state or adapters:", "if False:", 1),
    Remedy("moved rows", 4, _SERVER, 'fields["n_cache_reuse"] = 0', "pass", 0),
    Remedy("abort at a prompt's end", 2, _SERVER, "return self._findings.may_have_state", "return False", 2),
    Remedy("too few cells", 2, "engines/llama/probing.py", "Window(window.tokens + 1)", "Window(window.tokens - 8)", 1),
    Remedy("emptied by other adapters", 4, _SERVER, "if adapters:  # The engine", "if False:  # The engine", 8),
    Remedy("rows of other adapters", 2, _MODEL, "salt_of(turn.owner, scales)", "turn.owner", 8),
    Remedy("another key's tokens", 4, _MODEL, "return holds_only(slot.state, turn.salt) if", "return True if", 10),
    Remedy("id_slot ignored", 2, _MODEL, "await steering.steer(slot, turn)", "pass", 5),
    Remedy("shifted rows", 4, "serve/slots/ending.py", "if context and length >= context:", "if False:", 7),
    Remedy("a window that is not full", 4, _CODEC, "if self._needs_checkpoint(tokens):", "if False:", 1),
    Remedy("its own prompt cache", 4, "engines/llama/flags.py", '["--cache-ram", "0"]', "[]", 3),
    Remedy(
        "a full shared context", 4, "serve/slots/saver.py", "if not description.shares_context or", "if True or",
        "before_a_shared_context_fills",
    ),
    Remedy(
        "a shared window", 2, "engines/llama/probing.py", "fills_one_slot_only=fills_one_slot_only,", "",
        "going_back_in_a_shared_window",
    ),
    Remedy(
        "half a character", 2, "engines/llama/calls.py", '"logit_bias": [["a", 1000]],', "",
        "go_on_with_half_a_character",
    ),
    Remedy(
        "a truncated file", 4, "serve/stores/rows.py", "if restored.tokens == length and not restored.missing:",
        "if True:", "test_a_flipped_bit",
    ),
    Remedy(
        "a partial save", 2, "engines/servers/actions.py",
        "if not is_whole:", "if False:", "test_a_full_disk",
    ),
    Remedy(
        "--swa-full", 4, _MODEL, "and self.description.rewinds_past_window:", "and False:", "test_a_full_window_whose"
    ),
    Remedy(
        "a router's load", 4, "engines/servers/connection.py", '"autoload": "false"', '"autoload": "true"',
        "test_a_router_swaps_models",
    ),
    Remedy(
        "sleep", 4, "serve/slots/idler.py", "await self._engine.activity(slots[0].turns[-1].connection) or ()", "()",
        "flag_for_sleep_is_hidden",
    ),
    Remedy(
        "a resumable stream", 4, _MODEL, "await self.engine.stop_stream(turn.connection, client.stream_id)", "pass",
        "test_sigterm_during_a_reply and resumable",
    ),
]  # fmt: skip


def how_it_fails(remedy, folder):
    """A line of the failure, or None if the tests pass without the remedy."""
    for name in ("strata_tiers", "tests", "native", "docs"):  # Some tests run the docs' recipes.
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    path = folder / "strata_tiers" / remedy.file
    path.write_text(path.read_text("utf-8").replace(remedy.code, remedy.without), "utf-8")
    program = LLAMA_SERVER if remedy.version == 2 else LLAMA_SERVER_4
    if isinstance(remedy.shown_by, str):
        words, signs = ["pytest", "-qx", "--tb=line", "tests/serve", "-k", remedy.shown_by], ("FAILED",)
    else:
        words = ["tests.serve.random_requests", "--requests", _MOST_REQUESTS, "--scenario", remedy.shown_by, program]
        signs = ("Mismatch: ", "`serve` read more")
    environment = os.environ | {"PYTHONPATH": str(folder), "STRATA_TEST_LLAMA_SERVER": program}
    command = [sys.executable, "-m", *map(str, words)]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    lines = (result.stdout + result.stderr).splitlines()
    failure = next((line for line in lines if any(sign in line for sign in signs)), None)
    assert bool(failure) == bool(result.returncode), "\n".join(lines[-20:])
    return failure


def main():
    if not LLAMA_SERVER or not LLAMA_SERVER_4:
        sys.exit("This needs a llama-server of version 2 on PATH, and that of `make llama-4`.")
    unnoticed = []
    for remedy in REMEDIES:
        if not sys.argv[1:] or any(word in remedy.trap for word in sys.argv[1:]):
            with tempfile.TemporaryDirectory() as folder:
                failure = how_it_fails(remedy, Path(folder))
            print(f"{remedy.trap}: {failure or 'NOT NOTICED'}"[:220], flush=True)
            if not failure:
                unnoticed.append(remedy.trap)
    sys.exit(f"No test needs the remedy of: {', '.join(unnoticed)}" if unnoticed else 0)


if __name__ == "__main__":
    main()
