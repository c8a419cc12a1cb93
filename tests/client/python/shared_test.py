"""Named shared buffers."""

import contextlib
import io
import math
import signal
from typing import Any

import numpy
import pytest
from support import MIB, Daemon, Script, eventually, run

import membroker
from membroker import Client, Layout, SharedBuffer


def publish(client: Client, name: str, data: bytes, keep: bool = False) -> SharedBuffer:
    shared = client.create_shared(name, len(data))
    memoryview(shared)[:] = data
    shared.seal(keep=keep)
    return shared


def test_another_process_reads_an_array_by_name(daemon: Daemon, client: Client) -> None:
    with client.create_shared("table", dtype="int16", shape=(2, 3), user_data=b"v\0") as shared:
        numpy.from_dlpack(shared)[:] = [[1, 2, 3], [4, 5, 6]]
        with pytest.raises(membroker.TimedOutError, match="table"):
            client.open_shared("table")
        shared.seal(keep=True)
    code = """
        import numpy
        shared = membroker.connect().open_shared("table")
        print(numpy.from_dlpack(shared).tolist(), shared.user_data, shared.created, shared.kept)
    """
    assert run(code) == r"[[1, 2, 3], [4, 5, 6]] b'v\x00' False True"
    [entry] = client.list_shared()
    assert (entry.name, entry.state, entry.size_bytes, entry.domain) == (
        "table",
        "sealed",
        12,
        "capped",
    )
    assert daemon.device().domain("capped").shared_bytes == 2 * MIB
    client.remove_shared("table")
    assert eventually(lambda: daemon.held() == 0)


def test_a_table_keeps_its_order_and_its_overlaps(client: Client) -> None:
    table = {
        "z": Layout("float32", (2, 2)),
        "transposed": Layout("float32", (2, 2), strides=(1, 2)),
        "größe": Layout("int64", (), offset=16),
    }
    with client.create_shared("model", tensors=table) as shared:
        numpy.asarray(shared.tensor("z"))[:] = [[1, 2], [3, 4]]
        shared.seal(stream=7)
        opened = client.open_shared("model")
    assert (list(opened.tensors.items()), opened.size) == (list(table.items()), 24)
    assert numpy.asarray(opened.tensor("transposed")).tolist() == [[1, 3], [2, 4]]
    with pytest.raises(LookupError, match="'model' has no tensor 'y'"):
        opened.tensor("y")


def test_a_sealed_buffer_is_read_only_by_every_protocol(client: Client) -> None:
    shared = publish(client, "text", b"fixed")
    for array in (numpy.from_dlpack(shared), numpy.asarray(shared), numpy.asarray(shared.view())):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
    assert memoryview(shared).readonly
    with pytest.raises(BufferError, match="read-only"):
        shared.__dlpack__()


def test_a_view_from_before_the_seal_is_read_only_after_it(client: Client) -> None:
    shared = client.create_shared("text", 4)
    view = shared.view()
    assert numpy.from_dlpack(view).flags.writeable
    shared.seal()
    assert not (numpy.from_dlpack(view).flags.writeable or numpy.asarray(view).flags.writeable)


@pytest.mark.parametrize("shape", [(), (2, 3), (0, 2)])
def test_the_buffer_protocol_has_the_arrays_type_and_shape(
    client: Client, shape: tuple[int, ...]
) -> None:
    for dtype in (name for name, kind in membroker._base.layout.DATA_TYPES.items() if kind.typestr):
        expected = numpy.arange(1, 1 + math.prod(shape)).reshape(shape).astype(dtype)
        table = {"": Layout(dtype, shape, offset=16)}
        with client.create_shared(dtype, 256, tensors=table) as shared:
            array = numpy.asarray(shared)
            array[...] = expected
            assert (array.dtype, array.shape) == (expected.dtype, shape)
            assert numpy.array_equal(numpy.from_dlpack(shared), expected)
            assert bytes(shared) == expected.tobytes()
            assert io.BytesIO(bytes(999)).readinto(shared) == 256


