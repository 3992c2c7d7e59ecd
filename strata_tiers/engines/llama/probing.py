"""Finds out what a llama-server is, from what it does with one fixed prompt, and gives it an identity.

The engine accepts any file of the right shape, so its own checks do not tell two models apart. The rows of that prompt
change with any setting that changes the KV.
"""

from __future__ import annotations

import asyncio
import hashlib
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path

from ...errors import ConfigError
from ...identity import Identity
from ..servers import mapping
from ..servers.actions import SlotActions, refusal_of_unknown_action
from ..servers.connection import Connection, EngineError, Json
from ..servers.engine import Description, RowFormat
from ..servers.file_bytes import WHOLE_FILES, Array, UnknownLayout
from ..servers.kind import Command, Surroundings
from . import calls, flags, gguf
from .codec import Codec, has_gaps
from .gguf import Window
from .roles import leading_attention
from .sections import SectionKind
from .slot_file import SlotFile, parse, version_of

# These go into the identity, so they are part of the on-disk format.
TEXT = "Seven grey herons waded past 1,024 old mills, while a tired clerk counted each one twice. " * 4
TOKENS = 32
# The first release let a version 2 engine resume one conversation from another's checkpoint, and stored the result.
# This setting keeps such entries from hitting.
_CLEAN_CHECKPOINTS = {"checkpoints": "cleared before a restore"}

FULL_WINDOW = "remove --swa-full or --ctx-checkpoints 0: this build would answer wrongly after a restore"
_ONE_AT_A_TIME = (
    "requests run one at a time, because this build can abort when slots share a sliding window: update it, or give "
    "it -np and -no-kvu"
)
# Even this short prompt's file has a state and a checkpoint, of about 150 MB each for a large hybrid model.
EXPECTED_BYTES = 512 << 20


@dataclass(frozen=True)
class Findings:
    description: Description
    version: int  # Of its slot files.
    media_marker: str | None  # What stands for an image in a rendered chat.
    takes_extra_params: bool  # Whether Anthropic's route can be given the engine's own fields.
    may_have_state: bool  # It is also true where its file was not understood.


@dataclass(frozen=True)
class Examined:
    """What the file of the fixed prompt shows."""

    version: int
    token_bytes: int
    file_digest: str  # It goes into the identity of whole files. That of rows has the codec's digest.
    codec: Codec | None = None  # Only if the file was rebuilt byte for byte, and else `why_whole` says why not.
    why_whole: str = ""
    has_one_stream: bool = False
    has_checkpoints: bool = False
    may_have_state: bool = True
    has_several_caches: bool = True

    def files_identity(self, weights: Identity, overrides: list[str]) -> Identity:
        return self._identity(weights, overrides, self.file_digest)

    def row_format(self, weights: Identity, overrides: list[str]) -> RowFormat | None:
        return RowFormat(self._identity(weights, overrides, self.codec.digest), self.codec) if self.codec else None

    def _identity(self, weights: Identity, overrides: list[str], digest: str) -> Identity:
        settings = weights.settings | {"probe": digest, "overrides": overrides}
        if self.version < 4 and self.may_have_state:
            settings |= _CLEAN_CHECKPOINTS
        return Identity(weights.model, **settings)._named(weights._name)


