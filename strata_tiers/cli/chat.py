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
_REASONS = {
    "miss": "; nothing stored begins like it, for this model and dtype",
    "diverged": "; it parts from what is stored at token {matched}, before {diverged_at!r}",
    "media": "; the image at token {matched} is another one",
    "no_state": "; it agrees for {matched} tokens, but no state is stored that late",
    "damaged": "; a stored block was damaged",
    "timeout": "; the disk did not answer",
}


class Stopped(KeyboardInterrupt):
    pass


class StopSignals:
    """SIGTERM and Ctrl-C take effect where it is safe: in the model, or while waiting; never inside the cache."""

    def __init__(self) -> None:
        self.received = 0
        self._at_once = False

    def __enter__(self) -> StopSignals:
        self._before = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> bool:
        for number, handler in self._before.items():
            signal.signal(number, handler)
        return kind is Stopped

    def _handle(self, number: int, frame: object) -> None:
        self.received = number
        if self._at_once:
            self.check()

    def check(self, *hook_arguments: object) -> None:
        if self.received:
            raise Stopped

    @contextmanager
    def at_once(self) -> Iterator[None]:
        self._at_once = True
        try:
            self.check()
            yield
        finally:
            self._at_once = False


def _read_document(path: Path) -> str:
    if (document := text.decode(path.read_bytes())) is None:
        raise UsageError(f"{path} {text.NOT_TEXT}")
    return document


def _summary(turn: dict[str, Any]) -> str:
    whole, reused = turn["prompt_tokens"], turn["reused_tokens"]
    why = _REASONS.get(turn["reason"], "").format(**turn)
    return f"[prompt {whole} = {reused} reused + {whole - reused} read; first token in {turn['ttft_s']:.3f} s{why}]"


def _questions(prompt: str | None, signals: StopSignals) -> Iterator[str]:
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
    model: str, cache_dir: Path | None, config_path: Path | None, document: Path | None, images: Sequence[Path],
    resume: bool, prompt: str | None, max_new_tokens: int, temperature: float, dtype: str,
) -> Report:  # fmt: skip
    """Chat with a model. What it has read once is restored from the cache, also after a restart."""
    config = Config.load(config_path) if config_path else Config()
    config = dataclasses.replace(config, directory=cache_dir or config.directory)
    if config.directory is None:
        raise click.UsageError("Give --cache-dir.")
    check_usable(Path(config.directory))
    if resume and (document or images):
        raise click.UsageError("--continue brings its own document and images.")
    content = _read_document(document) if document else None
    turns: list[dict[str, Any]] = []
    with StopSignals() as signals:
        with signals.at_once():
            try:
                from .conversation import Conversation, load, read_picture
            except ImportError as error:
                raise ConfigError(f"chat needs the `hf` extra of strata-tiers: {error}") from error
            pictures = list(map(read_picture, images))
            loaded = load(model, bool(pictures), dtype)
        with Conversation(loaded, config, signals.check) as conversation:
            for remark in conversation.resume() if resume else conversation.begin(content, pictures):
                print(f"[{remark}]")
            for question in _questions(prompt, signals):
                turns.append(conversation.ask(question, max_new_tokens, temperature))
                print(_summary(turns[-1]))
    last = turns[-1] if turns else {"prompt_tokens": 0, "reused_tokens": 0, "ttft_s": None, "text": ""}
    unanswered = signals.received and prompt is not None and not turns
    return last | {"turns": turns, "exit_code": 128 + signals.received if unanswered else 0}
