"""The kernels of float64 from int8 give the bits of the NumPy version. On a CPU, Triton's interpreter runs them."""

import functools

import pytest
import stand_ins
import torch
from float64_cases import hard_cases, normal, with_infinities
from helpers import assert_same_bits
from kernel_targets import assert_kernels_fit

from precisionlab.bench import hardware
from precisionlab_tools.accurate.float64 import choice, overlap, reference
from precisionlab_tools.accurate.float64.matmul import float64_matmul
from precisionlab_tools.accurate.float64.moduli import MODULI, modulus_product
from precisionlab_tools.accurate.float64.panels import workspace_bytes
from precisionlab_tools.shared import nvrtc
from precisionlab_tools.shared.triton_support import triton_missing

pytest.importorskip("triton")
from precisionlab_tools.accurate.float64 import kernel_path, norms, product, rebuild, residues, totals


@pytest.fixture
def kernel_device(device, monkeypatch):
    """Give each device that runs the kernels. The interpreter is slow for each program, so it gets few large ones."""
    if device.type == "cpu":
        if torch.cuda.is_available():
            pytest.skip("Triton interprets only where there is no GPU")
        if not hasattr(pytest.importorskip("triton.runtime.interpreter").InterpreterBuilder, "get_int1_ty"):
            pytest.skip("this Triton's interpreter, like that of 3.3, cannot make a block of booleans")
        for function in (norms.row_norms, residues.to_residues, rebuild.rebuild):
            monkeypatch.setitem(function.__kwdefaults__, "rows", 256)
    elif reason := triton_missing(device):
        pytest.skip(reason)
    return device


@pytest.fixture
def gpu():
    device = torch.device("cuda", torch.cuda.current_device())
    if reason := triton_missing(device):
        pytest.skip(reason)
    return device


def assert_matches_numpy(a, b_rows, count, device):
    """The operands are (batch, rows, K) on the CPU, and keep their strides on the device."""
    logs = []
    for x in (a, b_rows):
        wanted, found = reference.row_norms(x), norms.row_norms(x.to(device))
        assert torch.equal(found.logs.cpu(), wanted.logs)
        torch.testing.assert_close(found.flatness.cpu(), wanted.flatness, equal_nan=True)
        logs.append(wanted.logs)
    on_device = [x.to(device) for x in (a, b_rows, *logs)]
    wanted, found = reference.reference_matmul(a, b_rows, *logs, count), kernel_path.kernel_matmul(*on_device, count)
    reference.fill_not_finite(a, b_rows, *logs, wanted)
    rebuild.fill_not_finite(*on_device, found)
    assert_same_bits(found, wanted)


@pytest.mark.parametrize("count", [15, 16, 20])
@pytest.mark.slow
def test_every_kind_of_row_times_every_kind_of_column(count, kernel_device):
    pairs = [*hard_cases(m=4, n=4, k=150).values(), with_infinities(k=150)]
    a, b = torch.cat([a for a, _ in pairs]), torch.cat([b for _, b in pairs], dim=1)
    assert_matches_numpy(a[None], b.T[None], count, kernel_device)


@pytest.mark.slow
def test_batches_panels_and_sums_in_parts(kernel_device, monkeypatch):
    assert_matches_numpy(normal(2, 20, 3).mT, normal(1, 5, 20).expand(2, -1, -1), 4, kernel_device)
    monkeypatch.setattr(kernel_path, "workspace_bytes", lambda device: 1)
    monkeypatch.setattr(kernel_path, "MOST_TERMS", 128)
    assert_matches_numpy(normal(1, 260, 130), normal(1, 3, 130), 4, kernel_device)


@pytest.mark.slow
@pytest.mark.parametrize("k", [150, 4500])
def test_the_running_totals_are_those_of_plain_pytorch(k, kernel_device):
    for name, (a, b) in hard_cases(m=3, n=3, k=k).items():
        operands = [torch.stack([x, x.flip(-1)]) for x in (a, b.T)]
        operands += [reference.row_norms(x).logs for x in operands]
        found = totals.running_totals(*(x.to(kernel_device)[:, 1:] for x in operands))
        wanted = overlap.running_totals(*(x[:, 1:] for x in operands))
        torch.testing.assert_close(found.cpu(), wanted, rtol=1e-3, atol=0, msg=lambda text, name=name: name + text)


