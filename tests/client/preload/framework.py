"""A program with a caching allocator that passes for PyTorch's or CuPy's, as its argument says.

Like program.cc, it answers each command with a line. Sizes are in MiB.
"""

import ctypes
import importlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

MIB = 1 << 20
STREAM_PER_THREAD = 2
settings = ["max_split_size_mb:64"]
driver = ctypes.CDLL("libcuda.so.1")
context, stream, graph = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
live: dict[int, int] = {}
cached: dict[int, int] = {}
linger, being_read = threading.Event(), threading.Event()
allocator_lock, being_emptied = threading.Lock(), threading.Event()


def allocate(blocks: dict[int, int], size: int) -> int:
    address = ctypes.c_uint64()
    result: int = driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size))
    if result == 0:
        blocks[address.value] = size
    return result


def empty() -> None:
    being_emptied.set()
    with allocator_lock:
        while cached:
            assert driver.cuMemFree_v2(ctypes.c_uint64(cached.popitem()[0])) == 0


def block_emptying(size: str) -> int:
    """Returns once an emptying is stuck behind a daemon thread that waits for memory."""

    def keep() -> None:
        driver.cuCtxSetCurrent(context)
        with allocator_lock:
            for _attempt in range(2):
                allocate(live, int(size) * MIB)

    threading.Thread(target=keep, daemon=True).start()
    return int(not being_emptied.wait(30))


def keep_until_interrupted(size: str, number: str) -> int:
    """Asks twice, as PyTorch does. During the wait it sets a handler that only takes a note."""
    signals: list[int] = []
    results: list[int] = []

    def keep() -> None:
        driver.cuCtxSetCurrent(context)
        results.extend(allocate(live, int(size) * MIB) for _attempt in range(2))

    thread = threading.Thread(target=keep)
    thread.start()
    thread.join(0.2)
    signal.signal(int(number), lambda caught, _frame: signals.append(caught))
    thread.join()
    return results[1] if signals == [int(number)] else -1


def set_settings(text: str) -> None:
    settings[0] = text


def reset() -> int:
    result: int = driver.cuDevicePrimaryCtxReset_v2(0)
    live.clear()
    cached.clear()
    return result


def capture_on_a_thread_that_ends() -> int:
    results: list[int] = []

    def begin() -> None:
        driver.cuCtxSetCurrent(context)
        results.append(driver.cuStreamBeginCapture_v2(ctypes.c_void_p(STREAM_PER_THREAD), 1))

    thread = threading.Thread(target=begin)
    thread.start()
    thread.join()
    return results[0]


def use_a_sub_interpreter() -> int:
    interpreters = importlib.import_module(
        "_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters"
    )
    interpreters.destroy(interpreters.create())
    return 0


def used() -> int:
    if linger.is_set():
        being_read.set()
        time.sleep(0.5)
        being_read.clear()
    return sum(live.values())


def await_reading() -> int:
    """Returns while a reader has let go of the GIL, and will want it back."""
    linger.set()
    return int(not being_read.wait(30))


def reserved() -> int:
    return sum(live.values()) + sum(cached.values())


def statistics(_device: int) -> object:
    return {
        "allocated_bytes": {"all": {"current": used(), "allocated": reserved(), "freed": 0}},
        "reserved_bytes": {"all": {"current": reserved()}},
    }


class ExitCheck:
    """PyTorch aborts if the interpreter exits under a thread that is inside it."""

    def __del__(self, inside: Any = being_read.is_set, abort: Any = os.abort) -> None:
        if inside():
            abort()


modules: dict[str, Any] = sys.modules
# Unlike this module's globals, which the stand-ins keep alive, it is dropped as Python exits.
modules["exit_check"] = ExitCheck()
if sys.argv[1].startswith("torch"):
    modules["torch"] = SimpleNamespace(__version__=sys.argv[1].partition("-")[2] or "2.10.0+cu128")
    modules["torch._C"] = SimpleNamespace(
        _accelerator_getAllocatorSettings=lambda: settings[0],
        _accelerator_setAllocatorSettings=set_settings,
    )
    modules["torch.cuda"] = SimpleNamespace(
        is_initialized=lambda: True, memory_stats_as_nested_dict=statistics, empty_cache=empty
    )
else:
    pool = SimpleNamespace(used_bytes=used, total_bytes=reserved, free_all_blocks=empty)
    modules["cupy"] = SimpleNamespace(get_default_memory_pool=lambda: pool)

assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
assert driver.cuCtxSetCurrent(context) == driver.cuStreamCreate(ctypes.byref(stream), 1) == 0

COMMANDS: dict[str, Callable[..., object]] = {
    "pid": os.getpid,
    "keep": lambda size: allocate(live, int(size) * MIB),
    "cache": lambda size: allocate(cached, int(size) * MIB),
    "cached": lambda: sum(cached.values()) // MIB,
    "begin_capture": lambda: driver.cuStreamBeginCapture_v2(stream, 0),
    "end_capture": lambda: driver.cuStreamEndCapture(stream, ctypes.byref(graph)),
    "recapture": lambda: driver.cuStreamBeginRecaptureToGraph(stream, 0, None, None, None),
    "capture_on_a_thread_that_ends": capture_on_a_thread_that_ends,
    "destroy_stream": lambda: driver.cuStreamDestroy_v2(stream),
    "reset": reset,
    "settings": lambda: settings[0],
    "emptied": lambda: int(being_emptied.is_set()),
    "use_a_sub_interpreter": use_a_sub_interpreter,
    "keep_until_interrupted": keep_until_interrupted,
    "await_reading": await_reading,
    "block_emptying": block_emptying,
}
for line in sys.stdin:
    command, *arguments = line.split()
    print(COMMANDS[command](*arguments), flush=True)
