"""A prompt's tokens, images and salt, checked and in the form that entries store them."""

from __future__ import annotations

import copy
import hashlib
import struct
import sys
from bisect import bisect_left
from collections.abc import Iterable, Sized
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..config import limits
from ..errors import UsageError
from ..identity import Media
from ..transfer.capture import refuse_capture
from ..transfer.views import is_on_device

TOKEN_BYTES = 4
_IMAGE = struct.Struct("<II32s")  # Its start, its length, and the SHA-256 of its digest.
IMAGE_BYTES = _IMAGE.size


def integers(values: Any, name: str) -> NDArray[np.integer[Any]]:
    """A list, or an array on any device, as an array on the host."""
    if not isinstance(values, Sized) or isinstance(values, str | bytes) or getattr(values, "ndim", 1) != 1:
        kind = f"an array of shape {tuple(values.shape)}" if hasattr(values, "shape") else f"a {type(values).__name__}"
        raise UsageError(f"{name} must be a list or a one-dimensional array of integers, not {kind}")
    if len(values) > limits.MAX_TOKENS:
        raise UsageError(f"{len(values)} {name} are past the limit of {limits.MAX_TOKENS}")
    if not len(values):
        return np.zeros(0, np.int64)
    if is_on_device(values):
        refuse_capture()
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    try:
        if torch and isinstance(values, torch.Tensor):
            values = values.detach().cpu().numpy()
        array = np.asarray(cupy.asnumpy(values) if cupy and isinstance(values, cupy.ndarray) else values)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} must be integers: {error}") from None
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise UsageError(f"{name} must be a flat run of integers, not {array.dtype} of shape {array.shape}")
    return array


def require_32_bits(array: NDArray[np.integer[Any]], name: str) -> None:
    if not 0 <= int(np.bitwise_or.reduce(array)) <= limits.MAX_TOKEN_ID:
        raise UsageError(f"{name} must be from 0 to {limits.MAX_TOKEN_ID}, not {array.min()} to {array.max()}")


def integer_bytes(values: Any, name: str) -> bytes:
    """The same as little-endian 32-bit numbers."""
    require_32_bits(array := integers(values, name), name)
    return array.astype("<u4", copy=False).tobytes()


def checked_media(media: Iterable[Media] | None, length: int) -> list[Media]:
    if media is None:
        return []
    if not isinstance(media, Iterable):
        raise UsageError(f"media must be a list of Media, not a {type(media).__name__}")
    items = list(media)
    if not all(isinstance(item, Media) for item in items):
        raise UsageError("media must be a list of Media")
    if len(items) > limits.MAX_MEDIA:
        raise UsageError(f"{len(items)} media are past the limit of {limits.MAX_MEDIA}")
    items.sort(key=lambda item: item.start)
    for before, after in pairwise(items):
        if before.start + before.length > after.start:
            raise UsageError(f"the media at tokens {before.start} and {after.start} overlap")
    if items and (end := items[-1].start + items[-1].length) > length:
        raise UsageError(f"the media at token {items[-1].start} ends at {end}, past the {length} tokens given")
    return items


def equal_tokens(ids: bytes, start: int, other: bytes) -> int:
    """How many tokens of `other` agree with `ids` from token `start` on."""
    offset = start * TOKEN_BYTES
    count = max(0, min(len(other), len(ids) - offset)) // TOKEN_BYTES
    if not count or ids.startswith(other, offset):
        return count
    differs = np.frombuffer(ids, "<u4", count, offset) != np.frombuffer(other, "<u4", count)
    first = int(differs.argmax())
    return first if differs[first] else count


def first_other_image(ours: bytes, theirs: bytes) -> int | None:
    """The start of the first image that two lists of media hashes do not share."""
    if ours == theirs:
        return None
    return min(start for start, _, _ in set(_IMAGE.iter_unpack(ours)) ^ set(_IMAGE.iter_unpack(theirs)))


def media_before(media_hashes: bytes, position: int) -> bytes:
    return b"".join(_IMAGE.pack(*image) for image in _IMAGE.iter_unpack(media_hashes) if image[0] < position)


def with_images(start: int, token_ids: bytes, media_hashes: bytes) -> bytes:
    """Tokens from `start` on, with each image put before its first. Two of these agree as far as their prompts do."""
    length = len(token_ids)
    for image in reversed(list(_IMAGE.iter_unpack(media_hashes))) if media_hashes else ():
        if (at := (image[0] - start) * TOKEN_BYTES) < length:
            token_ids = token_ids[:at] + b"\xff" * TOKEN_BYTES + _IMAGE.pack(*image) + token_ids[at:]
    return token_ids


class Prompt:
    def __init__(self, tokens: Any, media: Iterable[Media] | None = None, salt: str | bytes | None = None) -> None:
        if not isinstance(salt, str | bytes | None):
            raise UsageError(f"salt must be text or bytes, not a {type(salt).__name__}")
        self.salt = salt.encode("utf-8", "surrogatepass") if isinstance(salt, str) else salt or b""
        self.ids = integer_bytes(tokens, "tokens")
        self.length = len(self.ids) // TOKEN_BYTES
        self.media = checked_media(media, self.length)
        self._starts = [item.start for item in self.media]
        self._images = [
            _IMAGE.pack(item.start, item.length, hashlib.sha256(item.digest).digest()) for item in self.media
        ]

    def head(self, tokens: int) -> Prompt:
        """Its first tokens, for a lookup. An image that begins among them may go on past their end."""
        head = copy.copy(self)
        head.ids, head.length = self.token_ids(0, tokens), tokens
        return head

    def token_ids(self, start: int, end: int) -> bytes:
        return self.ids[start * TOKEN_BYTES : end * TOKEN_BYTES]

    def media_hashes(self, start: int, end: int) -> bytes:
        """The images that begin in a range of tokens."""
        if not self._starts:
            return b""
        return b"".join(self._images[bisect_left(self._starts, start) : bisect_left(self._starts, end)])

    def agreement(self, start: int, token_ids: bytes, media_hashes: bytes) -> int:
        """The position up to which stored tokens and images, which begin at `start`, are this prompt's."""
        end = start + equal_tokens(self.ids, start, token_ids)
        image = first_other_image(self.media_hashes(start, end), media_hashes)
        return end if image is None else min(end, image)

    def shared_with(self, other: Prompt) -> int:
        return self.agreement(0, other.ids, other.media_hashes(0, other.length)) if self.salt == other.salt else 0

    def outside_images(self, position: int, step: int = 1) -> int:
        """The nearest multiple of `step` at or before a position that is not inside an image."""
        while True:
            position -= position % step
            index = bisect_left(self._starts, position) - 1
            if index < 0 or position >= self.media[index].start + self.media[index].length:
                return position
            position = self.media[index].start
