"""The audit learns what a mode does from its row in the table."""

from dataclasses import replace

import matplotlib.pyplot as plt
import pytest
import torch
from audited import Formula, audit, first, loud_stack, mlp

import precisionlab as pl
from precisionlab.bench.estimates import Estimate
from precisionlab.modes import MODES
from precisionlab.numerics.formats import FORMATS
from precisionlab_tools.audit.cost.meter import CostMeter, PlanCost

FP16_ACCUMULATORS = ["fp16-acc", "amp-fp16-acc"]


def test_both_fp16_accumulators_stall():
    ones = torch.ones(1, 70_000)
    report = audit("cpu", Formula(torch.mm), (ones, 0.01 * ones.T), ["amp-fp16", *FP16_ACCUMULATORS], plan=False)
    assert report.verdicts == {"amp-fp16": "safe", "fp16-acc": "broken", "amp-fp16-acc": "broken"}
    assert [(each.mode, each.kind) for each in report.findings] == [(mode, "stall") for mode in FP16_ACCUMULATORS]


def test_only_the_full_cast_rounds_what_is_not_a_matmul(device):
    report = audit(device, Formula(torch.square), [300.0], FP16_ACCUMULATORS)
    assert report.verdicts == {"fp16-acc": "broken", "amp-fp16-acc": "safe"}


def test_only_the_autocast_twin_has_a_loss_scale_and_float32_weights(device):
    options = {"loss": lambda out: 1e-7 * out.square().mean(), "optimizer": lambda weights: torch.optim.Adam(weights)}
    report = audit(device, mlp(), torch.randn(16, 32), FP16_ACCUMULATORS, **options)
    assert report.verdicts == {"fp16-acc": "broken", "amp-fp16-acc": "safe"}
    assert first(report)[2] == "underflow"
    assert all(result.loss_scales[0] > 1 for result in report.modes.values())
    assert report.modes["amp-fp16-acc"].gradient_error < 0.01


def test_the_autocast_twin_gets_a_plan(device):
    assert audit(device, *loud_stack(), "amp-fp16-acc").plans["amp-fp16-acc"].keep == ("1.1",)


@pytest.mark.parametrize(("like", "advised"), [("amp-fp16", True), ("amp-bf16", False)])
def test_a_grad_scaler_is_advised_for_any_row_with_loss_scaling(monkeypatch, like, advised):
    monkeypatch.setitem(MODES, "new", replace(MODES[like], name="new"))
    monkeypatch.setattr(CostMeter, "measure", lambda meter, plan: PlanCost(Estimate(2, 1.9, 2.1), 1))
    report = pl.audit(mlp(), torch.randn(4, 32), "new", loss=torch.sum)
    assert report.recommended == pl.Plan("new")
    assert ("and a GradScaler" in str(report)) == advised


@pytest.mark.parametrize(
    ("mode", "reason"), [("bf16", "No safe mode was measured"), ("w-int8", "no other mode was timed")]
)
def test_the_reason_for_staying_in_float32_says_whether_anything_was_timed(monkeypatch, mode, reason):
    monkeypatch.setattr(CostMeter, "measure", lambda meter, plan: PlanCost(Estimate(0.5, 0.4, 0.6), 1))
    assert reason in " ".join(str(pl.audit(mlp(), torch.randn(4, 32), mode)).split())


@pytest.mark.parametrize("training", [False, True])
def test_a_new_row_is_audited_labelled_printed_and_plotted(monkeypatch, device, training):
    row = replace(MODES["fp8"], name="fp6", operand_format=FORMATS["e3m2"], capability=None)
    monkeypatch.setitem(MODES, "fp6", row)
    options = {"loss": lambda out: out.square().mean(), "optimizer": torch.optim.Adam} if training else {}
    report = audit(device, mlp(), torch.randn(64, 32), ["fp8", "fp6"], speed=True, **options)
    fp8, fp6 = report.modes.values()
    assert 1.5 * fp8.error < fp6.error < 3 * fp8.error  # it has one bit fewer
    assert fp6.verdict == "degraded" and fp6.emulated and fp6.speedup is None
    assert (fp6.gradient_error is not None) == training
    assert "fp6 (emulated)" in str(report) and "fp6 (emulated)" in report.to_frame().index
    figure = report.plot()
    assert "fp6 (emulated)" in [line.get_label() for line in figure.axes[0].get_lines()]
    plt.close(figure)
