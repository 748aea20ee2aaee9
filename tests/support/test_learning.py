"""Notebook 09's language model: its text, its stacked runs, the recipes in the notebook, and the verdicts."""

import json
import math
from collections import OrderedDict
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import precisionlab as pl
from precisionlab import record
from precisionlab.bench.estimates import Estimate
from precisionlab.errors import InputError
from precisionlab.modes import Mode
from precisionlab_support import (
    learning_claims,
    learning_findings,
    learning_runs,
    learning_study,
    learning_text,
    learning_watch,
)
from precisionlab_support.learning_model import CONTEXT, ByteTransformer
from precisionlab_support.learning_runs import LanguageTask, StackedAdam, TrainedRuns, TrainingRecipe
from precisionlab_support.learning_study import LanguageStudy
from precisionlab_support.watch_overhead import WatchCost

CPU = torch.device("cpu")
NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "09_training_numerics.ipynb"


def from_notebook(*openings, **given):
    """Run the notebook's cells that open with these words, and return what they define."""
    names = {"torch": torch, "pl": pl, "TrainingRecipe": TrainingRecipe, **given}
    for cell in json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]:
        if (source := "".join(cell["source"])).startswith(openings):
            exec(source, names)
    return SimpleNamespace(**names)


notebook = from_notebook("def nearest(", "def quantized(", "class QuantizedMatmul(")
RECIPES = {
    "fp32": TrainingRecipe(weight_decay=1.0),
    "bf16 weights": TrainingRecipe("amp-bf16", update=notebook.nearest),
    "Kahan": TrainingRecipe("amp-bf16", update=notebook.kahan),
    "fp16": TrainingRecipe("amp-fp16"),
    "fp16 accumulator": TrainingRecipe("amp-fp16-acc"),
    **{name: notebook.quantized_recipe(name) for name in ("fp8-tensor", "mxfp8", "nvfp4", "mxfp4")},
    "stochastic updates": TrainingRecipe("amp-bf16", update=notebook.stochastic),
    "stochastic gradients": notebook.quantized_recipe("nvfp4", "stochastic"),
}


def small_task(device=CPU, steps=5):
    return LanguageTask(ByteTransformer(32, layers=1), learning_text.python_source(device), 2, batch=2, steps=steps)


@pytest.fixture
def staged(monkeypatch):
    """Everything that is recorded, with `said` for the sentences."""
    found = {"claim": [], "headline": [], "skip": [], "table": [], "figure": [], "said": []}
    monkeypatch.setattr(record, "_stage", lambda what, /, **fields: found[what].append(fields))
    monkeypatch.setattr(record, "say", found["said"].append)
    monkeypatch.setattr(record, "figure", lambda name, fig, **_: found["figure"].append(fig.get_suptitle()))
    yield found
    plt.close("all")


def test_no_page_of_the_test_text_is_trained_on():
    corpus = learning_text.python_source(CPU)
    pages = [{bytes(page.numpy()) for page in text.view(-1, 1024)} for text in (corpus.training, corpus.held_out)]
    assert pages[1] and not pages[0] & pages[1]
    assert {bytes(page.numpy()) for page in corpus.excerpt(5000).view(4, 1024)} <= pages[0]
    assert "Python 3." in corpus.description and "/" not in corpus.description


def test_a_python_without_its_source_is_named_as_the_cause(monkeypatch, tmp_path):
    monkeypatch.setattr(learning_text.sysconfig, "get_path", lambda _: str(tmp_path))
    with pytest.raises(InputError, match=r"without its library's \.py files"):
        learning_text.python_source(CPU)


def test_the_table_of_byte_pairs_on_a_text_of_known_entropy():
    text = torch.tensor(list(b"abac" * 5000), dtype=torch.uint8)  # only the byte after an a is in doubt
    loss = learning_text.ByteCorpus(text, text, "").bigram_loss(text[None, :33].long())
    assert loss == pytest.approx(math.log(2) / 2, abs=1e-3)


