"""Mapped memory is within reach of a process's other GPUs, as memory from cudaMalloc can be."""

import ctypes

import pytest
from support import MIB

from membroker import Client

LOCATION_IS_DEVICE = 1
READ, READ_AND_WRITE = 1, 3


def access(address: int) -> list[int]:
    """What each of the first two devices may do at `address`."""
    driver, flags = ctypes.CDLL("libcuda.so.1"), ctypes.c_ulonglong()

    def of(device: int) -> int:
        location = (ctypes.c_int * 2)(LOCATION_IS_DEVICE, device)
        assert driver.cuMemGetAccess(ctypes.byref(flags), location, ctypes.c_uint64(address)) == 0
        return flags.value

    return [of(0), of(1)]


@pytest.mark.parametrize("device", [0, 1])
def test_every_peer_reaches_a_heaps_blocks(client: Client, device: int) -> None:
    with client.heap(device) as heap, heap.allocate(5 * MIB) as block:
        for offset in (0, 5 * MIB - 1):
            assert access(block.ptr + offset) == [READ_AND_WRITE, READ_AND_WRITE]


def test_a_seal_leaves_every_peer_only_the_right_to_read(client: Client) -> None:
    with client.create_shared("x", MIB) as shared:
        assert access(shared.ptr) == [READ_AND_WRITE, READ_AND_WRITE]
        shared.seal()
        assert access(shared.ptr) == [READ, READ]
