"""Numba's device arrays in brokered memory: `membroker.numba.install()`."""

import ctypes
import weakref
from typing import Any

from numba import cuda

from membroker._allocator import Allocator
from membroker._client import Client
from membroker._errors import StateError
from membroker._values import Wait

__all__ = ["Allocator", "install"]


def install(client: Client | None = None, *, wait: Wait = 0) -> Allocator:
    """Has Numba take its device arrays from heaps of `client`, by default a new one.

    Call it before Numba first uses a GPU, which fixes its memory manager there.
    """
    if cuda.cudadrv.driver.driver.is_initialized and any(
        device.primary_context is not None for device in cuda.cudadrv.driver.driver.devices.values()
    ):
        raise StateError("Numba has used a GPU already; call membroker.numba.install() before that")
    allocator = Allocator(client, wait)

    class Manager(cuda.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
        interface_version = 1

        def initialize(self) -> None:
            pass

        def memalloc(self, size: int) -> Any:
            # Numba names no stream. All of its own are ordered with the legacy one.
            block = allocator.allocate(size, int(self.context.device.id), None)
            context, address = weakref.proxy(self.context), ctypes.c_void_p(block.ptr)
            return cuda.MemoryPointer(context, address, size, finalizer=block.close)

        def get_memory_info(self) -> Any:
            device = int(self.context.device.id)
            usage, heap = allocator.client.usage(device), allocator.heap(device).report()
            idle = heap.reserved_bytes - heap.used_bytes
            return cuda.MemoryInfo(free=usage.free_bytes + idle, total=usage.limit_bytes)

        def get_ipc_handle(self, memory: Any) -> Any:
            raise StateError("brokered memory cannot be exported again; use a shared buffer")

    cuda.set_memory_manager(Manager)
    return allocator
