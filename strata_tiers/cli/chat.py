"""`chat`: talk to a transformers model whose conversations survive restarts."""

from __future__ import annotations

import dataclasses
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from ..config import Config, text
from ..errors import ConfigError, UsageError
from ..tiers.directory import check_usable
from .common import PATH, Report, reporting

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
# What a turn's summary says about why no more was reused, by the restore's `reason`.
_REASONS = {
    "miss": "; nothing stored begins like it, for this model and dtype",
    "diverged": "; it parts from what is stored at token {matched}, before {diverged_at!r}",
    "media": "; the image at token {matched} is another one",
    "no_state": "; it agrees for {matched} tokens, but no state is stored that late",
    "damaged": "; a stored block was damaged",
    "timeout": "; the disk did not answer",
}
_NO_TURN: Report = {"prompt_tokens": 0, "reused_tokens": 0, "ttft_s": None, "text": ""}
_SIGNAL_EXIT_BASE = 128  # A shell reports a process that a signal ended as this plus the signal's number.


class StopRequested(KeyboardInterrupt):
    """Ends the chat. `StopSignals` raises it, and swallows it on the way out."""


class StopSignals:
    """Holds SIGTERM and Ctrl-C back until it is safe to stop, so that they never strike inside the cache.

    A signal takes effect at the next `check`, which the model calls as it runs, or within `at_once`.
    """

    def __init__(self) -> None:
        self.received = 0  # The number of the latest signal, if any has come.
        self._at_once = False

    def __enter__(self) -> StopSignals:
        self._earlier_handlers = {}
        for number in (signal.SIGINT, signal.SIGTERM):
            self._earlier_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> bool:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)
        return kind is StopRequested

    def _handle(self, number: int, frame: object) -> None:
        self.received = number
        if self._at_once:
            self.check()

    def check(self, *hook_arguments: object) -> None:
        """It ignores its arguments, so that it can be one of the model's hooks."""
        if self.received:
            raise StopRequested

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For waiting and loading, which can be interrupted anywhere."""
        self._at_once = True
        try:
            self.check()
            yield
        finally:
            self._at_once = False


def _chosen_config(config_path: Path | None, cache_dir: Path | None) -> Config:
    config = Config.load(config_path) if config_path else Config()
    config = dataclasses.replace(config, directory=cache_dir or config.directory)
    if config.directory is None:
        raise click.UsageError("Give --cache-dir.")
    check_usable(Path(config.directory))
    return config


def _read_document(path: Path) -> str:
    document = text.decode(path.read_bytes())
    if document is None:
        raise UsageError(f"{path} {text.NOT_TEXT}")
    return document


def _summary(turn: dict[str, Any]) -> str:
    whole = turn["prompt_tokens"]
    reused = turn["reused_tokens"]
    why = _REASONS.get(turn["reason"], "").format(**turn)
    return f"[prompt {whole} = {reused} reused + {whole - reused} read; first token in {turn['ttft_s']:.3f} s{why}]"


def _questions(prompt: str | None, signals: StopSignals) -> Iterator[str]:
    """The one given `prompt`, or else each line that is typed."""
    if prompt is not None:
        yield prompt
        return
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        with signals.at_once():
            line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            yield line.strip()


@click.command()
@click.option("--model", required=True, help="A model's name on the Hugging Face hub, or its folder.")
@click.option("--cache-dir", type=PATH, help="Where conversations are kept.")
@click.option("--config", "config_path", type=PATH, help="A config file, for the tiers' sizes or a bucket.")
@click.option("--file", "document", type=_FILE, help="A text for the model to read first.")
@click.option("--image", "images", type=_FILE, multiple=True, help="An image for the first question. May be repeated.")
@click.option("--continue", "resume", is_flag=True, help="Go on with this model's last conversation.")
@click.option("--prompt", help="Ask this and exit. Without it, questions are read from the terminal.")
@click.option("--max-new-tokens", type=click.IntRange(1), default=256, show_default=True)
@click.option(
    "--temperature", type=click.FloatRange(0), default=0.0, help="Sample at this temperature. Default: greedy."
)
@click.option(
    "--dtype",
    type=click.Choice(["auto", "float32", "bfloat16", "float16"]),
    default="auto",
    help="Default: the model's own. On a CPU without bfloat16 instructions, float32 reads several times faster.",
)
@reporting
def chat(
    model: str,
    cache_dir: Path | None,
    config_path: Path | None,
    document: Path | None,
    images: Sequence[Path],
    resume: bool,
    prompt: str | None,
    max_new_tokens: int,
    temperature: float,
    dtype: str,
) -> Report:
    """Chat with a model. What it has read once is restored from the cache, also after a restart."""
    config = _chosen_config(config_path, cache_dir)
    if resume and (document or images):
        raise click.UsageError("--continue brings its own document and images.")
    content = _read_document(document) if document else None
    turns: list[dict[str, Any]] = []
    with StopSignals() as signals:
        with signals.at_once():
            try:
                from .conversation import OngoingChat, load, read_picture
            except ImportError as error:
                raise ConfigError(f"chat needs the `hf` extra of strata-tiers: {error}") from error
            pictures = [read_picture(path) for path in images]
            loaded = load(model, bool(pictures), dtype)
        with OngoingChat(loaded, config, signals.check) as conversation:
            remarks = conversation.resume() if resume else conversation.begin(content, pictures)
            for remark in remarks:
                print(f"[{remark}]")
            for question in _questions(prompt, signals):
                turn = conversation.ask(question, max_new_tokens, temperature)
                turns.append(turn)
                print(_summary(turn))

    # A signal is the usual way to end a chat. It is a failure only if it left a --prompt unanswered.
    exit_code = 0
    if signals.received and prompt is not None and not turns:
        exit_code = _SIGNAL_EXIT_BASE + signals.received
    last_turn = turns[-1] if turns else _NO_TURN
    return last_turn | {"turns": turns, "exit_code": exit_code}
