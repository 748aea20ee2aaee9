"""round_to against gfloat, and accumulate, on ten million values on the CPU."""

import multiprocessing
import resource
import sys
import time
from functools import partial

import gfloat
import numpy as np
from gfloat.formats import format_info_bfloat16, format_info_ocp_e4m3

import precisionlab as pl
from precisionlab.numerics.summation import METHODS

COUNT = 10**7


def values() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(COUNT, np.float32)


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def extra_memory(name: str, mode: str) -> float:
    """How far one call raises a fresh process's peak memory, in units of the input. The result counts as one."""
    x = values()
    pl.round_to(x[:1000], name, mode=mode)
    before = peak_bytes()
    pl.round_to(x, name, mode=mode)
    return (peak_bytes() - before) / x.nbytes


def main() -> None:
    cases = [(name, mode) for name in ("bf16", "e4m3") for mode in ("nearest_even", "stochastic")]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        memory = pool.starmap(extra_memory, cases, 1)
    x = values()
    bits = np.random.default_rng(1).integers(1 << 16, size=COUNT)  # gfloat is handed its random bits for free
    for (name, mode), extra in zip(cases, memory, strict=True):
        theirs = partial(gfloat.round_ndarray, {"bf16": format_info_bfloat16, "e4m3": format_info_ocp_e4m3}[name], x)
        if mode == "stochastic":
            theirs = partial(theirs, gfloat.RoundMode.Stochastic, srbits=bits, srnumbits=16)
        race = pl.race({"ours": partial(pl.round_to, x, name, mode=mode), "gfloat": theirs}, device="cpu")
        print(
            f"round_to {name} {mode}: {race.timings['ours'].median * 1e3:.0f} ms, "
            f"{race.speedup('ours', over='gfloat')} times gfloat's speed, {extra:.2f} times the input in extra memory"
        )
    for method in METHODS:
        began = time.perf_counter()
        pl.accumulate(x, "bf16", method=method)
        print(f"accumulate bf16 {method}: {time.perf_counter() - began:.2f} s")


if __name__ == "__main__":
    main()
