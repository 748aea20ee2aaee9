"""What an audit of GPT-2 on 128 tokens in amp-bf16 costs on a CPU, and how that grows with depth.

The weights are random, as the cost does not depend on them. Each depth runs in a process of its own, for its memory.
"""

import resource
import statistics
import subprocess
import sys
import time

TARGET = 25


def measure(layers: int) -> None:
    import torch
    import transformers

    import precisionlab as pl

    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers)).eval()
    tokens = torch.randint(50257, (1, 128))
    with torch.no_grad():
        forward = pl.measure(lambda: model(tokens), device="cpu").median
    before, times = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, []
    for _ in range(3):
        began = time.perf_counter()
        verdict = pl.audit(model, tokens, ["amp-bf16"], speed=False).verdicts["amp-bf16"]
        times.append(time.perf_counter() - began)
    added = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**20
    seconds = statistics.median(times)
    print(f"{layers:6} {forward:10.2f} {seconds:8.1f} {seconds / forward:14.1f} {added:10.2f}  {verdict}")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(int(sys.argv[1]))
    else:
        print(f"Audit of GPT-2 (12 layers), whose target is at most {TARGET} float32 forward passes")
        print("layers  forward, s audit, s forward passes  added GiB  verdict", flush=True)
        for depth in (6, 12, 24):
            subprocess.run([sys.executable, __file__, str(depth)], check=True)
