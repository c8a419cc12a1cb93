"""A client that holds every kind of memory, with whichever `membroker` package Python finds.

usage: holder.py DOMAIN SEED

It runs the method of Holder that each line of its input names, and prints the result.
"""

import ctypes
import random
import sys
from typing import Any

import membroker

MIB = 1 << 20
PATTERN_BYTES = 4096


class Holder:
    def __init__(self, domain: str, seed: str) -> None:
        self._client = membroker.connect(domain)
        self._pattern = random.Random(seed).randbytes(PATTERN_BYTES)
        self._memory: list[Any] = []
        self._driver = ctypes.CDLL("libcuda.so.1")
        context = ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self._call("cuCtxSetCurrent", context)
        self._heap = self._client.heap()

    def _call(self, name: str, *arguments: object) -> None:
        if result := getattr(self._driver, name)(*arguments):
            sys.exit(f"{name} returned {result}")

    def _write(self, memory: Any) -> None:
        size = ctypes.c_size_t(PATTERN_BYTES)
        self._call("cuMemcpyHtoD_v2", ctypes.c_uint64(memory.ptr), self._pattern, size)

    def _is_intact(self, memory: Any) -> bool:
        copy, size = ctypes.create_string_buffer(PATTERN_BYTES), ctypes.c_size_t(PATTERN_BYTES)
        self._call("cuMemcpyDtoH_v2", copy, ctypes.c_uint64(memory.ptr), size)
        return copy.raw == self._pattern

    def grow(self) -> str:
        """Adds a buffer and some blocks of the heap."""
        blocks = [self._heap.allocate(size) for size in (PATTERN_BYTES, 3 * MIB, 24 * MIB)]
        for memory in (self._client.allocate(8 * MIB), *blocks):
            self._write(memory)
            self._memory.append(memory)
        return "ok"

    def reserve(self) -> str:
        self._reservation = self._client.reserve(100 * MIB)
        return "ok"

    def share(self) -> str:
        """Opens the kept buffer `weights`, after filling it if it is missing."""

        def fill(shared: membroker.SharedBuffer) -> None:
            shared.allocate(dtype="uint8", shape=6 * MIB, user_data=b"version 1")
            self._write(shared)

        shared = self._client.get_or_create_shared("weights", fill, keep=True, wait=30)
        self._memory.append(shared)
        return "filled" if shared.created else "opened"

    def verify(self) -> str:
        return "intact" if all(map(self._is_intact, self._memory)) else "damaged"

    def overreach(self) -> str:
        """Asks for 2 MiB more than its domain's cap has left."""
        usage = self._client.usage()
        try:
            self._client.allocate(usage.limit_bytes - usage.domain_used_bytes + 2 * MIB)
        except membroker.OutOfMemoryError:
            return "refused"
        return "granted"


if __name__ == "__main__":
    holder = Holder(*sys.argv[1:])
    for line in sys.stdin:
        print(getattr(holder, line.strip())(), flush=True)
