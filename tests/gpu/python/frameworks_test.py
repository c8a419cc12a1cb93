"""PyTorch, CuPy, JAX and Numba on a real GPU. checks.sh beside this file runs it."""

import gc
import types
from collections.abc import Callable, Iterator
from typing import Any

import cupy
import jax
import pytest
import torch
from support import GIB, MIB, PATIENCE, Daemon, eventually, run

import membroker
from membroker import Client

COUNT = 1 << 20

# How each imports an array, and the address of the result.
IMPORTS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], int]]] = {
    "torch dlpack": (torch.from_dlpack, lambda array: array.data_ptr()),
    "torch interface": (lambda v: torch.as_tensor(v, device="cuda"), lambda a: a.data_ptr()),
    "cupy dlpack": (cupy.from_dlpack, lambda array: array.data.ptr),
    "cupy interface": (cupy.asarray, lambda array: array.data.ptr),
    "jax dlpack": (jax.dlpack.from_dlpack, lambda array: array.unsafe_buffer_pointer()),
    "jax asarray": (jax.numpy.asarray, lambda array: array.unsafe_buffer_pointer()),
}


@pytest.mark.parametrize("way", IMPORTS)
def test_an_array_shares_its_buffer_and_keeps_it(daemon: Daemon, client: Client, way: str) -> None:
    load, address = IMPORTS[way]
    with client.allocate(4 * COUNT) as buffer:
        torch.from_dlpack(buffer.view("int32")).fill_(3)
        torch.cuda.synchronize()
        array = load(buffer.view("int32", (1024, 1024)))
        assert address(array) == buffer.ptr
    assert (int(array.sum()), daemon.held()) == (3 * COUNT, 4 * MIB)
    del array
    assert eventually(lambda: gc.collect() >= 0 and daemon.held() == 0)


def test_jax_reads_the_array_interface_in_place(client: Client) -> None:
    with client.allocate(4 * COUNT) as buffer:
        torch.from_dlpack(buffer.view("int32")).fill_(3)
        torch.cuda.synchronize()
        interface = buffer.view("int32").__cuda_array_interface__
        array = jax.numpy.asarray(types.SimpleNamespace(__cuda_array_interface__=interface))
        assert (array.unsafe_buffer_pointer(), int(array.sum())) == (buffer.ptr, 3 * COUNT)


@pytest.mark.parametrize("way", IMPORTS)
def test_a_consumer_sees_the_producers_slow_work(client: Client, way: str) -> None:
    load, buffer, producer = IMPORTS[way][0], client.allocate(4 * COUNT), torch.cuda.Stream()
    target = torch.from_dlpack(buffer.view("int32")).fill_(0)
    torch.cuda.synchronize()
    assert int(load(buffer.view("int32")).sum()) == 0  # Compiles the sum.
    with torch.cuda.stream(producer):
        torch.cuda._sleep(500_000_000)
        target.fill_(1)
    assert not producer.query()
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        assert int(load(buffer.view("int32", stream=producer)).sum()) == COUNT


@pytest.mark.parametrize("way", [way for way in IMPORTS if way != "torch interface"])
def test_a_sealed_buffer_is_read_in_place(client: Client, way: str) -> None:
    load, address = IMPORTS[way]
    with client.create_shared("ones", dtype="int32", shape=COUNT) as shared:
        torch.from_dlpack(shared).fill_(1)
        shared.seal(torch.cuda.current_stream())
        array = load(shared)
        assert (address(array), int(array.sum())) == (shared.ptr, COUNT)


def test_torch_refuses_a_sealed_buffer_by_the_array_interface(client: Client) -> None:
    with client.create_shared("zeros", dtype="int32", shape=COUNT) as shared:
        shared.seal()
        with pytest.raises(TypeError, match="read only"):
            torch.as_tensor(shared, device="cuda")


@pytest.fixture
def allocator(client: Client) -> Iterator[Any]:
    yield membroker.cupy.install(client)
    cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)


def test_cupy_allocates_within_the_cap_and_gives_way(daemon: Daemon, allocator: Any) -> None:
    with cupy.cuda.Stream(non_blocking=True):
        ones = cupy.ones(768 * MIB // 4, "int32")
        assert int(ones.sum()) == ones.size and daemon.held() >= 768 * MIB
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="capped") as refusal:
        cupy.ones(512 * MIB, "uint8")
    assert isinstance(refusal.value, membroker.OutOfMemoryError) and refusal.value.failure
    del ones, refusal
    assert membroker.connect("capped").allocate(GIB, wait=PATIENCE).size == GIB


def test_numba_allocates_within_the_cap(daemon: Daemon) -> None:
    code = """
        import numpy, warnings
        warnings.simplefilter("ignore")
        # numba-cuda 0.30 compiles nothing without this name, which NumPy 2.5 dropped.
        vars(numpy).setdefault("row_stack", numpy.vstack)
        from numba import cuda

        allocator = membroker.numba.install(membroker.connect("capped"))

        @cuda.jit
        def double(values):
            values[cuda.grid(1)] *= 2

        source = numpy.arange(1 << 20, dtype="int32")
        half = cuda.to_device(source)[1 << 19 :]
        double[2048, 256](half)
        print((half.copy_to_host() == 2 * source[1 << 19 :]).all())
        print(allocator.heap().report().used_bytes, cuda.current_context().get_memory_info().total)
        del half
        print(allocator.heap().report().used_bytes)
        for call in (lambda: cuda.device_array(2 << 30, "uint8"), membroker.numba.install):
            try:
                call()
            except membroker.Error as error:
                print(type(error).__name__)
    """
    assert run(code).split() == [
        "True",
        str(4 * MIB),
        str(GIB),
        "0",
        "OutOfMemoryError",
        "StateError",
    ]
