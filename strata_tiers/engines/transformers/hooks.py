"""Tells forward hooks that only look from those that change what the model computes.

What a hook will do cannot be read from it. So each hook is replaced, for good, by a wrapper that runs it and notes
whether it changed a tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules import module as torch_module
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

# These packages' hooks reparametrise weights, collect outputs or show progress. They are not wrapped, because their
# owners find some of them again by their type.
_TRUSTED_PACKAGES = ("torch", "transformers", "strata_tiers")

_HookTable = dict[int, Any]  # Where torch keeps a module's hooks, by the ids of their handles.


def _function_of(hook: object) -> object:
    """Looks through a `functools.partial`."""
    return getattr(hook, "func", hook)


def _package_of(hook: object) -> str:
    module_name = str(getattr(_function_of(hook), "__module__", ""))
    return module_name.partition(".")[0]


class Observed:
    """Stands in for one hook. `changes` counts the calls in which that hook replaced or edited a tensor."""

    def __init__(self, hook: Callable[..., Any], *, before: bool) -> None:
        """`before` says that it is a pre-hook, which can change a module's inputs and not its output."""
        self.hook = hook
        self.changes = 0
        self._before = before

    def __call__(self, module: Any, *passed: Any) -> Any:
        changeable = passed if self._before else passed[-1]
        leaves = tree_leaves(changeable)
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        # A tensor counts its edits in `_version`. One made in inference mode does not, and is compared with a copy.
        marks = [tensor.clone() if tensor.is_inference() else tensor._version for tensor in tensors]
        result = self.hook(module, *passed)
        was_replaced = result is not None and list(map(id, tree_leaves(result))) != list(map(id, leaves))
        if was_replaced or any(map(_was_edited, tensors, marks)):
            self.changes += 1
        return result

    @property
    def name(self) -> str:
        function = _function_of(self.hook)
        return getattr(function, "__qualname__", type(function).__name__)


def _was_edited(tensor: torch.Tensor, mark: Any) -> bool:
    if tensor.is_inference():
        return not torch.equal(tensor, mark)
    return tensor._version != mark


class Hooks:
    """The hooks that could change a model's KV. Those on its output head, or after the whole model, cannot."""

    def __init__(self, model: Any, modules: Iterable[Any], allowed: Iterable[Observed] = ()) -> None:
        """The caller answers for the `allowed` hooks, so they are never reported."""
        head = model.get_output_embeddings()
        body = [module for module in modules if module is not head]
        self._tables_before: list[_HookTable] = [module._forward_pre_hooks for module in body]
        self._tables_before.append(torch_module._global_forward_pre_hooks)
        self._tables_after: list[_HookTable] = [module._forward_hooks for module in body if module is not model]
        self._tables_after.append(torch_module._global_forward_hooks)
        self._allowed = set(allowed)
        self._observed: list[Observed] = []
        # torch numbers all hooks of a process from one counter. This is its value at the last search.
        self._searched_at: int | None = None

    def find(self) -> list[Observed]:
        """Wraps any new hooks, and returns all. It searches only if torch has registered a hook since the last time."""
        if self._searched_at != RemovableHandle.next_id:
            self._searched_at = RemovableHandle.next_id
            found = _wrap_all(self._tables_before, before=True) + _wrap_all(self._tables_after, before=False)
            self._observed = [hook for hook in found if hook not in self._allowed]
        return self._observed

    @contextmanager
    def adding_ours(self) -> Iterator[None]:
        """Hooks that are registered in this context do not cause another search."""
        self.find()
        yield
        self._searched_at = RemovableHandle.next_id

    def remove_pefts(self) -> None:
        """PEFT adds hooks for one call with `adapter_names`, and leaves them on the model if that call raises."""
        self.find()
        for table in (*self._tables_before, *self._tables_after):
            for key, hook in list(table.items()):
                if isinstance(hook, Observed) and _package_of(hook.hook) == "peft":
                    del table[key]
        self._searched_at = None

    def counts(self) -> dict[Observed, int]:
        """How often each hook has changed a tensor so far. Give this to `changed_since` after the model has run."""
        return {hook: hook.changes for hook in self.find()}

    @staticmethod
    def changed_since(counts: dict[Observed, int]) -> str | None:
        """A message that names a hook that has changed a tensor since `counts` were taken, if any has."""
        for hook, count in counts.items():
            if hook.changes != count:
                return f"the forward hook {hook.name} changes the model's activations, which the cache cannot identify"
        return None


def _wrap_all(tables: Iterable[_HookTable], *, before: bool) -> list[Observed]:
    """Puts an `Observed` in the place of each hook that is not trusted. Returns those, and the earlier ones."""
    found = []
    for table in tables:
        if not table:  # Nearly all are empty.
            continue
        for key, hook in list(table.items()):
            if isinstance(hook, Observed):
                found.append(hook)
            elif _package_of(hook) not in _TRUSTED_PACKAGES:
                table[key] = Observed(hook, before=before)
                found.append(table[key])
    return found
