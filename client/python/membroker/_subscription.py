"""Following failure records as the daemon writes them: the result of `Client.watch_failures`."""

from typing import TYPE_CHECKING

from membroker import _native
from membroker._base.arguments import Wait, nanoseconds
from membroker._base.errors import ClosedError
from membroker._base.events import Event, read_event
from membroker._base.owner import Owner

if TYPE_CHECKING:
    from typing_extensions import Self


class Subscription(Owner):
    """The failure records of all clients that this user may see. Iterating ends when it is closed.

    `lost` counts the records that were overwritten before they were read.
    """

    lost = 0

    def next(self, wait: Wait = None) -> Event | None:
        """The next record, or None if none came in time."""
        event, failure, lost = _native.subscription_next(self._handle, nanoseconds(wait))
        self.lost += lost
        return read_event(event, failure) if event["sequence"] else None

    def __iter__(self) -> "Self":
        return self

    def __next__(self) -> Event:
        try:
            while (event := self.next()) is None:
                pass
        except ClosedError:
            raise StopIteration from None
        return event
