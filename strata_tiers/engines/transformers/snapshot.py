"""All that decides a loaded model's KV, in a form that shows quickly whether it is still the same."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import torch

from .adapters import AdapterLayers, belongs_to_adapter, plain_name
from .rope import changes_with_length
from .weights import IRRELEVANT, is_readable, version_of

_WHOLE_MODEL_BYTES = 4 << 20
_SAMPLES = 8
_PARTIAL_SUMS = 256


def _words(tensor: torch.Tensor, *kinds: torch.dtype) -> torch.Tensor:
    data = tensor.detach().reshape(-1).view(torch.uint8)
    for kind in kinds:
        if len(data) and not len(data) % kind.itemsize and not data.data_ptr() % kind.itemsize:
            return data.view(kind)
    return data


def _checksums(tensors: Iterable[torch.Tensor]) -> list[bytes]:
    """Sums, because they are taken on the tensor's own device, at the speed of its memory."""
    each = [_words(tensor, torch.int64) for tensor in tensors]
    sums = [words.view(math.gcd(len(words), _PARTIAL_SUMS), -1).sum(1) if len(words) else words for words in each]
    return [own.cpu().numpy().tobytes() for own in sums]


def _settings_of(owner: object, *, is_top: bool) -> list[str]:
    """The names of a module's or a config's plain settings, without its bookkeeping and those only for generating."""
    plain = [
        name
        for name, value in vars(owner).items()
        if isinstance(value, int | float | str)
        and (not name.startswith(("_", "output_")) or name == "_attn_implementation_internal")
        and not name.endswith(("_token_id", "name_or_path"))
        and "cache" not in name
        and name not in IRRELEVANT
    ]
    # People compile the whole model's `forward`, which leaves its result as it is.
    return plain + ["forward"] * ("forward" in vars(owner) and not is_top)


class Snapshot:
    """`base` and `adapters` describe the model when this was made. `is_current` says whether they still do.

    An edit through `.data` leaves no trace but the values. Comparing them all costs as much as a decoding step, so
    that is done before a park, and otherwise only a sample is compared, which any dense edit changes.
    """

    def __init__(self, model: Any) -> None:
        modules = dict(model.named_modules())
        self.modules = list(modules.values())
        self.adapter_layers = AdapterLayers(modules)
        self._tensors = dict(self._find_tensors(modules))
        self._readable = {name: tensor for name, tensor in self._tensors.items() if is_readable(tensor)}
        self._versioned = [tensor for tensor in self._tensors.values() if not tensor.is_inference()]
        # Each look at a module misses the CPU's cache, so the mark leaves out what cannot matter: containers that
        # are empty, which no code reads, and the settings of the plain layers inside an adapter.
        containers = [own for module in self.modules for own in (module._modules, module._parameters)]
        containers += [module._buffers for module in self.modules if not changes_with_length(module)]
        self._containers = list(filter(None, containers))
        self._members = list(chain.from_iterable(map(dict.values, self._containers)))  # Keeps their ids taken.
        self._owners = {
            name: module
            for name, module in modules.items()
            if isinstance(module, torch.nn.Dropout) or not belongs_to_adapter(name, self.adapter_layers.names)
        } | {"config": model.config, "text config": model.config.get_text_config(decoder=True)}
        self._attributes = [vars(owner) for owner in self._owners.values()]
        self._settings = {
            name: settings
            for name, owner in self._owners.items()
            if not changes_with_length(owner) and (settings := _settings_of(owner, is_top=owner is model))
        }
        self._getters = [(itemgetter(*own), vars(self._owners[name])) for name, own in self._settings.items()]
        self._sample_views = self._choose_samples()
        self._mark, self._sums = self._take_mark(), _checksums(self._readable.values())
        self._switches = copy.deepcopy(self.adapter_layers.switches())
        self.base, self.adapters = self._describe(modules)

    @staticmethod
    def _find_tensors(modules: dict[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
        for prefix, module in modules.items():
            buffers = {} if changes_with_length(module) else module._buffers
            for name, tensor in (module._parameters | buffers).items():
                if tensor is not None:
                    yield f"{prefix}.{name}".lstrip("."), tensor

    def _choose_samples(self) -> list[list[torch.Tensor]]:
        whole = sum(tensor.nbytes for tensor in self._readable.values()) <= _WHOLE_MODEL_BYTES
        groups: defaultdict[object, list[torch.Tensor]] = defaultdict(list)
        for tensor in self._readable.values():
            if tensor.is_contiguous():  # Else this would be a copy, and show no edit.
                words = _words(tensor, torch.int32)
                # An odd step meets different columns.
                groups[words.device, words.dtype].append(words if whole else words[:: len(words) // _SAMPLES | 1])
        return list(groups.values())

    def _take_mark(self) -> list[object]:
        sizes = list(map(len, self._attributes))  # A `forward` of its own is one more attribute.
        try:
            settings = [get(values) for get, values in self._getters]
        except KeyError:  # One was deleted.
            settings = []
        return [
            sizes,
            settings,
            list(map(id, chain.from_iterable(map(dict.values, self._containers)))),
            list(map(attrgetter("_version"), self._versioned)),
            list(map(torch.Tensor.data_ptr, self._readable.values())),
            [torch.cat(views).cpu().numpy().tobytes() for views in self._sample_views],
        ]

    def has_same_switches(self) -> bool:
        """Cheap enough for every step."""
        return self.adapter_layers.switches() == self._switches

    def is_current(self, *, thorough: bool = False) -> bool:
        if not self.has_same_switches() or self._take_mark() != self._mark:
            return False
        return not thorough or _checksums(self._readable.values()) == self._sums

    def _describe(self, modules: dict[str, Any]) -> tuple[dict[str, object], str]:
        """The model without its adapters, by names that adding one leaves alone; and the adapters that are in use."""
        sums = dict(zip(self._readable, self._sums, strict=True))
        facts: dict[str, object] = {}
        for name, tensor in self._tensors.items():
            content = sums[name] if name in sums else None if tensor.is_meta else (id(tensor), version_of(tensor))
            facts[name] = (tensor.dtype, tuple(tensor.shape), tensor.device, content)
        for prefix, settings in self._settings.items():
            facts |= {f"{prefix}.{name}".lstrip("."): vars(self._owners[prefix])[name] for name in settings}
        for prefix, module in list(modules.items())[1:]:
            facts[f"{prefix}.forward"] = (type(module), vars(module).get("forward"))
        layers = self.adapter_layers
        base = {plain_name(name): fact for name, fact in facts.items() if not belongs_to_adapter(name, layers.names)}
        in_use = [(name, facts[name]) for name in self._tensors if layers.uses(name)]
        return base, repr((layers.in_use(), in_use))

    def difference_from(self, earlier: Snapshot) -> str | None:
        """The name of something outside the adapters that is not as it was."""
        kept = [name for name in earlier.base if name not in self.base or self.base[name] != earlier.base[name]]
        # A setting may appear when a model first runs in some way, but a tensor or a module does not.
        added = [name for name, fact in self.base.items() if name not in earlier.base and isinstance(fact, tuple)]
        return next(iter(kept + added), None)
