"""The model's side of `chat`. Importing it imports torch and transformers."""

from __future__ import annotations

import importlib.util
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from PIL import Image
from tqdm import tqdm

from ..config import Config
from ..engines.transformers import CachedModel
from ..errors import ConfigError, UsageError


class Loaded(NamedTuple):
    model: Any
    processor: Any
    images: list[Any]


def load(name: str, image_paths: Sequence[Path], dtype: str) -> Loaded:
    images = [Image.open(path).convert("RGB") for path in image_paths]
    name = os.path.expanduser(name)
    try:
        sees = hasattr(transformers.AutoConfig.from_pretrained(name), "vision_config")
        if images and not sees:
            raise UsageError(f"{name} cannot look at images")
        kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        model = kind.from_pretrained(name, dtype=dtype)
        processor = (transformers.AutoProcessor if sees else transformers.AutoTokenizer).from_pretrained(name)
    except UsageError:
        raise
    except (OSError, ValueError, ImportError) as error:
        raise ConfigError(f"cannot load the model {name}: {error}") from error
    if not processor.chat_template:
        raise ConfigError(f"{name} has no chat template: choose an instruction-tuned model")
    if torch.cuda.is_available():
        if not importlib.util.find_spec("cupy"):
            raise ConfigError(
                'a GPU needs the cu12 or cu13 extra of strata-tiers; CUDA_VISIBLE_DEVICES="" uses the CPU'
            )
        model = model.cuda()
    return Loaded(model, processor, images)


class _TimedStreamer(transformers.TextStreamer):
    first_token_at = 0.0
    on_first_token: Callable[[], None]

    def put(self, value: Any) -> None:
        if not self.next_tokens_are_prompt and not self.first_token_at:
            self.first_token_at = time.perf_counter()
            self.on_first_token()
        super().put(value)


class Conversation:
    def __init__(self, loaded: Loaded, config: Config, document: str | None, check_stop: Callable[..., None]) -> None:
        self._model, self._processor, self._images = loaded
        self._tokenizer = getattr(self._processor, "tokenizer", self._processor)
        self._cached = CachedModel(self._model, config, tokenizer=self._processor)
        self._messages = [self._message("system", document)] if document else []
        self._has_state = bool(self._cached._codec.layout.per_state)
        self._system = (
            self._encode([*self._messages, self._message("user", "\0")])["input_ids"][0].tolist()
            if document and self._has_state
            else []
        )
        self._layers = [
            each
            for each in self._model.get_decoder().modules()
            if isinstance(each, transformers.GradientCheckpointingLayer)
        ]
        self._bar: Any = None
        for layer in self._layers:
            layer.register_forward_pre_hook(check_stop)
            layer.register_forward_hook(self._advance, with_kwargs=True)

    def _advance(self, layer: Any, arguments: Any, keywords: Any, output: Any) -> None:
        hidden = arguments[0] if arguments else keywords["hidden_states"]
        if self._bar is not None and hidden.shape[1] > 1:
            self._bar.update(hidden.shape[1] / len(self._layers))

    def _message(self, role: str, text: str, images: Sequence[Any] = ()) -> dict[str, Any]:
        parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
        return {"role": role, "content": text if self._tokenizer is self._processor else parts}

    def _encode(self, messages: list[dict[str, Any]]) -> Any:
        return self._processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )

    def ask(self, question: str, max_new_tokens: int, temperature: float) -> dict[str, Any]:
        started = time.perf_counter()
        self._messages.append(self._message("user", question, self._images))
        self._images = []
        inputs = self._encode(self._messages)
        length = inputs["input_ids"].shape[1]
        if length > (context := getattr(self._model.config.get_text_config(), "max_position_embeddings", length)):
            raise UsageError(f"the prompt has {length} tokens, and the model's context holds {context}")
        system_tokens = len(os.path.commonprefix([self._system, inputs["input_ids"][0, : len(self._system)].tolist()]))
        streamer = _TimedStreamer(self._tokenizer, skip_prompt=True, skip_special_tokens=True)
        sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        with tqdm(
            desc="reading", total=length, bar_format="{l_bar}{bar}| {elapsed}", delay=1, leave=False, disable=None
        ) as self._bar:
            turn = self._cached.restore(inputs, system_tokens=system_tokens)
            self._bar.total = length - turn.restored.tokens
            streamer.on_first_token = self._bar.close
            output = None
            try:
                output = self._model.generate(
                    **turn.inputs, max_new_tokens=max_new_tokens, streamer=streamer, **sampling
                )
            finally:
                turn.park(output)
        text = self._tokenizer.decode(output[0, length:], skip_special_tokens=True)
        self._messages.append(self._message("assistant", text))
        return {
            "prompt_tokens": length,
            "reused_tokens": turn.restored.tokens,
            "ttft_s": streamer.first_token_at - started,
            "text": text,
        }

    def __enter__(self) -> Conversation:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cached.close()
