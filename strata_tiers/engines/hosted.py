"""What the adapters that run inside another engine share: vLLM's tier and SGLang's backend.

Both get their settings from the engine's command line, and both depend on an interface that the engine may change.
"""

from __future__ import annotations

import difflib
import importlib
import inspect
import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..config import Config
from ..errors import ConfigError

log = logging.getLogger("strata_tiers")

SETTINGS = (
    "directory",
    "disk",
    "block",
    "disk_io",
    "eviction",
    "identity_text",
    "io_timeout_s",
    "engine_close_s",
    "remote",
    "remote_bandwidth",
    "remote_min_tokens",
    "remote_timeout_s",
)


def config_from(settings: Mapping[str, Any], adapter: str) -> Config:
    """It has no RAM or VRAM tier, because the engine has those itself. `adapter` is the class's name, for errors."""
    for name in settings:
        if name not in SETTINGS:
            close = difflib.get_close_matches(name, SETTINGS, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"it has {SETTINGS}"
            raise ConfigError(f"{adapter} has no setting {name!r}; {hint}")
    if not settings.get("directory"):
        raise ConfigError(f'{adapter} needs a "directory"')
    config = Config(ram=0, vram=0, **settings)
    if config.disk == 0:
        raise ConfigError(f"{adapter} is a disk tier: disk cannot be 0")
    return config


def variable_of_a_caller(name: str, attributes: Sequence[str]) -> Any:
    """The nearest caller's local variable that has this name and these attributes, or None.

    An engine tells its storage little more than the model's name, but whatever is making that storage knows the rest.
    """
    frame = inspect.currentframe()
    while frame:
        value = frame.f_locals.get(name)
        if all(hasattr(value, attribute) for attribute in attributes):
            return value
        frame = frame.f_back
    return None


def model_settings(hf_config: Any) -> dict[str, Any]:
    """A transformers config, without what says only where and by what it was saved."""
    return {
        name: value
        for name, value in hf_config.to_dict().items()
        if name not in ("_name_or_path", "transformers_version")
    }


@dataclass(frozen=True)
class Interface:
    """What an adapter needs of its engine. A release that was not tested is checked against this."""

    engine: str
    package: str
    tested: Sequence[str]  # The beginnings of versions, the oldest first.
    # For each "module:name", the attributes, fields or parameters of its constructor that the adapter uses.
    # Where it can work with either of two, they are written as "one or other".
    needs: Mapping[str, Collection[str]]

    def version(self) -> str:
        try:
            return importlib.import_module(self.package).__version__
        except ImportError as error:
            raise ConfigError(f"this tier runs inside {self.engine}, which cannot be imported: {error}") from error

    def is_tested(self) -> bool:
        own = _numbers_of(self.version())
        return any(own[: len(tested)] == tested for tested in map(_numbers_of, self.tested))

    def check_names(self) -> None:
        """Call it before the adapter is imported, which would fail with a less helpful message."""
        own = _numbers_of(self.version())
        if any(own) and own < _numbers_of(self.tested[0]):  # A build from source may call itself 0.0.0.
            raise ConfigError(f"strata_tiers supports {self.engine} {self._tested}, and this is {self.version()}")
        if not self.is_tested():
            self._refuse([each for name, members in self.needs.items() for each in _missing_of(name, members)])

    def check_methods(self, adapter: type) -> None:
        """Call it when the adapter is made. It warns of a release that passes but was not tested."""
        if self.is_tested():
            return
        (base,) = adapter.__bases__
        faults = [
            f"it has a new abstract method, {name}" for name in sorted(getattr(adapter, "__abstractmethods__", ()))
        ]
        for name, ours in vars(adapter).items():
            theirs = getattr(base, name, None)
            if not name.startswith("_") and inspect.isfunction(theirs) and not _takes_all_of(ours, theirs):
                faults.append(f"{base.__name__}.{name} now takes {inspect.signature(theirs)}")
        self._refuse(faults)
        log.warning(
            "strata_tiers was tested with %s %s. This is %s, which has all that it needs. If it has a new setting that "
            "changes the KV, change identity_text whenever you change that setting",
            self.engine,
            self._tested,
            self.version(),
        )

    @contextmanager
    def reading_config(self) -> Iterator[None]:
        """The engine's config objects are too many to list in `needs`, so what they lack shows when it is read."""
        try:
            yield
        except AttributeError as error:
            if not self.is_tested():
                self._refuse([str(error)])
            raise

    @property
    def _tested(self) -> str:
        return ", ".join(self.tested)

    def _refuse(self, faults: Sequence[str]) -> None:
        if faults:
            raise ConfigError(
                f"{self.engine} {self.version()} has changed the interface that strata_tiers needs: "
                f"{'; '.join(faults)}. Upgrade strata_tiers, or use {self.engine} {self.tested[-1]}"
            )


def _numbers_of(version: str) -> list[int]:
    """Those at its beginning: [0, 36, 0] of "0.36.0rc1"."""
    beginning = re.match(r"[\d.]*", version)
    return [int(number) for number in beginning[0].split(".") if number] if beginning else []


def _missing_of(qualified_name: str, members: Collection[str]) -> list[str]:
    module, _, name = qualified_name.partition(":")
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        return [f"{module}.{name} is missing"]
    present = {*dir(found), *inspect.signature(found).parameters} if members else set()
    return [f"{name}.{member} is missing" for member in members if present.isdisjoint(member.split(" or "))]


def _takes_all_of(ours: Any, theirs: Any) -> bool:
    """Whether our method can be called with just the arguments that the engine's own requires, and with all of them."""
    parameters = [
        each
        for each in inspect.signature(theirs).parameters.values()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    for given in (parameters, [each for each in parameters if each.default is each.empty]):
        by_position = [each.name for each in given if each.kind is not each.KEYWORD_ONLY]
        by_name = {each.name: None for each in given if each.kind is each.KEYWORD_ONLY}
        try:
            inspect.signature(ours).bind(*by_position, **by_name)
        except TypeError:
            return False
    return True
