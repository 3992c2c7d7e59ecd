"""The flags of llama-server that matter to a cache."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...errors import ConfigError

_SPELLINGS = {
    "--cache-ram": ("-cram",),
    "--mmproj": ("-mm",),
    "--ctx-checkpoints": ("-ctxcp", "--swa-checkpoints"),
    "--hf-repo": ("-hf", "-hfr"),
}
_VARIABLES = {"--api-key": "LLAMA_API_KEY"}
_NOT_ITS_TO_CHOOSE = {
    "--host": "give it to `strata-tiers serve`, before the --",
    "--port": "give it to `strata-tiers serve`, before the --",
    "--slot-save-path": "`strata-tiers serve` makes a private one",
    "--api-prefix": "put a reverse proxy in front of `strata-tiers serve` for that",
    "--ssl-key-file": "put a reverse proxy in front of `strata-tiers serve` for that",
    "--ssl-cert-file": "put a reverse proxy in front of `strata-tiers serve` for that",
}


@dataclass(frozen=True)
class Flags:
    arguments: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    directory: Path = Path()  # What its relative paths start from.

    def values(self, flag: str) -> list[str]:
        """The word after each use of a flag. The engine reads _ in a flag as -."""
        names, words = (flag, *_SPELLINGS.get(flag, ())), [*self.arguments, ""]
        given = [words[index + 1] for index, word in enumerate(self.arguments) if word.replace("_", "-") in names]
        variable = _VARIABLES.get(flag, "LLAMA_ARG_" + flag[2:].upper().replace("-", "_"))
        return given or ([self.environment[variable]] if variable in self.environment else [])

    def value(self, flag: str, default: str = "") -> str:
        return [default, *self.values(flag)][-1]

    @property
    def api_key(self) -> str:
        if key_file := self.value("--api-key-file"):
            return next(iter((self.directory / key_file).read_text("utf-8").split()), "")
        return self.value("--api-key").partition(",")[0]

    @property
    def moves_rows(self) -> bool:
        return self.value("--cache-reuse", "0") != "0"

    def projector(self, model: Path) -> list[Path]:
        """The files that may turn its images into embeddings. `-hf` downloads one beside the model."""
        if named := self.value("--mmproj"):
            return [self.directory / named]
        return sorted(model.parent.glob("*mmproj*.gguf")) if self.values("--hf-repo") else []

    def warnings(self) -> Iterator[str]:
        if self.value("--cache-ram") != "0":
            yield "add --cache-ram 0: the engine's own prompt cache empties idle slots, and ignores API keys"
        if self.moves_rows:
            yield "remove --cache-reuse: it moves rows that were computed after other text, so chats do without it"
        if self.value("--ctx-checkpoints") == "0":
            yield "remove --ctx-checkpoints 0: hybrid and sliding-window models then hit only after an unchanged reply"


def with_our_flags(command: Sequence[str], port: int, slot_directory: Path) -> list[str]:
    for flag, advice in _NOT_ITS_TO_CHOOSE.items():
        if Flags(command).values(flag):
            raise ConfigError(f"leave {flag} out of the engine's command: {advice}")
    ours = {"--host": "127.0.0.1", "--port": port, "--slot-save-path": f"{slot_directory}/", "--cache-ram": 0}
    return [*command, *(str(word) for pair in ours.items() for word in pair), "--slots"]
