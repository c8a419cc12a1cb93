"""A job for gpu_restarts.py that knows nothing of membroker, and keeps making driver allocations.

usage: steady_job.py torch|driver

It reads a number of steps, where 0 means until its input ends, and prints a digest of its state
after each. Every step builds on the one before, and depends on nothing else.
"""

import ctypes
import hashlib
import itertools
import os
import select
import sys
from collections.abc import Iterator

MIB = 1 << 20


def scratch_bytes(step: int) -> int:
    """More than `run` keeps reserved between steps, so that each has to ask the daemon."""
    return (640 + 128 * (step % 5)) * MIB


def torch_steps() -> Iterator[bytes]:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    import torch

    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    yield b""
    layers = [torch.nn.Linear(512, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 512)]
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for step in itertools.count():
        scratch = torch.randn(scratch_bytes(step) // 4 // 512, 512, device="cuda")
        batch = scratch[:: len(scratch) // 256]
        loss = (model(batch) - batch.flip(1)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        state = [loss.item(), *(p.double().sum().item() for p in model.parameters())]
        state.append(torch.cuda.mem_get_info()[1])
        del scratch, batch, loss
        torch.cuda.empty_cache()
        yield repr(state).encode()


def driver_steps() -> Iterator[bytes]:
    """For the stand-in driver, on which PyTorch does not run."""
    library = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if result := getattr(library, name)(*arguments):
            sys.exit(f"{name} returned {result}")

    yield b""
    context, address = ctypes.c_void_p(), ctypes.c_uint64()
    free, total, length = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_size_t(32)
    state = ctypes.create_string_buffer(32)
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    for step in itertools.count():
        call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(scratch_bytes(step)))
        call("cuMemcpyHtoD_v2", address, hashlib.sha256(state.raw).digest(), length)
        call("cuMemcpyDtoH_v2", state, address, length)
        call("cuMemFree_v2", address)
        call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        yield state.raw + bytes(total)


def main() -> None:
    steps = torch_steps() if sys.argv[1] == "torch" else driver_steps()
    next(steps)  # The imports.
    count = int(sys.stdin.readline())
    for state in itertools.islice(steps, count or None):
        print(hashlib.sha256(state).hexdigest()[:16], flush=True)
        if count == 0 and select.select([sys.stdin], [], [], 0.08)[0]:
            break


if __name__ == "__main__":
    main()
