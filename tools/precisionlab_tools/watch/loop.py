"""Hearing the events of someone's training loop, and handing them to the recorder, the checker and the sampler.

The events are the model's calls, the loss's operations, the backward passes, and the steps of the optimizer and of a
GradScaler. torch's functions are intercepted only from the moment that the model returns until the backward pass
begins, which is where a loop computes its loss. Everything else runs at full speed.
"""

import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from precisionlab_tools.tracing.failures import describe_error

from .checks import StepChecker
from .findings import FindingLog, StepCount
from .history import TrainingHistory
from .patches import FunctionRelay, OwnWork, function_wrapped, is_being_traced, module_wrapped, set_mode_active
from .recorder import TapeWriter
from .sampler import StepSampler
from .setups import TrainingSetup, callable_parts, compiled_versions
from .tape import TapeEntry

AfterCall = Callable[[Any], None]

_STEP_FILE = Optimizer.profile_hook_step.__code__.co_filename  # its `wrapper` runs the hooks
_MODES_HEAR_BACKWARD = "handle_torch_function" in torch.autograd.backward.__code__.co_names  # not in torch 2.7
_MOST_UNSEEN_UPDATES = 50  # in a row; another optimizer that shares the weights may take a few

_running: "weakref.WeakSet[LoopFollower]" = weakref.WeakSet()


