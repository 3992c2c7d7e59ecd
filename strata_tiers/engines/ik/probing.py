"""Finds out what an ik_llama.cpp server is, from what it does with one fixed prompt, as llama/probing.py does."""

from __future__ import annotations

import asyncio
import json
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from ...errors import ConfigError
from ...identity import Identity
from ..llama import calls, flags
from ..llama.probing import EXPECTED_BYTES, TEXT, TOKENS, bytes_digest, weights_of
from ..servers import mapping
from ..servers.actions import refusal_of_unknown_action
from ..servers.connection import Connection, EngineError, Json
from ..servers.engine import Description, RowFormat
from ..servers.file_bytes import WHOLE_FILES, UnknownLayout
from ..servers.kind import Surroundings
from ..servers.scratch import with_suffix
from . import slot_file
from .actions import IkActions
from .codec import IkCodec
from .reader import IkReader

_DECOY_TEXTS = "~^|@"


@dataclass(frozen=True)
class _Examined:
    digest: str
    token_bytes: int
    codec: IkCodec | None = None  # Only if the file was rebuilt byte for byte, and else `why_whole` says why not.
    why_whole: str = ""


async def additions_of(connection: Connection) -> list[Json]:
    """Its LoRA adapters and control vectors, with their scales. Those are set for the whole server."""
    additions = list(await connection.call("/lora-adapters"))
    try:
        return additions + list(await connection.call("/control-vectors"))
    except EngineError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        return additions


async def refuse_what_cannot_be_cached(connection: Connection, props: Json) -> None:
    if props["total_slots"] != 1:
        raise ConfigError("give ik_llama.cpp -np 1: when one client hangs up, it spoils the KV of all its slots")
    if props.get("system_prompt"):
        raise ConfigError("remove ik_llama.cpp's own system prompt, which its slot files do not list")
    refusal = await refusal_of_unknown_action(connection)
    if refusal and refusal.status == HTTPStatus.NOT_FOUND:
        raise ConfigError("start the engine with --slot-save-path, and give that folder as --slot-dir")
    try:
        await connection.call("/slots")
    except EngineError as error:
        if error.status != HTTPStatus.NOT_IMPLEMENTED:
            raise
        raise ConfigError("remove --no-slots, or let `serve` start the engine") from None


async def new_reader(connection: Connection, surroundings: Surroundings) -> IkReader:
    decoys = {}
    for text in _DECOY_TEXTS:
        # At the start of a text, some tokenizers put a space before it.
        token = int((await calls.tokenize(connection, f"\n{text}", is_start=False)).ids[-1])
        if (await connection.call("/detokenize", {"tokens": [token]}))["content"] == text:
            decoys[token] = text
        if len(decoys) == 2:
            return IkReader(decoys, _batch_tokens(surroundings))
    raise ConfigError(f"this model has no tokens of their own for the characters {_DECOY_TEXTS}")


def _batch_tokens(surroundings: Surroundings) -> int:
    given = flags.batch_tokens(surroundings.command) if surroundings.command else None
    return given or Description.batch_tokens


async def describe(
    connection: Connection, props: Json, actions: IkActions, reader: IkReader, surroundings: Surroundings
) -> Description:
    """A ConfigError says why the engine cannot be cached for as long as it runs. Other errors may pass."""
    examined = await _try_a_file(connection, actions, reader)
    command = surroundings.command
    directory = command.directory if command else Path()
    model = directory / props["model_path"]
    additions = await additions_of(connection)
    others = [directory / addition["path"] for addition in additions]
    weights = await asyncio.to_thread(weights_of, model, others, surroundings.has_identity_text)
    overrides = flags.values(command, "--override-kv") if command else []
    settings = weights.settings | {"engine": "ik_llama.cpp", "probe": examined.digest, "overrides": overrides}
    identity = Identity(weights.model, **settings)._named(model.name)
    warnings = flags.warnings(command) if command else ["its flags cannot be read: make sure of --cache-ram 0"]
    if not examined.codec:
        warnings.append(WHOLE_FILES.format(examined.why_whole))
    return Description(
        name=model.name,
        identity=identity,
        rows=RowFormat(identity, examined.codec) if examined.codec else None,
        context=props["default_generation_settings"]["n_ctx"],
        batch_tokens=_batch_tokens(surroundings),
        caches_images=False,
        token_bytes=examined.token_bytes,
        checkpoint_margin=1,
        warnings=warnings,
    )


async def _try_a_file(connection: Connection, actions: IkActions, reader: IkReader) -> _Examined:
    """Has the engine read and save the fixed prompt. A restore then shows that the engine can read our files."""
    await reader.empty(connection)
    await reader.read_exactly(connection, (await calls.tokenize(connection, TEXT)).cut(0, TOKENS), next_token=None)
    file = await actions.save(connection, 0, EXPECTED_BYTES)
    if not file:
        raise EngineError("the engine saved nothing of a prompt that it had just read")
    rebuilt = actions.new_file(2 * file.path.stat().st_size)
    try:
        examined = await asyncio.to_thread(_examine, file.path, rebuilt.path)
        await actions.restore(connection, 0, rebuilt if examined.codec else file)
    finally:
        file.remove()
        rebuilt.remove()
        await reader.empty(connection)
    return examined


def _examine(path: Path, rebuilt: Path) -> _Examined:
    if json.loads(with_suffix(path, slot_file.TOKENS_SUFFIX).read_bytes()).get("has_mtmd"):
        raise ConfigError(
            "remove --mmproj: with it, ik_llama.cpp counts a slot's tokens in a way that is not supported"
        )
    data = mapping.mapped(path)
    token_bytes = len(data) // TOKENS
    try:
        file = slot_file.read(path)
        codec = IkCodec(file)
        codec.check(file, data, rebuilt)
    except UnknownLayout as error:
        return _Examined(bytes_digest(data), token_bytes, why_whole=str(error))
    if codec.has_state and not file.checkpoints:
        raise ConfigError("remove --ctx-checkpoints 0: this model would have to read every prompt from its start")
    slot_file.write_tokens_file(rebuilt, file.tokens)
    return _Examined(codec.digest, token_bytes, codec)
