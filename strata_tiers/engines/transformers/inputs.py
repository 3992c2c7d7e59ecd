"""What a tokenizer or a processor gives `generate`: its tokens, its images, and any stretch of it on its own."""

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
BY_TOKEN = ("position_ids", *_TOKEN_TYPES)  # What a step gets for its own tokens alone.
PER_IMAGE = ("pixel_values", "pixel_attention_mask", "image_grid_thw")


def _digest(image: Tensors) -> bytes:
    digest = hashlib.sha256()
    for name, tensor in image.items():
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def _has_padding(tokens: NDArray[Any], config: Any) -> bool:
    """Without a mask, `generate` masks the padding token, unless that also ends a sequence."""
    padding = config.pad_token_id
    return (
        padding is not None
        and not np.isin(padding, [] if (ends := config.eos_token_id) is None else ends)
        and bool((tokens == padding).any())
    )


class Inputs:
    def __init__(
        self, model: Any, inputs: Mapping[str, Any] | torch.Tensor, config: Any, *, token_types_matter: bool
    ) -> None:
        """`config` is the generation config."""
        given = {"input_ids": inputs} if isinstance(inputs, torch.Tensor) else inputs
        if not isinstance(given, Mapping) or not isinstance(ids := given.get("input_ids"), torch.Tensor):
            raise UsageError('inputs must be a tensor of token ids, or a tokenizer\'s result with return_tensors="pt"')
        if unknown := sorted(given.keys() - {"input_ids", *_PER_TOKEN, *PER_IMAGE}):
            raise UsageError(f"the inputs {unknown} may change the KV in ways that the cache cannot identify")
        if ids.ndim != 2 or ids.shape[0] != 1 or not ids.shape[1]:
            raise UsageError(f"input_ids must be one prompt, of shape (1, tokens), not {tuple(ids.shape)}")
        self._model, self.ids, self.length = model, ids.to(model.device), ids.shape[1]
        self.tokens = ids[0].cpu().numpy()
        self._per_token = {name: given[name].to(model.device) for name in _PER_TOKEN if name in given}
        self.token_types = {name: self._per_token[name] for name in _TOKEN_TYPES if name in self._per_token}
        if token_types_matter and "token_type_ids" in given:
            raise UsageError(
                f"token_type_ids change {type(model).__name__}'s KV in ways that the cache cannot identify"
            )
        if "attention_mask" not in given and _has_padding(self.tokens, config):
            raise UsageError("the prompt has the padding token, which `generate` would mask: pass an attention_mask")
        if not self._per_token.setdefault("attention_mask", torch.ones_like(self.ids)).all():
            raise UsageError("attention_mask has padding, which changes the KV: pass the prompt without it")
        pixels = {name: given[name].to(model.device) for name in PER_IMAGE if given.get(name) is not None}
        self._images: list[Tensors] = []
        self.media: list[Media] = []
        if pixels:
            self._find_images(pixels)
        elif any(types.any() for types in self.token_types.values()):
            raise UsageError("token types without images change the KV in ways that the cache cannot identify")
        # From the whole prompt, so that positions after an image never rest on what the model remembers of it.
        keywords = self._per_token | pixels
        self._per_token["position_ids"] = model._prepare_position_ids_for_generation(self.ids, keywords)
        self._positions = self._per_token["position_ids"].cpu().numpy()

    def positions(self, start: int, end: int) -> NDArray[Any]:
        """Those of these tokens, which may lie past the prompt."""
        later = self._positions[..., -1:] + np.arange(max(start, self.length), end) - (self.length - 1)
        return np.concatenate([self._positions[..., start:end], later], -1)

    def _find_images(self, pixels: Tensors) -> None:
        """Each run of image tokens is one image, or one tile of an image."""
        is_image = self.tokens == getattr(self._model.config, "image_token_id", -1)
        runs = np.flatnonzero(np.diff(is_image, prepend=False, append=False)).reshape(-1, 2).tolist()
        values = pixels.get("pixel_values", torch.empty(0))
        self._axis = int(values.ndim == 5)
        sizes = {name: [1] * tensor.shape[self._axis] for name, tensor in pixels.items()}
        if "image_grid_thw" in pixels:
            sizes["pixel_values"] = pixels["image_grid_thw"].prod(1).tolist()
        if {len(each) for each in sizes.values()} != {len(runs)}:
            raise UsageError(
                f"cannot pair {len(runs)} runs of image tokens with pixel_values of shape {tuple(values.shape)}"
            )
        split = {name: tensor.split(sizes[name], self._axis) for name, tensor in pixels.items()}
        self._images = [{name: pieces[index] for name, pieces in split.items()} for index in range(len(runs))]
        self.media = [
            Media(start, end - start, _digest(image)) for (start, end), image in zip(runs, self._images, strict=True)
        ]

    def media_before(self, end: int) -> list[Media]:
        return [item for item in self.media if item.start < end]

    def keywords(self, start: int, end: int) -> dict[str, Any]:
        """For running tokens `start` to `end` on a cache that has the earlier ones."""
        images = [image for item, image in zip(self.media, self._images, strict=True) if start <= item.start < end]
        pixels = {
            name: torch.cat([image[name] for image in images], self._axis) for name in (images[0] if images else ())
        }
        return {name: tensor[..., :end] for name, tensor in self._per_token.items()} | pixels
