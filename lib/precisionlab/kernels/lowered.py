"""Matrix products in a precision mode: on the hardware where it has the mode, and emulated where it does not."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from precisionlab.bench.products import scaled_to
from precisionlab.modes import Mode, get_mode
from precisionlab.numerics.rounding import round_to

_BLOCK = 16  # products that Hopper adds before it rounds to an fp16 accumulator


def is_native(mode: str, device: torch.device) -> bool:
    """A CPU's own 16-bit products can be a hundred times slower than float32, so they are emulated too."""
    found = get_mode(mode)
    return not found.missing_on(device) and (device.type == "cuda" or found.dtype.itemsize > 2)


def matmul(a: Tensor, b: Tensor, mode: str) -> Tensor:
    """a @ b for float32 matrices, or equal batches of them, with the mode's roundings in the backward pass too.

    The result is float32 again. Emulation leaves out a tensor core's cuts, which lie far below these roundings.
    """
    result: Tensor = _Matmul.apply(a, b, get_mode(mode))
    return result


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, mode: Mode) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.mode = mode
        return _switched_product(a, b, mode)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        a, b = ctx.saved_tensors
        for_a = _switched_product(gradient, b.mT, ctx.mode) if ctx.needs_input_grad[0] else None
        for_b = _switched_product(a.mT, gradient, ctx.mode) if ctx.needs_input_grad[1] else None
        return for_a, for_b, None


def product(a: Tensor, b: Tensor, mode: str) -> Tensor:
    """a @ b in the type that the mode's kernel returns, with no backward pass and under the switches as they are."""
    found = get_mode(mode)
    return _product(_operand(a, found), _operand(b, found), found)


def _switched_product(a: Tensor, b: Tensor, mode: Mode) -> Tensor:
    with mode.switches():
        return product(a, b, mode.name).float()


def _operand(x: Tensor, mode: Mode) -> tuple[Tensor, Tensor | None]:
    """x in the mode's format, and for fp8 the scale that undoes its own."""
    if mode.dtype.itemsize == 1:
        return scaled_to(x, mode.dtype)
    return round_to(x.detach(), "tf32") if mode.tf32 and mode.missing_on(x.device) else x.to(mode.dtype), None


def _product(left: tuple[Tensor, Tensor | None], right: tuple[Tensor, Tensor | None], mode: Mode) -> Tensor:
    (a, a_scale), (b, b_scale), native = left, right, is_native(mode.name, left[0].device)
    if a_scale is not None and b_scale is not None:
        if native and b.ndim == 2 and b.shape[0] % 16 == b.shape[1] % 16 == 0:
            return torch._scaled_mm(a, b.T.contiguous().T, a_scale, b_scale, out_dtype=torch.bfloat16)
        return (a.float() @ b.float() * (a_scale * b_scale)).bfloat16()
    if native:
        return a @ b
    if not mode.fp16_accumulation:
        return (a.float() @ b.float()).to(mode.dtype)
    total = a.new_zeros(*a.shape[:-1], b.shape[-1])
    for x, y in zip(a.float().split(_BLOCK, -1), b.float().split(_BLOCK, -2), strict=True):
        total = (x @ y).add_(total).half()
    return total


class _Linear(nn.Module):
    """For inference. The weight is cast, and for fp8 scaled, once."""

    def __init__(self, weight: Tensor, bias: Tensor | None, mode: Mode) -> None:
        super().__init__()
        self.stored, self.scale = _operand(weight.detach().contiguous(), mode)
        self.bias, self.mode = None if bias is None else bias.detach(), mode

    @property
    def weight(self) -> Tensor:
        """For a model that reads the weight instead of calling the layer."""
        return self.stored if self.scale is None else (self.stored.float() * self.scale).bfloat16()

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            y = _product(_operand(x.reshape(-1, x.shape[-1]), self.mode), (self.stored.T, self.scale), self.mode)
            return (y if self.bias is None else y + self.bias.to(y.dtype)).view(*x.shape[:-1], y.shape[-1])


def converted(model: nn.Module, mode: str, *, keep: nn.Module | None = None) -> tuple[Any, Callable[[], ExitStack]]:
    """A float32 model in `mode`, for inference, and the context to run it in. The original is left as it is.

    Buffers stay in float32. fp8 means bf16 with e4m3 linear layers, each tensor scaled to fill the range, except for
    the layer `keep`. Where a mode is emulated, it reaches the linear layers but not attention's own products.
    """
    found, device = get_mode(mode), next(model.parameters()).device
    fp8, native = found.dtype.itemsize == 1, is_native(mode, device)
    dtype = torch.float32 if found.mixed else torch.bfloat16 if fp8 else found.dtype
    cast: dict[int, Any] = {id(p): nn.Parameter(p.detach().to(dtype), False) for p in model.parameters()}
    result = copy.deepcopy(model, cast)
    for name, layer in model.named_modules() if fp8 or not native else ():
        if isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D":  # GPT-2's linear layer is transposed
            weight: Any = layer.weight if isinstance(layer, nn.Linear) else layer.get_parameter("weight").T
            bias: Any = layer.bias
            result.set_submodule(name, _Linear(weight, bias, get_mode("bf16") if fp8 and layer is keep else found))

    def context() -> ExitStack:
        stack = ExitStack()
        stack.enter_context(found.switches())
        stack.enter_context(torch.no_grad())
        stack.enter_context(found.autocast(device))
        return stack

    return result, context
