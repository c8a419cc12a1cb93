"""Programs that know nothing of the broker, and print the same results in every run.

The argument names one. Each step builds on the last, so that a lost write shows at the end. All but
the training compute with whole numbers, whose results do not depend on the choice of kernels.
"""

import hashlib
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy

STEPS, WORDS, SIDE, PRIME = 200, 1 << 23, 1024, 1021


def result(*values: object) -> None:
    print("result", *values, flush=True)


def steps() -> Iterator[int]:
    for step in range(STEPS):
        yield step
        time.sleep(0.01)


def digest(*arrays: Any) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def words() -> Any:
    return numpy.random.default_rng(0).integers(PRIME, size=WORDS, dtype=numpy.int32)


def mix(values: Any) -> Any:
    """One to one, so that a wrong value never becomes right again."""
    return (values * 5 + 3) % PRIME


def run_training() -> None:
    import torch
    from torch import nn

    result("start")
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    # A stream-ordered pool stays on the device, so this is something to move in any case.
    kept = movable_words()
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 32, 3, stride=2, padding=1), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(32 * 16 * 16, 512), nn.ReLU(), nn.Linear(512, 10)),
    ).cuda()
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    for step in steps():
        batch = torch.randn(64 + 32 * (step % 3), 3, 32, 32, device="cuda")
        loss = (model(batch) - batch[:, 0, 0, :10]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        kept.copy_(mix(kept))
        if step % 25 == 24:
            torch.cuda.empty_cache()
        if step % 4 == 0:
            result(step, loss.item().hex())
    result(digest(*(tensor.cpu().numpy() for tensor in (kept, *model.state_dict().values()))))


def movable_words() -> Any:
    """A tensor from cuMemAlloc, whichever allocator PyTorch uses."""
    import ctypes
    import types

    import torch

    source = torch.from_numpy(words()).cuda()
    address = ctypes.c_uint64()
    allocate = ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2
    if error := allocate(ctypes.byref(address), ctypes.c_size_t(source.nbytes)):
        sys.exit(f"cuMemAlloc failed with CUDA error {error}")
    interface = {"shape": (WORDS,), "typestr": "<i4", "data": (address.value, False), "version": 2}
    memory = types.SimpleNamespace(__cuda_array_interface__=interface)
    return torch.as_tensor(memory, device="cuda").copy_(source)


def run_graphs() -> None:
    import torch

    result("start")
    values = mix(torch.from_numpy(words()).cuda())
    graphs = []
    for step in steps():
        if step % 50 == 0:
            graphs.append(torch.cuda.CUDAGraph())
            with torch.cuda.graph(graphs[-1]):
                values.copy_(mix(values).roll(step + 1))
        for graph in graphs:
            graph.replay()
        result(step, values.sum().item())
    result(digest(values.cpu().numpy()))


def run_compiled() -> None:
    import torch

    compiled = torch.compile(mix, fullgraph=True)
    result("start")
    values = torch.from_numpy(words()).cuda()
    for step in steps():
        values = compiled(values)
        result(step, values.sum().item())
    result(digest(values.cpu().numpy()))


def partner(pipe: Any) -> None:
    import torch

    shared = pipe.recv()
    own = torch.from_numpy(words()).cuda()
    while pipe.recv():
        own = mix(own + shared[:WORDS])
        shared[-WORDS:] = own
        torch.cuda.synchronize()
        pipe.send(True)


def run_processes() -> None:
    """Each process reads what the other has written at its end of a shared tensor of 2 GiB."""
    import torch
    import torch.multiprocessing

    context = torch.multiprocessing.get_context("spawn")
    pipe, other_end = context.Pipe()
    child = context.Process(target=partner, args=(other_end,), daemon=True)
    child.start()
    other_end.close()
    result("start")
    own = torch.from_numpy(words()).cuda()
    shared = torch.zeros(1 << 29, dtype=torch.int32, device="cuda")
    pipe.send(shared)
    for step in steps():
        own = mix(own + shared[-WORDS:])
        shared[:WORDS] = own
        result(step, own.sum().item())
        pipe.send(True)
        pipe.recv()
    pipe.send(False)
    child.join()
    result(digest(own.cpu().numpy(), shared[-WORDS:].cpu().numpy()), shared.max().item())
    sys.exit(child.exitcode)


def run_nccl() -> None:
    import torch
    from torch import distributed

    result("start")
    torch.cuda.set_device(0)
    distributed.init_process_group(
        "nccl",
        store=distributed.HashStore(),
        rank=0,
        world_size=1,
        device_id=torch.device("cuda:0"),
    )
    values = torch.from_numpy(words()).cuda()
    for step in steps():
        distributed.all_reduce(values)
        distributed.all_gather_into_tensor(values, mix(values))
        result(step, values.sum().item())
    result(digest(values.cpu().numpy()))
    distributed.destroy_process_group()


def multiply(array_module: Any, values: Any) -> Any:
    """A step with a product of matrices that is exact even at the lowest precision."""
    bits = (values[: SIDE * SIDE] % 2).reshape(SIDE, SIDE).astype("float32")
    product = (bits @ bits).astype("int32").ravel()
    return mix(values + array_module.tile(product, WORDS // product.size))


def run_cupy() -> None:
    import cupy

    result("start")
    values = cupy.asarray(words())
    for step in steps():
        values = multiply(cupy, values)
        result(step, int(values.sum()))
    result(digest(values.get()))


def run_jax() -> None:
    import jax

    result("start")
    values = jax.device_put(words(), jax.devices("gpu")[0])
    advance = jax.jit(lambda values: multiply(jax.numpy, values))
    for step in steps():
        values = advance(values)
        result(step, int(values.sum()))
    result(digest(numpy.asarray(values)))


def run_numba() -> None:
    from numba import cuda

    # As in numba_check.py.
    vars(numpy).setdefault("row_stack", lambda arrays: numpy.vstack(arrays))

    def advance(values: Any) -> None:
        index = cuda.grid(1)
        values[index] = (values[index] * 5 + 3) % PRIME

    result("start")
    kernel = cuda.jit(advance)
    values = cuda.to_device(words())
    for step in steps():
        kernel[WORDS // 256, 256](values)
        result(step, values[step * 1000])
    result(digest(values.copy_to_host()))


def run_hold(gib: str) -> None:
    """Holds random tensors, and prints their digest now and when its input ends."""
    import torch

    def fingerprint() -> str:
        sums = [(part * weights).sum() for tensor in tensors for part in tensor]
        return digest(torch.stack(sums).cpu().numpy())

    result("start")
    torch.manual_seed(os.getpid())
    # Odd, so that a change to any one word changes the sum.
    weights = torch.randint(1 << 62, (1 << 24,), device="cuda") | 1
    tensors = [torch.randint(1 << 62, (8, 1 << 24), device="cuda") for _ in range(int(gib))]
    first = fingerprint()
    torch.cuda.empty_cache()  # So that only spilling can make room.
    result(first)
    sys.stdin.read()
    result(fingerprint())


def run_capture() -> None:
    """Holds 35 GiB, and at a line of input captures a graph that needs 8 GiB more."""
    import torch

    result("start")
    first = mix(torch.from_numpy(words()).cuda()).repeat(32)
    weights = [first.roll(layer) for layer in range(34)]
    expected = [(weight + 1).sum().item() for weight in weights[:8]]
    result("loaded")
    sys.stdin.readline()
    graph, outputs = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for weight in weights[:8]:
            outputs.append(weight.clone().add_(1))
            time.sleep(0.1)
    graph.replay()
    same = [output.sum().item() for output in outputs] == expected
    result(same and all(w.equal(first.roll(layer)) for layer, w in enumerate(weights)))


if __name__ == "__main__":
    globals()[f"run_{sys.argv[1]}"](*sys.argv[2:])
