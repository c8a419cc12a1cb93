"""Storing PyTorch tensors and a description of them in a shared buffer, and opening it again."""

import contextlib
import gc
import json
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch

from membroker._base.arguments import Wait
from membroker._base.enums import Backend
from membroker._base.errors import InvalidArgumentError, StateError
from membroker._client import Client, connect
from membroker._memory.client_device import daemon_device
from membroker._memory.shared_buffer import SharedBuffer
from membroker._torch.packing import pack, unpack

Device: TypeAlias = int | str | torch.device | None

# The buffer's user data is a JSON object, with its format under this key. It is never a pickle,
# which would run the creator's code in every other process.
FORMAT_KEY = "membroker.torch"
STATE_DICT_FORMAT, MODEL_FORMAT = 1, 2

# The addresses of the shared buffers that this process's tensors use, by the id of their View.
_mapped: dict[int, range] = {}


class Contents(NamedTuple):
    """What to store. The description fits JSON."""

    tensors: Mapping[str, torch.Tensor]
    description: Mapping[str, Any]


class Stored(NamedTuple):
    """An open buffer. Its tensors keep it open. `format` is None if another program made it."""

    name: str
    format: int | None
    tensors: dict[str, torch.Tensor]
    description: Any
    device: torch.device


def is_shared(tensor: torch.Tensor) -> bool:
    """Whether the tensor's data lies in a shared buffer."""
    if tensor.layout != torch.strided or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    address = tensor.data_ptr()
    return any(address in addresses for addresses in list(_mapped.values()))


def check_json(what: str, value: object) -> None:
    """Raises TypeError unless JSON brings `value` back as it is."""
    with contextlib.suppress(TypeError, ValueError):
        if json.loads(json.dumps(value)) == value:
            return
    raise TypeError(f"{what} is a {type(value).__name__}; only what JSON holds can be shared")


def connected(client: Client | None) -> contextlib.AbstractContextManager[Client]:
    """The caller's client, which stays open, or else a temporary one."""
    return connect() if client is None else contextlib.nullcontext(client)


def ordinal(client: Client, device: Device) -> int:
    on_gpu = client.device_info(daemon_device(0)).backend == Backend.CUDA
    if isinstance(device, str | torch.device):
        named = torch.device(device)
        if named.type != ("cuda" if on_gpu else "cpu"):
            raise InvalidArgumentError(
                f"the daemon serves {'GPU' if on_gpu else 'host'} memory, not that of '{named}'; "
                "leave `device` out"
            )
        device = named.index
    if device is not None:
        return int(device)
    return int(torch.cuda.current_device()) if on_gpu else 0


def open_or_fill(
    name: str,
    contents: Callable[[], Contents],
    *,
    device: Device,
    client: Client | None,
    keep: bool,
    public: bool,
    owner: str | int | None,
    wait: Wait,
) -> Stored:
    """Opens `owner`'s buffer, or else this user's, which is filled with `contents` if missing."""
    if public and owner is not None:
        raise InvalidArgumentError(
            f"`public` is for the maker of a buffer, and owner={owner!r} for a reader; give one"
        )
    with connected(client) as attached:
        wanted = ordinal(attached, device)

        def fill(shared: SharedBuffer) -> None:
            _write(shared, contents(), wanted, wait)
            # The private copy is unreachable now, but may be in a cycle and in PyTorch's cache.
            gc.collect()
            if torch.cuda.is_initialized():
                torch.cuda.empty_cache()

        if owner is None:
            # `contents` can make the buffer again, so the daemon may evict it when nobody uses it.
            opened = attached.get_or_create_shared(
                name, fill, keep=keep, evictable=keep, public=public, wait=wait
            )
        else:
            opened = attached.open_shared(name, owner=owner, wait=wait)
        with opened:
            if opened.size and opened.device != wanted:
                raise StateError(
                    f"the shared buffer {name!r} is on device {opened.device}, not {wanted}; "
                    "give each device's copy a name of its own"
                )
            return _read(opened)


def _as_byte_tensor(shared: SharedBuffer) -> torch.Tensor:
    """The whole buffer as one tensor of bytes.

    It uses a legacy DLPack capsule, which every PyTorch accepts. The read-only flag that those
    lack would not help, since PyTorch has no read-only tensors.
    """
    view = shared.view("uint8")
    _mapped[id(view)] = range(view.ptr, view.ptr + shared.size)
    weakref.finalize(view, _mapped.pop, id(view))
    return torch.from_dlpack(view._capsule(view, versioned=False))


def _write(shared: SharedBuffer, contents: Contents, device: int, wait: Wait) -> None:
    table, copies, size = pack(contents.tensors)
    description = json.dumps(contents.description, separators=(",", ":")).encode()
    shared.allocate(size, tensors=table, user_data=description, device=device, wait=wait)
    whole = _as_byte_tensor(shared)
    for source, offset in copies:
        whole[offset : offset + len(source)].copy_(source)


def _read(shared: SharedBuffer) -> Stored:
    description: Any = None
    with contextlib.suppress(ValueError):
        description = json.loads(shared.user_data)
    version = description.get(FORMAT_KEY) if isinstance(description, dict) else None
    if version is None and not shared.tensors:
        raise StateError(
            f"the shared buffer {shared.name!r} holds no tensors; remove it, or use another name"
        )
    if version not in (None, STATE_DICT_FORMAT, MODEL_FORMAT):
        raise StateError(f"a newer membroker made the shared buffer {shared.name!r}; update this")
    whole = _as_byte_tensor(shared)
    return Stored(shared.name, version, unpack(shared.tensors, whole), description, whole.device)
