"""The check of every step for NaN and infinity, and the count of completed and skipped steps.

A replay needs the weights that the step began with. On a CPU the check simply comes before the optimizer runs. To wait
there for a GPU would leave it idle while Python launches the optimizer's kernels, so the weights are copied instead,
and the check is read once it has arrived, which is within the next step. Under a GradScaler no copy is needed, because
a step with bad gradients leaves the weights as they were.
"""

import math
import sys
from collections import Counter, deque
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path

import torch
from torch import Tensor

from precisionlab.errors import InputError
from precisionlab.text import counted, number
from precisionlab_tools.tracing.sites import Site

from .failure import StepEvidence, diagnose_step, with_divergence, with_spoiled_buffers
from .findings import FindingLog, StepCount, TrainingFault
from .origin import SPOILED_WEIGHT
from .readback import PeakReadback, is_measurable, not_finite_flag, stored_numbers
from .recorder import TapeWriter
from .setups import TrainingSetup, replay_changes_bits, why_not_replayed
from .snapshots import users_line
from .step_file import save_step
from .tape import RecordedStep
from .updates import explain_spoiled_weights, has_exact_step
from .weight_copies import WeightCopies

# A traced replay takes as long as tens of steps. After this many failures, only the 16th, 32nd and so on are traced.
_FIRST_FAILURES = 8
_REQUIRES_GRAD = attrgetter("requires_grad")
_GRAD = attrgetter("grad")
_IS_SPARSE = attrgetter("is_sparse")
_RECENT_LOSSES = 256  # that are kept, to tell whether a run was diverging


@dataclass(frozen=True)
class _PendingCheck:
    """A check whose numbers may still be on the GPU. They are in the order of the counts and names here."""

    readback: PeakReadback
    loss_count: int
    gradient_names: list[str]
    is_one_flag: bool  # whether one number stands for all the gradients
    has_scale: bool
    skip_flag_count: int
    step: RecordedStep
    count: StepCount
    source: tuple[str, int]


