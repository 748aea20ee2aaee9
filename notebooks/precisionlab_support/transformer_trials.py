"""Training, timing and profiling the Transformer, one configuration at a time, for notebook 10."""

import functools
import gc
import logging
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace

import pandas as pd
import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from precisionlab import record
from precisionlab.bench.estimates import Estimate, ratio_of_medians
from precisionlab.bench.profiling import CallProfile, PeakMemory, profile_call
from precisionlab.bench.timing import Timing, Within, measure
from precisionlab.errors import InputError
from precisionlab.memory import shrink_to_fit
from precisionlab.modes import MODES
from precisionlab.numerics.errors import relative_error
from precisionlab_tools.shared.triton_support import triton_missing

from .garbage import collector_paused, free_unused_memory, freeze_survivors
from .timeline import Timeline, recorded
from .training import graphed, training_step, with_master_weights
from .transformer import Translator, sentences

_WARM_UP_STEPS = 3


@dataclass(frozen=True)
class TransformerConfiguration:
    """One way to train the Transformer. A mode with 16-bit weights gets float32 master weights."""

    mode: str
    fused_adam: bool = False
    graph: bool = False
    own_attention: bool = False
    compiled: bool = False
    dropout: float = 0.1

    def missing_on(self, device: torch.device) -> str | None:
        """Say why `device` cannot run this configuration, or return None if it can."""
        on_gpu = device.type == "cuda"
        if not on_gpu and (self.graph or self.own_attention):
            return "needs an NVIDIA GPU"
        if on_gpu and (self.compiled or self.own_attention) and (reason := triton_missing(device)):
            return reason
        return MODES[self.mode].missing_on(device)


@dataclass(frozen=True)
class TransformerTrial:
    """What the Transformer did in one configuration."""

    configuration: TransformerConfiguration
    losses: list[float]
    gib: float | None  # the peak memory, on a GPU
    timing: Timing

    @property
    def ms(self) -> float:
        """The milliseconds that one step takes."""
        return 1e3 * self.timing.median

    def speedup_over(self, baseline: "TransformerTrial") -> Estimate:
        """Return how many times as fast this trial was as `baseline`."""
        return ratio_of_medians(baseline.timing.samples, self.timing.samples)


class TransformerBench:
    """Runs the trials. Each builds the model anew, from the same seed, and trains it on the same sentences."""

    def __init__(
        self, width: int, layers: int, batch: int, length: int, *, steps: int, seconds: float, device: torch.device
    ) -> None:
        self.width = width
        self.layers = layers
        self.length = length
        self.seconds = seconds
        self.device = device
        self.batches = sentences((steps + 1) * batch, length, 64 * width).view(-1, batch, length).to(device)
        self.current = self.batches[0].clone()  # a graph always reads from the same address
        self.trials: dict[str, TransformerTrial] = {}  # those that `run` was asked for, by name
        self._errors: dict[TransformerConfiguration, float] = {}

    def run(self, name: str, configuration: TransformerConfiguration) -> None:
        """Train and time a configuration, and keep the trial under this name. Or say why this host cannot run it."""
        if reason := configuration.missing_on(self.device):
            record.skip(f"the configuration {name}", reason)
        else:
            self.trials[name] = self.trial(configuration)
            self.gradient_error(configuration)
            freeze_survivors()  # every trial collects garbage, and need not search what the compiler keeps

    def speeds(self, names: Iterable[str], baseline: str) -> pd.DataFrame:
        """Return a row for each of the named trials that ran, with its time, its speed-up and its error."""
        rows = {}
        for name in filter(self.trials.get, names):
            trial = self.trials[name]
            rows[name] = {
                "ms": trial.ms,
                f"× {baseline}": trial.speedup_over(self.trials[baseline]).value,
                "gradient's error": self.gradient_error(trial.configuration),
            }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("configuration")

    def model(self, configuration: TransformerConfiguration) -> Translator:
        """Build the model in float32. On a CPU, a compiled one is only traced, which needs no C++ compiler."""
        torch.manual_seed(0)
        with self.device:
            model = Translator(self.width, self.layers, self.length, dropout=configuration.dropout)
        if configuration.own_attention:
            model.use_own_attention()
        if configuration.compiled:
            model.fuse("inductor" if self.device.type == "cuda" else "aot_eager")
        return model

    def step(self, configuration: TransformerConfiguration, *, warm_up: int = _WARM_UP_STEPS) -> Within:
        """Return a function that takes one training step on `current`. It has been warmed up with real steps."""
        model = self.model(configuration)
        fused = True if configuration.fused_adam else None  # False would also turn off Adam's default batching
        adam = functools.partial(
            Adam, lr=0.1 / self.width, betas=(0.9, 0.98), fused=fused, capturable=configuration.graph
        )
        dtype = MODES[configuration.mode].weight_dtype
        optimizer = adam(model.parameters()) if dtype == torch.float32 else with_master_weights(model, dtype, adam)
        step = training_step(lambda: model(self.current), optimizer, configuration.mode)
        if configuration.graph:
            return graphed(step, warm_up=warm_up)
        for _ in range(warm_up):
            step()
        return step

    @collector_paused()
    def trial(self, configuration: TransformerConfiguration) -> TransformerTrial:
        """Train on each batch once, and then time the step, launches included."""
        self.current.copy_(self.batches[0])
        memory = PeakMemory(self.device)
        step = self.step(configuration)
        losses = []
        for batch in self.batches[1:]:
            self.current.copy_(batch)
            losses.append(step().item())
        gib = memory.gib()
        timing = measure(step, device=self.device, launch="included", max_seconds=self.seconds)
        return TransformerTrial(configuration, losses, gib, timing)

    @collector_paused()
    def gradient_error(self, configuration: TransformerConfiguration) -> float:
        """Return the relative error of the first step's gradient against fp32's, with dropout off in both."""
        arithmetic = replace(configuration, fused_adam=False, graph=False, dropout=0.0)
        if arithmetic not in self._errors:
            self._errors[arithmetic] = relative_error(self._gradient(arithmetic), self._fp32_gradient)
        return self._errors[arithmetic]

    @collector_paused()
    def profile(self, configuration: TransformerConfiguration) -> CallProfile:
        """Profile a step's kernels. They are launched eagerly, since a graph hides which operator each belongs to."""
        gc.collect()
        step = self.step(replace(configuration, graph=False), warm_up=1)  # the first step sets up Adam's state
        return profile_call(step, self.device)

    def timeline(self, configuration: TransformerConfiguration) -> Timeline:
        """Record when one step's kernels were launched, and when they ran on the GPU."""
        free_unused_memory()
        return recorded(self.step(configuration), self.device)

    def weights_with_gradients(self) -> list[Tensor]:
        """Return the weights of a new model, with random gradients for an optimizer to apply."""
        free_unused_memory()
        weights: list[Tensor] = list(self.model(TransformerConfiguration("fp32")).parameters())
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        return weights

    @functools.cached_property
    def _fp32_gradient(self) -> Tensor:
        return self._gradient(TransformerConfiguration("fp32", dropout=0.0))

    def _gradient(self, configuration: TransformerConfiguration) -> Tensor:
        """Return the gradients of all the weights on the first batch, as one vector."""
        self.current.copy_(self.batches[0])
        model = self.model(configuration).to(MODES[configuration.mode].weight_dtype)
        training_step(lambda: model(self.current), SGD(model.parameters(), 0.0), configuration.mode)()
        return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


