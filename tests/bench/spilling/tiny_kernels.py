"""For each line of input, prints the median time of 1,000 tiny kernels in milliseconds."""

import statistics
import sys
import time

import torch

# Part of an allocation that is large enough to be movable.
counter = torch.zeros(1 << 24, device="cuda")[:1]


def loop() -> float:
    began = time.perf_counter()
    for _ in range(1000):
        counter.add_(1)
    torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1000


for _ in sys.stdin:
    print(statistics.median(loop() for _ in range(11)), flush=True)
