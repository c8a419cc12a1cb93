"""Lending host memory to NumPy by DLPack, the buffer protocol and the array interface."""

import gc
from collections.abc import Callable
from typing import Any

import numpy
import pytest
from support import MIB, Daemon

import membroker
from membroker import Client


class Legacy:
    """Makes a consumer take the capsule of DLPack before 1.0."""

    def __init__(self, memory: Any) -> None:
        self.memory = memory

    def __dlpack__(self, stream: object = None) -> Any:
        return self.memory.__dlpack__()


IMPORTS: dict[str, Callable[[Any], Any]] = {
    "dlpack": numpy.from_dlpack,
    "legacy dlpack": lambda memory: numpy.from_dlpack(Legacy(memory)),
    "asarray": numpy.asarray,
    "frombuffer": lambda memory: numpy.frombuffer(memory, "uint8"),
    "view": lambda memory: numpy.asarray(memory.view()),
}


@pytest.mark.parametrize("way", IMPORTS)
def test_an_array_shares_its_buffer_and_keeps_it(daemon: Daemon, client: Client, way: str) -> None:
    with client.allocate(6) as buffer:
        array = IMPORTS[way](buffer)
        assert array.ctypes.data == buffer.ptr
        memoryview(buffer)[:] = b"shared"
    client.close()
    gc.collect()
    assert (array.tobytes(), daemon.held()) == (b"shared", 2 * MIB)
    del array
    assert daemon.held() == 0


def test_a_consumer_that_keeps_only_the_buffer_is_safe(daemon: Daemon, client: Client) -> None:
    with client.allocate(8) as buffer:
        array: Any = numpy.ndarray((2,), "int32", buffer=buffer)
    del buffer
    array[:] = 7
    assert daemon.held() == 2 * MIB
    del array
    assert daemon.held() == 0


def test_an_array_keeps_its_block(client: Client) -> None:
    heap = client.heap()
    with heap.allocate(512) as block:
        array = numpy.from_dlpack(block)
    assert heap.allocate(512).ptr != array.ctypes.data
    del array
    assert heap.report().used_bytes == 0


def test_a_capsule_that_nobody_takes_lets_go(daemon: Daemon, client: Client) -> None:
    with client.allocate(1) as buffer:
        capsules = [buffer.__dlpack__(), buffer.__dlpack__(max_version=(1, 3))]
    assert '"dltensor"' in repr(capsules[0]) and '"dltensor_versioned"' in repr(capsules[1])
    assert daemon.held() == 2 * MIB
    capsules.clear()
    assert daemon.held() == 0


@pytest.mark.parametrize("load", [numpy.from_dlpack, numpy.asarray])
def test_views_have_any_type_shape_and_strides(client: Client, load: Any) -> None:
    buffer = client.allocate(96)
    load(buffer.view("int32"))[:] = range(24)
    assert load(buffer.view(numpy.int32, (2, 2), offset=8, strides=(1, 6))).tolist() == [
        [2, 8],
        [3, 9],
    ]
    assert load(buffer.view("int32", (), offset=92)).item() == 23
    assert load(buffer.view("int32", (3, 0), offset=96)).shape == (3, 0)
    for code in "?bBhHiIlLefdFD":
        assert load(buffer.view(numpy.dtype(code))).dtype == code


@pytest.mark.parametrize(
    ("options", "mentions"),
    [
        ({"dtype": "float32", "shape": (5, 5)}, "needs 100 bytes, but there are only 10"),
        ({"dtype": "uint8", "shape": 2, "strides": 10}, "needs 11 bytes"),
        ({"offset": 11}, "needs 11 bytes"),
        ({"dtype": "float32"}, "no whole number of float32"),
        ({"dtype": "float32", "shape": 1, "offset": 2}, "multiple of 4"),
        ({"dtype": "float33"}, "float33"),
        ({"dtype": numpy.dtype(">i2")}, ">i2"),
        ({"shape": (2, -1)}, "-1"),
        ({"shape": 2, "strides": -1}, "-1"),
        ({"shape": (2, 2), "strides": 1}, "do not match"),
        ({"shape": (2**62, 2**62, 4)}, r"2\*\*63"),
        ({"shape": [1] * 65}, "at most 64"),
    ],
)
def test_a_view_must_fit(client: Client, options: dict[str, Any], mentions: str) -> None:
    with pytest.raises(membroker.InvalidArgumentError, match=mentions):
        client.allocate(10).view(**options)


def test_what_a_protocol_cannot_do_is_refused(client: Client) -> None:
    buffer = client.allocate(8)
    assert buffer.__dlpack_device__() == (1, 0)
    assert not hasattr(buffer, "__cuda_array_interface__")
    for options in ({"copy": True}, {"dl_device": (2, 0)}):
        with pytest.raises(BufferError):
            buffer.__dlpack__(**options)
    with pytest.raises(ValueError, match="takes no stream"):
        buffer.__dlpack__(stream=5)
    with pytest.raises(TypeError, match="bfloat16"):
        numpy.asarray(buffer.view("bfloat16"))
