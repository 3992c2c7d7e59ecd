"""Notices when a loaded model is changed in memory: in a weight, a setting, a module or an adapter.

There are three checks, each dearer than the one before:
1. Before every step, the adapters' switches are compared.
2. Before every turn, the mark is compared too. It has the identity of each module and tensor, each tensor's count of
   edits, all plain settings, and a sample of the weights that any dense edit changes.
3. At the end of a turn, all weights are summed too, because an edit through `.data` leaves no trace but the values.
   That costs about as much as a decoding step.
"""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch

from .adapters import AdapterLayers, belongs_to_adapter, plain_name
from .rope import changes_with_length
from .weights import IRRELEVANT, is_readable, version_of

_WHOLE_MODEL_BYTES = 4 << 20  # Up to this size, the sample of a model's weights is all of them.
_SAMPLES = 8  # About so many words are sampled of each tensor.
_PARTIAL_SUMS = 256


class _Mark(NamedTuple):
    """What is quick to read of a model, and changes with nearly any edit of it."""

    attribute_counts: list[int]  # A `forward` that is set on a module is one more attribute.
    settings: list[object]
    member_ids: list[int]
    edit_counts: list[int]
    addresses: list[int]
    samples: list[bytes]


def _words(tensor: torch.Tensor, word: torch.dtype) -> torch.Tensor:
    """The tensor's memory as a flat run of such words. If its size or alignment forbids that, as a run of bytes."""
    data = tensor.detach().reshape(-1).view(torch.uint8)
    if len(data) > 0 and len(data) % word.itemsize == 0 and data.data_ptr() % word.itemsize == 0:
        return data.view(word)
    return data


def _partial_sums(tensor: torch.Tensor) -> torch.Tensor:
    words = _words(tensor, torch.int64)
    if len(words) == 0:
        return words
    return words.view(math.gcd(len(words), _PARTIAL_SUMS), -1).sum(1)


def _checksums(tensors: Iterable[torch.Tensor]) -> list[bytes]:
    """These are sums and not hashes, because a tensor's own device takes a sum at the speed of its memory."""
    all_sums = [_partial_sums(tensor) for tensor in tensors]  # All are launched before the first is awaited.
    return [sums.cpu().numpy().tobytes() for sums in all_sums]


def _dotted(prefix: str, name: str) -> str:
    return f"{prefix}.{name}".lstrip(".")  # The model itself has an empty name.


def _may_change_kv(setting: str) -> bool:
    """False for the names of bookkeeping, and of settings that only concern generating."""
    if setting == "_attn_implementation_internal":
        return True
    return not (
        setting.startswith(("_", "output_"))
        or setting.endswith(("_token_id", "name_or_path"))
        or "cache" in setting
        or setting in IRRELEVANT
    )


def _settings_of(owner: object, *, is_top: bool) -> list[str]:
    """The names of the plain attributes of a module or a config that may change the KV."""
    attributes = vars(owner)
    names = [
        name for name, value in attributes.items() if isinstance(value, int | float | str) and _may_change_kv(name)
    ]
    # People compile the whole model's `forward`, which leaves its result as it is.
    if "forward" in attributes and not is_top:
        names.append("forward")
    return names


def _tensors_of(modules: dict[str, Any]) -> dict[str, torch.Tensor]:
    """All parameters and buffers by name, except for the buffers that the model itself rewrites as it runs."""
    tensors = {}
    for prefix, module in modules.items():
        buffers = {} if changes_with_length(module) else module._buffers
        for name, tensor in (module._parameters | buffers).items():
            if tensor is not None:
                tensors[_dotted(prefix, name)] = tensor
    return tensors


def _containers_of(modules: list[Any]) -> list[dict[str, Any]]:
    """The dicts in which torch keeps each module's children, parameters and buffers.

    Each look at a dict misses the CPU's cache. So the empty ones are left out: no code of the model reads them.
    """
    containers = []
    for module in modules:
        containers += [module._modules, module._parameters]
        if not changes_with_length(module):
            containers.append(module._buffers)
    return [container for container in containers if container]


