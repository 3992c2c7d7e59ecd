"""Keeps a turn's entries to the model that computed them, however that model is changed between turns."""

from __future__ import annotations

import hashlib
import threading
from typing import Any, NamedTuple

import torch

from ...errors import UsageError
from ...identity import Identity
from .adapters import require_safe_kinds
from .hooks import Hooks, Observed
from .snapshot import Snapshot
from .weights import model_identity


class Version(NamedTuple):
    """The model as it is during a turn."""

    identity: Identity
    snapshot: Snapshot
    hooks: Hooks


def require_inference(model: Any) -> None:
    dropping = (each for each in model.modules() if isinstance(each, torch.nn.Dropout) and each.training and each.p)
    if model.training or any(dropping):
        name = type(model).__name__
        raise UsageError(f"{name} is in training mode, where dropout may change its KV: call model.eval()")


class Guard:
    """Adapters may change, and each setting of them has an identity of its own. Nothing else may."""

    def __init__(self, model: Any, inner: Any, identity: Identity | None, *, trust_hooks: bool) -> None:
        """`inner` is the transformers model, if `model` is PEFT's wrapper of it."""
        self._model, self._inner, self._given = model, inner, identity
        self._first = first = Snapshot(inner)
        self._allowed: list[Observed] = Hooks(inner, first.modules).find() if trust_hooks else []
        self._identities = {first.adapters: identity or model_identity(model)}
        self.version = self._version_of(first)
        self._lock, self._in_doubt = threading.Lock(), False

    def _version_of(self, snapshot: Snapshot) -> Version:
        if snapshot.adapters not in self._identities:
            if given := self._given:
                digest = hashlib.sha256(snapshot.adapters.encode()).hexdigest()
                identity = Identity(given.model, **given.settings | {"active adapters": digest})._named(given._name)
            else:
                identity = model_identity(self._model)
            self._identities[snapshot.adapters] = identity
        hooks = Hooks(self._inner, snapshot.modules, self._allowed)
        return Version(self._identities[snapshot.adapters], snapshot, hooks)

    def current(self, *, thorough: bool = False) -> Version:
        with self._lock:
            if self._in_doubt or not self.version.snapshot.is_current(thorough=thorough):
                self._in_doubt = True  # Until this succeeds: the quick check may not see what was found.
                require_inference(self._inner)
                require_safe_kinds(self._model)
                if name := (snapshot := Snapshot(self._inner)).difference_from(self._first):
                    raise UsageError(f"the model's {name} changed since this CachedModel was made: make a new one")
                self.version, self._in_doubt = self._version_of(snapshot), False
            return self.version

    def require_same(self, version: Version, *, thorough: bool = False) -> Version:
        if (now := self.current(thorough=thorough)).identity != version.identity:
            raise UsageError("the model's adapters changed during the turn: switch them before `restore`")
        return now