def test_each_stacked_run_is_an_ordinary_causal_transformer():
    model = ByteTransformer(64)
    weights = 3 * model.initial_weights(2)
    passages = torch.randint(256, (2, 3, CONTEXT + 1), generator=torch.Generator().manual_seed(0))
    distances = torch.arange(CONTEXT)[:, None] - torch.arange(CONTEXT)
    mask = torch.stack([torch.where(distances < 0, -math.inf, -slope * distances) for slope in (1 / 2, 1 / 8)])
    for run, loss in enumerate(model.losses(weights, passages, torch.bmm, torch.bmm)):
        embeddings, output, *blocks = (matrix[run] for matrix in model.matrices(weights))
        x = embeddings[passages[run, :, :-1]]
        for to_heads, from_heads, up, down in (blocks[:4], blocks[4:]):
            heads = [
                part.view(3, CONTEXT, 2, 32).transpose(1, 2) for part in (F.layer_norm(x, [64]) @ to_heads).chunk(3, -1)
            ]
            x = x + F.scaled_dot_product_attention(*heads, mask).transpose(1, 2).flatten(2) @ from_heads
            x = x + F.gelu(F.layer_norm(x, [64]) @ up) @ down
        torch.testing.assert_close(loss, F.cross_entropy((F.layer_norm(x, [64]) @ output).mT, passages[run, :, 1:]))


def test_each_run_follows_pytorchs_adam_and_grad_scaler():
    gradients = torch.randn(6, 2, 5, generator=torch.Generator().manual_seed(0))
    gradients[0, 0, 1], gradients[3, 0, 2], gradients[2, 1, 0] = math.inf, math.nan, -math.inf
    rates = torch.tensor([[0.1], [0.01]])
    weights = torch.zeros(2, 5)
    adam = StackedAdam(weights, loss_scaling=True)
    for gradient in gradients:
        weights += adam.step(gradient * adam.loss_scales, rates)
    for run in range(2):
        weight = torch.zeros(5, requires_grad=True)
        optimizer, scaler = torch.optim.Adam([weight], rates[run].item(), (0.9, 0.95)), torch.amp.GradScaler("cpu")
        for gradient in gradients[:, run]:
            optimizer.zero_grad()
            scaler.scale(weight @ gradient).backward()
            scaler.step(optimizer)
            scaler.update()
        torch.testing.assert_close(weights[run], weight.detach())
        assert adam.loss_scales[run] == scaler.get_scale()


@pytest.mark.parametrize("name", ["fp8-tensor", "nvfp4", "mxfp4"])
def test_a_quantized_matmul_scales_each_run_alone_and_along_its_sums(name):
    generator = torch.Generator().manual_seed(0)
    sizes = torch.tensor([1e-4, 30]).view(2, 1, 1)
    x, w, gradient = (sizes * torch.randn(2, *shape, generator=generator) for shape in [(64, 32), (32, 96), (64, 96)])
    options = {"scale_rule": "round_up"} if name == "mxfp4" else {}

    def alone(a, b):
        return pl.quantize(a.detach(), name, **options) @ pl.quantize(b.detach().T, name, **options).T

    result = notebook.quantized_recipe(name).matmul(x.requires_grad_(), w.requires_grad_())
    result.backward(gradient)
    for run in range(2):
        expected = [alone(x[run], w[run]), alone(gradient[run], w[run].T), alone(x[run].T, gradient[run])]
        for found, wanted in zip((result, x.grad, w.grad), expected, strict=True):
            assert (found[run] - wanted).norm() < 1e-5 * wanted.norm()


