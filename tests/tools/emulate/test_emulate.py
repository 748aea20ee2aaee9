import math

import numpy as np
import pytest
import torch
from edge_cases import edge_cases
from helpers import assert_same_bits
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import precisionlab as pl
from precisionlab_tools.emulate import block_sums
from precisionlab_tools.emulate import matmul as module

OTHER_ROWS = [
    *(("v100", "fp16", accumulator) for accumulator in ("fp32", "fp16")),
    *(("a100", inputs, "fp32") for inputs in ("bf16", "tf32")),
    ("ada", "e5m2", "fp32"),
    ("ada", "e4m3", "fp16"),
    ("b200", "e5m2", "fp32"),
]


def dot(emulate, x, y, *c, **options):
    return emulate(*(torch.tensor(v, dtype=torch.float64) for v in (x, y, *c)), **options).item()


@pytest.mark.parametrize(("gpu", "inputs", "accumulator"), OTHER_ROWS)
@pytest.mark.slow
def test_other_generations_agree_with_the_reference_on_edge_cases(emulate, gpu, inputs, accumulator):
    if emulate.backend == "reference":
        pytest.skip("it is the reference")
    options = {"gpu": gpu, "inputs": inputs, "accumulator": accumulator}
    a, b, c = edge_cases(inputs, inputs, accumulator, size=6)
    want = pl.emulate_matmul(a, b, c, backend="reference", **options)
    assert_same_bits(emulate(a, b, c, **options), want)
    if emulate.backend == "torch":  # alone, the milder cases take the float32 path
        assert_same_bits(torch.stack([emulate(*case, **options) for case in zip(a, b, c, strict=True)]), want)


def test_cases_worked_by_hand(emulate):
    assert dot(emulate, [128, -128, 2**-5], [128, 128, 2**-6]) == 2**-11  # 25 bits below 2^14
    assert dot(emulate, [128, -128, 2**-6], [128, 128, 2**-6]) == 0
    assert dot(emulate, [1, 3 * 2**-13], [1, 2**-12]) == 1  # three quarters of an ulp are truncated
    assert dot(emulate, [320] * 256, [1] * 256, accumulator="fp16") == math.inf
    assert dot(emulate, [2**100, -(2**100), 1], [2**100, 2**100, 1], inputs="bf16") == 0
    assert math.isnan(dot(emulate, [math.inf], [0]))


@pytest.mark.parametrize(
    ("rounding", "want"),
    [("nearest_even", [2048, 2052]), ("nearest_away", [2050, 2052]), ("toward_zero", [2048, 2050])],
)
def test_tf32_input_rounding(rounding, want):
    assert pl.emulate_matmul([[2049.0], [2051.0]], [1.0], inputs="tf32", input_rounding=rounding).tolist() == want


@pytest.mark.parametrize(("promote_every", "slice_k"), [(32, None), (None, 64), (32, 80), (7, None), (500, 500)])
def test_slices_are_added_in_order_in_float32(emulate, promote_every, slice_k):
    torch.manual_seed(0)
    a, b, c = torch.randn(2, 3, 150), torch.randn(2, 150, 2), torch.randn(2)
    want = c.expand(2, 3, 2)
    for x, y in zip(a.split(slice_k or 150, 2), b.split(slice_k or 150, 1), strict=True):
        total = torch.zeros(2, 3, 2) if slice_k else want
        for pair in zip(x.split(promote_every or 150, 2), y.split(promote_every or 150, 1), strict=True):
            total = total + pl.emulate_matmul(*pair, backend="reference")
        want = want + total if slice_k else total
    assert_same_bits(emulate(a, b, c, promote_every=promote_every, slice_k=slice_k), want)


@pytest.mark.parametrize("group_elements", [1, module._GROUP_ELEMENTS], ids=["one by one", "in one group"])
def test_slices_can_be_added_in_sixteen_bits(emulate, group_elements, monkeypatch):
    monkeypatch.setattr(module, "_GROUP_ELEMENTS", group_elements)
    terms = [2048, 1, 1]
    assert [dot(emulate, terms, [1] * 3, slice_k=1, slice_sum=fmt) for fmt in ("fp32", "fp16")] == [2050, 2048]


@given(mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0, max_side=4, max_dims=2), st.booleans())
def test_shapes_are_those_of_matmul(shapes, sliced):
    torch.manual_seed(0)
    a, b, c = (torch.randint(-9, 9, shape) for shape in (*shapes.input_shapes, shapes.result_shape))
    got = pl.emulate_matmul(a, b, c, slice_k=3 if sliced else None)
    assert got.dtype == torch.float32
    assert_same_bits(got, a @ b + c)


def test_strides_and_ragged_tiles(emulate, monkeypatch):
    monkeypatch.setattr(block_sums, "_CPU_PRODUCTS", 16 * 1024)
    monkeypatch.setattr(module, "_GROUP_ELEMENTS", 1)
    torch.manual_seed(0)
    wide = 5 if emulate.backend == "reference" else 600
    a, b = torch.randint(-9, 9, (2, 19, 70)).half().mT[:, ::2], torch.randint(-9, 9, (2, wide, 19)).float().mT
    assert_same_bits(emulate(a, b), a.float() @ b)


def test_it_ignores_autocast_and_leaves_its_inputs_alone():
    torch.manual_seed(0)
    a, c = torch.randn(8, 8, requires_grad=True), torch.randn(8, 8)
    before, want = c.clone(), pl.emulate_matmul(a, a, c)
    with pl.precision("amp-bf16"):
        assert pl.emulate_matmul(a, a, c).equal(want)
    assert c.equal(before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": "v100", "inputs": "bf16"}, "v100's tensor cores take fp16, not bf16"),
        ({"gpu": "a100", "inputs": "e4m3"}, "not e4m3"),
        ({"inputs": "fp32"}, "tf32.*not fp32"),
        ({"inputs": "bf16", "accumulator": "fp16"}, "accumulate bf16 products in fp32"),
        ({"inputs": ("fp16", "bf16")}, "same format"),
        ({"gpu": "p100"}, "Unknown GPU"),
        ({"slice_k": 0}, "slice_k must be"),
        ({"promote_every": 1.5}, "promote_every must be"),
        ({"input_rounding": "cut"}, "input_rounding must be"),
        ({"c": torch.ones(3)}, "does not broadcast"),
        ({"b": torch.ones(3, 2)}, "cannot be multiplied"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        pl.emulate_matmul(**{"a": torch.ones(2, 2), "b": torch.ones(2, 2)} | options)
