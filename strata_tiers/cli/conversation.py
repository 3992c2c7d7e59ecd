"""The model's side of `chat`. Importing it imports torch and transformers."""

from __future__ import annotations

import base64
import importlib.util
import io
import os
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import torch
import transformers
from PIL import Image, ImageOps
from tqdm import tqdm

from ..config import Config
from ..engines.transformers import CachedModel
from ..errors import ConfigError, UsageError
from .documents import Turns, at_date, choose_place, place
from .transcript import Transcript, Transcripts

_QUOTED_TOKENS = 8


class Loaded(NamedTuple):
    name: str
    model: Any
    processor: Any


def read_picture(path: Path) -> str:
    """As a viewer shows it: upright, and on white. Returns a PNG file in base64."""
    try:
        picture = ImageOps.exif_transpose(Image.open(path))
        if picture.mode.startswith("I;16"):  # Converting would clip it to white.
            picture = picture.point(lambda value: value / 257)
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise UsageError(f"{path} cannot be read as a picture: {error}") from error
    picture.convert("RGB").save(file := io.BytesIO(), "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()


def load(name: str, with_images: bool, dtype: str) -> Loaded:
    name = os.path.expanduser(name)
    try:
        sees = hasattr(transformers.AutoConfig.from_pretrained(name), "vision_config")
        if with_images and not sees:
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
    return Loaded(name, model, processor)


class _TimedStreamer(transformers.TextStreamer):
    first_token_at = 0.0
    on_first_token: Callable[[], None]

    def put(self, value: Any) -> None:
        if not self.next_tokens_are_prompt and not self.first_token_at:
            self.first_token_at = time.perf_counter()
            self.on_first_token()
        super().put(value)


class Conversation:
    _transcript: Transcript
    _template: str

    def __init__(self, loaded: Loaded, config: Config, check_stop: Callable[..., None]) -> None:
        name, self._model, self._processor = loaded
        self._tokenizer = getattr(self._processor, "tokenizer", self._processor)
        self._cached = CachedModel(self._model, config, tokenizer=self._processor)
        self._transcripts = Transcripts(self._cached.cache, config, name)
        self._as_system, self._images, self._shared = True, list[Any](), list[int]()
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

    def begin(self, document: str | None, pictures: list[str]) -> Iterator[str]:
        """Gives what the user should know."""
        return self._adopt(self._transcripts.new(document, pictures))

    def resume(self) -> Iterator[str]:
        yield from self._adopt(transcript := self._transcripts.last())
        yield f"continuing {transcript.turns[0][1][:60]!r}, whose last reply ended {transcript.turns[-1][1][-60:]!r}"

    def _adopt(self, transcript: Transcript) -> Iterator[str]:
        self._transcript, own = transcript, self._processor.chat_template
        self._images = [Image.open(io.BytesIO(base64.b64decode(picture))) for picture in transcript.images]
        own = own if isinstance(own, str) else own["default"]
        self._template = at_date(own, datetime.fromisoformat(transcript.date))
        if self._template != at_date(own, datetime.now()):
            yield f"this model is told the date. So that nothing is read again, it is told {transcript.date[:10]}"
        if "strftime_now(" in self._template:
            yield "this model's chat template stamps a date that cannot be fixed, so all is read again when it changes"
        if transcript.document:
            self._as_system, fault = choose_place(self._render)
            yield from [fault] if fault else []
            if self._cached._codec.layout.per_state:  # Its state is wanted where the questions begin.
                self._shared = self._encode([("user", "\0")])["input_ids"][0].tolist()

    def _render(self, turns: Turns, images: Sequence[Any] = (), **options: Any) -> Any:
        messages, first = [], [role for role, _ in turns].index("user")
        for index, (role, text) in enumerate(turns):
            parts = [
                *({"type": "image", "image": each} for each in images if index == first),
                {"type": "text", "text": text},
            ]
            messages.append({"role": role, "content": text if self._tokenizer is self._processor else parts})
        options = {"chat_template": self._template, "add_generation_prompt": True, "tokenize": False} | options
        return self._processor.apply_chat_template(messages, **options)

    def _encode(self, turns: Turns) -> Any:
        placed = place(self._transcript.document, turns, self._as_system)
        try:
            return self._render(placed, self._images, tokenize=True, return_dict=True, return_tensors="pt")
        except jinja2.TemplateError as error:
            raise UsageError(f"the model's chat template refuses this conversation: {error}") from error

    def ask(self, question: str, max_new_tokens: int, temperature: float) -> dict[str, Any]:
        started, turns = time.perf_counter(), [*self._transcript.turns, ("user", question)]
        inputs, title = self._encode(turns), turns[0][1].strip() or "(no question)"
        length = inputs["input_ids"].shape[1]
        if length > (context := getattr(self._model.config.get_text_config(), "max_position_embeddings", length)):
            raise UsageError(f"the prompt has {length} tokens, and the model's context holds {context}")
        system_tokens = len(os.path.commonprefix([self._shared, inputs["input_ids"][0, : len(self._shared)].tolist()]))
        streamer = _TimedStreamer(self._tokenizer, skip_prompt=True, skip_special_tokens=True)
        sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        with tqdm(
            desc="reading", total=length, bar_format="{l_bar}{bar}| {elapsed}", delay=1, leave=False, disable=None
        ) as self._bar:
            turn = self._cached.restore(inputs, system_tokens=system_tokens, title=title)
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
        self._transcript.turns = [*turns, ("assistant", text)]
        self._transcripts.save(self._transcript, title)
        matched = turn.restored.matched
        return {
            "prompt_tokens": length,
            "reused_tokens": turn.restored.tokens,
            "ttft_s": streamer.first_token_at - started,
            "text": text,
            "reason": turn.restored.reason,
            "matched": matched,
            "diverged_at": self._tokenizer.decode(inputs["input_ids"][0, matched : matched + _QUOTED_TOKENS]),
        }

    def __enter__(self) -> Conversation:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cached.close()