@pytest.mark.parametrize("name", ["fp32", "fp16", "fp8-tensor", "nvfp4"])
def test_a_run_that_diverges_leaves_the_others_alone(device, name):
    task = small_task(device)
    beside_healthy, beside_broken = (task.train(RECIPES[name], [1e-2, other]) for other in (1e-3, math.inf))
    assert beside_broken.results["test loss"].isna().tolist() == [False, False, True, True]
    losses = [runs.results["test loss"][1e-2] for runs in (beside_healthy, beside_broken)]
    np.testing.assert_allclose(*losses, rtol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fp32", "Kahan", "fp16"])
def test_replaying_a_steps_operations_without_its_python_trains_alike(monkeypatch, name):
    """A traced step stands in for a CUDA graph: both keep the tensors, and forget all else."""

    def capture(step, *, warm_up, device):
        for _ in range(warm_up - 1):
            step()
        return make_fx(step)()  # unlike a capture, tracing also runs the step

    task = small_task()
    eager = task.train(RECIPES[name], [1e-2])
    repeat = learning_runs.repeat_step
    monkeypatch.setattr(learning_runs, "capture", capture)
    monkeypatch.setattr(learning_runs, "repeat_step", lambda step, count, _: repeat(step, count, torch.device("cuda")))
    replayed = task.train(RECIPES[name], [1e-2])
    assert torch.equal(replayed.weights, eager.weights) and replayed.results.equals(eager.results)


@pytest.mark.gpu
@pytest.mark.parametrize("name", RECIPES)
def test_a_cuda_graph_trains_as_eager_steps_do(monkeypatch, name):
    task = small_task(torch.device("cuda"), steps=30)
    graphed = task.train(RECIPES[name], [1e-3]).results["test loss"]
    monkeypatch.setattr(learning_runs, "_EAGER_STEPS", task.steps)
    np.testing.assert_allclose(graphed, task.train(RECIPES[name], [1e-3]).results["test loss"], rtol=0.02)
    assert (graphed < 0.95 * task.test_losses(task.initial_weights, RECIPES[name]).to_numpy()).all()


class HostTraffic(TorchDispatchMode):
    """Lists the operations that take a tensor from the host, which a CUDA graph would not take again."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(isinstance(each, torch.Tensor) and each.is_cpu for each in args):
            self.found.append(func)
        return func(*args, **(kwargs or {}))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fp16", "stochastic updates", "stochastic gradients"])
def test_a_step_neither_waits_for_the_device_nor_copies_from_the_host(monkeypatch, name):
    """Meta tensors take the paths that are not the CPU's, and raise if a value is read."""
    traffic = HostTraffic()

    def warm_up_and_capture(step, count, device):
        step()
        with traffic:
            step()
        raise StopIteration

    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr(learning_runs, "repeat_step", warm_up_and_capture)
    with pytest.raises(StopIteration):
        small_task(torch.device("meta")).train(RECIPES[name], [1e-3])
    assert not traffic.found


@pytest.mark.parametrize("name", ["bf16 weights", "fp16"])
def test_real_autocast_trains_as_its_emulation_does(monkeypatch, name):
    task = small_task()
    emulated = task.train(RECIPES[name], [1e-3])
    monkeypatch.setattr(Mode, "emulated_on", lambda mode, device: False)
    real = task.train(RECIPES[name], [1e-3])
    assert emulated.emulated and not real.emulated
    np.testing.assert_allclose(real.results, emulated.results, rtol=2e-3)


def test_stochastic_rounding_draws_anew_at_each_replay(device):
    weights = torch.ones(1, 4096, device=device)
    gradient = torch.tensor([6.0, 0.1], device=device).repeat(1, 1, 16)
    total = torch.zeros_like(gradient)

    def step():
        notebook.stochastic(weights, torch.full_like(weights, 2.0**-9), {})
        total.add_(notebook.quantized(gradient, "mxfp4", -1, "stochastic"))

    torch.manual_seed(0)
    learning_runs.repeat_step(step, 200, device)
    assert (weights - (1 + 200 * 2.0**-9)).abs().max() < 0.3  # with the same draws each time, most would stay at 1
    assert (total[..., 1::2] / 200 - 0.1).abs().max() < 0.08


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ({"width": 48}, "multiple of 32"),
        ({"width": 0}, "lm_width"),
        ({"seeds": 2}, "lm_seeds"),
        ({"batch": 0}, "lm_batch"),
        ({"steps": 3}, "lm_steps"),
    ],
)
def test_sizes_that_cannot_work_are_refused(size, message):
    with pytest.raises(InputError, match=message):
        learning_study.language_task(CPU, **{"width": 32, "seeds": 3, "batch": 2, "steps": 10} | size)


def test_a_cpu_says_that_it_shrinks_the_full_task(staged):
    task = learning_study.language_task(CPU, width=128, seeds=5, batch=32, steps=400)
    assert task.model.width == 64 and [skip["shrunk_to"] for skip in staged["skip"]] == [64]


SEED_EFFECTS = np.array([-0.05, 0.0, 0.02, 0.03])  # far larger than the limit, so only paired differences can decide


def made_up(change=0.0, spread=0.01, *, training_loss=1.0):
    """Runs whose test losses are `change` per cent above 2, give or take `spread`."""
    losses = 2 + SEED_EFFECTS + 0.02 * (change + spread * np.array([1, -1, -1, 1]))
    index = pd.MultiIndex.from_product([[0.004], range(4)], names=["learning rate", "seed"])
    results = pd.DataFrame({"training loss": training_loss, "test loss": losses, "skipped steps": 0}, index)
    return TrainedRuns(results, torch.zeros(4, 1), emulated=False, seconds=0)


def made_up_study(bigram_loss=2.4, training_loss=1.0):
    task = SimpleNamespace(bigram_loss=bigram_loss, model=ByteTransformer(32), tokens=64, steps=10)
    return LanguageStudy(task, made_up(spread=0, training_loss=training_loss))


