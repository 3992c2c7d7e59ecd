"""Tells forward hooks that only look from those that change what the model computes.

What a hook will do cannot be read from it. So each is wrapped, for good, in an object that runs it and sees.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules import module as torch_module
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

# Their hooks reparametrise weights, collect outputs or show progress, and some are found again by their type.
_TRUSTED_PACKAGES = ("torch", "transformers", "strata_tiers")


def _package_of(hook: object) -> str:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).partition(".")[0]


class Observed:
    def __init__(self, hook: Callable[..., Any], *, before: bool) -> None:
        self.hook, self._before, self.changes = hook, before, 0

    def __call__(self, module: Any, *passed: Any) -> Any:
        given = passed if self._before else passed[-1]
        leaves = tree_leaves(given)
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        # A tensor made in inference mode does not count its edits.
        marks = [tensor.clone() if tensor.is_inference() else tensor._version for tensor in tensors]
        result = self.hook(module, *passed)
        replaced = result is not None and list(map(id, tree_leaves(result))) != list(map(id, leaves))
        self.changes += replaced or any(
            not torch.equal(tensor, mark) if tensor.is_inference() else tensor._version != mark
            for tensor, mark in zip(tensors, marks, strict=True)
        )
        return result

    @property
    def name(self) -> str:
        function = getattr(self.hook, "func", self.hook)
        return getattr(function, "__qualname__", type(function).__name__)


class Hooks:
    """The hooks that could change a model's KV. Those on its head, or after it has run, cannot."""

    def __init__(self, model: Any, modules: Iterable[Any], allowed: Iterable[Observed] = ()) -> None:
        head = model.get_output_embeddings()
        inner = [module for module in modules if module is not head]
        self._tables = [(module._forward_pre_hooks, True) for module in inner]
        self._tables += [(module._forward_hooks, False) for module in inner if module is not model]
        self._tables += [(torch_module._global_forward_pre_hooks, True), (torch_module._global_forward_hooks, False)]
        self._allowed, self._next_id = set(allowed), -1
        self._observed: list[Observed] = []

    def find(self) -> list[Observed]:
        """Looks again only if torch has registered a hook anywhere since the last time."""
        if self._next_id != RemovableHandle.next_id:
            self._next_id, found = RemovableHandle.next_id, []
            for table, before in self._tables:
                for key, hook in list(table.items()) if table else ():
                    if not isinstance(hook, Observed):
                        if _package_of(hook) in _TRUSTED_PACKAGES:
                            continue
                        hook = table[key] = Observed(hook, before=before)
                    found.append(hook)
            self._observed = [hook for hook in found if hook not in self._allowed]
        return self._observed

    @contextmanager
    def adding_ours(self) -> Iterator[None]:
        """Hooks that are registered in this context are no reason to look again."""
        self.find()
        yield
        self._next_id = RemovableHandle.next_id

    def remove_pefts(self) -> None:
        """PEFT adds hooks for one call with `adapter_names`, and leaves them on the model if that call raises."""
        self.find()
        for table, _ in self._tables:
            for key in [key for key, hook in table.items() if _package_of(getattr(hook, "hook", None)) == "peft"]:
                del table[key]
        self._next_id = -1

    def counts(self) -> dict[Observed, int]:
        return {hook: hook.changes for hook in self.find()}

    @staticmethod
    def changed_since(counts: dict[Observed, int]) -> str | None:
        """Says which hook has changed a tensor."""
        for hook, count in counts.items():
            if hook.changes != count:
                return f"the forward hook {hook.name} changes the model's activations, which the cache cannot identify"
        return None