def _sample_views(tensors: Iterable[torch.Tensor], *, whole: bool) -> list[list[torch.Tensor]]:
    """Views of a few words of each tensor, in groups that can each be read with one `cat`."""
    groups: defaultdict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = defaultdict(list)
    for tensor in tensors:
        if not tensor.is_contiguous():  # Its words would be a copy, which would never show an edit.
            continue
        words = _words(tensor, torch.int32)
        if not whole:
            # The step between samples is made odd. A matrix's width is mostly a multiple of a power of two, so with
            # an even step all samples could fall in one column, and miss an edit of the other columns.
            step = (len(words) // _SAMPLES) | 1
            words = words[::step]
        groups[words.device, words.dtype].append(words)
    return list(groups.values())


class ModelSnapshot:
    """A model at one moment. `is_current` says whether it is still the same.

    `base` has facts about the model without its adapters, under names that adding an adapter leaves alone.
    `adapters` is a text that describes the adapters in use.
    """

    def __init__(self, model: Any) -> None:
        modules = dict(model.named_modules())
        self.modules = list(modules.values())
        self.adapter_layers = AdapterLayers(modules)

        self._tensors = _tensors_of(modules)
        self._readable = {name: tensor for name, tensor in self._tensors.items() if is_readable(tensor)}
        self._versioned = [tensor for tensor in self._tensors.values() if not tensor.is_inference()]
        is_small = sum(tensor.nbytes for tensor in self._readable.values()) <= _WHOLE_MODEL_BYTES
        self._sample_views = _sample_views(self._readable.values(), whole=is_small)

        self._containers = _containers_of(self.modules)
        # The mark compares ids. Holding the members keeps a replacement from getting the id of what it replaced.
        self._members = [member for container in self._containers for member in container.values()]

        self._owners = self._owners_of_settings(model, modules)
        self._attributes = [vars(owner) for owner in self._owners.values()]
        self._setting_names: dict[str, list[str]] = {}
        self._getters = []
        for prefix, owner in self._owners.items():
            names = [] if changes_with_length(owner) else _settings_of(owner, is_top=owner is model)
            if names:
                self._setting_names[prefix] = names
                self._getters.append((itemgetter(*names), vars(owner)))

        self._mark = self._take_mark()
        self._sums = _checksums(self._readable.values())
        self._switches = copy.deepcopy(self.adapter_layers.switches())
        facts = self._facts(modules)
        self.base = self._without_adapters(facts)
        self.adapters = self._describe_adapters(facts)

    def has_same_switches(self) -> bool:
        """Whether the same adapters are applied. This is cheap enough for every step."""
        return self.adapter_layers.switches() == self._switches

    def is_current(self, *, thorough: bool = False) -> bool:
        """Only a `thorough` check reads all the weights."""
        if not self.has_same_switches() or self._take_mark() != self._mark:
            return False
        return not thorough or _checksums(self._readable.values()) == self._sums

    def difference_from(self, earlier: ModelSnapshot) -> str | None:
        """The name of something outside the adapters that is not as it was, if there is any."""
        for name, fact in earlier.base.items():
            if name not in self.base or self.base[name] != fact:
                return name
        for name, fact in self.base.items():
            # A setting may appear when a model first runs in some new way, but a tensor or a module does not.
            is_tensor_or_module = isinstance(fact, tuple)
            if is_tensor_or_module and name not in earlier.base:
                return name
        return None

    def _owners_of_settings(self, model: Any, modules: dict[str, Any]) -> dict[str, Any]:
        """The modules and configs whose settings are watched, by name.

        Each look at a module misses the CPU's cache. So the plain layers inside an adapter are left out, since their
        settings cannot matter. A dropout's can.
        """
        owners = {}
        for name, module in modules.items():
            if isinstance(module, torch.nn.Dropout) or not belongs_to_adapter(name, self.adapter_layers.names):
                owners[name] = module
        owners["config"] = model.config
        owners["text config"] = model.config.get_text_config(decoder=True)
        return owners

    def _take_mark(self) -> _Mark:
        """This runs before each turn's first token and visits every module and tensor, so its loops are `map`s."""
        try:
            settings = [get(attributes) for get, attributes in self._getters]
        except KeyError:  # A setting was deleted.
            settings = []
        members = chain.from_iterable(map(dict.values, self._containers))
        return _Mark(
            attribute_counts=list(map(len, self._attributes)),
            settings=settings,
            member_ids=list(map(id, members)),
            edit_counts=list(map(attrgetter("_version"), self._versioned)),
            addresses=list(map(torch.Tensor.data_ptr, self._readable.values())),
            samples=[torch.cat(views).cpu().numpy().tobytes() for views in self._sample_views],
        )

    def _facts(self, modules: dict[str, Any]) -> dict[str, object]:
        """A value to compare for each tensor, setting and module, by name. A tensor's or a module's is a tuple."""
        sums = dict(zip(self._readable, self._sums, strict=True))
        facts: dict[str, object] = {}
        for name, tensor in self._tensors.items():
            content: object
            if name in sums:
                content = sums[name]
            elif tensor.is_meta:
                content = None
            else:
                content = (id(tensor), version_of(tensor))
            facts[name] = (tensor.dtype, tuple(tensor.shape), tensor.device, content)
        for prefix, names in self._setting_names.items():
            attributes = vars(self._owners[prefix])
            for name in names:
                facts[_dotted(prefix, name)] = attributes[name]
        for prefix, module in modules.items():
            if prefix:  # The whole model's `forward` may be compiled.
                facts[f"{prefix}.forward"] = (type(module), vars(module).get("forward"))
        return facts

    def _without_adapters(self, facts: dict[str, object]) -> dict[str, object]:
        layers = self.adapter_layers.names
        return {plain_name(name): fact for name, fact in facts.items() if not belongs_to_adapter(name, layers)}

    def _describe_adapters(self, facts: dict[str, object]) -> str:
        """A digest of this text can go into stored keys, so its plain tuples must keep their form."""
        tensors = [(name, facts[name]) for name in self._tensors if self.adapter_layers.uses(name)]
        return repr((self.adapter_layers.in_use(), tensors))
