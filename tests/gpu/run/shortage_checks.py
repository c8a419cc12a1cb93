"""Programs under `membroker run` beside a neighbour that fills the GPU, and what `run` costs.

The argument names a function below: a check, or one of the programs that the checks run. A check
needs the whole GPU, and a daemon at $MEMBROKER_SOCKET. Times are reported, not judged.
"""

import contextlib
import ctypes
import json
import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from job import GIB, MIB, expect, saw

RUN = ["membroker", "run", "--quiet"]


def program(name: str, *arguments: object) -> list[str]:
    return [sys.executable, __file__, name, *map(str, arguments)]


def result_of(command: list[str]) -> Any:
    return json.loads(subprocess.check_output(command, timeout=90).splitlines()[-1])


@contextlib.contextmanager
def started(command: list[str]) -> Iterator["subprocess.Popen[str]"]:
    """Yields once the command has printed a line. Closing its input ends it."""
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            assert child.stdout
            expect(child.stdout.readline(), f"{command} ended early")
            yield child
        except BaseException:
            child.kill()
            raise


def neighbour(leave: int, *, idle: bool = False) -> contextlib.AbstractContextManager[Any]:
    return started([*RUN, "--no-spill", "--", *program("fill", leave, int(idle))])


# The programs.


def fill(leave: str, idle: str) -> None:
    """Takes all but `leave` bytes of the GPU, as tensors or else as idle cache."""
    import torch

    blocks = [torch.ones(1, device="cuda")]
    outside = {k: v for k, v in os.environ.items() if k != "LD_PRELOAD"}
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    free = int(subprocess.check_output(query, env=outside)) * MIB
    wanted = min(free - int(leave), torch.cuda.mem_get_info()[0] - 4 * MIB)
    blocks.append(torch.empty(wanted // (2 * MIB) * 2 * MIB, dtype=torch.uint8, device="cuda"))
    if int(idle):
        blocks.pop()
    print(flush=True)
    sys.stdin.read()


def nvml_figures() -> None:
    import pynvml

    pynvml.nvmlInit()
    device = pynvml.nvmlDeviceGetHandleByIndex(0)
    first = pynvml.nvmlDeviceGetMemoryInfo(device)
    second = pynvml.nvmlDeviceGetMemoryInfo(device, version=pynvml.nvmlMemory_v2)
    print(json.dumps([first.total, first.free, second.total, second.free]))


def multiply() -> None:
    import torch

    print(flush=True)
    began = time.monotonic()
    square = torch.ones(1024, 1024, device="cuda")
    print(json.dumps([(square @ square).min().item(), time.monotonic() - began]), flush=True)


def wait_beside_a_server() -> None:
    import torch

    pauses: list[float] = []
    done = threading.Event()

    def serve() -> None:
        while not done.is_set():
            began = time.monotonic()
            torch.ones(8 * MIB, device="cuda").sum().item()
            pauses.append(time.monotonic() - began)

    torch.ones(8 * MIB, device="cuda").sum().item()
    server = threading.Thread(target=serve)
    server.start()
    waits = []
    for size in (20 * GIB, 10 * GIB):
        began = time.monotonic()
        with contextlib.suppress(torch.OutOfMemoryError):
            torch.empty(size, dtype=torch.uint8, device="cuda")
        waits.append(time.monotonic() - began)
    done.set()
    server.join()
    print(json.dumps([waits, len(pauses), max(pauses)]))


def wait_for_sigterm() -> None:
    import torch

    def handle(_number: int, _frame: object) -> None:
        print(json.dumps(time.time()), flush=True)
        os._exit(0)

    signal.signal(signal.SIGTERM, handle)
    torch.ones(1, device="cuda")
    print(flush=True)
    torch.empty(20 * GIB, dtype=torch.uint8, device="cuda")


def start_jax() -> None:
    began = time.monotonic()
    import jax

    total = int(jax.numpy.ones(1 << 20, dtype="int32").sum())
    expect(jax.default_backend() == "gpu" and total == 1 << 20, "JAX does not work on the GPU")
    print(json.dumps(time.monotonic() - began))


def first_call() -> None:
    """Prints the time of cuInit and of the first allocation, and the resident memory."""
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    # Most of cuInit is the driver's start, which varies by more than all that `run` adds. A second
    # call by the real function's address leaves only what the hook does.
    if "LD_PRELOAD" in os.environ:
        libc = ctypes.CDLL("libc.so.6")
        libc.dlvsym.restype = ctypes.c_void_p
        real_dlsym = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)(
            libc.dlvsym(ctypes.c_void_p(libc._handle), b"dlsym", b"GLIBC_2.34")
        )
        ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint)(real_dlsym(driver._handle, b"cuInit"))(0)
    else:
        driver.cuInit(0)
    began = time.perf_counter()
    expect(driver.cuInit(0) == 0, "cuInit failed")
    initialised = time.perf_counter()
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    driver.cuCtxSetCurrent(context)
    allocating = time.perf_counter()
    size = ctypes.c_size_t(2 * MIB)
    expect(driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), size) == 0, "cuMemAlloc failed")
    allocated = time.perf_counter()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    print(
        json.dumps([initialised - began, allocated - allocating, pages * os.sysconf("SC_PAGESIZE")])
    )


