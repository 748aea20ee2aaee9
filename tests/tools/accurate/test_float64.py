"""Float64 from int8, against exact arithmetic. A CPU runs the NumPy version here, and a GPU the kernels."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import stand_ins
import torch
from float64_cases import TINIEST, U, exact_matmul, fractions, hard_cases, normal, with_infinities
from helpers import assert_same_bits
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import precisionlab as pl
from precisionlab.errors import InputError
from precisionlab_tools.accurate.float64 import choice, matmul, overlap, reference
from precisionlab_tools.accurate.float64.matmul import check_options, chosen_moduli, float64_matmul
from precisionlab_tools.accurate.float64.moduli import MODULI, modulus_product
from precisionlab_tools.accurate.float64.panels import padded, panels
from precisionlab_tools.shared.triton_support import triton_missing

CASES = hard_cases()
NEED_THE_PLAIN_PATH = {"very wide", "scaled along k", "deeply subnormal operand", "a large number that meets a zero"}


@pytest.fixture
def multiply(device):
    """Give the int8 path on each device that has it, as a function from CPU tensors to a CPU tensor."""
    if device.type == "cuda" and (reason := triton_missing(device)):
        pytest.skip(reason)
    return lambda a, b, moduli=None: float64_matmul(a.to(device), b.to(device), "split", moduli).cpu()


def rms(errors, sizes):
    return math.sqrt(sum(float(error / size) ** 2 for error, size in zip(errors.flat, sizes.flat, strict=True) if size))


def assert_within_default_bound(result, a, b):
    bound = Fraction(math.sqrt(len(b)) / 2 + 2) * U * exact_matmul(a.abs(), b.abs()) + TINIEST
    assert (abs(fractions(result) - exact_matmul(a, b)) <= bound).all()


def assert_within_fixed_bound(result, a, b, count):
    exact = exact_matmul(a, b)
    least_square = len(b) * Fraction(1, 2**1032) ** 2
    a_squares = (fractions(a) ** 2).sum(axis=1) + least_square
    b_squares = (fractions(b) ** 2).sum(axis=0) + least_square
    excess = np.maximum(abs(fractions(result) - exact) - U * abs(exact) - TINIEST, 0)
    assert (excess**2 <= Fraction(25 * len(b), modulus_product(count)) * np.outer(a_squares, b_squares)).all()


def test_no_two_moduli_share_a_factor():
    assert all(math.gcd(*pair) == 1 for pair in itertools.combinations(MODULI, 2))


@pytest.mark.parametrize("name", CASES)
def test_the_default_is_within_its_bound_and_no_worse_than_float64(name, multiply, device):
    a, b = CASES[name]
    result = multiply(a, b)
    plain = (a.to(device) @ b.to(device)).cpu()
    count = chosen_moduli(a.to(device), b.to(device))
    assert (count is None) == (name in NEED_THE_PLAIN_PATH)
    if count is None:
        assert_same_bits(result, plain)
    else:
        assert_within_default_bound(result, a, b)
        exact, sizes = exact_matmul(a, b), exact_matmul(a.abs(), b.abs())
        assert rms(fractions(result) - exact, sizes) <= rms(fractions(plain) - exact, sizes)


@pytest.mark.parametrize("name", CASES)
def test_fixed_moduli_are_within_their_bound(name, multiply):
    a, b = (x[:60, :60] for x in CASES[name])
    for count in (4, 15, 20):
        if (name, count) != ("near overflow", 4):
            assert_within_fixed_bound(multiply(a, b, count), a, b, count)


ANY_SIZE = st.floats(-1e150, 1e150) | st.floats(-4, 4) | st.sampled_from([0.0, 1.0, 2.0**-1074])


@settings(max_examples=40)
@given(arrays(np.float64, (2, 3, 5), elements=ANY_SIZE), st.integers(4, 20))
def test_both_bounds_hold_for_any_numbers(numbers, count):
    a, b = torch.from_numpy(numbers[0]), torch.from_numpy(numbers[1]).T
    assert_within_fixed_bound(float64_matmul(a, b, "auto", count), a, b, count)
    if chosen_moduli(a, b):
        assert_within_default_bound(float64_matmul(a, b, "split", None), a, b)


@pytest.mark.parametrize("count", [4, 9, 15, 20])
def test_the_largest_possible_sums_do_not_wrap_around(count, multiply):
    """A row times itself, or its negative, attains the bound by which rows are scaled."""
    sizes = 2.0 ** torch.linspace(0, 1, 49, dtype=torch.float64)[:, None]
    for k in (1, 3, 130):
        rows = sizes * torch.ones(k)
        result = multiply(torch.stack([rows, -rows]), torch.stack([rows.T, rows.T]), count)
        torch.testing.assert_close(result, torch.stack([rows @ rows.T, -rows @ rows.T]), rtol=2e-3, atol=0)


def test_twenty_moduli_round_the_exact_product_of_dense_data_correctly(multiply):
    a, b = CASES["normal"]
    assert_same_bits(multiply(a, b, 20), exact_matmul(a, b).astype(np.float64))


def test_each_modulus_adds_more_than_three_bits(multiply):
    a, b = CASES["normal"]
    errors = [(multiply(a, b, count) - a @ b).norm() for count in range(4, 13, 2)]
    assert all(fewer > 2**6 * more for fewer, more in itertools.pairwise(errors))


def test_dense_data_takes_15_moduli_without_a_second_pass(monkeypatch):
    monkeypatch.delattr(overlap, "least_overlap")
    for k in (4096, 8192, 16384):
        a, b = normal(8, k), normal(k, 8, seed=1)
        assert chosen_moduli(a, b) == chosen_moduli(a.abs(), b.abs()) == 15


def test_a_sum_too_long_for_int32_is_exact(multiply):
    a = (normal(1, 2**17 + 5).abs() * 2**20).round()
    assert multiply(a, a.T).item() == float((a.long() ** 2).sum().item())


@pytest.mark.parametrize("kind", ["alternating", "in pairs", "with gaps", "in one matrix of a batch"])
def test_terms_that_cancel_their_neighbours_are_no_worse_than_in_float64(kind, multiply):
    """Float64's running total stays small here. The moduli that the overlap asks for would not match that."""
    k = 8192
    signs = 1 - torch.arange(k) % 2 * 2
    a, b = (1 + normal(3, k) / 1000) * signs, 1 + normal(k, 4) / 1000
    if kind == "in pairs":
        a, b = a * normal(3, k // 2).repeat_interleave(2, 1), b * normal(k // 2, 4).repeat_interleave(2, 0)
    if kind == "with gaps":
        a *= torch.arange(k) % 4 < 2
    if kind == "in one matrix of a batch":
        result = multiply(torch.stack([normal(3, k), a]), b.expand(2, -1, -1))[1]
    else:
        result = multiply(a, b)
    in_order = (a[:, :, None] * b).cumsum(dim=1)[:, -1]
    exact = exact_matmul(a, b)
    assert ((fractions(result) - exact) ** 2).sum() <= ((fractions(in_order) - exact) ** 2).sum()


def test_wider_data_takes_more_moduli():
    a, b = normal(8, 1000), normal(1000, 8, seed=1)
    counts = [chosen_moduli((width * a).exp(), (width * b).exp()) for width in (0.1, 2, 4)]
    assert 15 == counts[0] < counts[1] < counts[2]


def test_a_very_long_sum_takes_a_modulus_more():
    assert chosen_moduli(normal(2, 2**17), normal(2**17, 2, seed=1)) == 16


def test_a_single_term_is_rounded_as_float64_rounds_it(multiply):
    a, b = CASES["diagonal"]
    assert torch.equal(multiply(a, b), a @ b)


def test_autocast_does_not_reach_the_measurement_of_the_overlap(device, multiply):
    a, b = (x.to(device) for x in CASES["a large number that meets a zero"])
    with torch.autocast(device.type, torch.float16):
        assert chosen_moduli(a, b) is None


@pytest.mark.parametrize("moduli", [None, 15])
def test_infinities_and_nan_come_out_as_in_float64(moduli, multiply):
    a, b = with_infinities()
    terms = (a[:, :, None] * b).sum(dim=1)
    assert terms.isnan().any() and terms.isposinf().any() and terms.isneginf().any() and terms.isfinite().any()
    torch.testing.assert_close(multiply(a, b, moduli), terms, rtol=1e-12, atol=0, equal_nan=True)


def test_only_a_result_that_is_too_large_overflows(multiply):
    a = torch.tensor([[1e308, 1e308, -1e308], [1e308, 1e308, 1e308], [-1e308, -1e308, -1e308]], dtype=torch.float64)
    assert multiply(a, torch.ones(3, 1, dtype=torch.float64)).flatten().tolist() == [1e308, math.inf, -math.inf]


def test_fixed_moduli_give_the_same_bits_in_any_batch_and_layout(multiply):
    a, b = (3 * normal(2, 7, 150)).exp(), normal(2, 150, 5)
    whole = multiply(a, b, 12)
    assert_same_bits(multiply(a[1, 2:3], b[1, :, 1:], 12), whole[1, 2:3, 1:])
    assert_same_bits(multiply(b.mT, a.mT, 12).mT, whole)
    assert_same_bits(multiply(a * 2.0**-700, b * 2.0**650, 12) * 2.0**50, whole)
    assert_same_bits(multiply(torch.complex(a, -a).conj().imag, b, 12), whole)  # a negation that is only a flag


def test_the_bound_on_a_norm_is_never_short_and_at_most_two_percent_long():
    rows = torch.cat([a for name, (a, _) in CASES.items() if "zero" not in name and "subnormal op" not in name])[::4]
    for row, log in zip(fractions(rows), reference.row_norms(rows[None]).logs[0].tolist(), strict=True):
        bound = Fraction(2) ** (log >> 16) * (1 + Fraction(log % 2**16, 2**16))
        assert 1 <= bound / (row**2).sum() <= 1.02**2


@pytest.mark.parametrize("shape", [(0, 3, 4), (3, 0, 4), (3, 4, 0)])
def test_empty_operands(shape, multiply):
    m, k, n = shape
    assert torch.equal(multiply(normal(m, k), normal(k, n), 15), torch.zeros(m, n, dtype=torch.float64))


@pytest.mark.parametrize("moduli", [3, 21, 15.0, "15", True])
def test_a_bad_number_of_moduli_is_refused(moduli):
    with pytest.raises(InputError, match="from 4 to 20"):
        check_options("auto", moduli, torch.device("cpu"))


def test_the_number_of_moduli_may_come_from_numpy():
    a, b = CASES["normal"]
    assert_same_bits(pl.accurate_matmul(a, b, moduli=np.int64(9)), pl.accurate_matmul(a, b, moduli=9))


def test_options_that_cannot_be_honoured_are_refused(stand_in):
    with pytest.raises(InputError, match="plain path uses no moduli"):
        check_options("plain", 15, torch.device("cpu"))
    stand_in("t4")
    check_options("auto", None, stand_ins.CUDA)
    with pytest.raises(InputError, match="compute capability"):
        check_options("auto", 15, stand_ins.CUDA)


@given(st.integers(1, 9), st.integers(1, 3000), st.integers(1, 3000), st.integers(1, 2000), st.integers(2**18, 2**25))
def test_panels_cover_the_result_once_within_their_memory(batch, m, n, k, most):
    covered = 0
    for panel in panels(batch, m, n, k, most):
        matrices, rows, columns = (len(range(size)[part]) for size, part in zip((batch, m, n), panel, strict=True))
        covered += matrices * rows * columns
        stored = matrices * ((padded(rows) + padded(columns)) * k + padded(rows) * padded(columns))
        assert stored <= max(most, 512 * k + 256**2)
    assert covered == batch * m * n


@pytest.fixture
def worth_using(stand_in, monkeypatch):
    """Give `moduli_worth_using` for a stand-in card and a shape."""

    def ask(card, m, n, k, batch=1):
        stand_in(card)
        monkeypatch.setattr(choice.nvrtc, "missing", lambda: None)
        try:
            return choice.moduli_worth_using.__wrapped__(batch, m, n, k, stand_ins.CUDA)
        finally:
            monkeypatch.undo()

    return ask


def test_the_path_follows_the_card_and_the_shape(worth_using):
    assert 15 <= worth_using("h100", 6144, 6144, 6144) < 20
    assert worth_using("h100", 8192, 8192, 8192) == 20
    assert worth_using("h100", 16384, 16384, 16384) >= 15
    for shape in [(2048, 2048, 2048), (16384, 16384, 256), (128, 8192, 8192), (512, 512, 65536)]:
        assert worth_using("h100", *shape) == 0
    for card in ("rtx3090", "rtx4060", "rtx4090", "rtx5090"):
        assert worth_using(card, 4096, 4096, 4096) == 20
        assert worth_using(card, 256, 256, 256) == worth_using(card, 1, 8192, 8192) == 0
        assert worth_using(card, 32, 32, 32, batch=10**5) == 0
    for card in ("a100", "b200", "t4", "v100", "rocm"):
        assert worth_using(card, 8192, 8192, 8192) == 0


def test_auto_is_plain_on_a_cpu_over_its_budget_and_out_of_memory(monkeypatch):
    a, b = CASES["log-normal"]
    needed = chosen_moduli(a, b)
    assert_same_bits(float64_matmul(a, b, "auto", None), a @ b)
    monkeypatch.setattr(matmul, "moduli_worth_using", lambda *_: needed - 1)
    assert_same_bits(float64_matmul(a, b, "auto", None), a @ b)
    monkeypatch.setattr(matmul, "moduli_worth_using", lambda *_: needed)
    assert_same_bits(float64_matmul(a, b, "auto", None), float64_matmul(a, b, "auto", needed))
    assert not torch.equal(float64_matmul(a, b, "auto", None), a @ b)

    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(reference, "reference_matmul", out_of_memory)
    assert_same_bits(float64_matmul(a, b, "auto", None), a @ b)
    with pytest.raises(torch.OutOfMemoryError):  # no other path would give the promised bits
        float64_matmul(a, b, "auto", 15)
