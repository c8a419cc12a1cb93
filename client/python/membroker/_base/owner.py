"""The base class of every object that wraps a handle of the C library."""

from typing import TYPE_CHECKING

from membroker._native import Handle

if TYPE_CHECKING:
    from typing_extensions import Self


class Owner:
    """Owns a handle of the library until it is closed or collected.

    Every method is thread-safe. Closing ends the waits of other threads with ClosedError.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    @property
    def closed(self) -> bool:
        return self._handle.closed

    def close(self) -> None:
        """Does nothing the second time."""
        self._handle.close()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise TypeError(
            f"a membroker {type(self).__name__} cannot be pickled or copied; another process "
            "must connect for itself, and open shared buffers by name"
        )
