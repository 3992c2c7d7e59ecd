"""What the file of one fixed prompt shows of an engine. Its rows change with any setting that changes the KV."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path

from . import gguf, mapping
from .codec import Codec
from .flags import Flags
from .slot_file import UnknownLayout, parse

# These go into the identity, so they are part of the on-disk format.
TEXT = "Seven grey herons waded past 1,024 old mills, while a tired clerk counted each one twice. " * 4
TOKENS = 32


@dataclass
class Probe:
    digest: str
    token_bytes: int
    codec: Codec | None = None  # Only if the file was rebuilt byte for byte.
    unknown: str = ""  # Why there is none.
    is_version_4: bool = False
    has_one_stream: bool = False
    # With --swa-full, version 4 saves only the window, yet takes the restored slot back to any earlier token.
    rewinds_too_far: bool = False


def examine(path: Path, rebuilt: Path, model: Path, flags: Flags | None) -> Probe:
    data = mapping.mapped(path)
    probe, has_full_window = Probe("", len(data) // TOKENS), bool(flags and flags.values("--swa-full"))
    probe.rewinds_too_far = has_full_window
    try:
        file = parse(data)
        streams = [section.streams for section in file.sections]
        window = gguf.sliding_window(model) if model.exists() and len(streams) > 1 else 0
        probe.is_version_4, probe.has_one_stream = file.version >= 4, streams[0] == 1
        may_have_window = len(streams) > 1 and all(streams[:2]) and (window or has_full_window or not flags)
        probe.rewinds_too_far = bool(probe.is_version_4 and may_have_window and not file.checkpoints)
        if flags and "sliding_window" in "".join(flags.values("--override-kv")):
            raise UnknownLayout("--override-kv changes its sliding window")
        # Version 2 wants one cell more before it trusts a restored window.
        (codec := Codec(file, window and window + (not probe.is_version_4))).check(file, data, rebuilt)
        probe.codec, probe.digest = codec, codec.digest
    except UnknownLayout as error:
        probe.unknown, probe.digest = str(error), hashlib.sha256(data.data).hexdigest()
    return probe
