"""Keeping Python objects alive while work that is queued on a CUDA stream still uses them."""

import ctypes
import functools

from membroker import _native
from membroker._base.owner import Owner
from membroker._memory.view import Memory

_CAPTURE_STATUS_ACTIVE = 1


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def is_capturing(handle: int) -> bool:
    """Whether the stream, which must exist, is recording its work into a graph."""
    status = ctypes.c_int()
    result = _driver().cuStreamIsCapturing(ctypes.c_void_p(handle), ctypes.byref(status))
    return result == 0 and status.value == _CAPTURE_STATUS_ACTIVE


def payload(value: object) -> object:
    """An object that keeps `value` usable, even if `value` is memory and is closed meanwhile."""
    return value._region() if isinstance(value, Memory) else (value,)


class Submission(Owner):
    """Keeps what some work on one stream uses. Closing it waits for the stream, unless complete."""

    def retain(self, value: object) -> None:
        _native.submission_retain(self._handle, payload(value))

    def record(self, value: object) -> None:
        """As `retain`, but while the stream is capturing, the graph keeps `value`."""
        _native.submission_record(self._handle, payload(value))

    def complete(self) -> None:
        """Lets go of everything, because the caller knows that the work has finished."""
        _native.submission_complete(self._handle)
