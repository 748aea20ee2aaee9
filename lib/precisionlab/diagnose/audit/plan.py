"""A precision mode with some modules kept in float32, and what that does to a model."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from precisionlab.errors import InputError, suggestion
from precisionlab.modes import MODES, get_mode
from precisionlab.switches import tf32_allowed

from . import nested
from .arithmetic import Arithmetic, cast

NO_INT8 = "it needs a calibrated model, which is not made here"


@dataclass(frozen=True)
class Plan:
    mode: str
    keep: tuple[str, ...] = ()  # as `named_modules()` gives them

    def __post_init__(self) -> None:
        object.__setattr__(self, "mode", get_mode(self.mode).name)
        object.__setattr__(self, "keep", (self.keep,) if isinstance(self.keep, str) else tuple(self.keep or ()))

    def apply(self, model: nn.Module) -> nn.Module:
        """Change `model` in place, as `model.half()` does, so that it runs this plan on float32 inputs."""
        if self.mode == "int8":
            raise InputError(f"int8 cannot be applied: {NO_INT8}.")
        self.check(model)
        types = self.types(model)
        for tensor in _stored(model):
            for each in (tensor, tensor.grad) if tensor.is_leaf and tensor.grad is not None else (tensor,):
                each.data = each.data.to(types[id(tensor)])
        self.shield(model)
        _wrap(model, _in_mode, self, self.spared(model))
        return model

    @property
    def dtype(self) -> torch.dtype:
        """The type of the weights and the inputs. fp8 is amp-bf16 with e4m3 linear layers."""
        return torch.float32 if self._mixed else MODES[self.mode].dtype

    @property
    def _mixed(self) -> bool:
        return MODES[self.mode].mixed or self.mode == "fp8"

    def check(self, model: nn.Module) -> None:
        if getattr(model.forward, "func", None) is _in_mode:
            raise InputError(
                "This model already has a plan. Start from the original, and to recheck, audit it with keep=."
            )
        known = dict(model.named_modules())
        for name in self.keep:
            if name not in known:
                raise InputError(f"The model has no module {name!r}.{suggestion(str(name), known)}")

    def types(self, model: nn.Module) -> dict[int, torch.dtype]:
        """The type of each floating-point parameter and buffer, by its id."""
        kept = [tensor for name in self.keep for tensor in _stored(model.get_submodule(name))]
        types = {id(each): self.dtype for each in _stored(model)} | {id(each): torch.float32 for each in kept}
        spared = self.spared(model)
        return types | {id(each): each.dtype for each in _stored(model) if each.dtype == spared}

    def spared(self, model: nn.Module) -> torch.dtype | None:
        """A float64 tensor among narrower weights is meant so, and a mode that casts nothing leaves it alone."""
        mixed = any(weight.dtype != torch.float64 for weight in model.parameters())
        return torch.float64 if mixed and self.dtype == torch.float32 else None

    @contextmanager
    def switches(self) -> Iterator[None]:
        """torch's fast path for Transformer layers would pass by a kept module, and breaks under a CPU's autocast."""
        fast = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(fast and not self.keep and not self._mixed)
        try:
            with MODES[self.mode].switches():
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fast)

    def shield(self, model: nn.Module) -> None:
        """Make the kept modules run in float32. Where everything else is cast, so are their results."""
        for name in self.keep:
            _wrap(model.get_submodule(name), _in_float32, self.dtype)

    def autocast(self, device: torch.device) -> torch.autocast:
        return MODES["amp-bf16" if self.mode == "fp8" else self.mode].autocast(device)

    def products(self, device: torch.device) -> AbstractContextManager[Any]:
        """Supplies what switches and autocast cannot."""
        return Arithmetic(self.mode) if self.mode == "fp8" or MODES[self.mode].missing_on(device) else nullcontext()


def _stored(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()]


def _wrap(module: nn.Module, wrapper: Callable[..., Any], *settings: Any) -> None:
    """A partial can be copied and pickled with its module. transformers reads the signature of `forward`."""
    module.forward = functools.update_wrapper(functools.partial(wrapper, module.forward, *settings), module.forward)


def _in_mode(forward: Callable[..., Any], plan: Plan, spare: torch.dtype | None, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = cast((args, kwargs), plan.dtype, spare=spare)
    device = next(
        (each.device for each in nested.tensors((args, kwargs)).values() if each.is_cuda), torch.device("cpu")
    )
    with plan.switches(), plan.autocast(device), plan.products(device):
        return forward(*args, **kwargs)


def _in_float32(forward: Callable[..., Any], dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = cast((args, kwargs), torch.float32, spare=torch.float64)
    with ExitStack() as stack:
        if tf32_allowed("matmul"):
            stack.enter_context(MODES["fp32"].switches())
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        return cast(forward(*args, **kwargs), dtype, spare=torch.float64 if dtype == torch.float32 else None)