class StepChecker:
    """Checks each step, and reports the real failures.

    Attributes:
        count: the steps so far. One whose check is pending counts as completed.
        weights: the optimizer's, by name.
        loss_scale: that of the latest step that has been checked, or NaN without a GradScaler.
        is_failing: whether the latest check found a real failure.
        spoiled_buffers: the names of those that a finding has called spoiled.
    """

    def __init__(
        self, setup: TrainingSetup, recorder: TapeWriter, log: FindingLog, *, wait: bool | None, save: Path | None
    ) -> None:
        self._setup = setup
        self._recorder = recorder
        self._log = log
        self._save = save
        self._pending: _PendingCheck | None = None
        self._copies = WeightCopies(wait=wait)
        self._recent_losses: deque[float] = deque(maxlen=_RECENT_LOSSES)
        self._failures: Counter[bool] = Counter()  # by whether they reach the weights
        self._was_left_out = False  # whether the loop took no backward pass from the latest failure
        self._trained_count = 0  # the weights that required a gradient at the latest `refresh`
        self._skips_in_a_row = 0
        self.count = StepCount()
        self.loss_scale = math.nan
        self.is_failing = False
        self.spoiled_buffers: set[str] = set()
        self.refresh()
        held = self.weights | dict(setup.model.named_buffers())
        self._known_not_finite = set(_not_finite(_measurable(held)))  # a weight or a buffer may hold a mask

    def refresh(self) -> None:
        """Look at the optimizer's weights again, which may have been added to, cast or moved."""
        self.weights = self._setup.named_weights()
        self._trained_count = self._count_trained()
        self._unusual_weights = self.weights.keys() - _measurable(self.weights).keys()  # complex or empty ones, say
        # To check the weights after each step means waiting for a GPU. That is worth it only in fp16, whose narrow
        # range lets an optimizer spoil them from finite gradients. Any others show in the next step's check.
        self._always_checked = {
            name: each
            for name, each in self.weights.items()
            if (each.dtype == torch.float16 or not each.is_cuda)
            and each.requires_grad
            and name not in self._unusual_weights
        }
        self._copies.refresh(self._recorder.trained_weights(), self._recorder.device)
        # One flag will do for all the gradients where torch has a kernel for it. With an elementwise optimizer, the
        # weights that it spoils then show which gradients were bad.
        kinds = {(each.dtype, each.device) for each in self.weights.values() if each.requires_grad}
        is_uniform = kinds == {(torch.float32, self._recorder.device)}
        self._can_use_one_flag = is_uniform and has_exact_step(self._setup.optimizer)

    def close(self) -> None:
        """Free the copy of the weights, since the user may keep a finished watch for its findings."""
        self._copies.release()

    def _count_trained(self) -> int:
        return sum(sum(map(_REQUIRES_GRAD, group["params"])) for group in self._setup.optimizer.param_groups)

    def check_now(self, scale: Tensor | None) -> None:
        """Check what the tape holds before the step has ended. `scale` is the GradScaler's, if one is in use."""
        self.settle()
        self._submit(self._gradients(), scale, [], is_guarded=scale is not None)
        self.settle()

    def report_bad_read(self) -> None:
        """Report a loss that the loop has found not finite, if it has now gone on without a backward pass."""
        step, self._recorder.bad_read = self._recorder.bad_read, None
        if step is not None:
            self.settle()
            check = step.entries[-1]
            was_failing = self.is_failing
            self._diagnose(step, StepEvidence(True, [], 0, check.file, check.line), self.count, reaches_weights=False)
            self._was_left_out = not was_failing or self._was_left_out

    @torch.no_grad()
    def before_step(self, scale: Tensor | None) -> None:
        """Check a step that nothing will skip, before the optimizer changes the weights."""
        self.settle()
        if self._count_trained() != self._trained_count:  # the loop has unfrozen some layers, or added some
            self._recorder.refresh()
            self.refresh()
        # Another optimizer may change its weights before a late check could replay the step.
        copies = {} if self._recorder.borrows_weights else self._copies.update()
        self._submit(self._gradients(), scale, [], is_guarded=False, weights=copies)
        if not copies:
            self.settle()

    def after_step(self, skip_flags: list[Tensor] | None, scale: Tensor | None, *, was_skipped: bool) -> None:
        """Count a step. `skip_flags` are a GradScaler's, which are not 0 if it has skipped the step."""
        must_wait = self._recorder.borrows_weights
        if skip_flags is not None:
            self._submit({}, scale, skip_flags, is_guarded=True)
        before = self.count
        self.count = replace(before, completed=before.completed + 1)
        if was_skipped or must_wait or (self._pending is not None and self._pending.readback.is_ready()):
            self.settle()
        if self._always_checked and not self.is_failing:
            self._check_weights(self._always_checked, before)

    def check_other_weights(self, count: StepCount) -> None:
        """Check the weights that are not checked after every step."""
        others = {name: each for name, each in self.weights.items() if name not in self._always_checked}
        self._check_weights(_measurable(others), count)

    def _check_weights(self, weights: dict[str, Tensor], count: StepCount) -> None:
        """Report the optimizer if it has just made weights NaN or infinite from finite gradients."""
        spoiled = [name for name in _not_finite(weights) if name not in self._known_not_finite]
        self._known_not_finite.update(spoiled)
        self.settle()
        if spoiled and not self.is_failing:
            self.is_failing = True
            self._was_left_out = False
            fault = explain_spoiled_weights(self._setup.optimizer, {name: self.weights[name] for name in spoiled})
            self._log.report(replace(fault, topic=SPOILED_WEIGHT), count)

    def _gradients(self) -> dict[str, Tensor]:
        """Return the numbers of each gradient that has any."""
        named = zip(self.weights, map(_GRAD, self.weights.values()), strict=True)
        gradients = {name: each for name, each in named if each is not None}
        if not (self._unusual_weights or any(map(_IS_SPARSE, gradients.values()))):
            return gradients
        unusual = [name for name, each in gradients.items() if each.is_sparse or name in self._unusual_weights]
        for name in unusual:
            gradients[name] = stored_numbers(gradients[name])
            if not gradients[name].numel():
                del gradients[name]
        return gradients

    def _submit(
        self,
        gradients: dict[str, Tensor],
        scale: Tensor | None,
        skip_flags: list[Tensor],
        *,
        is_guarded: bool,
        weights: dict[str, Tensor] | None = None,
    ) -> None:
        """Queue a check, which takes over the tape."""
        losses = self._recorder.losses
        scales = [] if scale is None else [scale]
        checked = list(gradients.values())
        flag = self._one_flag(checked) if weights else None
        if flag is not None:
            checked = [flag]
        self._pending = _PendingCheck(
            readback=PeakReadback([*losses, *checked, *scales, *skip_flags], exact=False),
            loss_count=len(losses),
            gradient_names=list(gradients),
            is_one_flag=flag is not None,
            has_scale=scale is not None,
            skip_flag_count=len(skip_flags),
            step=RecordedStep(self._recorder.entries, is_guarded=is_guarded, weights=weights or {}),
            count=self.count,
            source=users_line(sys._getframe()),
        )
        self._recorder.clear()

    def _one_flag(self, gradients: list[Tensor]) -> Tensor | None:
        """Return one flag for whether any gradient is not finite, or None if each needs its own check."""
        if not (self._can_use_one_flag and gradients) or any(map(_REQUIRES_GRAD, gradients)):
            return None
        try:
            return not_finite_flag(gradients)
        except RuntimeError:  # the loop has cast the model, or has assigned gradients that cannot be written to
            self._can_use_one_flag = False
            return None

    def settle(self) -> None:
        """Wait for the pending check, if there is one, and act on it."""
        pending, self._pending = self._pending, None
        if pending is None:
            return
        values = pending.readback.values().tolist()
        gradients_end = pending.loss_count + (1 if pending.is_one_flag else len(pending.gradient_names))
        losses, peaks = values[: pending.loss_count], values[pending.loss_count : gradients_end]
        skip_flags = values[gradients_end + pending.has_scale :]
        step = pending.step
        if pending.has_scale:
            self.loss_scale = values[gradients_end]
            step = replace(step, loss_scale=self.loss_scale)
        was_skipped = any(skip_flags)
        if was_skipped:
            self.count = StepCount(self.count.completed - 1, self.count.skipped + 1)
        if pending.skip_flag_count:
            self._skips_in_a_row = self._skips_in_a_row + 1 if was_skipped else 0

        has_bad_gradient = any(peaks) if pending.is_one_flag else not all(map(math.isfinite, peaks))
        loss_is_bad = not all(map(math.isfinite, losses))
        if not (loss_is_bad or has_bad_gradient or was_skipped):
            self.is_failing = False
            self._recent_losses += losses[-1:]
            return
        evidence = StepEvidence(
            loss_is_bad, self._bad_gradients(pending, peaks), len(pending.gradient_names), *pending.source
        )
        self._diagnose(step, evidence, pending.count, reaches_weights=has_bad_gradient and not step.is_guarded)
        if was_skipped and self.loss_scale < 1 and not self.is_failing:
            self._log.report(self._scale_collapse(pending.source), pending.count)

    def _bad_gradients(self, pending: _PendingCheck, peaks: list[float]) -> list[str]:
        """Return the names of the weights whose gradients were not finite, as far as they are known."""
        names = pending.gradient_names
        if not pending.is_one_flag:
            return [name for name, peak in zip(names, peaks, strict=True) if not math.isfinite(peak)]
        if self.is_failing or not any(peaks):
            return []
        before = pending.step.weights
        were_spoiled = set(_not_finite(before))
        return _not_finite({name: self.weights[name] for name in names if name in before and name not in were_spoiled})

    def _diagnose(self, step: RecordedStep, evidence: StepEvidence, count: StepCount, *, reaches_weights: bool) -> None:
        """Report a real failure, unless it only continues that of the step before."""
        if self.is_failing and not (self._was_left_out and reaches_weights):
            return
        self._was_left_out = False
        ordinal = self._failures[reaches_weights] + 1
        if ordinal > _FIRST_FAILURES and ordinal.bit_count() > 1:
            self._failures[reaches_weights] += 1
            self.is_failing = reaches_weights
            return
        model = self._setup.model
        if step.is_guarded and not evidence.loss_is_bad and replay_changes_bits(model):
            return
        failure = diagnose_step(model, step, evidence, why_not_replayed(self._setup))
        if failure is None:
            return
        self.is_failing = True
        self._failures[reaches_weights] += 1
        self._log.mode = self._setup.mode_name(self._recorder.autocast)
        buffers = [] if reaches_weights else _not_finite(_measurable(dict(model.named_buffers())))
        buffers = [name for name in buffers if name not in self._known_not_finite | self.spoiled_buffers]
        fault = with_spoiled_buffers(with_divergence(failure.fault, self._recent_losses), buffers)
        if self._log.report(fault, count):
            self.spoiled_buffers.update(buffers)
        if self._save is not None:
            path, self._save = self._save, None
            try:
                save_step(path, model, failure.step, count)
            except InputError as error:
                self._log.note(f"The step was not saved. {error}")

    def _scale_collapse(self, source: tuple[str, int]) -> TrainingFault:
        detail = (
            f"the gradients are not finite even at a loss scale of {number(self.loss_scale)}, after "
            f"{counted(self._skips_in_a_row, 'skipped step')} in a row. Below 1, the scale makes gradients underflow."
        )
        fix = "Average the loss and do not sum it, look for exploding gradients, or use bf16."
        return TrainingFault("loss scale", Site("", "GradScaler.step", *source), detail, fix, place="the GradScaler")


def _measurable(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: each for name, each in tensors.items() if is_measurable(each)}


def _not_finite(tensors: dict[str, Tensor]) -> list[str]:
    """Return the names of the tensors that hold NaN or infinity."""
    peaks = PeakReadback(list(tensors.values()), exact=False).values()
    return [name for name, peak in zip(tensors, peaks.tolist(), strict=True) if not math.isfinite(peak)]
