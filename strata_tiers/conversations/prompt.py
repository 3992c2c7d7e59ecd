"""A prompt's tokens, images and salt, checked and in the form that entries store them.

`token_ids` are always bytes, four to a token, so that comparing two runs of tokens is one call. The tokens that stand
for an image are the same whatever it shows. So `media_hashes` go with them: a record for each image that begins there.
"""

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
_IMAGE_MARK = b"\xff" * TOKEN_BYTES  # See `with_images`.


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
    torch = sys.modules.get("torch")  # If a library has not been imported, this is not one of its arrays.
    cupy = sys.modules.get("cupy")
    try:
        if torch and isinstance(values, torch.Tensor):
            values = values.detach().cpu().numpy()
        elif cupy and isinstance(values, cupy.ndarray):
            values = cupy.asnumpy(values)
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} must be integers: {error}") from None
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise UsageError(f"{name} must be a flat run of integers, not {array.dtype} of shape {array.shape}")
    return array


def require_32_bits(array: NDArray[np.integer[Any]], name: str) -> None:
    all_bits = int(np.bitwise_or.reduce(array))  # One pass finds both a negative number and one that is too large.
    if not 0 <= all_bits <= limits.MAX_TOKEN_ID:
        raise UsageError(f"{name} must be from 0 to {limits.MAX_TOKEN_ID}, not {array.min()} to {array.max()}")


def integer_bytes(values: Any, name: str) -> bytes:
    """A list or an array of integers, as little-endian 32-bit numbers."""
    array = integers(values, name)
    require_32_bits(array, name)
    return array.astype("<u4", copy=False).tobytes()


def checked_media(media: Iterable[Media] | None, length: int) -> list[Media]:
    """The images of a prompt of `length` tokens, in order."""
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
    if items:
        last = items[-1]
        end = last.start + last.length
        if end > length:
            raise UsageError(f"the media at token {last.start} ends at {end}, past the {length} tokens given")
    return items


def equal_tokens(ids: bytes, start: int, other: bytes) -> int:
    """How many tokens of `other` agree with `ids` from token `start` on."""
    offset = start * TOKEN_BYTES
    count = max(0, min(len(other), len(ids) - offset)) // TOKEN_BYTES
    if not count or ids.startswith(other, offset):
        return count
    differs = np.frombuffer(ids, "<u4", count, offset) != np.frombuffer(other, "<u4", count)
    first = int(differs.argmax())  # This is also 0 if none differs.
    return first if differs[first] else count


def first_other_image(ours: bytes, theirs: bytes) -> int | None:
    """The start of the first image that two lists of media hashes do not share."""
    if ours == theirs:
        return None
    in_only_one = set(_IMAGE.iter_unpack(ours)) ^ set(_IMAGE.iter_unpack(theirs))
    return min(start for start, _, _ in in_only_one)


def media_before(media_hashes: bytes, position: int) -> bytes:
    """The records of the images that begin before a position."""
    kept = b""
    for start, length, digest in _IMAGE.iter_unpack(media_hashes):
        if start < position:
            kept += _IMAGE.pack(start, length, digest)
    return kept


def with_images(start: int, token_ids: bytes, media_hashes: bytes) -> bytes:
    """The tokens from the position `start` on, with a mark and each image's record put before its first token.

    Two such texts agree exactly as far as their prompts do, so a radix tree of them needs no notion of images.
    """
    if not media_hashes:
        return token_ids
    text = token_ids
    images = list(_IMAGE.iter_unpack(media_hashes))
    for image_start, length, digest in reversed(images):  # From the end, so that the earlier offsets stay right.
        offset = (image_start - start) * TOKEN_BYTES
        if offset < len(token_ids):
            text = text[:offset] + _IMAGE_MARK + _IMAGE.pack(image_start, length, digest) + text[offset:]
    return text


class Prompt:
    """What a caller has given to name a conversation. Making one checks it."""

    def __init__(self, tokens: Any, media: Iterable[Media] | None = None, salt: str | bytes | None = None) -> None:
        if not isinstance(salt, str | bytes | None):
            raise UsageError(f"salt must be text or bytes, not a {type(salt).__name__}")
        if isinstance(salt, str):
            salt = salt.encode("utf-8", "surrogatepass")
        self.salt = salt or b""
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
        head.ids = self.token_ids(0, tokens)
        head.length = tokens
        return head

    def token_ids(self, start: int, end: int) -> bytes:
        return self.ids[start * TOKEN_BYTES : end * TOKEN_BYTES]

    def media_hashes(self, start: int, end: int) -> bytes:
        """The records of the images that begin in a range of tokens."""
        if not self._starts:
            return b""
        return b"".join(self._images[bisect_left(self._starts, start) : bisect_left(self._starts, end)])

    def agreement(self, start: int, token_ids: bytes, media_hashes: bytes) -> int:
        """The position up to which stored tokens and images, which begin at `start`, are this prompt's."""
        end = start + equal_tokens(self.ids, start, token_ids)
        other_image_start = first_other_image(self.media_hashes(start, end), media_hashes)
        if other_image_start is None:
            return end
        return min(end, other_image_start)

    def shared_with(self, other: Prompt) -> int:
        """How many of their first tokens two prompts have in common. Under different salts, that is none."""
        if self.salt != other.salt:
            return 0
        return self.agreement(0, other.ids, other.media_hashes(0, other.length))

    def outside_images(self, position: int, step: int = 1) -> int:
        """The nearest multiple of `step` at or before a position that is not inside an image."""
        while True:
            position -= position % step
            images_before = bisect_left(self._starts, position)
            if not images_before:
                return position
            image = self.media[images_before - 1]
            if position >= image.start + image.length:
                return position
            position = image.start
