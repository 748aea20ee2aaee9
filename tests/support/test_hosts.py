"""What the notebooks decide to run, shrink, skip or judge on each stand-in card, and on a card that surprises them."""

import ast
import csv
import json
from pathlib import Path

import pytest
import torch
from stand_ins import CUDA

from precisionlab import record
from precisionlab.bench.gpus import STAND_INS
from precisionlab_support import bit_predictions, cublas, transformer_trials
from precisionlab_support.black_box import RECIPES, BlackBox
from precisionlab_support.cnn_trials import CnnConfiguration
from precisionlab_support.transformer_trials import TransformerConfiguration
from precisionlab_tools.runner import catalogue

ROOT = Path(__file__).parents[2]


@pytest.fixture
def recorded(monkeypatch, tmp_path):
    """A function that returns the records of one kind that have been made so far."""
    monkeypatch.setenv("PRECISIONLAB_STAGING", str(tmp_path))
    monkeypatch.setattr(record, "display", lambda *_, **__: None)
    file = tmp_path / "records.jsonl"
    file.touch()
    return lambda kind: [each for each in map(json.loads, file.read_text().splitlines()) if each["record"] == kind]


@pytest.mark.parametrize("card", STAND_INS)
def test_which_training_configurations_run(stand_in, monkeypatch, card):
    stand_in(card)
    monkeypatch.setattr("precisionlab_tools.shared.triton_support._has_python_headers", lambda: True)
    monkeypatch.setenv("CC", "cc")
    before_ampere = card in ("v100", "t4", "rocm")
    assert CnnConfiguration.default(CUDA).mode == ("fp32" if before_ampere else "tf32")
    assert bool(CnnConfiguration("amp-bf16").missing_on(CUDA)) == before_ampere
    assert TransformerConfiguration("amp-fp16", graph=True).missing_on(CUDA) is None
    assert bool(TransformerConfiguration("amp-fp16", compiled=True).missing_on(CUDA)) == before_ampere
    assert bool(cublas.missing("fp16", "fp16", CUDA)) == (card == "rocm")


@pytest.mark.parametrize("card", STAND_INS)
def test_notebook_10_judges_only_with_its_full_batch(stand_in, recorded, card):
    stand_in(card)
    batch = transformer_trials.fitting_batch(512, 6, 64, 64, steps=25, seconds=0.25, device=CUDA)
    assert batch == {"rtx4060": 32, "mig": 16}.get(card, 64)
    assert transformer_trials.notebook_bytes(512, 6, batch, 64, CUDA) < STAND_INS[card].usable_bytes
    assert transformer_trials.is_full_size(512, 6, 64 * batch, CUDA) == (batch == 64) == (not recorded("skip"))


def test_notebook_10s_estimate_is_what_a_gpu_measured():
    with (ROOT / "results/h100-80gb-hbm3/tables/10_transformer_step_ladder.csv").open() as file:
        measured = {row["configuration"]: float(row["GiB"]) for row in csv.DictReader(file)}
    for name, mixed in {"fp32 in a graph": False, "amp-bf16 in a graph": True}.items():
        estimate = transformer_trials.step_bytes(512, 6, 4096, mixed=mixed)
        assert estimate / 2**30 == pytest.approx(measured[name], rel=0.1)


def test_a_card_without_triton_has_only_its_first_rows_predicted():
    card = BlackBox(torch.device("cpu"), "t4")
    found = bit_predictions.predict(card, "t4", RECIPES["fp16"], (48, 16, 32), rows=8)
    assert found == {"slice": "whole", "outputs": 8 * 16, "mismatches": 0}


def test_every_assert_in_a_notebook_has_a_message():
    bare = [
        f"{notebook.name}: {ast.unparse(node)}"
        for notebook in catalogue.select([])
        for node in ast.walk(ast.parse("\n".join(notebook.code_cells)))
        if isinstance(node, ast.Assert) and node.msg is None
    ]
    assert bare == []


@pytest.mark.slow
def test_a_card_that_no_row_fits_is_a_finding_of_notebook_05(monkeypatch, recorded):
    """This card rounds each exact sum once, and its library refuses fp8."""

    def multiply(a, b, inputs, accumulator="fp32", *, promote=False):
        if "e4m3" in inputs:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED")
        return (a.double() @ b.double()).float()

    monkeypatch.setattr(cublas, "missing", lambda inputs, *_: "lacks it" if inputs in ("bf16", "tf32") else None)
    monkeypatch.setattr(cublas, "multiply", multiply)
    said = []
    monkeypatch.setattr(record, "say", said.append)
    parameters, *cells = catalogue.select(["05"])[0].code_cells
    scope = {}
    for cell in [parameters, "device, shrink, max_depth, speed_size = 'cpu', 256, 64, 8", *cells]:
        exec(cell, scope)
    assert any("No published row fits this card" in text for text in said)
    assert recorded("skip")[0]["what"] == "the arithmetic e4m3"
    assert [claim["verdict"] for claim in recorded("claim")] == [record.DIFFERS]
    headlines = {each["key"]: each["value"] for each in recorded("headline")}
    assert headlines["emulator.shapes_unexplained"] > 0 and "emulator.mismatches" not in headlines
