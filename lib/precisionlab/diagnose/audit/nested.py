"""The tensors inside a model's inputs and outputs, however they are nested."""

import copy
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn


def tensors(value: Any, name: str = "", *, caches: bool = True) -> dict[str, Tensor]:
    """By path, as in `output.logits` or `output[0]`. `caches=False` leaves out transformers' stored keys and values."""
    found: dict[str, Tensor] = {}
    seen: set[int] = set()

    def visit(item: Any, path: str) -> None:
        if isinstance(item, Tensor):
            found[path] = item
            return
        if id(item) in seen or isinstance(item, nn.Module | type | ModuleType | FunctionType):
            return
        seen.add(id(item))
        if isinstance(item, list | tuple):
            for place, each in enumerate(item):
                visit(each, f"{path}[{place}]")
        elif caches or not type(item).__name__.endswith("Cache"):
            slots = {slot: getattr(item, slot, None) for slot in getattr(item, "__slots__", ())}
            for key, each in (item if isinstance(item, Mapping) else getattr(item, "__dict__", slots)).items():
                visit(each, f"{path}.{key}")

    visit(value, name)
    return found


def copied(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A deep copy in which each tensor has gone through `change`."""
    distinct = {id(tensor): tensor for tensor in tensors(value).values()}
    return copy.deepcopy(value, {key: change(tensor) for key, tensor in distinct.items()})
