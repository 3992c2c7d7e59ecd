"""`strata-tiers serve` in front of the stand-in for Strata, at the reference model's sizes.

It counts bytes and tokens. The stand-in's speed says nothing of Strata's, so nothing is timed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from strata_tiers.engines.servers import mapping
from strata_tiers.engines.strata.session_file import outline_of
from tests.support.servers import Proxy, StrataStandIn, crash_engine_proper, text
from tests.support.strata_standin.engine import Settings

from .common import TOKEN_BYTES, Bench

_TURNS = 40
_OPENING_TOKENS = 8000
_TURN_TOKENS = 1000  # A token is a byte.
_WRITTEN = "strata_disk_written_bytes_total"


@contextmanager
def _served(folder: Path) -> Iterator[tuple[Proxy, StrataStandIn]]:
    """Every turn is saved at once."""
    with ExitStack() as stack:
        engine = StrataStandIn(folder, **vars(Settings.reference())).start()
        stack.callback(engine.kill)
        options = ["--cache-dir", folder / "kv", "--ram", "1GiB", "--disk", "8GiB", "--idle", 0]
        proxy = Proxy([*options, "--upstream", engine.url, "--slot-dir", engine.slots], folder).start()
        stack.callback(proxy.stop)
        yield proxy, engine


def _question(tokens: int, seed: int) -> dict[str, Any]:
    return {"role": "user", "content": text(tokens, seed)}


def _state_bytes(engine: StrataStandIn) -> int:
    engine.call("/slots/0?action=save", {"filename": "measured"})
    layout = outline_of(mapping.mapped(engine.slots / "measured")).layout
    return sum(part.row_bytes for part in layout.per_state.values())


def writes(bench: Bench, folder: Path) -> None:
    with _served(folder) as (proxy, engine):
        messages = [_question(_OPENING_TOKENS, 0)]
        answer = first = proxy.chat(messages)
        written_before = proxy.saved().metrics()[_WRITTEN]
        rows_of_all_files = 0
        for turn in range(1, _TURNS + 1):
            messages += [answer.message, _question(_TURN_TOKENS, turn)]
            answer = proxy.chat(messages)
            rows_of_all_files += answer.prompt * TOKEN_BYTES
            proxy.saved()
        written = proxy.metrics()[_WRITTEN] - written_before
        states = _TURNS * _state_bytes(engine)
    new_rows = (answer.prompt - first.prompt) * TOKEN_BYTES
    detail = f"{(written - states) / 1e6:,.0f} against {new_rows / 1e6:,.0f} MB, up to {answer.prompt:,} tokens"
    bench.report(
        f"bytes written over {_TURNS} turns, states aside / new rows", (written - states) / new_rows, "<= 1.3", detail
    )
    bench.report(
        "whole files / all bytes written", (rows_of_all_files + states) / written, "", f"{written / 1e9:.1f} GB written"
    )


def _reload_directly(proxy: Proxy, engine: StrataStandIn) -> None:
    engine.call("/unload", {})
    engine.call("/load", {})


def _restart_lazily(proxy: Proxy, engine: StrataStandIn) -> None:
    engine.config["lazy_load"] = True
    engine.restarted()


def reuse(bench: Bench, folder: Path) -> None:
    events: dict[str, Callable[[Proxy, StrataStandIn], object]] = {
        "an unload": lambda proxy, engine: proxy.call("/unload", {}),
        "a crash": lambda proxy, engine: crash_engine_proper(engine),
        "a reload that did not come through `serve`": _reload_directly,
        "a restart with a lazy load": _restart_lazily,
    }
    with _served(folder) as (proxy, engine):
        messages = [_question(_OPENING_TOKENS, 0)]
        answer = proxy.chat(messages)
        for number, (name, event) in enumerate(events.items()):
            event(proxy.saved(), engine)
            messages += [answer.message, _question(40, number)]
            answer = proxy.chat(messages)
            detail = f"{answer.reused:,} of {answer.prompt:,} tokens"
            bench.report(f"reused after {name}", answer.reused / answer.prompt, ">= 0.95", detail)


if __name__ == "__main__":
    Bench(__doc__).run(writes, reuse)
