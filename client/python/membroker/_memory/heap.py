"""Heaps, which carve stream-ordered blocks from segments, and their members and scopes."""

import contextlib
import os
from collections.abc import Callable, Iterator

from membroker import _native
from membroker._base import dataclass_reader
from membroker._base.arguments import (
    LEGACY_STREAM,
    PER_THREAD_STREAM,
    Size,
    Stream,
    Wait,
    limit,
    nanoseconds,
    stream_handle,
)
from membroker._base.owner import Owner
from membroker._base.reports import HeapReport, MemberReport
from membroker._memory.client_device import ClientDevice
from membroker._memory.view import Memory, Producer, Region


def _free_on(handle: int) -> int:
    """The stream on which to free a block of the stream `handle`.

    Any thread may free the block, so a per-thread stream is replaced by the legacy stream, which
    waits for that of every thread.
    """
    return LEGACY_STREAM if handle == PER_THREAD_STREAM else handle


class Block(Memory):
    """Memory of a heap, for work on `stream`. Closing it never waits for that work.

    It is reused in its stream's order once it and all its views are gone.
    """

    def __init__(
        self, handle: _native.Handle, client_device: ClientDevice, size: int, stream: Stream
    ) -> None:
        super().__init__(handle)
        if stream is not None:
            handle.keep(stream)
        self._client_device = client_device
        self.size = size
        self.stream = stream

    @property
    def ptr(self) -> int:
        return self._handle.address

    def free_on(self, stream: Stream) -> None:
        """Closes the block after the work in `stream`, before which all its uses are ordered."""
        handle = _free_on(stream_handle(stream))
        self._handle.keep(stream)
        _native.block_move(self._handle, handle)
        self.close()

    def _region(self) -> Region:
        return Region(self._handle.pin(), self.ptr, self.size, self._client_device.gpu)

    def _producer(self, stream: Stream) -> Producer:
        return Producer(self.stream if stream is None else stream, stream_handle(self.stream))

    def __repr__(self) -> str:
        return f"<membroker.Block {'closed' if self.closed else f'of {self.size} bytes'}>"


class Heap(Owner):
    """A stream-ordered allocator. Once it is closed, its memory goes back with its last block."""

    def __init__(self, handle: _native.Handle, client_device: ClientDevice) -> None:
        super().__init__(handle)
        self._client_device = client_device

    def allocate(self, size: Size, stream: Stream = None, *, wait: Wait = 0) -> Block:
        """A block for `stream`, counted against the oldest member that is attached to it."""
        return self._allocate_block(_native.heap_allocate, self._handle, size, stream, wait)

    def attach(self, stream: Stream, *, max: Size | None = None, name: str = "") -> "Member":
        """A limit on `stream`. While it lasts, allocating and freeing there need no fence."""
        options = {"max": limit(max), "name": name}
        handle = _native.heap_attach(self._handle, stream_handle(stream), options)
        handle.keep(stream)
        return Member(handle, self, stream)

    def scope(self, *, max: Size | None = None, name: str = "") -> "Scope":
        """A limit without a stream of its own."""
        return Scope(_native.heap_open_scope(self._handle, {"max": limit(max), "name": name}), self)

    def trim(self, size: Size = "unlimited") -> int:
        """Gives idle segments back until `size` has gone, and returns how many bytes did."""
        return _native.heap_trim(self._handle, self._client_device.bytes(size))

    def report(self) -> HeapReport:
        return dataclass_reader.read(HeapReport, _native.heap_get_report(self._handle))

    @contextlib.contextmanager
    def recording(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Writes the allocations and frees of its `with` block to a file for `membroker replay`."""
        _native.heap_start_recording(self._handle, os.fspath(path))
        try:
            yield
        finally:
            if not self.closed:
                _native.heap_stop_recording(self._handle)

    def _allocate_block(
        self,
        allocate: Callable[[_native.Handle, int, _native.Handle, int, int, int], _native.Handle],
        source: _native.Handle,
        size: Size,
        stream: Stream,
        wait: Wait,
    ) -> Block:
        count, on = self._client_device.bytes(size), stream_handle(stream)
        handle = allocate(self._handle, _free_on(on), source, count, on, nanoseconds(wait))
        return Block(handle, self._client_device, count, stream)


class _Limit(Owner):
    """A limit inside a heap. Its blocks outlast it."""

    def __init__(self, handle: _native.Handle, heap: Heap) -> None:
        super().__init__(handle)
        self._heap = heap

    def report(self) -> MemberReport:
        return dataclass_reader.read(MemberReport, _native.member_get_report(self._handle))


class Scope(_Limit):
    def allocate(self, size: Size, stream: Stream = None, *, wait: Wait = 0) -> Block:
        return self._heap._allocate_block(
            _native.member_allocate_on, self._handle, size, stream, wait
        )


class Member(_Limit):
    def __init__(self, handle: _native.Handle, heap: Heap, stream: Stream) -> None:
        super().__init__(handle, heap)
        self.stream = stream

    def allocate(self, size: Size, *, wait: Wait = 0) -> Block:
        return self._heap._allocate_block(
            _native.member_allocate_on, self._handle, size, self.stream, wait
        )

    def begin_capture(self) -> None:
        """Optional, before the stream begins or joins a capture: lets it use free blocks."""
        _native.member_begin_capture(self._handle)

    def end_capture(self, graph: int | None) -> None:
        """Takes the cudaGraph_t before it is instantiated, or None if the capture failed."""
        _native.member_end_capture(self._handle, graph)
