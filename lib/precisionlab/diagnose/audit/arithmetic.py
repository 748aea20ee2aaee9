"""A mode's products, supplied beneath autocast and autograd where torch or the device lacks them."""

import copy
import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from precisionlab.kernels import lowered
from precisionlab.modes import MODES
from precisionlab.numerics.rounding import round_to
from precisionlab.switches import tf32_allowed

# The arguments that are multiplied together.
OPERANDS: dict[str, tuple[int, ...]] = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2)}
OPERANDS |= {"convolution": (0, 1), "convolution_backward": (0, 1, 2)}
DRAWS = {"rand", "randn", "rand_like", "randn_like", "normal", "uniform", "bernoulli", "exponential", "poisson"}
_SIXTEEN_BITS = (torch.float16, torch.bfloat16)


def name_of(primitive: Any) -> str:
    return str(primitive.overloadpacket.__name__).strip("_")


def cast(value: Any, dtype: torch.dtype, *, spare: torch.dtype | None = None) -> Any:
    """Cast the floating-point tensors in nested lists, tuples, dicts and dataclasses, except those of type `spare`."""

    def each(item: Any) -> Any:
        if dataclasses.is_dataclass(item) and hasattr(item, "__dict__") and not isinstance(item, type):
            item = copy.copy(item)
            vars(item).update(tree_map(each, vars(item)))
        return item.to(dtype) if isinstance(item, Tensor) and item.is_floating_point() and item.dtype != spare else item

    return tree_map(each, value)


class Interceptor(TorchDispatchMode):
    """Sends each of torch's primitive operations, in both passes, through `handle`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch would import its compiler, which takes seconds

    def __torch_dispatch__(self, primitive: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            if torch.is_inference_mode_enabled():  # there, composites such as `linear` arrive whole
                with self:
                    if (result := primitive.decompose(*args, **kwargs or {})) is not NotImplemented:
                        return result
            return self.handle(primitive, args, kwargs or {})

    def handle(self, primitive: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


class Arithmetic(Interceptor):
    """It obeys the switches and the operands' types, so a part of the model that is kept in float32 is left alone."""

    def __init__(self, mode: str) -> None:
        super().__init__()
        self.mode = mode

    def handle(self, primitive: Any, args: Any, kwargs: Any) -> Any:
        name = name_of(primitive)
        if name in DRAWS and "out" not in kwargs:
            return _drawn_in_float32(primitive, args, kwargs)
        if name in OPERANDS and primitive._overloadname == "default":
            operands = [args[place] for place in OPERANDS[name]]
            if all(x.layout == torch.strided and x.numel() and x.dtype == operands[0].dtype for x in operands):
                return self._product(name, primitive, args, kwargs)
        return primitive(*args, **kwargs)

    def _product(self, name: str, primitive: Any, args: Any, kwargs: Any) -> Any:
        a, b = (args[place] for place in OPERANDS[name][:2])
        if in_tf32(name, a) and MODES["tf32"].missing_on(a.device):
            return primitive(*(round_to(x, "tf32") if i in OPERANDS[name] else x for i, x in enumerate(args)), **kwargs)
        fp8 = self.mode == "fp8" and a.dtype == torch.bfloat16 and name in ("mm", "addmm")
        accumulator = a.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
        if fp8 or (accumulator and name.endswith("mm") and MODES["fp16-acc"].missing_on(a.device)):
            product = lowered.product(a, b, "fp8" if fp8 else "fp16-acc")
            if name in ("mm", "bmm"):
                return product
            beta = kwargs.get("beta", 1)
            start = args[0] if beta == 1 else args[0] * beta if beta else torch.zeros_like(product)
            return start.add(product, alpha=kwargs.get("alpha", 1))
        if a.dtype in _SIXTEEN_BITS and a.device.type == "cpu":
            return cast(primitive(*cast(args, torch.float32), **kwargs), a.dtype)  # the same sums, many times as fast
        return primitive(*args, **kwargs)


def in_tf32(name: str, operand: Tensor) -> bool:
    return operand.dtype == torch.float32 and tf32_allowed("matmul" if name.endswith("mm") else "conv")


def _drawn_in_float32(primitive: Any, args: Any, kwargs: Any) -> Any:
    """From one seed, each type would otherwise draw different numbers."""
    like = next((each.dtype for each in args if isinstance(each, Tensor)), torch.get_default_dtype())
    dtype = kwargs.get("dtype") or like
    if not dtype.is_floating_point:
        return primitive(*args, **kwargs)
    takes_dtype = any(argument.name == "dtype" for argument in primitive._schema.arguments)
    drawn = primitive(*cast(args, torch.float32), **kwargs | ({"dtype": torch.float32} if takes_dtype else {}))
    return args[0].copy_(drawn) if primitive._schema.is_mutable else drawn.to(dtype)
