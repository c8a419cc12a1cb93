"""The exceptions. Each is also the built-in one that a Python programmer would expect."""

from typing import Any

from membroker._base.events import Failure, read_failure


class Error(Exception):
    """Any failure of membroker's. Raised directly if the driver or the operating system failed."""


class InvalidArgumentError(Error, ValueError):
    """A value that the call cannot take, or one past a stated limit."""


class OutOfMemoryError(Error, MemoryError):
    """A refusal. `failure` is None if the driver had no memory for a context or a mapping."""

    def __init__(self, message: str, failure: Failure | None = None) -> None:
        Exception.__init__(self, message)
        self.failure = failure

    def __reduce__(self) -> tuple[Any, ...]:
        return OutOfMemoryError, (str(self), self.failure)


class NoDaemonError(Error, ConnectionError):
    """Nothing answers on the socket. Memory that is mapped stays usable."""


class NotFoundError(Error, LookupError):
    """An unknown domain, device, shared buffer or tensor."""


class AlreadyExistsError(Error, FileExistsError):
    """A shared buffer has the name already."""


class PermissionDeniedError(Error, PermissionError):
    """The socket, the domain or the shared buffer is closed to this user."""


class StateError(Error, RuntimeError):
    """The state of the object, or of the process, forbids the call."""


class ClosedError(Error, ValueError):
    """The object was closed, before the call or while that waited."""


class ForkedError(StateError):
    """The caller is a forked child of a process that has used membroker or gRPC."""


class TimedOutError(Error, TimeoutError):
    """The wait ended while another process was still filling the shared buffer."""


# By the codes of membroker/base.h. The extension module adds -1.
_BY_CODE: dict[int, type[Error]] = {
    -1: ClosedError,
    1: InvalidArgumentError,
    2: OutOfMemoryError,
    3: NoDaemonError,
    4: NotFoundError,
    5: PermissionDeniedError,
    6: StateError,
    7: InvalidArgumentError,
    8: ForkedError,
    11: AlreadyExistsError,
    12: TimedOutError,
}


def from_code(code: int, message: str, failure: dict[str, Any] | None) -> Error:
    """The exception that the extension module raises for a failed call."""
    if failure is not None:
        return OutOfMemoryError(message, read_failure(failure))
    return _BY_CODE.get(code, Error)(message)
