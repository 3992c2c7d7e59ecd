"""Reuse and persistence for `generate()`. Needs the `hf` extra. See docs/transformers.md.

`CachedModel.generate` checks that the call can be cached, begins a `Turn` that restores the prompt's longest prefix,
runs the model's own `generate` on the rest, and has the turn park what came of it.
"""

from __future__ import annotations

import functools
import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from ...cache import Salt, TieredCache
from ...config import Config
from ...errors import UsageError
from ...identity import Identity
from ...results import Closed
from . import checkpoints
from .adapters import require_safe_kinds
from .codec import ModelCodec, check_model
from .guard import Guard, Version, require_inference
from .hooks import Hooks, Observed
from .inputs import Inputs
from .probe import Probe
from .request import sort_call
from .rope import stable_length
from .streaming import StreamingCache
from .titles import Titles
from .turn import KnownModel, Turn

__all__ = ["CachedModel", "StreamingCache", "Turn"]

log = logging.getLogger("strata_tiers")


class CachedModel:
    """A model's conversations, kept in a TieredCache whose layout and identity come from the model.

    With a `tokenizer` or processor, a model that has a state takes it just before the generation prompt.
    """

    def __init__(
        self,
        model: Any,
        config: Config,
        *,
        tokenizer: Any = None,
        identity: Identity | None = None,
        _machine: Any = None,
    ) -> None:
        self.model = model
        check_model(model)
        require_inference(model)
        require_safe_kinds(model)
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # Under PEFT's wrapper.
        # The caller may have put another CachedModel's `generate` in the place of the model's.
        earlier = getattr(model.generate, "__self__", None)
        self._generate: Any = earlier._generate if isinstance(earlier, CachedModel) else model.generate
        self._codec = ModelCodec(inner)
        self._probe = Probe(inner, self._codec)
        # A caller who names the model also answers for the hooks that it has now. `config` is not checked until the
        # TieredCache is made, so it may lack these attributes.
        is_named = bool(identity or getattr(config, "identity_text", ""))
        wants_titles = getattr(config, "titles", False)
        guard = Guard(model, inner, identity, trust_hooks=is_named)
        self._engine = KnownModel(inner, self._codec, guard, self._probe.own_keywords, stable_length(inner))
        self._generation_prompt = checkpoints.generation_prompt(tokenizer)
        self._titles = Titles(tokenizer if wants_titles else None)
        self._tried_hooks: set[Observed] = set()
        self._warned_of: set[str] = set()
        self._config = config
        self.cache = TieredCache(config, guard.version.identity, self._codec.layout, _machine=_machine)
        # A model can have several identities, such as one for each LoRA adapter. All share the first cache's tiers.
        self._caches = {guard.version.identity: self.cache}

    def __getattr__(self, name: str) -> Any:
        """The model's own attributes, so that `pipeline` takes this in its place."""
        if name == "model":  # It is not set yet, and asking for it below would recurse.
            raise AttributeError(name)
        return getattr(self.model, name)

    def generate(
        self,
        *arguments: Any,
        salt: Salt = None,
        system_tokens: int = 0,
        boundaries: Iterable[int] = (),
        stream: bool = False,
        title: str | None = None,
        **keywords: Any,
    ) -> Any:
        """`model.generate`, between a restore and a park. What cannot be cached is run without the cache."""
        try:
            inputs, options, generation_config = sort_call(self._engine.model, arguments, keywords)
            prompt, version = self._admit(inputs, generation_config)
        except UsageError as error:
            self._warn_once(error)
            return self._generate(*arguments, **keywords)

        overrides: dict[str, Any] = {}  # So that `generate` uses the cache object among the turn's inputs.
        if not generation_config.use_cache:
            overrides["use_cache"] = True
        if generation_config.cache_implementation:
            overrides["cache_implementation"] = None
        turn = self._begin(prompt, version, salt, system_tokens, boundaries, stream, title)
        output = None
        try:
            output = self._generate(**(options | turn.inputs | overrides))
        finally:
            turn.park(output)
        return output

    def _warn_once(self, error: UsageError) -> None:
        kind = re.sub(r"\d+", "", str(error))  # Messages that differ only in their numbers count as one.
        if kind not in self._warned_of:
            self._warned_of.add(kind)
            log.warning("generating without the cache: %s", error)

    def restore(
        self,
        inputs: Mapping[str, Any] | torch.Tensor,
        *,
        salt: Salt = None,
        system_tokens: int = 0,
        boundaries: Iterable[int] = (),
        stream: bool = False,
        title: str | None = None,
    ) -> Turn:
        """Begin a turn: restore what the cache has of the prompt, and read on to its last checkpoint.

        The state after `system_tokens` is kept for good, and one is taken at each of `boundaries`.
        With `stream`, attention KV stays in the tiers and VRAM holds only a window of it.
        `title` is for `strata-tiers ls`. By default it is the first user message, if there is a tokenizer.
        """
        prompt, version = self._admit(inputs, self._engine.model.generation_config)
        turn = self._begin(prompt, version, salt, system_tokens, boundaries, stream, title)
        turn._watch.check_model = True  # The caller runs the model from here on, and may change it meanwhile.
        return turn

    def _admit(self, inputs: Mapping[str, Any] | torch.Tensor, generation_config: Any) -> tuple[Inputs, Version]:
        """Raises if this prompt, or the model as it is now, cannot be cached."""
        engine = self._engine
        version = engine.guard.current()
        prompt = Inputs(engine.model, inputs, generation_config, token_types_matter=self._probe.token_types_matter)
        if prompt.length > engine.stable_length:
            raise UsageError(
                f"past {engine.stable_length} tokens, this model's dynamic or longrope RoPE makes a token's KV depend "
                f"on what follows it, and the prompt has {prompt.length}"
            )
        self._require_harmless_hooks(version.hooks)
        return prompt, version

    def _require_harmless_hooks(self, hooks: Hooks) -> None:
        """A hook does not run for restored tokens, so it must not change anything.

        If one is new, or has changed something before, the model is run once to see what it does now.
        """
        changes = hooks.counts()
        if self._tried_hooks.issuperset(changes) and not any(changes.values()):
            return
        self._probe.run_once()
        fault = Hooks.changed_since(changes)
        if fault:
            raise UsageError(fault)
        self._tried_hooks = set(changes)

    def _cache_for(self, identity: Identity) -> TieredCache:
        if identity not in self._caches:
            layout = self._codec.layout
            self._caches[identity] = TieredCache(self._config, identity, layout, _backend=self.cache._backend)
        return self._caches[identity]

    def _begin(
        self,
        prompt: Inputs,
        version: Version,
        salt: Salt,
        system_tokens: int,
        boundaries: Iterable[int],
        stream: bool,
        title: str | None,
    ) -> Turn:
        """Restore, and for a model with a state, prefill from one checkpoint to the next."""

        @functools.cache
        def title_when_parked() -> str | None:
            return self._titles.of(prompt.tokens) if title is None else title

        cache = self._cache_for(version.identity)
        with torch.no_grad(), ExitStack() as on_failure:
            turn = on_failure.enter_context(Turn(self._engine, version, cache, prompt, salt, stream))
            turn._title = title_when_parked
            stops = []
            if self._codec.layout.per_state:
                wanted = [system_tokens, *boundaries]
                stops = checkpoints.stops(cache, prompt, turn.restored.tokens, wanted, self._generation_prompt)
            turn._prefill(stops, system_tokens)
            on_failure.pop_all()
        return turn

    def close(self) -> Closed:
        return self.cache.close()

    def __enter__(self) -> CachedModel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
