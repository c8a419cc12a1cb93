"""Times the driver itself, and prints JSON. The arguments are `link`, or `checkpoint PID`."""

import ctypes
import json
import sys
import time

CUDA = ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: object) -> float:
    """Returns the seconds that it took."""
    began = time.perf_counter()
    if error := getattr(CUDA, name)(*arguments):
        sys.exit(f"{name} failed with CUDA error {error}")
    return time.perf_counter() - began


def link() -> dict[str, float]:
    """Bytes a second between the device and pinned memory, at best."""
    size = ctypes.c_size_t(1 << 30)
    context, host, device = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_uint64()
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuMemHostAlloc", ctypes.byref(host), size, 0)
    call("cuMemAlloc_v2", ctypes.byref(device), size)
    return {
        "in": size.value / min(call("cuMemcpyHtoD_v2", device, host, size) for _ in range(6)),
        "out": size.value / min(call("cuMemcpyDtoH_v2", host, device, size) for _ in range(6)),
    }


def checkpoint(pid: int) -> dict[str, float]:
    """Seconds for the process to leave the device, and to return."""
    # CUcheckpointLockArgs, which starts with a timeout in milliseconds.
    lock = (ctypes.c_uint * 16)(5000)
    out = call("cuCheckpointProcessLock", pid, lock)
    out += call("cuCheckpointProcessCheckpoint", pid, None)
    back = call("cuCheckpointProcessRestore", pid, None)
    back += call("cuCheckpointProcessUnlock", pid, None)
    return {"out": out, "in": back}


if __name__ == "__main__":
    call("cuInit", 0)
    print(json.dumps(link() if sys.argv[1] == "link" else checkpoint(int(sys.argv[2]))))
