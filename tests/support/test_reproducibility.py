"""Notebook 13's batch-invariant matmul, and the logic behind its tables."""

import os
import pickle

import pytest
import torch

from precisionlab.errors import InputError
from precisionlab.numerics.errors import relative_error
from precisionlab_support.reproducibility import findings

pytest.importorskip("triton")

from precisionlab_support.reproducibility import invariant, speed

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")  # Triton's interpreter runs on the CPU
TILES = list(dict.fromkeys([*invariant.HOPPER_TILES.values(), *invariant.PORTABLE_TILES.values()]))


def small_integers(*shape):
    """fp16 numbers whose sums are exact in any order. The interpreter cannot multiply bf16."""
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(shape[0])).half().to(DEVICE)


def exactly(x, weight):
    return (x.double() @ weight.double().T).to(x.dtype)


@pytest.mark.parametrize("tile", TILES, ids=lambda tile: "-".join(map(str, tile)))
def test_every_tile_covers_a_matrix_with_ragged_edges(tile):
    if tile.tma and (
        invariant.TensorDescriptor is None or (DEVICE.type == "cuda" and not invariant.is_tuned_for(DEVICE))
    ):
        pytest.skip("needs Hopper and Triton 3.4")
    x = small_integers(tile.height + 3, tile.depth + 8)
    weight = small_integers(tile.width + 8, tile.depth + 8)
    assert torch.equal(invariant.linear_in_tiles(x, weight, tile), exactly(x, weight))


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (17, 5, 131), (0, 4, 4), (3, 4, 0)])
def test_any_shape_and_stride(m, n, k):
    x = small_integers(k, m).T
    weight = small_integers(n, 2 * k)[:, ::2]
    assert torch.equal(invariant.linear(x, weight), exactly(x, weight))


def test_the_running_sum_is_wider_than_the_result():
    x = torch.ones(1, 512, dtype=torch.half, device=DEVICE)
    weight = torch.zeros_like(x)
    weight[0, ::128] = torch.tensor([2048, 1, 1, 0])  # in fp16, 2048 + 1 is 2048
    assert invariant.linear(x, weight).item() == 2050


def test_the_tile_follows_the_batch_and_unaligned_rows_avoid_the_copy_engine(monkeypatch):
    monkeypatch.setattr(invariant, "is_tuned_for", lambda device: True)
    x = torch.zeros(5000, 24, dtype=torch.half)
    for batch, tile in invariant.HOPPER_TILES.items():
        assert invariant.choose_tile(x[:batch], x[:8]) == tile
    assert invariant.choose_tile(x, x[:8]) == tile
    shifted = x.flatten()[1:-23].view(-1, 24)
    narrow = x[:, :7].contiguous()
    for operands in [(shifted, x[:8]), (x, shifted[:8]), (x, x[:7]), (narrow, narrow[:8])]:
        assert not invariant.choose_tile(*operands).tma


def test_bad_operands_are_refused():
    x = torch.zeros(4, 8, dtype=torch.half)
    huge = x[:1, :1].expand(2**16, 1)
    for operands, message in [
        ((x, x.T), "an M × K and an N × K"),
        ((x[None], x), "an M × K and an N × K"),
        ((x.float(), x.float()), "two bf16 or two fp16"),
        ((x, x.bfloat16()), "two bf16 or two fp16"),
        ((x, x.to("meta")), "the weight is on meta"),
        ((huge, huge), "at most"),
    ]:
        with pytest.raises(InputError, match=message):
            invariant.linear(*operands)


def test_every_compiling_call_can_be_sent_to_a_helper_and_runs():
    for call in invariant.compiling_calls(DEVICE):
        pickle.loads(pickle.dumps(call))()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_no_batch_and_no_tile_changes_a_bit(dtype):
    x, weight = torch.randn(2, 4096, 4096, device="cuda").to(dtype)
    whole = invariant.linear(x, weight)
    assert relative_error(whole[-64:], x[-64:].double() @ weight.double().T) < torch.finfo(dtype).eps / 2
    for batch in [1, 3, 17, 100, 1000, *invariant.HOPPER_TILES]:
        assert torch.equal(invariant.linear(x[-batch:], weight), whole[-batch:]), batch
    for tile in invariant.PORTABLE_TILES.values():
        assert torch.equal(invariant.linear_in_tiles(x[:200], weight, tile), whole[:200]), tile


@pytest.mark.gpu
def test_forbidding_split_k_leaves_the_switches_as_they_were():
    x = torch.randn(16, 4096, device="cuda").bfloat16()
    if reason := speed.split_k_switch_missing(x, x, [1, 16]):
        pytest.skip(reason)
    assert torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction_split_k
    assert relative_error(speed.linear_without_split_k(x, x), x.double() @ x.double().T) < 2**-8


def test_texts_are_shared_only_up_to_their_first_difference():
    first = torch.tensor([[1, 2, 3, 4]] * 3)
    shared = findings.shared_tokens(first, torch.tensor([[1, 2, 3, 4], [1, 0, 3, 4], [0, 2, 3, 4]]))
    assert shared.tolist() == [4, 1, 0]
    assert findings.tokens_per_parting(shared, 4) == (4 + 2 + 1) / 2


def test_runs_that_agree_are_reported_as_such(said):
    run = (torch.ones(2, 3, dtype=torch.long), torch.zeros(2, 3, 5))
    findings.show_first_parting(run, run, str)
    findings.show_gaps({16: {"bf16": torch.ones(2, 3), "fp16": torch.zeros(2, 3)}})
    assert said[0] == "All 2 texts stayed the same for 3 tokens."
    assert "gave both passes the same bits in fp16. So there is no gap" in said[1]


def test_each_length_of_prompt_gets_its_own_finding(said):
    ones = torch.ones(2, 3)
    findings.show_gaps({16: {"bf16": 0 * ones, "fp16": 0 * ones}, 512: {"bf16": -ones, "fp16": ones / 4}})
    assert "16 tokens, this machine's kernels gave both passes the same bits in bf16 and fp16." in said[0]
    assert "512 tokens, bf16's mean gap is **4.0 times** fp16's" in said[0]
    assert "not tested" not in said[0]


def test_trying_the_split_k_switch_prints_nothing_and_gives_stderr_back(monkeypatch, capfd):
    def warn_and_fail(x, weight):
        os.write(2, b"experimental")
        raise RuntimeError

    monkeypatch.setattr(speed, "linear_without_split_k", warn_and_fail)
    assert speed.split_k_switch_missing(torch.ones(1, 1), torch.ones(1, 1), [1])
    os.write(2, b"afterwards")
    assert capfd.readouterr().err == "afterwards"
