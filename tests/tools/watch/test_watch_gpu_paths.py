"""What a watch does differently on a GPU, brought about on any device: late checks, and fewer kernel launches."""

import math
import weakref

import pytest
import torch
from torch import nn
from watch_loops import Net, Root, everything, make_zero_row, only_finding, quiet, seeded, train

import precisionlab as pl
from precisionlab_tools.watch import readback
from precisionlab_tools.watch.step_file import replay_step

pytestmark = quiet


@pytest.fixture(autouse=True)
def late_checks(monkeypatch):
    """Let each check arrive as late as it can, with no look at the weights that would wait for it."""
    monkeypatch.setattr(readback.PeakReadback, "is_ready", lambda _: False)
    monkeypatch.setattr("precisionlab_tools.watch.checks.StepChecker._check_weights", lambda *_: None)


def test_a_check_that_is_read_during_an_evaluation_replays_the_training(device):
    model = seeded(nn.Sequential, Net(), nn.Dropout(1.0), Root()).to(device)  # its root is of 0 only in training
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with pl.watch(model, optimizer, wait=False) as watch:
        train(model.eval(), optimizer, steps=2)
        train(model.train(), optimizer, steps=1)
        model.eval()
        with torch.inference_mode():
            finding = only_finding(watch)
    assert (finding.step, finding.module, finding.op) == (2, "2", "sqrt backward")
    assert not any(module.training for module in model.modules())


def test_the_copy_of_the_weights_is_freed_at_each_exit_and_made_again(device):
    model = seeded().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    watch = pl.watch(model, optimizer, wait=False)
    for bad_step in (None, 1):
        with watch:
            train(model, optimizer, steps=2, bad_step=bad_step)
            copy = weakref.ref(watch._follower.checker._copies._copies["last.weight"])
        assert copy() is None
    assert (only_finding(watch).step, only_finding(watch).op) == (3, "exp")


def test_a_step_that_is_saved_after_the_next_pass_has_spoiled_the_model_still_replays(device, tmp_path):
    model = seeded(Net, Root()).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with pl.watch(model, optimizer, wait=False, save=tmp_path / "late.step"):
        train(model, optimizer, steps=4, bad_step=2, spoil=make_zero_row)
    assert model.norm.running_mean.isnan().all()
    replayed = replay_step(tmp_path / "late.step", Net(Root()).eval())
    assert (replayed.step, replayed.module, replayed.op) == (2, "culprit", "sqrt backward")
    assert replay_step(tmp_path / "late.step", Net(nn.Identity())) is None


def test_statistics_that_the_failure_spoiled_are_not_blamed_after_eval(device):
    model = seeded().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with pl.watch(model, optimizer, wait=False) as watch:
        train(model, optimizer, steps=3, bad_step=2)
        model.eval()
    assert (only_finding(watch).module, only_finding(watch).op) == ("culprit", "exp")


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_late_check_names_the_gradient_that_the_loop_spoiled(device, dtype, value):
    model = seeded(nn.Sequential, nn.Linear(8, 8), nn.Linear(8, 2)).to(device, dtype)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    with pl.watch(model, optimizer, wait=False) as watch:
        for step in range(6):
            optimizer.zero_grad()
            model(torch.ones(4, 8, device=device, dtype=dtype)).mean().backward()
            if step == 4:
                model[0].bias.grad[3] = value
            optimizer.step()
    assert only_finding(watch).step == 4 and "for 0.bias," in only_finding(watch).detail


def test_the_flag_leaves_every_bit_of_the_gradients(device):
    bits = torch.randint(-(2**31), 2**31, (100_000,), generator=torch.Generator().manual_seed(0)).int().to(device)
    values = bits.clone().view(torch.float32)
    finite = values[values.isfinite()]
    before = finite.clone()
    assert readback.not_finite_flag([finite, finite[:7].clone()]) == 0
    assert finite.view(torch.int32).equal(before.view(torch.int32))  # subnormal numbers are among them
    assert readback.not_finite_flag([finite, values]) == 1


def test_late_checks_keep_the_bits_of_weights_of_two_types(device):
    def run(watch):
        model = seeded(Net, Root()).to(device, torch.bfloat16)
        model.norm.float()
        model.culprit.register_forward_hook(lambda _module, _inputs, output: output.bfloat16())
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        with watch(model, optimizer) as watching:
            train(model, optimizer, steps=5, bad_step=4, spoil=make_zero_row)
        return everything(model, optimizer), watching

    state, watch = run(lambda model, optimizer: pl.watch(model, optimizer, wait=False))
    assert state == run(lambda *_: torch.enable_grad())[0]
    assert (watch.findings[-1].step, watch.findings[-1].op) == (4, "sqrt backward")


def test_samples_that_are_taken_together_are_those_of_each_tensor(device):
    torch.manual_seed(0)
    tensors = [torch.randn(shape, device=device) for shape in [(), (3,), (40, 30), (700,), (), (20_000,), (256,)]]
    tensors += [tensors[2].T, tensors[3][::2], tensors[3].bfloat16(), torch.tensor(2.0)]
    for tensor, sample in zip(tensors, readback.SampleReadback(tensors).values(), strict=True):
        assert sample.tolist() == readback.sample_of(tensor).tolist()


@torch.library.custom_op("watch_test::padded_attention", mutates_args=())
def padded_attention(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Like a GPU's attention kernel, return a second tensor, for the backward pass, that holds infinities."""
    return x.clone(), torch.full_like(x, math.inf)


padded_attention.register_autograd(
    lambda context, gradient, _: torch.minimum(gradient, context.saved_tensors[0]),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
)


def test_an_attention_kernels_padding_is_not_blamed(device):
    class Attention(nn.Linear):
        def forward(self, x):
            return padded_attention(super().forward(x))[0]

    model = seeded(Attention, 8, 2, bias=False).to(device)
    with pl.watch(model, torch.optim.SGD(model.parameters())) as watch:
        model(torch.zeros(4, 8, device=device)).sqrt().sum().backward()
    assert only_finding(watch).op == "sqrt backward"


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_failure_behind_fused_attention_is_found_in_a_model_that_moves_to_the_gpu(dtype):
    model = seeded(nn.TransformerEncoderLayer, 64, 2, 64, batch_first=True, norm_first=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with pl.watch(model, optimizer) as watch:
        model.cuda()
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype != torch.float32):
            output = model(torch.randn(2, 11, 64, device="cuda"))
        (output - output.detach()).sqrt().sum().backward()
        optimizer.step()
    assert only_finding(watch).op == "sqrt backward" and not watch.notes
