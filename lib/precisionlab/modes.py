"""The one table of precision modes, and the contexts that select them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

import torch

from precisionlab.errors import InputError, suggestion
from precisionlab.switches import switched


@dataclass(frozen=True)
class Mode:
    name: str
    dtype: torch.dtype  # of the operands of a product
    capability: tuple[int, int] = (0, 0)  # the oldest compute capability that has the hardware
    advice: str = ""  # what to do instead, where switches and autocast cannot give the mode
    tf32: bool = False
    fp16_accumulation: bool = False

    def switches(self) -> AbstractContextManager[None]:
        """Set PyTorch's switches for operands that are already in `dtype`. Autocast is left alone."""
        return switched(tf32=self.tf32, fp16_accumulation=self.fp16_accumulation)

    @property
    def mixed(self) -> bool:
        """Whether the weights stay in float32, and autocast narrows the products."""
        return self.name.startswith("amp")

    def autocast(self, device: torch.device) -> torch.autocast:
        """On for a mixed mode and off for the others. It caches no cast weights, which a CUDA graph cannot capture."""
        return torch.autocast(device.type, self.dtype if self.mixed else None, self.mixed, cache_enabled=False)

    def missing_on(self, device: torch.device) -> str | None:
        """Why `device` cannot run this mode natively, or None if it can."""
        if device.type != "cuda":
            gpu_only = self.tf32 or self.fp16_accumulation or self.dtype.itemsize == 1
            return "needs an NVIDIA GPU" if gpu_only else None
        if (has := torch.cuda.get_device_capability(device)) < self.capability:
            return "needs compute capability {}.{}, and this card has {}.{}".format(*self.capability, *has)
        return None


MODES = {
    mode.name: mode
    for mode in (
        Mode("fp64", torch.float64, advice="Cast the model and its inputs with .double()"),
        Mode("fp32", torch.float32),
        Mode("tf32", torch.float32, (8, 0), tf32=True),
        Mode("amp-bf16", torch.bfloat16, (8, 0)),
        Mode("amp-fp16", torch.float16),
        Mode("bf16", torch.bfloat16, (8, 0), "Cast the model and its inputs with .bfloat16(), or use 'amp-bf16'"),
        Mode("fp16", torch.float16, advice="Cast the model and its inputs with .half(), or use 'amp-fp16'"),
        Mode("fp16-acc", torch.float16, (7, 0), fp16_accumulation=True),
        Mode("fp8", torch.float8_e4m3fn, (8, 9), "Scale and cast the operands, and call torch._scaled_mm"),
        Mode("int8", torch.int8, (7, 5), "Quantise the operands, and call torch._int_mm"),
    )
}


def get_mode(name: str) -> Mode:
    if (mode := MODES.get(str(name).strip().lower().replace("_", "-"))) is not None:
        return mode
    hint = suggestion(str(name), MODES)
    raise InputError(f"Unknown precision mode {name!r}.{hint} Use one of {', '.join(MODES)}.")


def precision(mode: str) -> AbstractContextManager[None]:
    """Run a block, or a decorated function, in a precision mode. The switches are put back however it ends.

    It takes fp32, tf32, amp-bf16, amp-fp16 and fp16-acc (fp16 autocast with an fp16 accumulator). Every mode but tf32
    turns TF32 off, for convolutions too, and fp32 and tf32 turn autocast off. A mode that needs tensors cast raises.
    The switches are global to the process, and only NVIDIA GPUs obey those for TF32 and the accumulator.
    """
    found = get_mode(mode)
    if found.advice:
        raise ValueError(f"{found.name} needs tensors cast, which pl.precision cannot do. {found.advice}.")
    return _entered(found)


@contextmanager
def _entered(mode: Mode) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(mode.switches())
        narrow = mode.dtype != torch.float32
        # Autocast caches cast weights whatever their dtype, so a nested mode would be handed the outer one's.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        for kind in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
            stack.enter_context(torch.autocast(kind, mode.dtype if narrow else None, enabled=narrow))
        yield