def test_the_best_rate_is_never_one_at_which_a_seed_diverged():
    index = pd.MultiIndex.from_product([[0.1, 0.2, 0.3], range(2)], names=["learning rate", "seed"])
    results = pd.DataFrame({"training loss": [3, 3, 2, 2, 1, math.nan]}, index)
    study = replace(made_up_study(), baseline=TrainedRuns(results, torch.arange(6), emulated=False, seconds=0))
    assert (study.best_rate, study.best_weights.tolist()) == (0.2, [2, 3])


@pytest.mark.parametrize(("losses", "at_an_end"), [([2, 1, 2], False), ([2, 1.5, 1], True), ([1, 2, math.nan], True)])
def test_a_baseline_that_may_not_be_tuned_is_pointed_out(staged, losses, at_an_end):
    index = pd.MultiIndex.from_product([[0.1, 0.2, 0.3], [0]], names=["learning rate", "seed"])
    results = pd.DataFrame({"training loss": losses, "test loss": losses}, index)
    replace(made_up_study(), baseline=TrainedRuns(results, torch.zeros(3), emulated=False, seconds=0)).show_baseline()
    assert ("an end of the sweep" in staged["said"][-1]) == at_an_end


@pytest.mark.parametrize(
    ("case", "verdict"),
    [
        ({"narrow": made_up(3)}, record.HOLDS),
        ({"narrow": made_up(3), "control": 0}, record.HOLDS),
        ({"narrow": made_up(math.nan)}, record.HOLDS),
        ({}, record.FAILS),
        ({"narrow": made_up(0.5, spread=2)}, record.INCONCLUSIVE),
        ({"control": 0.5}, record.INCONCLUSIVE),
        ({"error_ratio": 1.0}, record.INCONCLUSIVE),
        ({"narrow": made_up(3), "bigram_loss": 2.01}, record.INCONCLUSIVE),
        ({"narrow": made_up(math.nan), "wide": made_up(math.nan)}, record.INCONCLUSIVE),
    ],
)
def test_the_verdict_on_the_fp16_accumulator(staged, case, verdict):
    recipes = {
        "autocast fp16": case.get("wide", made_up()),
        "fp16 accumulator": case.get("narrow", made_up(0.1)),
        "mxfp4": made_up(case.get("control", 10)),
    }
    learning_claims.judge_accumulator(made_up_study(case.get("bigram_loss", 2.4)), recipes, case.get("error_ratio", 5))
    assert [(claim["number"], claim["verdict"]) for claim in staged["claim"]] == [(34, verdict)]


@pytest.mark.parametrize(
    ("eight_bits", "fp16", "one_bit", "verdicts"),
    [
        (0.1, 3, 20, [record.HOLDS, record.FAILS]),
        (3, 0.1, 0.2, [record.FAILS, record.INCONCLUSIVE]),
        (1, math.nan, 20, [record.INCONCLUSIVE, record.FAILS]),
    ],
)
def test_the_verdicts_on_rounded_weights_and_on_inference(staged, eight_bits, fp16, one_bit, verdicts):
    study = made_up_study()
    by_bits = {
        24: study.losses(study.baseline),
        8: study.losses(made_up(eight_bits)),
        1: study.losses(made_up(one_bit)),
    }
    learning_claims.judge_rounded_weights(study, by_bits, study.losses(made_up(fp16)), "measured")
    assert [(claim["number"], claim["verdict"]) for claim in staged["claim"]] == list(
        zip((6, 9), verdicts, strict=True)
    )


@pytest.mark.parametrize(
    ("narrow", "decay", "training_loss", "verdict"),
    [
        ((-3, 0), 0, 1.0, record.HOLDS),
        ((math.nan, -3), -9, 1.0, record.HOLDS),
        ((2, 0), -9, 1.0, record.FAILS),
        ((2, 0), 0, 1.0, record.INCONCLUSIVE),
        ((-1, 0), -9, 1.0, record.INCONCLUSIVE),
        ((-3, 0), -9, 1.95, record.INCONCLUSIVE),
        ((math.nan, math.nan), -9, 1.0, record.INCONCLUSIVE),
    ],
)
def test_the_verdict_on_regularisation(staged, narrow, decay, training_loss, verdict):
    study = made_up_study(training_loss=training_loss)
    recipes = {"fp32": study.baseline, "weight decay": made_up(decay), "a": made_up(narrow[0]), "b": made_up(narrow[1])}
    learning_claims.judge_regularisation(study, recipes)
    assert [(claim["number"], claim["verdict"]) for claim in staged["claim"]] == [(8, verdict)]


