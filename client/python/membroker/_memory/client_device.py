from functools import cached_property
from typing import TYPE_CHECKING

from membroker._base.arguments import Size, byte_count
from membroker._base.enums import Backend

if TYPE_CHECKING:
    from membroker._base.reports import DeviceInfo
    from membroker._client import Client

_BY_DAEMON_INDEX = 0x40000000


def daemon_device(index: int) -> int:
    """Names a device by its index in the daemon's list, rather than by this process's ordinal."""
    return _BY_DAEMON_INDEX + index


class ClientDevice:
    """One device of one client. It keeps the client, and so its callbacks, from being collected."""

    def __init__(self, client: "Client", device: int | str) -> None:
        self.client = client
        self.device = client.find_device(device) if isinstance(device, str) else device
        self.info: DeviceInfo = client.device_info(self.device)

    @cached_property
    def gpu(self) -> int | None:
        """The CUDA ordinal, which may take the driver to find; None on the host backend."""
        if self.info.backend == Backend.HOST:
            return None
        if self.device < _BY_DAEMON_INDEX:
            return self.device
        return self.client.find_device(self.info.uuid)

    def bytes(self, size: Size) -> int:
        return byte_count(size, lambda: self.info.total_bytes)
