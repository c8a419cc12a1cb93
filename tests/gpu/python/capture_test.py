"""Graph captures with CuPy's and Numba's arrays in heaps, on a real GPU. checks.sh runs it."""

from collections.abc import Iterator
from typing import Any

import cupy
import pytest
from support import Daemon, eventually, run

import membroker
from membroker import Client

COUNT = 1 << 16


@pytest.fixture
def allocator(client: Client) -> Iterator[Any]:
    yield membroker.cupy.install(client)
    cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize("input_on_default_stream", [False, True])
def test_cupy_replays_a_graph_whose_input_and_temporaries_were_dropped(
    allocator: Any, attached: bool, input_on_default_stream: bool
) -> None:
    heap, stream = allocator.heap(), cupy.cuda.Stream(non_blocking=True)
    members = [heap.attach(stream)] if attached else []
    with cupy.cuda.Stream.null if input_on_default_stream else stream:
        source = cupy.full(COUNT, 3, "int32")
        assert int((source * 2 + 1)[0]) == 7  # Compiles the kernels.

    with stream:
        stream.begin_capture()
        result = source * 2 + 1
        del source
        graph = stream.end_capture()

    # These would take the place of the dropped arrays if they could.
    rivals: list[Any] = []
    for on in (stream, cupy.cuda.Stream.null):
        with on:
            rivals.extend(cupy.full(COUNT, 99, "int32") for _ in range(4))
        on.synchronize()
    graph.launch(stream)
    stream.synchronize()
    assert (result.get() == 7).all()
    assert all((rival.get() == 99).all() for rival in rivals)

    del graph, result, rivals
    assert eventually(lambda: heap.report().used_bytes + heap.report().graph_bytes == 0)
    assert heap.report().quarantined_bytes == 0
    for member in members:
        member.close()


@pytest.mark.parametrize("owner", ["numba", "another library"])
def test_numba_replays_a_graph_whose_temporary_was_dropped(daemon: Daemon, owner: str) -> None:
    code = """
        import ctypes, numpy, sys, warnings
        warnings.simplefilter("ignore")
        # numba-cuda 0.30 compiles nothing without this name, which NumPy 2.5 dropped.
        vars(numpy).setdefault("row_stack", numpy.vstack)
        from numba import cuda

        membroker.numba.install(membroker.connect("capped"))
        driver = ctypes.CDLL("libcuda.so.1")
        handle, graph, executable = (ctypes.c_void_p() for _ in range(3))

        @cuda.jit
        def fill(values):
            values[cuda.grid(1)] = 1

        fill[4, 256](cuda.device_array(1024, "int32"))
        cuda.synchronize()
        if sys.argv[-1] == "numba":
            stream, keywords = cuda.stream(), {}
            handle.value = int(stream)
        else:
            assert driver.cuStreamCreate(ctypes.byref(handle), 1) == 0
            stream = cuda.external_stream(handle.value)
            keywords = {"stream": stream}

        assert driver.cuStreamBeginCapture_v2(handle, 2) == 0  # The relaxed mode.
        temporary = cuda.device_array(1024, "int32", **keywords)
        fill[4, 256, stream](temporary)
        del temporary
        assert driver.cuStreamEndCapture(handle, ctypes.byref(graph)) == 0
        flags = ctypes.c_ulonglong(0)
        assert driver.cuGraphInstantiateWithFlags(ctypes.byref(executable), graph, flags) == 0

        rivals = [cuda.to_device(numpy.full(1024, 99, "int32")) for _ in range(4)]
        cuda.synchronize()
        assert driver.cuGraphLaunch(executable, handle) == 0
        cuda.synchronize()
        print(all((rival.copy_to_host() == 99).all() for rival in rivals))
    """
    assert run(code, owner).split() == ["True"]
