"""Shared buffers: memory that one process fills and seals, and others then map by its name."""

import types
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from membroker import _native
from membroker._base.arguments import Size, Stream, Wait, nanoseconds, stream_handle
from membroker._base.enums import SharedState
from membroker._base.errors import InvalidArgumentError, NotFoundError, StateError
from membroker._base.layout import Layout, Shape
from membroker._memory.client_device import ClientBase, ClientDevice
from membroker._memory.view import Memory, Region, View, WriteProtection

# The modes and flags of membroker/shared.h.
OPEN, CREATE, GET_OR_CREATE = range(3)
_KEEP, _AFTER_STREAM, _PUBLIC, _EVICTABLE = 1, 2, 4, 8


@dataclass(frozen=True, slots=True)
class SharedEntry:
    """A line of `membroker buffer list`. `pids` have the buffer open, or fill it."""

    name: str
    state: SharedState
    kept: bool
    id: int
    device_index: int
    waiters: int
    size_bytes: int
    charged_bytes: int
    domain: str
    home: str
    owner: str
    tensor_count: int
    pids: tuple[int, ...]
    idle_ns: int
    public: bool
    evictable: bool


def owner_text(owner: str | int | None) -> str | None:
    """A user's name or uid, as the library takes it."""
    if isinstance(owner, bool) or not isinstance(owner, str | int | None):
        raise TypeError(f"{owner!r} is not a user; give a name or a uid")
    return None if owner is None else str(owner)


def _table(
    dtype: object, shape: Shape | None, tensors: Mapping[str, Layout] | None
) -> Mapping[str, Layout]:
    if dtype is None and shape is None:
        for name, layout in (tensors or {}).items():
            if not isinstance(layout, Layout):
                raise TypeError(f"the tensor {name!r} is {layout!r}; describe it with a Layout")
        return tensors or {}
    if dtype is None or shape is None or tensors is not None:
        raise InvalidArgumentError("give both a dtype and a shape, or else a table of tensors")
    return {"": Layout(dtype, shape)}


class SharedBuffer(Memory):
    """One use of a name: a claim on it, a buffer being filled, or a sealed one held open.

    Closing it before it is sealed passes the name on, and publishes nothing.
    """

    def __init__(
        self,
        client: ClientBase,
        name: str,
        mode: int,
        wait: Wait,
        *,
        owner: str | int | None = None,
        keep: bool = False,
        public: bool = False,
        evictable: bool = False,
    ) -> None:
        options = {"mode": mode, "wait_ns": nanoseconds(wait), "owner": owner_text(owner)}
        super().__init__(_native.shared_open(client._handle, name, options))
        self._client = client
        self._seal_defaults = {_KEEP: keep, _PUBLIC: public, _EVICTABLE: evictable}
        self._protection = WriteProtection()
        self._refresh()

    def _refresh(self) -> None:
        self._info: dict[str, Any] = _native.shared_get_info(self._handle)
        self._protection.readonly = self.state == SharedState.SEALED
        vars(self).pop("tensors", None)
        if self.state != SharedState.CLAIMED and "_client_device" not in vars(self):
            self._client_device = ClientDevice(self._client, self._info["device"])

    @property
    def name(self) -> str:
        return str(self._info["name"])

    @property
    def state(self) -> SharedState:
        return SharedState.from_number(self._info["state"])

    @property
    def created(self) -> bool:
        """Whether this object fills the buffer, or did."""
        return self.state == SharedState.CLAIMED or bool(self._info["created"])

    @property
    def kept(self) -> bool:
        return bool(self._info["kept"])

    @property
    def id(self) -> int:
        """0 until it is sealed. A name that is used again gets another."""
        return int(self._info["id"])

    @property
    def device(self) -> int:
        """This process's ordinal."""
        return int(self._info["device"])

    @property
    def ptr(self) -> int:
        return self._region().address

    @property
    def size(self) -> int:
        return int(self._info["size_bytes"])

    @property
    def charged_size(self) -> int:
        return int(self._info["charged_bytes"])

    @property
    def user_data(self) -> bytes:
        return bytes(self._info["user_data"])

    @cached_property
    def tensors(self) -> Mapping[str, Layout]:
        """In their creator's order. A buffer that is one array has the one name ""."""
        table = {tensor["name"]: Layout._from_library(tensor) for tensor in self._info["tensors"]}
        return types.MappingProxyType(table)

    def tensor(self, name: str, *, stream: Stream = None) -> View:
        """One array of the table. A consumer waits for the work in `stream`."""
        if name not in self.tensors:
            raise NotFoundError(
                f"the shared buffer {self.name!r} has no tensor {name!r}; its `tensors` lists them"
            )
        return self._view(self._region(), self.tensors[name], stream)

    def allocate(
        self,
        size: Size | None = None,
        *,
        dtype: object = None,
        shape: Shape | None = None,
        tensors: Mapping[str, Layout] | None = None,
        user_data: bytes = b"",
        device: int | str = 0,
        wait: Wait = 0,
    ) -> None:
        """Gives a claim zeroed memory: `size` bytes, or just what the array or the table needs."""
        table = _table(dtype, shape, tensors)
        if size is None and not table:
            raise InvalidArgumentError("give a size, a dtype and a shape, or a table of tensors")
        client_device = ClientDevice(self._client, device)
        count = client_device.bytes(max(t.end for t in table.values()) if size is None else size)
        metadata = {
            "tensors": [
                {
                    "name": name,
                    "dtype": layout.dtype,
                    "offset_bytes": layout.offset,
                    "shape": layout.shape,
                    "strides": layout.strides,
                }
                for name, layout in table.items()
            ],
            "user_data": memoryview(user_data).tobytes(),
        }
        options = {"device": client_device.device, "wait_ns": nanoseconds(wait)}
        _native.shared_allocate(self._client._handle, self._handle, count, metadata, options)
        self._refresh()

    def seal(
        self,
        stream: Stream = None,
        *,
        keep: bool | None = None,
        public: bool | None = None,
        evictable: bool | None = None,
    ) -> None:
        """Waits for the work in `stream`, by default for all, and lets others open the buffer.

        Nothing may write to it afterwards. With `keep`, it outlives its last user; if it is also
        `evictable`, only until others need its room. With `public`, other users can open it by
        naming its owner. Each defaults to what `get_or_create_shared` was given, else to False.
        """
        flags = 0 if stream is None else _AFTER_STREAM
        for flag, given in ((_KEEP, keep), (_PUBLIC, public), (_EVICTABLE, evictable)):
            if self._seal_defaults[flag] if given is None else given:
                flags |= flag
        handle = None if stream is None else stream_handle(stream)
        _native.shared_seal(self._handle, {"flags": flags, "stream": handle})
        self._refresh()

    def free_after(self, stream: Stream) -> None:
        """Closes the buffer without blocking. It stays open until the stream's work is done."""
        _native.buffer_free_after(_native.shared_get_buffer(self._handle), stream_handle(stream))
        self.close()

    def _region(self) -> Region:
        if self.state == SharedState.CLAIMED and not self.closed:
            raise StateError(
                f"the shared buffer {self.name!r} has no memory yet; allocate it first"
            )
        pin, info = _native.shared_get_buffer(self._handle), self._info
        return Region(
            pin, info["data"], info["size_bytes"], self._client_device.gpu, self._protection
        )

    def _default_layout(self, region: Region) -> Layout:
        return self.tensors[""] if list(self.tensors) == [""] else super()._default_layout(region)

    def __repr__(self) -> str:
        state = "closed" if self.closed else self.state
        return f"<membroker.SharedBuffer {self.name!r}, {state}, of {self.size} bytes>"