# The checks.


def check_nvml() -> None:
    capped = [*RUN, "--max", "4G", "--"]
    with neighbour(40 * GIB):
        figures = result_of([*capped, *program("nvml_figures")])
        query = ["nvidia-smi", "--id=0", "--query-gpu=memory.total,memory.free"]
        listed = subprocess.check_output([*capped, *query, "--format=csv,noheader"], text=True)
        table = subprocess.check_output([*capped, "nvidia-smi"], text=True)
    expect(figures == [4 * GIB] * 4, f"pynvml shows {figures}")
    expect(listed.strip() == "4096 MiB, 4096 MiB", f"nvidia-smi lists {listed!r}")
    expect("4096MiB" in table, f"nvidia-smi's table is\n{table}")
    saw(f"nvidia-smi: {listed.strip()}")


def check_context() -> None:
    with neighbour(128 * MIB, idle=True):
        value, seconds = result_of([*RUN, "--", *program("multiply")])
    expect(value == 1024, f"the product is {value}")
    saw(f"{seconds:.1f} s beside an idle cache")
    with neighbour(128 * MIB) as full, started([*RUN, "--", *program("multiply")]) as newcomer:
        assert newcomer.stdout and full.stdin
        time.sleep(3)
        why = subprocess.check_output(["membroker", "why"], text=True)
        expect(newcomer.poll() is None and "CUDA context" in why, f"it does not wait: {why}")
        print(why)
        full.stdin.close()
        value, seconds = json.loads(newcomer.stdout.readline())
    expect(value == 1024, f"the product is {value}")
    saw(f"ran after waiting {seconds:.1f} s for live memory")


def check_waits() -> None:
    with neighbour(4 * GIB):
        waits, answers, pause = result_of(
            [*RUN, "--wait", "3s", "--", *program("wait_beside_a_server")]
        )
        with started([*RUN, "--", *program("wait_for_sigterm")]) as job:
            assert job.stdout
            time.sleep(2)
            sent = time.time()
            job.terminate()
            handled = json.loads(job.stdout.readline()) - sent
    saw(f"waited {waits[0]:.2f} s, then {waits[1]:.2f} s")
    saw(f"{answers} answers meanwhile, the slowest in {pause * 1000:.0f} ms")
    saw(f"SIGTERM handled in {handled * 1000:.0f} ms")


def report_jax() -> None:
    with neighbour(20 * GIB):
        times = [result_of([*prefix, *program("start_jax")]) for prefix in ([], [*RUN, "--"]) * 2]
    saw(f"starts in {min(times[1::2]):.2f} s, and in {min(times[::2]):.2f} s without `run`")


def report_cost() -> None:
    samples = [result_of([*prefix, *program("first_call")]) for prefix in ([], [*RUN, "--"]) * 7]
    added = [
        statistics.median(each[column] for each in samples[1::2])
        - statistics.median(each[column] for each in samples[::2])
        for column in range(3)
    ]
    saw(
        f"adds {added[0] * 1000:.1f} ms to cuInit, {added[1] * 1000:.1f} ms to the first allocation"
    )
    saw(f"{added[2] / MIB:.1f} MiB resident")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