@pytest.mark.parametrize("count", [15, 20])
def test_ties_and_near_ties_are_rounded_correctly(count, kernel_device):
    """Random data almost never lands on a tie, so the integers are made by hand, with their last bit in every place."""
    integers = [0, 1, modulus_product(count) // 2 - modulus_product(count) // 2**20]
    for place in range(modulus_product(count).bit_length() - 56):
        for head in (2**53 - 1, 2**53, 2**53 + 1, 2**53 + 3, 2**54 - 1):
            integers += [(head << place) + rest for rest in (-1, 0, 1, 2**40, -(2**place) * 3 // 4)]
    integers += [-integer for integer in integers]
    integers += [0] * (-len(integers) % 256)
    planes = torch.zeros(count, 1, 256, 256, dtype=torch.uint8)
    planes.view(count, -1)[:, : len(integers)] = torch.tensor([[i % p for i in integers] for p in MODULI[:count]])
    logs = torch.zeros(1, 256, dtype=torch.int32, device=kernel_device)
    result = torch.empty(1, 256, 256, dtype=torch.float64, device=kernel_device)
    rebuild.rebuild(planes.to(kernel_device), logs, logs, 0, result)
    assert_same_bits(result.flatten()[: len(integers)], [float(integer) for integer in integers])


def test_the_reciprocals_give_a_byte_for_the_largest_sums():
    """The quotient can go wrong only next to a multiple of the modulus, and soonest at the ends of the range."""
    largest = product.MOST_TERMS * 128**2
    sums = torch.cat([torch.arange(600) + start for start in (-largest, -300, largest - 599)])
    for modulus, reciprocal, *_ in product.modulus_table(torch.device("cpu")).tolist():
        remainders = sums - (sums * reciprocal >> product.RECIPROCAL_BITS.value) * modulus
        assert remainders.min() == 0 and remainders.max() <= 255


def launch_every_kernel(card):
    a, b_rows = torch.empty(1, 256, 256, dtype=torch.float64), torch.empty(1, 256, 256, dtype=torch.float64).mT
    logs = norms.row_norms(a).logs
    totals.running_totals(a, b_rows, logs, logs)
    rebuild.fill_not_finite(a, b_rows, logs, logs, kernel_path.kernel_matmul(a, b_rows, logs, logs, 17))


@pytest.mark.slow
def test_the_triton_kernels_fit_the_smallest_shared_memory():
    assert_kernels_fit(launch_every_kernel, cards=["rtx4060", "b200"])


@pytest.mark.slow
def test_the_hopper_kernel_overlaps_its_matrix_instructions_and_spills_nothing():
    if reason := nvrtc.missing():
        pytest.skip(reason)
    instructions = product.hopper_program(product.HOPPER_TILING).instructions("product", nvrtc.HOPPER)
    if not instructions:
        pytest.skip("needs nvdisasm")
    text = "\n".join(instructions)
    assert "IGMMA.64x256x32.S8.S8" in text and "DEPBAR.LE gsb0, 0x1" in text
    assert "STL" not in text


def test_without_nvrtc_hopper_takes_the_triton_kernel_and_only_when_told(stand_in, monkeypatch):
    stand_in("h100")
    for reason, tiling in [(None, product.HOPPER_TILING), ("needs NVRTC", product.WIDE_TILING)]:
        monkeypatch.setattr(nvrtc, "missing", functools.cache(lambda reason=reason: reason))
        assert product.default_tiling(stand_ins.CUDA) is tiling
        assert bool(choice.moduli_worth_using.__wrapped__(1, 8192, 8192, 8192, stand_ins.CUDA)) == (reason is None)


def assert_multiplies_bytes(shape, tiling, device):
    """Check one kernel against torch alone, so that a failure shows which kernel is at fault."""
    count, batch, row_tiles, column_tiles, blocks = shape
    generator = torch.Generator().manual_seed(0)
    a, b = (
        torch.randint(-128, 128, (count, batch, tiles, blocks, 128, 128), dtype=torch.int8, generator=generator).to(
            device
        )
        for tiles in (row_tiles, column_tiles)
    )
    places = torch.arange(128, device=device)
    swizzled = places ^ (places[:, None] % 8 * 16)
    left, right = (x[..., places[:, None], swizzled].transpose(3, 4).flatten(4).flatten(2, 3).double() for x in (a, b))
    moduli = torch.tensor(MODULI[:count], device=device)[:, None, None, None]
    assert torch.equal(product.multiply_residues(a, b, tiling) % moduli, (left @ right.mT).long() % moduli)


def test_the_wide_triton_tiling_multiplies_bytes(kernel_device):
    assert_multiplies_bytes((2, 1, 2, 2, 2), product.WIDE_TILING._replace(stages=2), kernel_device)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3, 1, 2, 2, 1), (15, 2, 2, 4, 5), (20, 1, 38, 10, 9)])
@pytest.mark.parametrize("kernel", ["portable", "wide", "hopper"])
def test_each_int8_kernel(kernel, shape, gpu):
    if kernel == "wide" and hardware.capability(gpu) != nvrtc.HOPPER:
        pytest.skip("needs a Hopper GPU")
    if kernel == "hopper" and not choice.takes_cuda_kernel(gpu):
        pytest.skip("needs a Hopper GPU and NVRTC")
    assert_multiplies_bytes(shape, getattr(product, f"{kernel.upper()}_TILING"), gpu)


@pytest.mark.gpu
def test_the_largest_sums_of_bytes(gpu):
    a = torch.full((20, 1, 2, product.MOST_TERMS // 128, 128, 128), -128, dtype=torch.int8, device=gpu)
    for plane, modulus in zip(product.multiply_residues(a, a), MODULI, strict=True):
        assert (plane == 2**30 % modulus).all()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (3, 300, 270, 515), (1, 2, 3, 2**17 + 300)])
def test_odd_shapes_and_a_long_k(shape, gpu):
    batch, m, n, k = shape
    assert_matches_numpy(normal(batch, m, k), normal(batch, k, n).mT, 15, gpu)


@pytest.mark.gpu
def test_a_large_matmul_has_the_cpus_bits_and_keeps_within_its_memory(gpu):
    a, b = torch.randn(2, 4096, 4096, dtype=torch.float64, device=gpu)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = float64_matmul(a, b, "split", None)
    assert torch.cuda.max_memory_allocated() - before - result.nbytes <= min(46 * 4096**2, workspace_bytes(gpu))
    assert_same_bits(result[::131, ::127], float64_matmul(a[::131].cpu(), b[:, ::127].cpu(), "auto", 15))


@pytest.mark.gpu
@pytest.mark.parametrize("moduli", [None, 15])
def test_a_cuda_graph_can_capture_it(moduli, gpu):
    a, b = normal(2, 512, 512).to(gpu)
    float64_matmul(a, b, "split", moduli)
    graph = torch.cuda.CUDAGraph()
    _ = a @ b  # cuBLAS cannot start up during a capture
    with torch.cuda.graph(graph):
        result = float64_matmul(a, b, "split", moduli)
    a.exp_()
    graph.replay()
    assert_same_bits(result, float64_matmul(a, b, "auto", moduli) if moduli else a @ b)
