"""Finding and copying the tensors inside a model's inputs and outputs, however they are nested."""

import copy
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn


def tensors(value: Any, name: str = "", *, caches: bool = True) -> dict[str, Tensor]:
    """Return the tensors inside `value` by their paths, such as `output.logits` or `output[0]` for the name "output".

    `caches=False` leaves out the keys and values that a model from transformers stores for the next token.
    """
    found: dict[str, Tensor] = {}
    _collect(value, name, found, set(), caches)
    return found


def _collect(item: Any, path: str, found: dict[str, Tensor], seen: set[int], caches: bool) -> None:
    """Add the tensors inside `item` to `found`.

    As a nested function that calls itself, this would be a reference cycle. The tensors would then stay in memory
    until Python's garbage collector next ran, which can be dozens of training steps later.
    """
    if isinstance(item, Tensor):
        found[path] = item
        return
    if id(item) in seen or isinstance(item, nn.Module | type | ModuleType | FunctionType):
        return
    seen.add(id(item))
    if isinstance(item, list | tuple):
        for index, each in enumerate(item):
            _collect(each, f"{path}[{index}]", found, seen, caches)
    elif caches or not type(item).__name__.endswith("Cache"):
        for key, each in _members(item).items():
            _collect(each, f"{path}.{key}", found, seen, caches)


def _members(item: Any) -> Mapping[Any, Any]:
    if isinstance(item, Mapping):
        return item
    if hasattr(item, "__dict__"):
        return dict(vars(item))
    return {slot: getattr(item, slot, None) for slot in getattr(item, "__slots__", ())}


def copied(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Return a deep copy of `value` in which each tensor has gone through `change`."""
    distinct = {id(tensor): tensor for tensor in tensors(value).values()}
    return copy.deepcopy(value, {key: change(tensor) for key, tensor in distinct.items()})
