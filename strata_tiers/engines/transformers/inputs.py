"""A prompt, as a tokenizer or a processor gives it to `generate`.

`Inputs` refuses a prompt whose KV would depend on more than its tokens and images. It also gives the model's keywords
for any stretch of the prompt, so that a restored prefix can be skipped.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...errors import UsageError
from ...identity import Media
from .layers import Tensors

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_PER_TOKEN = ("attention_mask", *_TOKEN_TYPES)
# A step gets these keywords for its own tokens alone, while its attention mask covers the cached tokens too.
BY_TOKEN = ("position_ids", *_TOKEN_TYPES)
PER_IMAGE = ("pixel_values", "pixel_attention_mask", "image_grid_thw")
_BATCHED_PIXELS_NDIM = 5  # (batch, images, channels, height, width). In other shapes, the images are on the first axis.


def _digest(image: Tensors) -> bytes:
    digest = hashlib.sha256()
    for name, tensor in image.items():
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
        digest.update(data.numpy().data)
    return digest.digest()


def _has_padding(tokens: NDArray[Any], config: Any) -> bool:
    """Without a mask, `generate` masks the padding token, unless that token also ends a sequence."""
    padding = config.pad_token_id
    if padding is None:
        return False
    if config.eos_token_id is not None and np.isin(padding, config.eos_token_id):
        return False
    return bool((tokens == padding).any())


def _by_name(inputs: Mapping[str, Any] | torch.Tensor) -> Mapping[str, Any]:
    """The inputs as a mapping, which has one prompt's `input_ids` and only names that are known here."""
    given = {"input_ids": inputs} if isinstance(inputs, torch.Tensor) else inputs
    if not isinstance(given, Mapping) or not isinstance(given.get("input_ids"), torch.Tensor):
        raise UsageError('inputs must be a tensor of token ids, or a tokenizer\'s result with return_tensors="pt"')
    if unknown := sorted(given.keys() - {"input_ids", *_PER_TOKEN, *PER_IMAGE}):
        raise UsageError(f"the inputs {unknown} may change the KV in ways that the cache cannot identify")
    ids = given["input_ids"]
    if ids.ndim != 2 or ids.shape[0] != 1 or ids.shape[1] == 0:
        raise UsageError(f"input_ids must be one prompt, of shape (1, tokens), not {tuple(ids.shape)}")
    return given


class Inputs:
    """One checked prompt. `ids` are its tokens on the model's device, and `tokens` are the same on the host."""

    def __init__(
        self, model: Any, inputs: Mapping[str, Any] | torch.Tensor, config: Any, *, token_types_matter: bool
    ) -> None:
        """`config` is the generation config."""
        given = _by_name(inputs)
        ids: torch.Tensor = given["input_ids"]
        self._model = model
        self.ids = ids.to(model.device)
        self.length = ids.shape[1]
        self.tokens = ids[0].cpu().numpy()
        self._per_token = {name: given[name].to(model.device) for name in _PER_TOKEN if name in given}
        self.token_types = {name: self._per_token[name] for name in _TOKEN_TYPES if name in self._per_token}
        if token_types_matter and "token_type_ids" in given:
            raise UsageError(
                f"token_type_ids change {type(model).__name__}'s KV in ways that the cache cannot identify"
            )
        self._require_plain_mask(config)

        pixels = {name: given[name].to(model.device) for name in PER_IMAGE if given.get(name) is not None}
        self.media: list[Media] = []
        self._images: list[Tensors] = []  # The share of `pixels` that belongs to each of `media`.
        self._image_axis = 0
        if pixels:
            self._find_images(pixels)
        elif any(types.any() for types in self.token_types.values()):
            raise UsageError("token types without images change the KV in ways that the cache cannot identify")

        # A model may remember how far an image shifted the later positions, but not if that image was restored. So
        # all positions are computed here, from the whole prompt.
        position_ids = model._prepare_position_ids_for_generation(self.ids, self._per_token | pixels)
        self._per_token["position_ids"] = position_ids
        self._positions = position_ids.cpu().numpy()

    def _require_plain_mask(self, config: Any) -> None:
        """Makes sure that no token is masked, and adds a mask of ones if none was given."""
        if "attention_mask" not in self._per_token:
            if _has_padding(self.tokens, config):
                raise UsageError(
                    "the prompt has the padding token, which `generate` would mask: pass an attention_mask"
                )
            self._per_token["attention_mask"] = torch.ones_like(self.ids)
        elif not self._per_token["attention_mask"].all():
            raise UsageError("attention_mask has padding, which changes the KV: pass the prompt without it")

    def _find_images(self, pixels: Tensors) -> None:
        """Pairs each run of image tokens with its pixels. A run is one image, or one tile of an image."""
        is_image = self.tokens == getattr(self._model.config, "image_token_id", -1)
        edges = np.flatnonzero(np.diff(is_image, prepend=False, append=False))
        runs = edges.reshape(-1, 2).tolist()

        values = pixels.get("pixel_values", torch.empty(0))
        if values.ndim == _BATCHED_PIXELS_NDIM:
            self._image_axis = 1
        # Each image takes one place along that axis. But with a grid, `pixel_values` has a place for each patch.
        sizes = {name: [1] * tensor.shape[self._image_axis] for name, tensor in pixels.items()}
        if "image_grid_thw" in pixels:
            sizes["pixel_values"] = pixels["image_grid_thw"].prod(1).tolist()
        if any(len(image_sizes) != len(runs) for image_sizes in sizes.values()):
            raise UsageError(
                f"cannot pair {len(runs)} runs of image tokens with pixel_values of shape {tuple(values.shape)}"
            )

        split = {name: tensor.split(sizes[name], self._image_axis) for name, tensor in pixels.items()}
        for index, (start, end) in enumerate(runs):
            image = {name: pieces[index] for name, pieces in split.items()}
            self._images.append(image)
            self.media.append(Media(start, end - start, _digest(image)))

    def positions(self, start: int, end: int) -> NDArray[Any]:
        """The position ids of the tokens from `start` to `end`. Past the prompt, they count on from its last one."""
        within = self._positions[..., start:end]
        steps_past = np.arange(max(start, self.length), end) - (self.length - 1)
        past = self._positions[..., -1:] + steps_past
        return np.concatenate([within, past], -1)

    def media_before(self, end: int) -> list[Media]:
        return [item for item in self.media if item.start < end]

    def keywords(self, start: int, end: int) -> dict[str, Any]:
        """What `generate` needs beside the ids, to run tokens `start` to `end` on a cache that has the earlier ones."""
        keywords = {name: tensor[..., :end] for name, tensor in self._per_token.items()}
        images = [image for item, image in zip(self.media, self._images, strict=True) if start <= item.start < end]
        if images:
            for name in images[0]:
                keywords[name] = torch.cat([image[name] for image in images], self._image_axis)
        return keywords
