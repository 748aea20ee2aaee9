"""Notebook 07's list of shapes and its model, at sizes that a CPU can time."""

import pytest
import torch

from precisionlab_support import split_findings, split_in_practice
from precisionlab_support.split_in_practice import LARGE_SHAPES, TimedShape

CPU = torch.device("cpu")


def test_the_large_shapes_take_an_h100_over_300_microseconds():
    """cuBLAS's float32 reaches 51.5 TFLOP/s there, and the memory's peak is 3.35 TB/s."""
    assert len(set(LARGE_SHAPES)) >= 20
    for batch, m, n, k in (shape.sizes for shape in LARGE_SHAPES):
        assert batch * max(2 * m * n * k / 51.5e12, 4 * (m + n) * k / 3.35e12) > 300e-6


@pytest.mark.parametrize(
    ("layout", "strides"), [("x @ w.T", [(5, 1), (1, 5)]), ("x @ w", [(5, 1), (4, 1)]), ("x.T @ w", [(1, 3), (4, 1)])]
)
def test_a_shape_gives_operands_in_its_layout(layout, strides):
    a, b = TimedShape(3, 4, 5, layout).operands(CPU)
    assert (a @ b).shape == (3, 4)
    assert [a.stride(), b.stride()] == strides


def test_each_shape_gets_a_row_and_a_speedup():
    shapes = [TimedShape(8, 8, 8), TimedShape(8, 8, 8, batch=2)]
    table, speedups = split_in_practice.time_shapes(shapes, CPU, 0.001)
    assert list(table.index) == list(speedups) == ["8 × 8 × 8, x @ w.T", "2 of 8 × 8 × 8, x @ w.T"]
    assert list(table["speed-up"]) == pytest.approx(list(table["fp32, µs"] / table["ours, µs"]))


def test_a_wrong_path_shows_in_the_table_of_shapes(monkeypatch, said):
    monkeypatch.setattr(split_in_practice, "accurate_matmul", lambda a, b: 1.001 * a @ b)
    table, _ = split_in_practice.time_shapes([TimedShape(130, 3, 8, batch=2)], CPU, 0.001)
    assert table["our error"].item() == pytest.approx(1e-3, rel=0.01)
    assert table["fp32's error"].item() < 1e-6
    split_findings.show_shapes(table.assign(path="direct", **{"fp32's error": 1e-4}), table)
    assert "10.00× to 10.00× its error" in said[0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:fp32-split needs")
def test_the_model_is_judged_against_float64(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(split_in_practice, "MODEL_TOKENS", 8)
    table, _ = split_in_practice.compare_model(split_in_practice.llama_layers(128, CPU), 0.001)
    assert list(table.index) == ["fp32", "fp32-split", "tf32"]
    assert table.error.between(1e-8, 1e-5).all()
