"""Saving a failed step, and replaying it on a fresh model."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F
from watch_loops import Net, Root, make_zero_row, only_finding, quiet, seeded, watched

import precisionlab as pl
from precisionlab.errors import InputError
from precisionlab_tools.watch.operations import function_named, name_of_function
from precisionlab_tools.watch.step_file import replay_step

pytestmark = quiet
FORMAT_1 = Path(__file__).with_name("format_1.step")  # never regenerate it: users hold such files


def varied_loss(out, y):
    weights = torch.rand_like(out, dtype=torch.float32)[..., :2].T.softmax(dim=-1)
    return F.mse_loss(out * weights.mT, y.to(out.device)) + torch.linalg.vector_norm(1 - out, float("inf")) ** 2


@pytest.mark.parametrize("wait", [True, False])
def test_a_saved_step_gives_the_same_finding_on_a_fresh_model(device, tmp_path, wait):
    path = tmp_path / "failed.step"
    loop = {"bad_step": 2, "spoil": make_zero_row, "micro": 2, "loss": varied_loss, "autocast": torch.bfloat16}
    finding = only_finding(watched(seeded(Net, Root()).to(device), options={"save": path, "wait": wait}, **loop))
    fresh = Net(Root()).eval()
    weight = fresh.first.weight.clone()
    replayed = replay_step(path, fresh)
    assert replayed == replace(finding, detail=replayed.detail, message=replayed.message)
    assert fresh.first.weight.equal(weight) and not fresh.training
    saved = load_file(path)
    assert all(saved[f"model.{name}"].isfinite().all() for name, _ in fresh.named_parameters())
    assert replay_step(path, Net(nn.Identity())) is None


def test_a_file_of_the_first_format_is_read():
    finding = replay_step(FORMAT_1, Net())
    assert (finding.op, finding.step, finding.source) == ("log", 1, "train.py:9")
    assert finding.code == "loss = F.mse_loss(out, y) + (out[:, 0] + offset).log().mean()"


def rewritten(tmp_path, change):
    with safe_open(FORMAT_1, "pt") as file:
        metadata = file.metadata()
    save_file(load_file(FORMAT_1), tmp_path / "changed.step", change(metadata))
    return tmp_path / "changed.step"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda metadata: metadata | {"precisionlab step": "2"}, "Upgrade"),
        (lambda metadata: {}, "not a saved step"),
        (lambda metadata: metadata | {"tape": "{"}, "damaged"),
        (lambda metadata: metadata | {"tape": json.dumps({"device": "cpu", "entries": [3]})}, "damaged"),
        (lambda metadata: metadata | {"tape": metadata["tape"].replace("Tensor.log", "torch.load")}, "torch.load"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        replay_step(rewritten(tmp_path, change), Net())


def test_a_short_file_a_missing_file_and_another_model_are_refused(tmp_path):
    (tmp_path / "short.step").write_bytes(FORMAT_1.read_bytes()[:-9])
    for path, model, message in [
        (tmp_path / "short.step", Net(), "incomplete"),
        (tmp_path, Net(), "no file"),
        (FORMAT_1, nn.Linear(8, 2), "another model"),
    ]:
        with pytest.raises(InputError, match=message):
            replay_step(path, model)


def test_only_operations_on_tensors_have_names():
    operations = (torch.log, torch.Tensor.__rsub__, torch.Tensor.__pow__, F.cross_entropy, F.logsigmoid, torch.einsum)
    for function in (*operations, torch.special.erf, torch.Tensor.T.__get__, torch.Tensor.view, torch.Tensor.float):
        assert function_named(name_of_function(function)) == function
    for name in ("torch.save", "torch.from_file", "torch.compile", "Tensor.apply_", "Tensor.__class__", "os.getcwd"):
        with pytest.raises(InputError):
            function_named(name)


def test_an_input_of_the_users_own_class_is_replayed_but_not_saved(tmp_path):
    class Batch:
        def __init__(self, x):
            self.x = x

    class Unpacking(Net):
        def forward(self, batch):
            return super().forward(batch.x)

    model = seeded(Unpacking)
    with pl.watch(model, torch.optim.SGD(model.parameters()), save=tmp_path / "failed.step") as watch:
        model(batch=Batch(1000 * torch.randn(4, 8))).sum().backward()
    assert only_finding(watch).op == "exp" and "Batch" in watch.notes[0] and not list(tmp_path.iterdir())


def test_a_changed_bit_anywhere_is_refused_or_harmless(tmp_path):
    path = tmp_path / "failed.step"
    model = nn.Linear(4, 4)
    with pytest.warns(RuntimeWarning), pl.watch(model, torch.optim.SGD(model.parameters()), save=path):
        (model(torch.ones(3, 4)) - 100).log().mean().backward()
    whole = path.read_bytes()
    original = replay_step(path, model)
    refused = 0
    for position in range(0, len(whole), 97):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << position % 8
        path.write_bytes(damaged)
        try:
            assert replay_step(path, model) == original
        except InputError:
            refused += 1
    assert refused > 0.9 * len(whole) / 97
