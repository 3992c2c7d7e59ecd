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

_QUOTED_TOKENS = 8  # Of the prompt, from where it leaves what was stored.
_QUOTED_CHARACTERS = 60  # Of a conversation that is continued.
_16_TO_8_BITS = 257  # 65535 / 255.


class LoadedModel(NamedTuple):
    name: str
    model: Any
    processor: Any  # For a model without vision, its tokenizer.


def read_picture(path: Path) -> str:
    """As a viewer shows it: upright, and on white. Returns a PNG file in base64."""
    try:
        picture = ImageOps.exif_transpose(Image.open(path))
        if picture.mode.startswith("I;16"):  # Converting would clip it to white.
            picture = picture.point(lambda value: value / _16_TO_8_BITS)
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise UsageError(f"{path} cannot be read as a picture: {error}") from error
    file = io.BytesIO()
    picture.convert("RGB").save(file, "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()


def load(name: str, with_images: bool, dtype: str) -> LoadedModel:
    name = os.path.expanduser(name)
    try:
        has_vision = hasattr(transformers.AutoConfig.from_pretrained(name), "vision_config")
        if with_images and not has_vision:
            raise UsageError(f"{name} cannot look at images")
        if has_vision:
            model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
            processor = transformers.AutoProcessor.from_pretrained(name)
        else:
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
            processor = transformers.AutoTokenizer.from_pretrained(name)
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
    return LoadedModel(name, model, processor)


class _TimedStreamer(transformers.TextStreamer):
    """Prints the reply as it comes, and notes when its first token did."""

    first_token_at = 0.0
    on_first_token: Callable[[], None]

    def put(self, value: Any) -> None:
        if not self.next_tokens_are_prompt and not self.first_token_at:
            self.first_token_at = time.perf_counter()
            self.on_first_token()
        super().put(value)


def _reading_bar(tokens: int) -> Any:
    bar_format = "{l_bar}{bar}| {elapsed}"
    return tqdm(desc="reading", total=tokens, bar_format=bar_format, delay=1, leave=False, disable=None)


class OngoingChat:
    """One chat with a model, through the cache. Call `begin` or `resume`, and then `ask` for each turn."""

    _transcript: Transcript
    _template: str

    def __init__(self, loaded: LoadedModel, config: Config, check_stop: Callable[..., None]) -> None:
        """`check_stop` is called before each layer, so that a signal need not wait for a long prompt to be read."""
        self._model = loaded.model
        self._processor = loaded.processor
        self._tokenizer = getattr(self._processor, "tokenizer", self._processor)
        self._cached = CachedModel(self._model, config, tokenizer=self._processor)
        self._transcripts = Transcripts(self._cached.cache, config, loaded.name)
        self._is_document_the_system_message = True
        self._images: list[Any] = []
        self._document_prompt: list[int] = []  # The token ids of the document with a dummy question.
        self._bar: Any = None
        self._layers = [
            each
            for each in self._model.get_decoder().modules()
            if isinstance(each, transformers.GradientCheckpointingLayer)
        ]
        for layer in self._layers:
            layer.register_forward_pre_hook(check_stop)
            layer.register_forward_hook(self._advance_bar, with_kwargs=True)

    def _advance_bar(self, layer: Any, arguments: Any, keywords: Any, output: Any) -> None:
        """A layer has read some tokens. One at a time is the reply being generated, which the bar leaves out."""
        hidden_states = arguments[0] if arguments else keywords["hidden_states"]
        tokens = hidden_states.shape[1]
        if self._bar is not None and tokens > 1:
            self._bar.update(tokens / len(self._layers))

    def begin(self, document: str | None, pictures: list[str]) -> Iterator[str]:
        """Gives remarks for the user, as `resume` does."""
        return self._adopt(self._transcripts.new(document, pictures))

    def resume(self) -> Iterator[str]:
        transcript = self._transcripts.last()
        yield from self._adopt(transcript)
        _, first_question = transcript.turns[0]
        _, last_reply = transcript.turns[-1]
        beginning = first_question[:_QUOTED_CHARACTERS]
        yield f"continuing {beginning!r}, whose last reply ended {last_reply[-_QUOTED_CHARACTERS:]!r}"

    def _adopt(self, transcript: Transcript) -> Iterator[str]:
        self._transcript = transcript
        self._images = [Image.open(io.BytesIO(base64.b64decode(picture))) for picture in transcript.images]
        template = self._processor.chat_template
        if not isinstance(template, str):  # A model may have several, by name.
            template = template["default"]
        self._template = at_date(template, datetime.fromisoformat(transcript.date))
        if self._template != at_date(template, datetime.now()):
            day, _, _ = transcript.date.partition("T")
            yield f"this model is told the date. So that nothing is read again, it is told {day}"
        if "strftime_now(" in self._template:
            yield "this model's chat template stamps a date that cannot be fixed, so all is read again when it changes"
        if transcript.document:
            self._is_document_the_system_message, fault = choose_place(self._render)
            if fault:
                yield fault
            if self._cached._codec.layout.per_state:  # Such a model needs a state where the questions begin.
                self._document_prompt = self._encode([("user", "\0")])["input_ids"][0].tolist()

    def _render(self, turns: Turns, images: Sequence[Any] = (), **options: Any) -> Any:
        """The images go with the first question."""
        first_question = [role for role, _ in turns].index("user")
        messages = []
        for index, (role, text) in enumerate(turns):
            content: Any = text
            if self._tokenizer is not self._processor:  # A model with vision takes a list of parts.
                shown = images if index == first_question else ()
                content = [{"type": "image", "image": image} for image in shown]
                content.append({"type": "text", "text": text})
            messages.append({"role": role, "content": content})
        options = {"chat_template": self._template, "add_generation_prompt": True, "tokenize": False} | options
        return self._processor.apply_chat_template(messages, **options)

    def _encode(self, turns: Turns) -> Any:
        placed = place(self._transcript.document, turns, self._is_document_the_system_message)
        try:
            return self._render(placed, self._images, tokenize=True, return_dict=True, return_tensors="pt")
        except jinja2.TemplateError as error:
            raise UsageError(f"the model's chat template refuses this conversation: {error}") from error

    def _check_length(self, tokens: int) -> None:
        context = getattr(self._model.config.get_text_config(), "max_position_embeddings", tokens)
        if tokens > context:
            raise UsageError(f"the prompt has {tokens} tokens, and the model's context holds {context}")

    def _tokens_before_questions(self, prompt_ids: Any) -> int:
        """How many of a prompt's tokens any other question about the same document would share."""
        beginning = prompt_ids[: len(self._document_prompt)].tolist()
        return len(os.path.commonprefix([self._document_prompt, beginning]))

    def ask(self, question: str, max_new_tokens: int, temperature: float) -> dict[str, Any]:
        """Prints the reply, and returns the turn's report."""
        started = time.perf_counter()
        turns = [*self._transcript.turns, ("user", question)]
        _, first_question = turns[0]
        title = first_question.strip() or "(no question)"
        inputs = self._encode(turns)
        prompt_ids = inputs["input_ids"][0]
        self._check_length(len(prompt_ids))

        streamer = _TimedStreamer(self._tokenizer, skip_prompt=True, skip_special_tokens=True)
        sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        with _reading_bar(len(prompt_ids)) as self._bar:
            turn = self._cached.restore(inputs, system_tokens=self._tokens_before_questions(prompt_ids), title=title)
            self._bar.total = len(prompt_ids) - turn.restored.tokens
            streamer.on_first_token = self._bar.close
            output = None
            try:
                output = self._model.generate(
                    **turn.inputs, max_new_tokens=max_new_tokens, streamer=streamer, **sampling
                )
            finally:
                turn.park(output)  # After an interruption, this keeps the prompt if it can.

        text = self._tokenizer.decode(output[0, len(prompt_ids) :], skip_special_tokens=True)
        self._transcript.turns = [*turns, ("assistant", text)]
        self._transcripts.save(self._transcript, title)
        matched = turn.restored.matched
        return {
            "prompt_tokens": len(prompt_ids),
            "reused_tokens": turn.restored.tokens,
            "ttft_s": streamer.first_token_at - started,
            "text": text,
            "reason": turn.restored.reason,
            "matched": matched,
            "diverged_at": self._tokenizer.decode(prompt_ids[matched : matched + _QUOTED_TOKENS]),
        }

    def __enter__(self) -> OngoingChat:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cached.close()
