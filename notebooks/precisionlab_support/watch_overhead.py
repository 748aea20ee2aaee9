"""What `pl.watch` costs in time and in memory, on ResNet-50 and on a language model."""

import gc
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import precisionlab as pl
from precisionlab.bench.estimates import Estimate, median_of
from precisionlab.errors import needed
from precisionlab.memory import shrink_to_fit
from precisionlab.modes.table import get_mode

WINDOW = 50  # steps that are timed together. At watch's default interval, exactly one of them is measured.
_SETTLING_STEPS = 2  # before each window, so that it holds neither the watch's start nor its first measurement


@dataclass(frozen=True)
class WatchWorkload:
    """A model with one batch, trained as people do: under autocast, and without ever waiting for the device."""

    name: str
    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss: Callable[[], Tensor]
    clips: bool

    def step(self, scaler: torch.amp.GradScaler, dtype: torch.dtype | None) -> None:
        """Take one step, under autocast to `dtype` if that is given."""
        device = next(self.model.parameters()).device
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            loss = self.loss()
        scaler.scale(loss).backward()
        if self.clips:
            scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        scaler.step(self.optimizer)
        scaler.update()
        self.optimizer.zero_grad()


@dataclass(frozen=True)
class WatchCost:
    """What a watch adds to one workload."""

    name: str
    overhead: Estimate  # per cent of the unwatched time: the median over the rounds
    step_seconds: float  # without the watch
    peak_bytes: int | None  # without the watch; None on a CPU, where torch does not count
    extra_bytes: int | None


def resnet_workload(device: torch.device) -> WatchWorkload:
    """Return ResNet-50 in channels-last with SGD, at batch 128 on a GPU that holds it, or a small ResNet on a CPU."""
    models = needed("torchvision.models", "Install torchvision.")
    is_gpu = device.type == "cuda"
    batch = 8
    if is_gpu:
        batch = shrink_to_fit("ResNet-50's batch", 128, lambda size: 1e9 + 6e7 * size, device, step=8, least=8)
    side = 224 if is_gpu else 32
    with device:
        model = (models.resnet50() if is_gpu else models.resnet18()).to(memory_format=torch.channels_last)
        images = torch.randn(batch, 3, side, side).contiguous(memory_format=torch.channels_last)
        labels = torch.randint(1000, (batch,))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    name = f"ResNet-{50 if is_gpu else 18}, batch {batch}"
    return WatchWorkload(name, model, optimizer, lambda: F.cross_entropy(model(images), labels), clips=False)


def language_workload(device: torch.device) -> WatchWorkload:
    """Return GPT-2 with fused AdamW and clipping, on 4 × 1,024 tokens on a GPU that holds them, or a small one."""
    transformers = needed("transformers", "Install transformers.")
    is_gpu = device.type == "cuda"
    batch = shrink_to_fit("GPT-2's batch", 4, lambda size: 3e9 + 2e9 * size, device) if is_gpu else 4
    length = 1024 if is_gpu else 64
    sizes = {"vocab_size": 50304} if is_gpu else {"vocab_size": 2048, "n_layer": 2, "n_embd": 128, "n_head": 4}
    config = transformers.GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **sizes)
    with device:
        model = transformers.GPT2LMHeadModel(config)
        tokens = torch.randint(config.vocab_size, (batch, length + 1))
    inputs, targets = tokens[:, :-1].contiguous(), tokens[:, 1:].flatten()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def loss() -> Tensor:
        return F.cross_entropy(model(inputs).logits.flatten(0, 1), targets)

    name = f"{'GPT-2' if is_gpu else 'A two-layer GPT-2'}, {batch} × {length:,} tokens"
    return WatchWorkload(name, model, optimizer, loss, clips=True)


def watch_cost(
    workload: WatchWorkload, *, rounds: int = 2, dtype: torch.dtype | None = None, **options: Any
) -> WatchCost:
    """Time windows of steps with and without a watch, in turns. The other options are the watch's.

    On a GPU, autocast defaults to bf16, or to fp16 with a GradScaler on a card that lacks bf16.
    """
    device = next(workload.model.parameters()).device
    is_gpu = device.type == "cuda"
    if dtype is None and is_gpu:
        dtype = torch.float16 if get_mode("amp-bf16").missing_on(device) else torch.bfloat16
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**14, enabled=dtype == torch.float16)
    # With one CPU thread, other programs' time can be left out.
    clock = time.process_time if not is_gpu and torch.get_num_threads() == 1 else time.perf_counter

    def timed(steps: int) -> float:
        if is_gpu:
            torch.cuda.synchronize(device)
        start = clock()
        for _ in range(steps):
            workload.step(scaler, dtype)
        if is_gpu:
            torch.cuda.synchronize(device)
        return clock() - start

    seconds: dict[bool, list[float]] = {False: [], True: []}
    peaks = {}
    for index in range(rounds):
        for is_watched in (False, True) if index % 2 == 0 else (True, False):
            watch = pl.watch(workload.model, workload.optimizer, scaler, **options) if is_watched else None
            gc.collect()  # so that no earlier watch or workload counts towards the peak
            with watch or nullcontext():
                timed(_SETTLING_STEPS)
                if is_gpu:
                    torch.cuda.reset_peak_memory_stats(device)
                seconds[is_watched].append(timed(WINDOW))
                peaks[is_watched] = torch.cuda.max_memory_allocated(device) if is_gpu else 0
            if watch is not None and (watch.notes or any(each.kind != "underflow" for each in watch.findings)):
                raise RuntimeError(f"The watch did not follow a healthy run, so its time means nothing:\n{watch}")

    overheads = [100 * (watched / plain - 1) for plain, watched in zip(seconds[False], seconds[True], strict=True)]
    return WatchCost(
        name=workload.name,
        overhead=median_of(overheads),
        step_seconds=median_of(seconds[False]).value / WINDOW,
        peak_bytes=peaks[False] if is_gpu else None,
        extra_bytes=peaks[True] - peaks[False] if is_gpu else None,
    )


def watch_costs(device: torch.device, *, rounds: int = 2, **options: Any) -> list[WatchCost]:
    """Return the cost on both workloads. The headline `watch.overhead` is the larger overhead."""
    return [watch_cost(build(device), rounds=rounds, **options) for build in (resnet_workload, language_workload)]
