"""A watch changes nothing, raises nothing, leaves nothing behind, and is silent on a healthy run."""

import copy
import io
import random
import warnings
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import BaseTorchFunctionMode
from watch_loops import Net, everything, quiet, seeded, train, watched

import precisionlab as pl
from precisionlab.errors import InputError
from precisionlab_support.garbage import collector_paused
from precisionlab_tools.watch import checks, layers, recorder

pytestmark = pytest.mark.filterwarnings("error::precisionlab_tools.watch.findings.TrainingWarning")


def noisy_layer():
    """A layer that draws from every generator, and uses tensors that no module holds."""
    generator = torch.Generator().manual_seed(1)
    calls = torch.zeros(())
    gain = torch.ones((), requires_grad=True)

    class Noisy(nn.Module):
        def forward(self, x):
            calls.add_(1)
            noise = torch.rand((), generator=generator) + random.random() + np.random.rand()  # noqa: NPY002
            pull = 0 if gain.grad is None else gain.grad.nan_to_num(0, 0, 0).sign()
            return x * gain + x.sin() * (noise + calls / 100 + pull).item()

    return Noisy()


@quiet
@pytest.mark.parametrize(
    ("dtype", "fused", "reentrant", "loop"),
    [
        (torch.float32, False, None, {"bad_step": 5}),
        (torch.bfloat16, False, True, {"micro": 3}),
        (torch.float32, True, False, {"autocast": torch.float16}),
        (torch.float32, False, "noisy", {"autocast": torch.float16, "micro": 2}),
    ],
)
def test_the_bits_and_the_random_state_are_the_same(device, dtype, fused, reentrant, loop):
    def run(is_watched):
        model = seeded(Net, *[noisy_layer()] if reentrant == "noisy" else [None, reentrant]).to(device, dtype)
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        scaler = torch.amp.GradScaler(device.type, init_scale=2.0**19) if "autocast" in loop else None
        with pl.watch(model, optimizer, every=2) if is_watched else nullcontext() as watch:
            train(model, optimizer, steps=8, scaler=scaler, **loop)
        assert watch is None or (watch.notes == [] and bool(watch.skipped) == bool(scaler))
        return everything(model, optimizer)

    assert run(True) == run(False)


def test_a_teacher_in_the_loss_keeps_its_fused_kernel(monkeypatch):
    teacher = nn.TransformerEncoderLayer(2, 2, 8, batch_first=True).eval()
    kernel = torch._transformer_encoder_layer_fwd
    calls = []
    monkeypatch.setattr(torch, "_transformer_encoder_layer_fwd", lambda *args: calls.append(1) or kernel(*args))

    def loss(out, y):
        with torch.no_grad():
            target = teacher(y[None])[0]
        return F.mse_loss(out, target)

    watched(seeded(), steps=3, loss=loss)
    assert len(calls) == 3


def hooks_of(model, optimizer):
    functions = (torch.Tensor.backward, torch.amp.GradScaler.step, torch.amp.GradScaler.scale)
    return (
        [sorted(vars(module)) for module in model.modules()],
        [len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules()],
        [bool(weight._backward_hooks) for weight in model.parameters()],
        len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks),
        (*functions, torch.overrides.has_torch_function),
        torch._C._len_torch_function_stack() + torch._C._len_torch_dispatch_stack(),
    )


@quiet
def test_no_hook_is_left_after_an_exception_or_by_watches_that_overlap():
    model = seeded().bfloat16()
    optimizer = torch.optim.Adam(model.parameters())
    before = hooks_of(model, optimizer)
    first = pl.watch(model, optimizer, every=1).__enter__()
    with pytest.raises(KeyError), pl.watch(model, optimizer, every=1) as second:
        train(model, optimizer, steps=2, micro=2, bad_step=1)
        first.__exit__()
        model(torch.randn(4, 8).bfloat16())
        raise KeyError
    assert hooks_of(model, optimizer) == before
    assert first.findings == second.findings != []


def test_the_loops_own_modes_copies_and_checkpoints_work():
    model = seeded(lambda: nn.ModuleDict({"rnn": nn.GRU(8, 2)}))
    optimizer = torch.optim.Adam(model.parameters())
    with pl.watch(model, optimizer, every=1) as watch:
        with torch.device("cpu"), BaseTorchFunctionMode() as own:
            output, _ = model["rnn"](torch.randn(3, 8))
            assert torch.overrides._get_current_function_mode() is own
        stack = torch.overrides._get_current_function_mode_stack()
        assert [type(mode).__name__ for mode in stack] == ["FunctionRelay"] and type(output) is torch.Tensor
        twin = copy.deepcopy(model)
        torch.save(model, io.BytesIO())
        output.sum().backward()
        optimizer.step()
        nn.init.zeros_(twin["rnn"].weight_ih_l0)
        assert not twin["rnn"](torch.ones(3, 8))[0].equal(model["rnn"](torch.ones(3, 8))[0])
    assert watch.steps == 1 and watch.notes == []


def test_a_warning_that_the_filters_make_an_error_is_printed(capsys):
    assert len(watched(seeded(), bad_step=1).findings) == 1
    assert "overflow at exp in culprit" in capsys.readouterr().err


