"""usage: use_cuda.py STEP...

Takes the steps in order. `cuda` does what use_cuda.h does, `c++` loads the C++ runtime as a C++
module would, and `global` makes later imports export their symbols. Any other step imports the
module of that name and puts it to work.
"""

import ctypes
import importlib
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any


def use_cuda() -> None:
    driver, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    print("cuInit:", driver.cuInit(0))
    print("context:", driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
    driver.cuCtxSetCurrent(context)
    for side, mib in (("within", 16), ("beyond", 2048)):
        result = driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(mib << 20))
        print(side, "the cap:", {0: "granted", 2: "refused"}.get(result, "failed"))


def use_grpc(grpc: Any) -> object:
    address = f"unix-abstract:compat-{os.getpid()}"
    echo = {"Echo": grpc.unary_unary_rpc_method_handler(lambda request, _: request)}
    server = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("a", echo)])
    server.add_insecure_port(address)
    server.start()
    with grpc.insecure_channel(address) as channel:
        answer = channel.unary_unary("/a/Echo")(b"echo", timeout=60)
    server.stop(None).wait()
    return answer


def use_membroker(membroker: Any) -> object:
    with membroker.connect() as client, client.allocate("2MiB") as buffer:
        return buffer.size, len(membroker.status().devices)


USES: dict[str, Callable[[Any], object]] = {
    "grpc": use_grpc,
    "jax": lambda jax: jax.jit(lambda x: x @ x)(jax.numpy.arange(4.0)),
    "membroker": use_membroker,
    "numpy": lambda numpy: numpy.sort([3, 1, 2]),
}


def cpp_runtimes() -> set[str]:
    maps = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[-1] for line in maps if "/libstdc++" in line}


def main() -> None:
    os.environ["GRPC_VERBOSITY"] = "ERROR"  # Its other messages depend on timing.
    modules = {}
    for step in sys.argv[1:]:
        if step == "cuda":
            use_cuda()
        elif step == "c++":
            ctypes.CDLL("libstdc++.so.6")
        elif step == "global":
            sys.setdlopenflags(os.RTLD_NOW | os.RTLD_GLOBAL)
        else:
            modules[step] = importlib.import_module(step)
    # Only now, when all that could clash has been loaded.
    for name, module in modules.items():
        print(f"{name}:", USES[name](module))
    print("C++ runtimes:", *sorted(cpp_runtimes()))


if __name__ == "__main__":
    main()
