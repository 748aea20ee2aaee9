"""A matrix product or a convolution in any mode, ready to be timed and to have its error measured."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from precisionlab.modes import Mode, get_mode
from precisionlab.numerics.errors import relative_error

from .timing import Within


@dataclass(frozen=True)
class Product(Within):
    """Calling it runs the library's kernel alone: the operands were cast and scaled beforehand."""

    mode: Mode
    a: Tensor
    b: Tensor
    tflop: float  # a multiplication and an addition count as two
    unit: float = 1.0  # what one step of an integer result stands for

    def error(self) -> float:
        """Relative error against float64 on the operands as given, over 256 evenly spaced rows or two images."""
        result, (a, b) = self(), (self.a, self.b)
        if a.ndim == 4:
            return relative_error(result[:2], F.conv2d(a[:2].double(), b.double(), padding="same"))
        rows = slice(None, None, max(1, len(a) // 256))
        return relative_error(result[rows].double() * self.unit, a[rows].double() @ b.double())


def operands(
    m: int, n: int, k: int, device: torch.device, *, seed: int = 0, dtype: torch.dtype = torch.float64
) -> tuple[Tensor, Tensor]:
    """Standard normal m×k and k×n matrices, laid out as a linear layer has them: both contiguous along k.

    By default they are float64, so that every narrower mode pays for rounding its inputs.
    """
    generator = torch.Generator(device).manual_seed(seed)
    a, b = (torch.randn(rows, k, dtype=dtype, device=device, generator=generator) for rows in (m, n))
    return a, b.T


def matmul(mode: str, a: Tensor, b: Tensor, *, any_shape: bool = False) -> Product:
    """a @ b. fp8 and int8 scale each operand to fill their range; fp8 returns bf16, and int8 returns int32.

    They take only the shapes that suit both, unless `any_shape` leaves it to the call to refuse.
    """
    found = _native(mode, a.device)
    (m, k), n = a.shape, b.shape[1]
    unit = 1.0
    run: Callable[[], Tensor]
    if found.dtype.itemsize > 1:
        x, y = a.to(found.dtype), b.to(found.dtype)
        run = lambda: x @ y  # noqa: E731
    elif not any_shape and (k % 16 or n % 16 or m <= 16):
        raise ValueError(f"{mode} products need N and K to be multiples of 16, and M above 16, not {m}×{n}×{k}")
    else:
        (x, x_scale), (y, y_scale) = scaled_to(a, found.dtype), scaled_to(b.T, found.dtype)
        if found.dtype == torch.int8:
            run, unit = lambda: torch._int_mm(x, y.T), float(x_scale) * float(y_scale)
        else:
            run = lambda: torch._scaled_mm(x, y.T, x_scale, y_scale, out_dtype=torch.bfloat16)  # noqa: E731
    return Product(found.switches, run, found, a, b, 2 * m * n * k / 1e12, unit)


def matmul_with_casts(mode: str, a: Tensor, b: Tensor, size: tuple[int, int, int]) -> Within:
    """a @ b, where each call also casts and scales both operands, and pads them to `size`, which is M, N and K.

    The result is as `matmul` gives it, except that int8's is scaled back to float32.
    """
    found, (m, n, k) = _native(mode, a.device), size

    def run() -> Tensor:
        if found.dtype.itemsize > 1:
            return padded(a.to(found.dtype), m, k) @ padded(b.T.to(found.dtype), n, k).T
        (x, x_scale), (y, y_scale) = scaled_to(a, found.dtype), scaled_to(b.T, found.dtype)
        x, y = padded(x, m, k), padded(y, n, k)
        if found.dtype == torch.int8:
            return torch._int_mm(x, y.T) * (x_scale * y_scale)
        return torch._scaled_mm(x, y.T, x_scale, y_scale, out_dtype=torch.bfloat16)

    return Within(found.switches, run)


def padded(x: Tensor, rows: int, columns: int) -> Tensor:
    """A copy of a matrix with zeros added below and on the right, or the matrix itself if none are needed."""
    if x.shape == (rows, columns):
        return x
    bits = x.view(torch.int8) if x.dtype.itemsize == 1 else x  # fp8 has few kernels of its own
    return F.pad(bits, (0, columns - x.shape[1], 0, rows - x.shape[0])).view(x.dtype)


def conv2d(mode: str, images: Tensor, filters: Tensor) -> Product:
    """A convolution that keeps the images' size, in a mode of 16 bits or more."""
    found = _native(mode, images.device)
    x, w = images.to(found.dtype), filters.to(found.dtype)
    tflop = 2 * x[:, 0].numel() * w.numel() / 1e12
    return Product(found.switches, lambda: F.conv2d(x, w, padding="same"), found, images, filters, tflop)


def _native(mode: str, device: torch.device) -> Mode:
    found = get_mode(mode)
    if reason := found.missing_on(device):
        raise ValueError(f"{found.name} {reason}")
    return found


def scaled_to(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """x in an 8-bit type, scaled to fill its range, and the factor that undoes the scaling."""
    top = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    scale = (x.abs().max().float() / top).clamp(min=1e-30)
    scaled = (x.float() / scale).clamp_(-top, top)
    return (scaled.round_() if dtype == torch.int8 else scaled).to(dtype).contiguous(), scale
