"""Buffers, which are whole segments, and reservations, which are charges without memory."""

from typing import TYPE_CHECKING

from membroker import _native
from membroker._base.arguments import Size, Stream, Wait, nanoseconds, stream_handle
from membroker._base.errors import StateError
from membroker._base.owner import Owner
from membroker._memory.client_device import ClientDevice
from membroker._memory.view import Memory, Region

if TYPE_CHECKING:
    from typing_extensions import Self


class _DeviceSlot:
    """A buffer's device. All references to the buffer share one slot, so `bind` updates all."""

    def __init__(self, client_device: ClientDevice | None) -> None:
        self.client_device = client_device


class Buffer(Memory):
    """One reference to a segment. The last one to end waits for the device's work, and frees it."""

    def __init__(self, handle: _native.Handle, client_device: ClientDevice | None) -> None:
        super().__init__(handle)
        self._slot = _DeviceSlot(client_device)

    @classmethod
    def placeholder(cls) -> "Self":
        """A buffer without memory, which can be shared before it is bound."""
        return cls(_native.buffer_create_placeholder(), None)

    @property
    def id(self) -> int:
        return int(_native.buffer_get_info(self._handle)["id"])

    @property
    def ptr(self) -> int:
        """0 until a lazy buffer is resolved, or a placeholder bound."""
        return int(_native.buffer_get_info(self._handle)["data"])

    @property
    def size(self) -> int:
        return int(_native.buffer_get_info(self._handle)["size_bytes"])

    @property
    def charged_size(self) -> int:
        return int(_native.buffer_get_info(self._handle)["charged_bytes"])

    @property
    def device_index(self) -> int:
        """In the daemon's list."""
        return int(_native.buffer_get_info(self._handle)["device_index"])

    @property
    def ipc_handle(self) -> bytes | None:
        """A cudaIpcMemHandle_t, if the segment has one."""
        info = _native.buffer_get_info(self._handle)
        return bytes(info["ipc_handle"]) if info["has_ipc_handle"] else None

    def resolve(self, wait: Wait = 0) -> int:
        """Backs a lazy buffer, unless that has happened, and returns its address."""
        return _native.buffer_resolve(self._handle, nanoseconds(wait))

    def share(self) -> "Self":
        """Another reference to the same memory."""
        other = type(self)(_native.buffer_retain(self._handle), None)
        other._slot = self._slot
        return other

    def bind(self, reserved: "Buffer") -> None:
        """Moves the segment of `reserved`, which has no other references, to this placeholder."""
        if not isinstance(reserved, Buffer):
            raise TypeError(f"{reserved!r} is not a Buffer")
        _native.buffer_bind(self._handle, reserved._handle)
        self._slot.client_device, reserved._slot.client_device = reserved._slot.client_device, None

    def free_after(self, stream: Stream) -> None:
        """Closes the buffer without blocking. Its memory lasts until the stream's work is done."""
        _native.buffer_free_after(self._handle, stream_handle(stream))

    def _region(self) -> Region:
        pin = _native.buffer_retain(self._handle)
        info, client_device = _native.buffer_get_info(pin), self._slot.client_device
        if client_device is None or not info["data"]:
            pin.close()
            raise StateError("the buffer has no memory yet; resolve or bind it first")
        return Region(pin, info["data"], info["size_bytes"], client_device.gpu)

    def __repr__(self) -> str:
        return f"<membroker.Buffer {'closed' if self.closed else f'of {self.size} bytes'}>"


class Reservation(Owner):
    """A charge for memory that the program gets from the driver itself. Closing it ends that."""

    def __init__(self, handle: _native.Handle, client_device: ClientDevice) -> None:
        super().__init__(handle)
        self._client_device = client_device

    @property
    def id(self) -> int:
        return int(_native.reservation_get_info(self._handle)["id"])

    @property
    def size(self) -> int:
        return int(_native.reservation_get_info(self._handle)["size_bytes"])

    def grow(self, by: Size, *, wait: Wait = 0) -> None:
        _native.reservation_grow(self._handle, self._client_device.bytes(by), nanoseconds(wait))

    def grow_ahead(self, by: Size, *, preferred: Size, slack: Size = 0, wait: Wait = 0) -> int:
        """Grows by at least `by`, and up to `preferred` if there is room. Returns by how much."""
        options = {
            "wait_ns": nanoseconds(wait),
            "preferred_bytes": self._client_device.bytes(preferred),
            "slack_bytes": self._client_device.bytes(slack),
        }
        return _native.reservation_grow_ahead(self._handle, self._client_device.bytes(by), options)

    def shrink(self, by: Size, *, slack: Size | None = None) -> None:
        """`slack` declares how much of the rest the program has not allocated."""
        count = self._client_device.bytes(by)
        if slack is None:
            _native.reservation_shrink(self._handle, count)
        else:
            _native.reservation_shrink_to_slack(
                self._handle, count, self._client_device.bytes(slack)
            )

    def set_slack(self, slack: Size) -> None:
        self.shrink(0, slack=slack)