class LoopFollower:
    """Follows a loop from `start` until `stop`. No exception of its own reaches the loop."""

    def __init__(
        self,
        setup: TrainingSetup,
        log: FindingLog,
        history: TrainingHistory,
        *,
        every: int,
        wait: bool | None,
        save: Path | None,
    ) -> None:
        self._setup = setup
        self._log = log
        self._recorder = TapeWriter(setup.model)
        self.checker = StepChecker(setup, self._recorder, log, wait=wait, save=save)
        self._sampler = StepSampler(setup, self._recorder, self.checker, log, history, every=every, guard=self._measure)
        self._hooks = ExitStack()
        self._part_hooks = ExitStack()
        self._backward_hooks = ExitStack()
        self._relay = FunctionRelay(self._run_function)
        self._loss_window = ExitStack()
        self._is_in_loss = False
        self._has_failed = False
        self._sampler_has_failed = False
        self._input_device: torch.device | None = None
        self._other_weights: set[int] = set()  # the ids of the model's trained weights that the optimizer lacks
        self._has_seen_model = False
        self._has_seen_parts = False
        self._has_looked_for_model = False
        self._passes = 0  # backward passes since the optimizer's last step
        self._unseen_updates = 0  # how many of those found a weight changed
        self._weight_version = 0
        self._forget_calls()

    def _forget_calls(self) -> None:
        """Start from the loop's top level, wherever an exception may have left it."""
        self._thread = threading.current_thread()  # the one that is followed
        self._has_begun = False  # whether that has called the model or the optimizer
        self._depth = 0  # of the calls that are running and have been recorded whole
        self._step_depth = 0  # a subclass's step may call its parent's, and both then run the hooks
        self._has_closure = False
        self._is_in_scaler = False
        self._has_stepped = False  # within the GradScaler's step
        self._scaler: GradScaler | None = None  # the one that has scaled this step's loss

    def start(self) -> None:
        """Put the hooks in place."""
        setup = self._setup
        hooks = self._hooks
        self._forget_calls()
        _running.add(self)
        outer_models = setup.wrappers + [each for each in compiled_versions(setup.model) if each not in setup.wrappers]
        # DistributedDataParallel moves the inputs to its GPU, which the model itself would not do in a replay.
        moves_inputs = any(isinstance(each, DistributedDataParallel) and each.device_ids for each in outer_models)
        self._input_device = self._recorder.device if moves_inputs else None
        for module in (*outer_models, setup.model):
            self._wrap_module("", module, hooks)
        # A loop may call the model's children, or a method such as `training_step` that does. They are let go at the
        # first call of the whole model.
        if self._has_seen_parts or not self._has_seen_model:
            for name, module in callable_parts(setup.model).items():
                self._wrap_module(name, module, self._part_hooks)
        # The relay hears of a backward pass only while it is on, and could not turn itself off from inside one.
        hooks.enter_context(function_wrapped(Tensor, "backward", partial(self._guard, self._before_tensor_backward)))
        if not _MODES_HEAR_BACKWARD:
            before_backward = partial(self._guard, self._before_autograd_backward)
            hooks.enter_context(function_wrapped(torch.autograd, "backward", before_backward))
        # `zero_grad` often comes just before the backward pass, and touches every weight twice.
        for holder in (Optimizer, nn.Module):
            hooks.enter_context(function_wrapped(holder, "zero_grad", self._hide_relay))
        scaler_class = GradScaler if setup.scaler is None else type(setup.scaler)
        for name, before in (("scale", self._before_scale), ("step", self._before_scaler_step)):
            owner = next(each for each in scaler_class.__mro__ if name in vars(each))
            hooks.enter_context(function_wrapped(owner, name, partial(self._guard, before)))
        before_step = torch.compiler.disable(lambda _, *call: self._hear_step(*call))
        after_step = torch.compiler.disable(lambda *_: self._guard(self._after_step))
        hooks.callback(setup.optimizer.register_step_pre_hook(before_step).remove)
        hooks.callback(setup.optimizer.register_step_post_hook(after_step).remove)
        own_weights = set(map(id, setup.named_weights().values()))
        self._other_weights = {id(each) for each in setup.model.parameters() if each.requires_grad} - own_weights
        if self._other_weights:
            before_any = torch.compiler.disable(lambda optimizer, *_: self._guard(self._before_any_step, optimizer))
            hooks.callback(register_optimizer_step_pre_hook(before_any).remove)

    def _wrap_module(self, name: str, module: nn.Module, hooks: ExitStack) -> None:
        hooks.enter_context(module_wrapped(module, partial(self._hear_module, name)))

    def _hear_module(self, name: str, args: Any, kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self._follow_this_thread()
        return self._guard(self._before_module, name, args, kwargs)

    def _hear_step(self, args: Any, kwargs: Any) -> None:
        if not self._follow_this_thread():
            self._log.note("watch follows one thread, and does not check the steps that another one takes.")
        self._guard(self._before_step, args, kwargs)

    def _follow_this_thread(self) -> bool:
        """Return whether this thread is followed. The first one to train is, for as long as it lives."""
        thread = threading.current_thread()
        if thread is not self._thread and not (self._has_begun and self._thread.is_alive()):
            self._thread = thread
        self._has_begun = True
        return thread is self._thread

    def settle(self) -> None:
        """Finish the check of the latest step, if that is still on its way from a GPU."""
        if not self._thread.is_alive():
            self._thread = threading.current_thread()
        if not self._depth:
            self._guard(self.checker.settle)
            self._guard(self.checker.report_bad_read)

    def stop(self) -> None:
        """Check what an unfinished step has left, and remove every hook."""
        self._stop_loss()
        _running.discard(self)
        self._thread = threading.current_thread()
        try:
            self._guard(self._check_unfinished_step)
        finally:
            self._sampler.close()
            self.checker.close()
            self._backward_hooks.close()
            self._part_hooks.close()
            self._hooks.close()
            self._recorder.clear()

    def abandon(self) -> None:
        """Let every event pass from now on."""
        self._has_failed = True

    def _check_unfinished_step(self) -> None:
        self.checker.settle()
        self.checker.report_bad_read()
        if self._recorder.losses:
            self.checker.check_now(self._scale())
        self._measure(self._sampler.finish_run)
        is_explained = self._log.findings or self._unseen_updates >= _MOST_UNSEEN_UPDATES
        if self._passes > 1 and self.checker.count == StepCount() and not is_explained:
            self._log.note(f"watch saw {self._passes:,} backward passes, but no step of its optimizer to measure.")

    def _guard(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call one of our own functions. If it fails, say so and follow the loop no further."""
        if self._has_failed or threading.current_thread() is not self._thread:
            return None
        try:
            if is_being_traced():
                return None
            with OwnWork():
                if self._recorder.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                    self._log.note("watch cannot follow the steps that run in a CUDA graph.")
                    return None
                return function(*args)
        except Exception as error:
            self._has_failed = True
            self._is_in_loss = False
            self._log.note(f"watch has stopped, and the training goes on. It raised {describe_error(error)}.")
            return None

    def _measure(self, function: Callable[..., Any], *args: Any) -> None:
        """Call one of the sampler's functions. If it fails, the check for NaN goes on without it."""
        if self._sampler_has_failed or self._has_failed:
            return
        try:
            if not is_being_traced():
                with OwnWork(), torch.no_grad():
                    function(*args)
        except Exception as error:
            self._sampler_has_failed = True
            self._sampler.close()
            self._log.note(f"watch now checks only for NaN and infinity. Measuring raised {describe_error(error)}.")

    def _tell_sampler(self, function: Callable[..., Any], *args: Any) -> None:
        """Hand an event to the sampler, if it is measuring this step."""
        if self._sampler.is_listening:
            self._measure(function, *args)

    def _then(self, function: Callable[..., Any], *args: Any) -> AfterCall:
        """Record nothing until the call that is starting has ended, and then call `function(*args, result)`."""
        self._depth += 1

        def after(result: Any) -> None:
            self._depth -= 1
            self._guard(function, *args, result)

        return after

    def _start_loss(self) -> None:
        self._stop_loss()
        self._is_in_loss = True
        set_mode_active(self._relay, True)
        self._loss_window.callback(set_mode_active, self._relay, False)
        # torch's transformer layers ask this. Seeing a mode, they would give up their fused kernel, and so their bits.
        self._loss_window.enter_context(function_wrapped(torch.overrides, "has_torch_function", self._hide_relay))

    def _hide_relay(self, *_: object) -> AfterCall | None:
        if self._relay not in torch.overrides._get_current_function_mode_stack():
            return None
        set_mode_active(self._relay, False)
        return lambda _: set_mode_active(self._relay, True)

    def _stop_loss(self) -> None:
        self._is_in_loss = False
        self._loss_window.close()

    def _before_module(self, name: str, args: Any, kwargs: Any) -> AfterCall | None:
        if self._depth or torch._C._current_autograd_node() is not None:
            return None
        was_in_loss = self._is_in_loss
        self._stop_loss()
        if not torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
            return self._then(lambda _: self._start_loss() if was_in_loss else None)
        if self._step_depth and not _running_steps():  # the last step has raised
            self._step_depth = 0
            self._has_closure = False
        self.checker.report_bad_read()
        if self._recorder.has_moved:  # as by a trainer that is given a model on the CPU
            self.checker.settle()
            self._recorder.refresh()
            self.checker.refresh()
        self._has_seen_parts |= bool(name)
        if not (self._has_seen_model or self._has_seen_parts):
            self._part_hooks.close()
        self._has_seen_model = True
        entry = self._recorder.before_module(name, args, kwargs, self._input_device)
        self._tell_sampler(self._sampler.before_model)
        return self._then(self._after_module, entry)

    def _after_module(self, entry: TapeEntry, output: Any) -> None:
        if output is not None:
            self._recorder.after_module(entry, output)
            self._tell_sampler(self._sampler.after_model, entry.target, output)
            self._start_loss()

    def _run_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Run and record a torch function. The relay is off the stack while this runs, and must stay so."""
        if not self._is_in_loss or self._depth:
            return function(*args, **kwargs)
        after = self._guard(self._before_function, function, args, kwargs)
        result = None
        try:
            result = function(*args, **kwargs)
        finally:
            if after is not None:
                after(result)
        return result

    def _before_function(self, function: Any, args: Any, kwargs: Any) -> AfterCall | None:
        if function is torch.autograd.backward:
            roots = args[0] if args else kwargs["tensors"]
            keeps_graph = bool(kwargs.get("retain_graph") or kwargs.get("create_graph"))
            after = self._before_backward(roots, kwargs.get("grad_tensors"), keeps_graph=keeps_graph)
            self._is_in_loss = keeps_graph or self._recorder.awaits_backward
            return after
        self._recorder.note_read(function, args)
        entry = self._recorder.before_function(function, args, kwargs)
        return None if entry is None else self._then(self._recorder.after_function, entry, args)

    def _before_autograd_backward(self, args: Any, kwargs: Any) -> AfterCall | None:
        as_method = {"tensors": "self", "grad_tensors": "gradient"}
        return self._before_tensor_backward(args, {as_method.get(key, key): value for key, value in kwargs.items()})

    def _before_tensor_backward(self, args: Any, kwargs: Any) -> AfterCall | None:
        if self._depth or torch._C._current_autograd_node() is not None:
            return None
        given = dict(zip(("self", "gradient", "retain_graph", "create_graph"), args, strict=False)) | kwargs
        self._stop_loss()
        keeps_graph = bool(given.get("retain_graph") or given.get("create_graph"))
        after = self._before_backward(given["self"], given.get("gradient"), keeps_graph=keeps_graph)
        resumes = keeps_graph or self._recorder.awaits_backward

        def after_backward(result: Any) -> None:
            if after is not None:
                after(result)
            if resumes and self._recorder.entries:
                self._guard(self._start_loss)

        return after_backward

    def _before_backward(self, roots: Any, gradients: Any, *, keeps_graph: bool) -> AfterCall | None:
        roots = [roots] if isinstance(roots, Tensor) else list(roots)
        gradients = [gradients] if isinstance(gradients, Tensor) else list(gradients or [None] * len(roots))
        if not all(isinstance(root, Tensor) and root.requires_grad for root in roots):
            return None
        hooks = self._backward_hooks
        if not self._recorder.before_backward(roots, gradients, hooks):
            return self._then(lambda _: None)
        self._count_pass()
        self._tell_sampler(self._sampler.before_backward, hooks)
        return self._then(self._after_backward, keeps_graph)

    def _count_pass(self) -> None:
        """Say so if the weights keep changing between backward passes, although the optimizer takes no step."""
        self._passes += 1
        if self._passes == 1 or self._step_depth:
            return
        trained = (each for each in reversed(self.checker.weights.values()) if each.requires_grad)
        version = next((each._version for each in trained), 0)
        self._unseen_updates += version != self._weight_version
        self._weight_version = version
        if self._unseen_updates == _MOST_UNSEEN_UPDATES:
            self._log.note(
                "The weights keep changing without a step of the watch's optimizer, so it cannot measure the updates, "
                "and may not locate a NaN. Give it the optimizer that the loop calls."
            )

    def _after_backward(self, keeps_graph: bool, _: object) -> None:
        self._backward_hooks.close()
        self._tell_sampler(self._sampler.after_backward, self._scale())
        if self._has_closure:  # the optimizer is already running, and will use these gradients at once
            self._tell_sampler(self._sampler.before_step, None)
            self.checker.before_step(None)
        elif self._recorder.is_full and not keeps_graph:
            self.checker.check_now(self._scale())

    def _scale(self) -> Tensor | None:
        return None if self._scaler is None else self._scaler._scale

    def _before_scale(self, args: Any, kwargs: Any) -> AfterCall | None:
        scaler = args[0]
        loss = args[1] if len(args) > 1 else kwargs.get("outputs")
        if self._depth or not scaler.is_enabled():
            return None
        self._scaler = scaler
        return self._then(self._after_scale, loss)

    def _after_scale(self, loss: Any, scaled: Any) -> None:
        if isinstance(loss, Tensor) and isinstance(scaled, Tensor):
            self._recorder.note_scaled(loss, scaled)

    def _before_scaler_step(self, args: Any, kwargs: Any) -> AfterCall | None:
        scaler = args[0]
        optimizer = args[1] if len(args) > 1 else kwargs.get("optimizer")
        is_ours = self._setup.optimizer in (optimizer, getattr(optimizer, "optimizer", None))
        if not (is_ours and scaler.is_enabled()):
            return None
        self._stop_loss()
        self.checker.settle()
        self.checker.report_bad_read()
        self._scaler = scaler
        self._is_in_scaler = True
        self._has_stepped = False
        return partial(self._guard, self._after_scaler_step, scaler, optimizer)

    def _after_scaler_step(self, scaler: GradScaler, optimizer: Any, _: object) -> None:
        self._is_in_scaler = False
        skip_flags = list(scaler._found_inf_per_device(optimizer).values())
        if skip_flags:  # otherwise the scaler has raised
            self._end_step(skip_flags, was_skipped=not self._has_stepped)

    def _before_any_step(self, optimizer: Optimizer) -> None:
        """Check the step early if another optimizer is about to change weights that a replay needs."""
        if not self._recorder.losses or self._recorder.awaits_backward:
            return
        if any(id(weight) in self._other_weights for group in optimizer.param_groups for weight in group["params"]):
            self._stop_loss()
            self.checker.check_now(self._scale())

    def _before_step(self, args: Any, kwargs: Any) -> None:
        self._step_depth = min(self._step_depth + 1, _running_steps()) if self._step_depth else 1
        if self._step_depth > 1:
            return
        self._stop_loss()
        self.checker.report_bad_read()
        self._has_closure = callable(args[1] if len(args) > 1 else kwargs.get("closure"))
        if self._has_closure:
            return
        self._tell_sampler(self._sampler.before_step, self._scale())
        if not self._is_in_scaler:
            self.checker.before_step(self._scale())

    def _after_step(self) -> None:
        self._step_depth -= 1
        if self._step_depth > 0:
            return
        self._step_depth = 0
        self._has_closure = False
        self._has_stepped = True
        if not self._is_in_scaler:
            self._stop_loss()
            self.checker.report_bad_read()
            self._end_step(None, was_skipped=False)

    def _end_step(self, skip_flags: list[Tensor] | None, *, was_skipped: bool) -> None:
        count = self.checker.count
        self._passes = 0
        self._unseen_updates = 0
        self.checker.after_step(skip_flags, self._scale(), was_skipped=was_skipped)
        self._measure(self._sampler.after_step, count)
        self._scaler = None
        if not self._has_seen_model:
            self._look_for_model()

    def _look_for_model(self) -> None:
        """After a step in which the model was not called, look for a compiled version once, and then say so."""
        if self._has_looked_for_model:
            self._has_seen_model = True
            self._log.note(
                "watch does not see the model being called, so it can report a NaN but not where it began. Call the "
                "model as model(inputs), and compile the model and not a function that calls it."
            )
            return
        self._has_looked_for_model = True
        for module in compiled_versions(self._setup.model):
            self._wrap_module("", module, self._hooks)


def _abandon_all() -> None:
    """Turn the watches off in a forked process, such as a DataLoader's worker, which must not touch the GPU."""
    for follower in _running:
        follower.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_all)


def _running_steps() -> int:
    """Count the optimizer steps on this thread's stack. One that raises tells no hook that it has ended."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return sum(code.co_filename == _STEP_FILE and "wrapper" in code.co_name for code in codes)
