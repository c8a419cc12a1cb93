"""`status()`, the operator's view. generate_status.py makes its records from the .proto files."""

import os

from membroker import _native
from membroker._base.errors import Error
from membroker._base.protobuf_reader import Message
from membroker._status_records import Status, read_Status


def status(socket: str | os.PathLike[str] | None = None) -> Status:
    """Every device with its domains, clients and waiters. The caller joins no domain for it."""
    reply = _native.read_status(None if socket is None else os.fspath(socket))
    try:
        return read_Status(Message(reply))
    except ValueError as error:
        raise Error(f"the daemon's status is malformed: {error}") from None
