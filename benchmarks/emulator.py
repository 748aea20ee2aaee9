"""The speed and the memory of emulate_matmul on the CPU."""

import time

import torch
from numerics import peak_bytes

import precisionlab as pl

if __name__ == "__main__":
    torch.manual_seed(0)
    a, b = torch.randn(2, 256, 1024).half()
    seconds = pl.measure(lambda: pl.emulate_matmul(a, b.T), device="cpu").median
    print(f"emulate_matmul 256×1024×256: {seconds * 1e3:.0f} ms, {256 * 1024 * 256 / seconds:.1e} products/s")
    a, b = torch.randn(2, 2048, 512).half()
    before, began = peak_bytes(), time.perf_counter()
    pl.emulate_matmul(a, b.T)
    seconds, peak = time.perf_counter() - began, peak_bytes()
    print(f"emulate_matmul 2048×512×2048: {seconds:.1f} s, peak memory {before / 1e6:.0f} → {peak / 1e6:.0f} MB")
