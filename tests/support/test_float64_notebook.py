"""Notebook 15's instruments, and the wording of its GPU findings, which a CPU run never reaches."""

import json
from fractions import Fraction
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

from precisionlab.bench import operations
from precisionlab.bench.timing import Race, Timing
from precisionlab_support.float64 import cublas_emulation, findings, waves
from precisionlab_support.float64.exact import ExactSample

CPU = torch.device("cpu")


def race_of(**seconds):
    return Race({name: Timing(s, s, s, (s,) * 6, 1, "", "", "", "", True) for name, s in seconds.items()})


def test_the_exact_sample_sees_errors_below_one_rounding():
    a = torch.tensor([[1.0, 2.0**-70]], dtype=torch.float64)
    b = torch.tensor([[1 / 3], [1.0]], dtype=torch.float64)
    sample = ExactSample(a, b)
    lost_share = float(Fraction(2) ** -70 / Fraction(1 / 3))
    assert sample.relative_error(a @ b) == pytest.approx(lost_share, rel=1e-9, abs=0)
    assert sample.error_in_roundings(a @ b) == pytest.approx(2**53 * lost_share)


def test_the_exact_sample_agrees_with_fractions_on_widely_spread_numbers():
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(2, 300, dtype=torch.float64, generator=generator)
    a, b = x * (20 * y).exp(), y / (20 * y).exp()
    exact = sum(Fraction(left) * Fraction(right) for left, right in zip(a.tolist(), b.tolist(), strict=True))
    rounded = torch.tensor([[float(exact)]], dtype=torch.float64)
    lost_share = float(abs(Fraction(float(exact)) / exact - 1))
    assert ExactSample(a[None], b[:, None]).relative_error(rounded) == pytest.approx(lost_share, rel=1e-9, abs=0)


def test_the_propagator_composes_and_solves_its_equation():
    step = waves.propagator(32, 1, CPU)
    torch.testing.assert_close(step @ waves.propagator(32, 2**40, CPU), waves.propagator(32, 2**40 + 1, CPU))
    x = torch.arange(32, dtype=torch.float64) * 2 * torch.pi / 32
    time = 2 * torch.pi / 10007
    torch.testing.assert_close(step @ (3 * x).sin(), (3 * x - 27 * time).sin())


@pytest.mark.slow
def test_an_emulation_that_changes_nothing_gives_no_figure():
    a, b = operations.random_operands(16, 16, 16, CPU)
    process = cublas_emulation.EmulationProcess(cublas_emulation.SETTINGS["cuBLAS's emulation"], CPU, 16, 0.001)
    assert "does not emulate" in process.run(ExactSample(a, b).relative_error(a @ b))
    assert "already ended" in process.run(0.0)


def test_speeds_are_recorded_under_their_size_and_load(tmp_path, monkeypatch):
    monkeypatch.setenv("PRECISIONLAB_STAGING", str(tmp_path))
    bursts = {n: race_of(cuBLAS=2 * n**3 / 50e12, ours=2 * n**3 / 100e12) for n in (1024, 2048)}
    sustained = race_of(cuBLAS=2 * 2048**3 / 50e12, ours=2 * 2048**3 / 75e12)
    findings.show_sizes(bursts, dict.fromkeys(bursts, "plain"), sustained, 2048)
    findings.record_speeds(bursts, sustained, {"ours": 1e-16, "cuBLAS": 3e-15}, 2048)
    records = [json.loads(line) for line in (tmp_path / "records.jsonl").read_text().splitlines()]
    headlines = {each["key"].removeprefix("accurate.fp64_"): each["value"] for each in records if "key" in each}
    wanted = {"tflops_1024": 100, "tflops_2048": 100, "speedup_2048": 2}
    assert headlines == pytest.approx(wanted | {"sustained_tflops_2048": 75, "sustained_speedup_2048": 1.5})
    assert [each["key"] for each in records if each.get("featured")] == ["accurate.fp64_sustained_speedup_2048"]
    assert pd.read_csv(tmp_path / "tables/sizes.csv")["speed-up"].tolist() == pytest.approx([2, 2, 1.5])


@pytest.mark.parametrize(
    ("small", "sustained", "words"),
    [
        (0.8, 0.6, ["grows with the size, as predicted", "load, as predicted", "keeps 83%"]),
        (0.4, 0.5, ["does not grow steadily", "the predicted drop does not show", "keeps 100%"]),
    ],
)
def test_both_predictions_of_the_gain_are_judged_by_the_numbers(said, small, sustained, words):
    bursts = {1024: race_of(cuBLAS=1.0, ours=small), 2048: race_of(cuBLAS=1.0, ours=0.5)}
    findings.show_sizes(bursts, dict.fromkeys(bursts, "plain"), race_of(cuBLAS=1.0, ours=sustained), 2048)
    assert all(each in said[0] for each in words)


@pytest.mark.parametrize(("seconds", "is_excused"), [(3.0, True), (0.8, False), (None, False)])
def test_only_an_emulation_that_loses_to_plain_float64_gets_the_warning(said, seconds, is_excused):
    result = SimpleNamespace(seconds=seconds, error=1e-16) if seconds else "it does not emulate"
    processes = {"emulation": SimpleNamespace(run=lambda _: result)}
    findings.show_emulations(processes, race_of(cuBLAS=1.0, ours=0.5), {"cuBLAS": 3e-15, "ours": 2e-16}, 64)
    assert any("Do not take this for its best speed" in each for each in said) == is_excused


def test_the_hard_inputs_that_are_slower_than_cublas_are_counted(said):
    columns = {"float64": [1, 1, 1], "15 moduli": [0.1, 9, 50], "ours": [0.1, 0.5, 1], "speed-up": [1.5, 0.9, 0.8]}
    findings.show_hard_inputs(pd.DataFrame(columns, index=["even", "uneven", "wide"]), "cuBLAS", 64, "measured")
    assert "*wide*, runs at **0.80×** the speed of cuBLAS, and 2 of the 3 are slower" in said[0]