async def probe(connection: Connection, props: Json, actions: SlotActions, surroundings: Surroundings) -> Findings:
    """A ConfigError says why the engine cannot be cached for as long as it runs. Other errors may pass."""
    command = await _own_command(connection, props, surroundings.command)
    slots = await _empty_the_slots(connection, actions)
    adapters = await connection.call("/lora-adapters")
    if any(adapter.get("alora_invocation_tokens") for adapter in adapters):
        raise ConfigError("remove the activated LoRA: its rows depend on later text")
    directory = command.directory if command else Path()
    model = directory / props["model_path"]
    examined = await _try_a_file(connection, actions, adapters, model, command)
    # With --swa-full, version 4 saves only the window, yet takes the restored slot back to any earlier token.
    # Where the flag cannot be seen, the first file that is longer than the window shows it.
    lacks_checkpoints = examined.version >= 4 and not examined.has_checkpoints
    has_swa_full = command is not None and bool(flags.values(command, "--swa-full"))
    if lacks_checkpoints and examined.has_several_caches and (has_swa_full or not examined.codec):
        raise ConfigError(FULL_WINDOW)

    batch_tokens = flags.batch_tokens(command) if command else None
    projector = flags.projector_files(command, model) if command else []
    others = [directory / adapter["path"] for adapter in adapters] + projector
    weights = await asyncio.to_thread(weights_of, model, others, surroundings.has_identity_text)
    overrides = flags.values(command, "--override-kv") if command else []
    shares_context = slots > 1 and examined.has_one_stream
    # A version 2 checkpoint of a sliding window has all the spare cells that its slot had, up to the whole of a shared
    # cache. The engine aborts if it goes back to that checkpoint once other slots have taken some of those cells.
    fills_one_slot_only = examined.version < 4 and shares_context and examined.has_several_caches and not has_swa_full
    warnings = _warnings(props, command, examined, has_projector=bool(projector))
    if fills_one_slot_only:
        warnings.append(_ONE_AT_A_TIME)
    description = Description(
        name=model.name,
        identity=examined.files_identity(weights, overrides),
        rows=examined.row_format(weights, overrides),
        slots=slots,
        context=props["default_generation_settings"]["n_ctx"],
        shares_context=shares_context,
        fills_one_slot_only=fills_one_slot_only,
        batch_tokens=batch_tokens or Description.batch_tokens,
        has_adapters=bool(adapters),
        caches_images=bool(projector),
        token_bytes=examined.token_bytes,
        rewinds_past_window=lacks_checkpoints,
        sleep_after_s=flags.sleep_after_s(command) if command else None,
        warnings=warnings,
    )
    return Findings(
        description,
        version=examined.version,
        media_marker=props.get("media_marker"),
        takes_extra_params=await _takes_extra_params(connection),
        may_have_state=examined.may_have_state,
    )


def _warnings(props: Json, command: Command | None, examined: Examined, *, has_projector: bool) -> list[str]:
    found = flags.warnings(command) if command else ["its flags cannot be read: make sure of --cache-ram 0"]
    if any(props.get("modalities", {}).values()) and not has_projector:
        found.append("its projector's file is not known, so prompts are cached up to their first image")
    if not examined.codec:
        found.append(WHOLE_FILES.format(examined.why_whole))
    elif examined.codec.drops_draft:
        found.append("its draft model's KV cannot be kept, so drafting is poor after a restore")
    return found


async def _own_command(connection: Connection, props: Json, command: Command | None) -> Command | None:
    """The command of the process that runs this model. Under a router, that is not the router's own `command`."""
    names = (connection.model, props.get("model_alias"))
    for model in (await connection.call("/v1/models"))["data"]:
        if model["id"] not in names:
            continue
        if arguments := model.get("status", {}).get("args"):
            return replace(command or Command([]), arguments=arguments)
    return command


async def _empty_the_slots(connection: Connection, actions: SlotActions) -> int:
    """Erase every slot, since it may hold any key's tokens. Returns the number of slots."""
    refusal = await refusal_of_unknown_action(connection)
    if refusal and refusal.status == HTTPStatus.NOT_IMPLEMENTED:
        raise ConfigError("start the engine with --slot-save-path, and give that folder as --slot-dir")
    try:
        slots = await connection.call("/slots")
        for slot in slots:
            await actions.erase(connection, slot["id"])
    except EngineError as error:
        if error.status != HTTPStatus.NOT_IMPLEMENTED:
            raise
        if "multimodal" in str(error):
            message = "this build saves no slots while --mmproj is loaded: update it, or add --no-mmproj"
            raise ConfigError(message) from None
        raise ConfigError("remove --no-slots, or let `serve` start the engine") from None
    return len(slots)