@pytest.mark.parametrize(
    ("stochastic", "words"), [(4, "recovers 60%"), (15, "more harm"), (10, "no clear"), (math.nan, "diverged")]
)
def test_what_is_said_of_stochastic_gradients_follows_the_numbers(staged, stochastic, words):
    made_up_study().show_recovery({"mxfp4": made_up(10)}, {"mxfp4": made_up(stochastic, spread=0.1)})
    assert words in staged["said"][0]


def test_a_recipe_that_diverges_is_shown_and_gets_no_headline(staged):
    study = made_up_study()
    recipes = {"fp32": study.baseline, "bf16 weights": made_up(math.nan), "nvfp4": made_up(5), "mxfp8": made_up(0.2)}
    study.show_formats(recipes)
    study.show_sweep(recipes)
    learning_claims.record_changes(study, recipes, {"bf16 weights": "bf16_weights", "nvfp4": "nvfp4"})
    assert staged["said"][0] == "Clearly over the limit of 1%: **nvfp4**. Clearly under it: mxfp8."
    assert staged["figure"][0] == "Training with bf16 weights diverged" and "nan" not in staged["figure"][1]
    assert [(row["key"], round(row["value"], 6)) for row in staged["headline"]] == [
        ("training.lm_loss_change_nvfp4", 5)
    ]


def test_only_a_readers_own_data_is_refused_for_diverging(staged):
    learning_findings.check_learning(pd.Series([0.1, 0.2]), 10, own_data=True)
    assert not staged["said"]
    learning_findings.check_learning(pd.Series([0.1, math.nan]), 10, own_data=False)
    assert "did not learn" in staged["said"][0]
    with pytest.raises(InputError, match="diverged on this data"):
        learning_findings.check_learning(pd.Series([0.1, math.nan]), 10, own_data=True)


@pytest.mark.parametrize(("rounds", "interval"), [(2, (4, 4)), (6, (0, 9))])
def test_the_watchs_overhead_is_that_of_the_worse_workload(monkeypatch, staged, rounds, interval):
    costs = [WatchCost(name, Estimate(cost, 0, 9), 0.03, 2**30, 2**20) for name, cost in [("a", 1.0), ("b", 4.0)]]
    monkeypatch.setattr(learning_watch, "watch_costs", lambda device, rounds: costs)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 2**28)
    tables = []
    monkeypatch.setattr(record, "table", lambda name, table: tables.append(table))
    learning_watch.record_overhead(torch.device("cuda"), rounds)
    assert (staged["headline"][0]["low"], staged["headline"][0]["high"]) == interval
    assert tables[0]["peak memory, MiB"].tolist() == [768, 768]
    assert [(row["key"], row["value"], row["conditions"][:2]) for row in staged["headline"]] == [
        ("watch.overhead", 4, "b,")
    ]


@pytest.mark.parametrize("error", [InputError("This needs torchvision."), torch.OutOfMemoryError("Out of memory.")])
def test_a_watch_that_cannot_be_timed_is_a_labelled_skip(monkeypatch, staged, error):
    monkeypatch.setattr(learning_watch, "watch_costs", Mock(side_effect=error))
    learning_watch.record_overhead(torch.device("cuda"), 2)
    assert not staged["headline"] and [f"{skip['reason']}." for skip in staged["skip"]] == [str(error)]


@pytest.mark.parametrize(("faulty", "control", "surprise"), [(["a"], [], False), ([], [], True), (["a"], ["b"], True)])
def test_a_watched_loop_that_defies_the_prediction_says_so(staged, faulty, control, surprise):
    watches = [SimpleNamespace(findings=found, notes=[], steps=60) for found in (faulty, control)]
    learning_watch.show_findings(dict(zip(("faulty", "control"), watches, strict=True)))
    assert ("not what we predicted" in staged["said"][0]) == surprise


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::precisionlab_tools.watch.findings.TrainingWarning")
def test_the_watch_catches_the_notebooks_stall_and_nan_and_is_silent_on_their_controls(device, staged):
    (examples, labels), _, classes = learning_findings.split_data("", device)
    given = {"examples": examples, "labels": labels, "classes": classes, "features": 64, "device": device}
    given |= {"OrderedDict": OrderedDict, "nn": torch.nn, "F": F, "LOW_RATE": 2e-4, "learning_watch": learning_watch}
    cells = from_notebook("def watched(", "stalled = ", "def hand_written_loss(", **given)
    assert "update" in [finding.kind for finding in cells.stalled.findings]
    assert any(finding.op == "log" and finding.step > 0 for finding in cells.died.findings)
    assert [said.count("is silent") for said in staged["said"][-2:]] == [1, 1]
