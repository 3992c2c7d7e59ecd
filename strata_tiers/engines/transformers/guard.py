"""Makes sure that KV is parked and restored under the identity of the model that computed it.

A loaded model is a Python object, which its owner can change at any time. A change of adapters is allowed between
turns, and leads to another identity. Any other change is refused.
"""

from __future__ import annotations

import hashlib
import threading
from typing import Any, NamedTuple

import torch

from ...errors import UsageError
from ...identity import Identity
from .adapters import require_safe_kinds
from .hooks import Hooks, Observed
from .snapshot import ModelSnapshot
from .weights import model_identity


class Version(NamedTuple):
    """The model as it is during a turn."""

    identity: Identity
    snapshot: ModelSnapshot
    hooks: Hooks


def _is_active_dropout(module: Any) -> bool:
    return isinstance(module, torch.nn.Dropout) and module.training and module.p != 0


def require_inference(model: Any) -> None:
    if model.training or any(_is_active_dropout(module) for module in model.modules()):
        name = type(model).__name__
        raise UsageError(f"{name} is in training mode, where dropout may change its KV: call model.eval()")


class Guard:
    """Knows the current `Version` of one model."""

    def __init__(self, model: Any, inner: Any, identity: Identity | None, *, trust_hooks: bool) -> None:
        """`inner` is the transformers model under PEFT's wrapper, or else `model` itself.

        `identity` is the caller's, if any. With `trust_hooks`, the hooks that the model has now may change its KV.
        """
        self._model = model
        self._inner = inner
        self._given_identity = identity
        self._first = ModelSnapshot(inner)
        self._allowed_hooks: list[Observed] = Hooks(inner, self._first.modules).find() if trust_hooks else []
        self._identities_by_adapters = {self._first.adapters: identity or model_identity(model)}
        self.version = self._version_of(self._first)
        self._lock = threading.Lock()
        # Set from when a change is found until it is accepted. A later check that is not thorough could miss it.
        self._in_doubt = False

    def current(self, *, thorough: bool = False) -> Version:
        """Raises UsageError if anything but the adapters has changed. `thorough` compares all of the weights."""
        with self._lock:
            if not self._in_doubt and self.version.snapshot.is_current(thorough=thorough):
                return self.version
            self._in_doubt = True
            require_inference(self._inner)
            require_safe_kinds(self._model)
            snapshot = ModelSnapshot(self._inner)
            if name := snapshot.difference_from(self._first):
                raise UsageError(f"the model's {name} changed since this CachedModel was made: make a new one")
            self.version = self._version_of(snapshot)
            self._in_doubt = False
            return self.version

    def require_same(self, version: Version, *, thorough: bool = False) -> Version:
        """Like `current`, for the middle of a turn, when not even the adapters may differ from `version`."""
        now = self.current(thorough=thorough)
        if now.identity != version.identity:
            raise UsageError("the model's adapters changed during the turn: switch them before `restore`")
        return now

    def _version_of(self, snapshot: ModelSnapshot) -> Version:
        if snapshot.adapters not in self._identities_by_adapters:
            self._identities_by_adapters[snapshot.adapters] = self._new_identity(snapshot)
        hooks = Hooks(self._inner, snapshot.modules, self._allowed_hooks)
        return Version(self._identities_by_adapters[snapshot.adapters], snapshot, hooks)

    def _new_identity(self, snapshot: ModelSnapshot) -> Identity:
        """The identity for a setting of the adapters that has not been seen before."""
        given = self._given_identity
        if given is None:
            return model_identity(self._model)
        digest = hashlib.sha256(snapshot.adapters.encode()).hexdigest()
        settings = given.settings | {"active adapters": digest}
        return Identity(given.model, **settings)._named(given._name)