async def _takes_extra_params(connection: Connection) -> bool:
    """Whether Anthropic's route heeds "extra_params". If so, messages given there replace the request's own."""
    short: Json = {"messages": [{"role": "user", "content": "a"}]}
    long = {"messages": [{"role": "user", "content": TEXT}]}
    try:
        plain = await connection.call("/v1/messages/count_tokens", short)
        return bool(plain != await connection.call("/v1/messages/count_tokens", short | {"extra_params": long}))
    except EngineError as error:
        if error.is_unavailable:
            raise
        return False  # It has no such route, or its template refuses this chat.


async def _try_a_file(
    connection: Connection, actions: SlotActions, adapters: list[Json], model: Path, command: Command | None
) -> Examined:
    """Has the engine read and save the fixed prompt. A restore then shows that the engine can read our files."""
    tokens = (await calls.tokenize(connection, TEXT)).cut(0, TOKENS)
    await calls.read(connection, 0, tokens, [{"id": adapter["id"], "scale": 1.0} for adapter in adapters])
    file = await actions.save(connection, 0, EXPECTED_BYTES)
    if not file:
        raise EngineError("the engine saved nothing of a prompt that it had just read")
    rebuilt = actions.scratch.new(2 * file.path.stat().st_size)
    try:
        examined = await asyncio.to_thread(examine, file.path, rebuilt.path, model, command)
        restored_tokens = await actions.restore(connection, 0, rebuilt if examined.codec else file)
    finally:
        file.remove()
        rebuilt.remove()
    await actions.erase(connection, 0)
    if restored_tokens != len(tokens):
        raise EngineError("another client is using the engine")
    return examined


def examine(path: Path, rebuilt: Path, model: Path, command: Command | None) -> Examined:
    """Parses the fixed prompt's file, and tries to write the same bytes to `rebuilt` from its rows and its state."""
    data = mapping.mapped(path)
    examined = Examined(version_of(data), len(data) // TOKENS, file_digest="")
    try:
        file = parse(data)
        kinds = [section.kind for section in file.sections]
        examined = replace(
            examined,
            has_one_stream=file.sections[0].streams == 1,
            has_checkpoints=bool(file.checkpoints),
            may_have_state=kinds != [SectionKind.ATTENTION],
            has_several_caches=leading_attention(file.sections) > 1,
        )
        # The first release kept whole files for such a model, under the digest of this file's bytes.
        older_digest = bytes_digest(data) if has_gaps(file.sections) else None
        codec = Codec(file, _window(file, model, command))
        codec.check(file, data, rebuilt)
        return replace(examined, codec=codec, file_digest=older_digest or codec.digest)
    except UnknownLayout as error:
        return replace(examined, why_whole=str(error), file_digest=bytes_digest(data))


def bytes_digest(data: Array) -> str:
    return hashlib.sha256(data.data).hexdigest()


def _window(file: SlotFile, model: Path, command: Command | None) -> Window | None:
    """The sliding window that one of the file's sections is. A second attention section may also be an indexer's."""
    if command and "sliding_window" in "".join(flags.values(command, "--override-kv")):
        raise UnknownLayout("--override-kv changes its sliding window")
    if file.version >= 4:
        # A checkpoint has just the sections that cannot be rewound.
        has_window = any(leading_attention(checkpoint.sections) for checkpoint in file.checkpoints)
    else:
        has_window = leading_attention(file.sections) > 1
    # A window of unknown size is taken for rows, until a file shows that it has lost some.
    window = gguf.sliding_window(model) if has_window and model.exists() else None
    if window and file.version < 4:
        # Version 2 saves more cells than a chunk has, and needs one more than the window to read its last token again.
        return Window(window.tokens + 1)
    return window


def weights_of(model: Path, others: list[Path], has_identity_text: bool) -> Identity:
    """`others` are the adapters and the projector."""
    if all(path.exists() for path in (model, *others)):
        digests = [Identity.from_files([path]).model for path in others]
        return Identity.from_files(gguf.shards(model), others=digests)._named(model.name)
    if not has_identity_text:
        raise ConfigError(
            f"{model} or an adapter cannot be read from here: mount it at that path, or set identity_text in "
            "--config and change that with the weights"
        )
    return Identity(model.name)._named(model.name)
