"""The allocator behind `membroker.cupy` and `membroker.numba`."""

import gc

from membroker._base.arguments import Stream, Wait, nanoseconds
from membroker._base.enums import Backend
from membroker._base.errors import OutOfMemoryError, StateError
from membroker._client import Client, connect
from membroker._memory.heap import Block, Heap
from membroker._memory.submission import is_capturing


class Allocator:
    """A heap on each GPU that a framework uses. Idle memory goes back when others need it."""

    def __init__(self, client: Client | None, wait: Wait) -> None:
        nanoseconds(wait)
        self.client = connect() if client is None else client
        if self.client.device_info().backend != Backend.CUDA:
            raise StateError(
                f"the daemon at {self.client.info.socket!r} serves host memory; this allocator "
                "needs one with the cuda backend"
            )
        self._wait = wait
        self._heaps: dict[int, Heap] = {}

    def heap(self, device: int = 0) -> Heap:
        if device not in self._heaps:
            self._heaps.setdefault(device, self.client.heap(device))
        return self._heaps[device]

    def allocate(self, size: int, device: int, stream: Stream) -> Block:
        try:
            return self.heap(device).allocate(size, stream, wait=self._wait)
        except OutOfMemoryError:
            # Arrays in reference cycles may be all that is in the way.
            used = self.heap(device).report().used_bytes
            gc.collect()
            if self.heap(device).report().used_bytes >= used:
                raise
        return self.heap(device).allocate(size, stream)

    def keep_for_capture(self, value: object, device: int, stream: int) -> None:
        """If `stream` is capturing, keeps `value` alive for as long as its graph.

        A heap sees only the stream that a block is allocated and freed on. A framework may use the
        block on another.
        """
        if is_capturing(stream):
            self.client.park_after(stream, value, device=device)
