"""CuPy's arrays in brokered memory: `membroker.cupy.install()`."""

from typing import Any

import cupy

from membroker._allocator import Allocator
from membroker._client import Client
from membroker._errors import OutOfMemoryError
from membroker._values import Wait

__all__ = ["Allocator", "install"]


class _OutOfMemoryError(OutOfMemoryError, cupy.cuda.memory.OutOfMemoryError):  # type: ignore[misc]
    """For code that catches CuPy's error, and for code that catches ours."""


def install(client: Client | None = None, *, wait: Wait = 0) -> Allocator:
    """Has CuPy take all its arrays from heaps of `client`, by default a new one."""
    allocator = Allocator(client, wait)

    def allocate(size: int) -> Any:
        device = cupy.cuda.runtime.getDevice()
        try:
            block = allocator.allocate(size, device, cupy.cuda.get_current_stream())
        except OutOfMemoryError as error:
            raise _OutOfMemoryError(str(error), error.failure) from None
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(block.ptr, size, block, device), 0)

    cupy.cuda.set_allocator(allocate)
    return allocator