def test_what_the_buffer_protocol_cannot_describe_is_not_lent_as_bytes(client: Client) -> None:
    shared = client.create_shared("columns", tensors={"": Layout("int16", (2, 3), strides=(1, 2))})
    assert numpy.asarray(shared).strides == (2, 4)
    with pytest.raises(BufferError, match="use DLPack"):
        memoryview(shared)
    with pytest.raises(TypeError, match="bfloat16"):
        numpy.asarray(client.create_shared("halves", dtype="bfloat16", shape=4))


@pytest.mark.parametrize(("options", "kept"), [({}, True), ({"keep": False}, False)])
def test_a_fill_that_seals_keeps_the_buffer_as_asked(
    client: Client, options: dict[str, Any], kept: bool
) -> None:
    def fill(shared: SharedBuffer) -> None:
        shared.allocate(8)
        shared.seal(7, **options)

    with client.get_or_create_shared("own", fill, keep=True) as shared:
        assert shared.kept == kept
    assert len(client.list_shared()) == kept


def test_an_array_keeps_a_removed_buffer(daemon: Daemon, client: Client) -> None:
    with publish(client, "text", b"intact", keep=True) as shared:
        array = numpy.from_dlpack(shared)
    client.remove_shared("text")
    assert (array.tobytes(), daemon.held()) == (b"intact", 2 * MIB)
    del array
    assert daemon.held() == 0


def test_bad_input_is_named_and_leaves_no_claim(client: Client) -> None:
    with pytest.raises(membroker.NotFoundError, match="missing"):
        client.open_shared("missing")
    with pytest.raises(membroker.NotFoundError, match="missing"):
        client.remove_shared("missing")
    with publish(client, "taken", b"x") as shared, pytest.raises(FileExistsError, match="taken"):
        client.create_shared("taken", 1)
    for use in (shared.view, shared.seal, lambda: shared.ptr, lambda: bytes(shared)):
        with pytest.raises(membroker.ClosedError):
            use()
    bad: list[dict[str, Any]] = [
        {"size": 8, "dtype": "float32", "shape": 3},
        {"size": 8, "tensors": {"a": Layout("uint8", 1, offset=8)}},
        {"size": 8, "dtype": "float32"},
        {"size": 8, "user_data": bytes(4 * MIB)},
        {"size": 8, "tensors": {"\udc80": Layout("uint8", 1)}},
        {},
    ]
    for options in bad:
        with pytest.raises(membroker.InvalidArgumentError):
            client.create_shared("bad", **options)
    with pytest.raises(membroker.InvalidArgumentError):
        client.create_shared("", 8)
    with pytest.raises(membroker.OutOfMemoryError):
        client.create_shared("bad", "2GiB")
    with pytest.raises(ZeroDivisionError):
        client.get_or_create_shared("bad", lambda shared: 1 / 0)
    with pytest.raises(membroker.StateError):
        client.get_or_create_shared("bad", lambda shared: None)
    assert client.list_shared() == []


RACER = """
    def fill(shared):
        shared.allocate(5)
        if sys.argv[1] == "stall":
            print("filling")
            sys.stdin.read()
        memoryview(shared)[:] = b"whole"

    try:
        shared = membroker.connect().get_or_create_shared("raced", fill, keep=True)
        print(bytes(shared).decode(), shared.created)
    except KeyboardInterrupt:
        print("interrupted")
        sys.stdin.read()
"""


def test_one_racer_takes_over_from_a_killed_filler(client: Client) -> None:
    with contextlib.ExitStack() as scripts:
        first = scripts.enter_context(Script(RACER, "stall"))
        assert first.line() == "filling"
        impatient = scripts.enter_context(Script(RACER, "fill"))
        assert eventually(lambda: client.list_shared()[0].waiters == 1)
        racers = [scripts.enter_context(Script(RACER, "fill")) for _ in range(3)]
        assert eventually(lambda: client.list_shared()[0].waiters == 4)
        impatient.process.send_signal(signal.SIGINT)
        assert impatient.line() == "interrupted"
        first.process.kill()
        assert sorted(racer.finish() for racer in racers) == ["whole False"] * 2 + ["whole True"]