@quiet
@pytest.mark.parametrize(
    ("owner", "name", "findings"),
    [(layers.LayerProbe, "note_output", 1), (recorder.TapeWriter, "after_function", 0), (checks, "PeakReadback", 0)],
)
def test_a_failure_of_its_own_is_a_note(monkeypatch, owner, name, findings):
    def run(is_watched):
        model = seeded()
        optimizer = torch.optim.Adam(model.parameters())
        before = hooks_of(model, optimizer)
        with pl.watch(model, optimizer) if is_watched else nullcontext() as watch:
            train(model, optimizer, bad_step=5)
        assert hooks_of(model, optimizer) == before
        return everything(model, optimizer), watch

    monkeypatch.setattr(owner, name, lambda *_, **__: 1 / 0)
    state, watch = run(True)
    assert state == run(False)[0] and len(watch.findings) == findings
    assert len(watch.notes) == 1 and "ZeroDivisionError" in watch.notes[0]


def test_evaluation_without_no_grad_holds_bounded_memory(monkeypatch):
    monkeypatch.setattr(recorder, "_OVERFULL", 500_000)
    model = seeded()
    with pl.watch(model, torch.optim.SGD(model.parameters())) as watch:
        first = weakref.ref(model(torch.randn(4, 8)))
        for _ in range(40):
            model(torch.randn(4, 8)).sum()
        assert first() is None and len(watch._follower._recorder.entries) < 20


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_the_outputs_of_earlier_steps_are_freed_without_the_garbage_collector(wait, autocast):
    model = seeded()
    outputs = []
    model.last.register_forward_hook(lambda _module, _inputs, output: outputs.append(weakref.ref(output)))
    optimizer = torch.optim.Adam(model.parameters())
    with collector_paused(), pl.watch(model, optimizer, every=2, wait=wait):
        train(model, optimizer, steps=5, micro=2, autocast=autocast)
        assert [output() for output in outputs] == [None] * 10


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_warm_up_decay_to_zero_and_frozen_layers_are_silent(autocast):
    model = seeded()
    model.first.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters())
    with pl.watch(model, optimizer, every=3) as watch:
        for rate in (0.0, 1e-12, 1e-8, 1e-3, 1e-3, 1e-3, *[1e-12] * 9):
            optimizer.param_groups[0]["lr"] = rate
            train(model, optimizer, steps=1, autocast=autocast)
    assert watch.findings == watch.notes == [] and watch.to_frame()["update_lost"].max() == 1


def test_a_warm_up_of_bf16_weights_is_silent():
    model = seeded(nn.Linear, 8, 2).bfloat16()
    optimizer = torch.optim.SGD(model.parameters())
    with pl.watch(model, optimizer, every=2) as watch:
        for rate in np.geomspace(1e-7, 0.2, 15):
            optimizer.param_groups[0]["lr"] = rate
            train(model, optimizer, steps=1)
    assert watch.findings == []


def test_sparse_embeddings_and_a_converged_model_are_silent():
    model = seeded(lambda: nn.Sequential(nn.Embedding(50, 2, sparse=True), nn.Linear(2, 1)))
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    with pl.watch(model, optimizer, every=20) as watch:
        for _ in range(160):
            optimizer.zero_grad()
            (model(torch.tensor([3, 3])) - 1).square().mean().backward()
            optimizer.step()
    assert watch.findings == watch.notes == [] and watch.to_frame()["loss"].iloc[-1] < 1e-12


def test_a_set_up_that_cannot_be_followed_is_named_at_the_start():
    model = nn.DataParallel(seeded())
    watch = pl.watch(model, torch.optim.SGD(model.parameters()))
    with warnings.catch_warnings(record=True, action="always") as caught, watch:
        assert "DataParallel" in str(caught[0].message)


@quiet
def test_a_model_that_is_never_called_is_noted():
    model = seeded(nn.Linear, 8, 2)
    optimizer = torch.optim.SGD(model.parameters())
    with pl.watch(model, optimizer) as watch:
        for size in (1, 1, float("nan")):
            model.forward(size * torch.randn(4, 8)).sum().backward()
            optimizer.step()
    assert "does not see the model" in watch.notes[0] and "unknown" in watch.findings[0].detail


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 0}, "every"),
        ({"every": 2.5}, "every"),
        ({"also": [3]}, r"also\[0\]"),
        ({"also": "ema"}, "also"),
        ({"scaler": 1024}, "GradScaler"),
        ({"optimizer": []}, "one watch for each"),
        ({"model": print}, "Module"),
        ({"wait": "yes"}, "wait"),
        ({"save": "no/such/folder/step"}, "no folder"),
        ({"save": __file__}, "not overwritten"),
    ],
)
def test_a_wrong_argument_is_refused(options, message):
    model = nn.Linear(1, 1)
    with pytest.raises(InputError, match=message):
        pl.watch(**{"model": model, "optimizer": torch.optim.SGD(model.parameters())} | options)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_step_between_measurements_never_drains_the_gpu(dtype):
    model = seeded().cuda()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(init_scale=64.0, enabled=dtype == torch.float16)
    x = torch.randn(12, 8, device="cuda")
    with pl.watch(model, optimizer) as watch:
        try:
            for step in range(6):
                torch.cuda.set_sync_debug_mode("error" if step > 1 else "default")
                with torch.autocast("cuda", dtype):
                    loss = model(x).float().square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert watch.notes == [] and watch.steps == 6