def fitting_batch(
    width: int, layers: int, batch: int, length: int, *, steps: int, seconds: float, device: torch.device
) -> int:
    """Check the notebook's parameters, and return the batch, shrunk if it does not fit the device's free memory."""
    if width < 32 or width & (width - 1):
        raise InputError("width must be a power of two, from 32 up.")
    if not (min(layers, batch) >= 1 and length >= 2 and steps >= 20 and seconds > 0):
        raise InputError("This needs a layer, a sentence, 2 tokens and 20 steps, or more, and seconds above 0.")
    return shrink_to_fit("batch", batch, lambda n: notebook_bytes(width, layers, n, length, device), device, least=8)


def step_bytes(width: int, layers: int, tokens: int, *, mixed: bool) -> int:
    """Estimate the peak memory of one training step on a GPU, in float32 or in mixed precision.

    The bytes for each layer are fitted to the peaks that an H100 recorded for the full-size model.
    """
    weights_and_adam = 4 * _weight_bytes(width, layers)  # with the gradients and two moments
    logits = 3 * 4 * 64  # three float32 copies, over a vocabulary of 64 times the width
    layer = 100 if mixed else 160
    return weights_and_adam + tokens * width * (logits + layer * layers)


def notebook_bytes(width: int, layers: int, batch: int, length: int, device: torch.device) -> int:
    """Estimate the most memory that notebook 10 holds at once."""
    tokens = batch * length
    weights = _weight_bytes(width, layers)
    step = step_bytes(width, layers, tokens, mixed=False)
    if device.type == "cuda":
        # A graph cannot reuse the memory of its warm-up, and Adam's state keeps a part of that from being freed.
        step += (step - 4 * weights) // 2
    else:
        step += tokens * width * layers * length // 2  # with dropout, a CPU's attention stores its weights
    # The optimizers share weights and gradients. Two hold Adam's moments, and one at a time needs temporaries.
    optimizers = 8 * weights
    return weights + max(step, optimizers)  # the float32 gradient is kept throughout


def _weight_bytes(width: int, layers: int) -> int:
    """Return the size of the float32 weights: the embedding, and 12 + 16 square matrices for each pair of layers."""
    return 4 * (64 + 28 * layers) * width**2


def is_full_size(width: int, layers: int, tokens: int, device: torch.device) -> bool:
    """Tell whether a run can judge a claim or feature a speed-up. It takes Transformer-base with 4096 tokens."""
    return device.type == "cuda" and width >= 512 and layers >= 6 and tokens >= 4096


def prepare_torch(device: torch.device) -> None:
    """Leave a GPU only the memory-efficient attention kernel, silence the compiler, and seed the generators."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cuda.enable_flash_sdp(device.type != "cuda")
    warnings.filterwarnings("ignore", module="torch")  # the compiler's remarks
    warnings.filterwarnings("ignore", ".*capturable=True")  # a graph's warm-up steps run outside it
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    freeze_survivors()


def state_mib(optimizer: Optimizer) -> float:
    """Return the size of an optimizer's state, in MiB."""
    return float(sum(tensor.nbytes for state in optimizer.state.values() for tensor in state.values()) / 2**20)
