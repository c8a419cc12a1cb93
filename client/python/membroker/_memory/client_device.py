"""How a client names and looks up devices. Buffers and heaps need no more of `Client` than this."""

from functools import cached_property

from membroker import _native
from membroker._base import dataclass_reader
from membroker._base.arguments import Size, byte_count
from membroker._base.enums import Backend
from membroker._base.owner import Owner
from membroker._base.reports import DeviceInfo

_BY_DAEMON_INDEX = 0x40000000


def daemon_device(index: int) -> int:
    """Names a device by its index in the daemon's list, rather than by this process's ordinal."""
    return _BY_DAEMON_INDEX + index


class ClientBase(Owner):
    """The base class of `Client`. It owns the client's handle, and looks up its devices."""

    def __init__(self, handle: _native.Handle) -> None:
        super().__init__(handle)
        self._devices: dict[int, DeviceInfo] = {}

    def find_device(self, uuid: str) -> int:
        """This process's ordinal of the device with that UUID."""
        return _native.client_find_device(self._handle, uuid)

    def device_info(self, device: int | str = 0) -> DeviceInfo:
        ordinal = self._ordinal(device)
        if self.closed or ordinal not in self._devices:
            fields = _native.client_get_device(self._handle, ordinal)
            self._devices[ordinal] = dataclass_reader.read(DeviceInfo, fields)
        return self._devices[ordinal]

    def _ordinal(self, device: int | str) -> int:
        return self.find_device(device) if isinstance(device, str) else device


class ClientDevice:
    """One device of one client. It keeps the client, and so its callbacks, from being collected."""

    def __init__(self, client: ClientBase, device: int | str) -> None:
        self.client = client
        self.device = client._ordinal(device)
        self.info = client.device_info(self.device)

    @cached_property
    def gpu(self) -> int | None:
        """The CUDA ordinal, which may take the driver to find; None on the host backend."""
        if self.info.backend == Backend.HOST:
            return None
        if self.device < _BY_DAEMON_INDEX:
            return self.device
        return self.client.find_device(self.info.uuid)

    def bytes(self, size: Size) -> int:
        """`size` as a number of bytes. A percentage is one of this device's total."""
        return byte_count(size, lambda: self.info.total_bytes)
