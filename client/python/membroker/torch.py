"""One copy of a model's weights for all the processes of a GPU."""

import contextlib
import gc
import json
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from membroker._client import Client, connect
from membroker._errors import InvalidArgumentError, StateError
from membroker._layout import Layout
from membroker._names import Backend
from membroker._shared import SharedBuffer
from membroker._site import daemon_device
from membroker._torch_layout import plan, rebuild
from membroker._values import Wait

__all__ = ["share"]

# The key and the version of what `share` writes, as JSON, in the buffer's user data.
_FORMAT_KEY, _FORMAT = "membroker.torch", 1


def share(
    name: str,
    load: Callable[[], Mapping[str, Any] | torch.nn.Module],
    *,
    device: int | str | torch.device | None = None,
    client: Client | None = None,
    keep: bool = True,
    wait: Wait = "30m",
) -> OrderedDict[str, Any]:
    """Returns a state dict whose tensors live in the shared buffer `name`, and are read-only.

    Only the first process calls `load`, which returns a state dict or a module, on any device.
    The others wait for it. Pass the result to `load_state_dict(..., assign=True)`, of a model on
    which `eval()` and `requires_grad_(False)` are called, so that nothing writes to the weights.
    Normalization layers' running statistics are each process's own.

    `device` is the current GPU by default. With `keep`, the buffer outlives its users until it is
    removed. `wait` limits the wait for another's `load`, and that for memory.
    """
    if not callable(load):
        raise TypeError(
            "`load` must be a function that returns the state dict, not the dict itself"
        )
    with connect() if client is None else contextlib.nullcontext(client) as attached:
        ordinal = _ordinal(attached, device)

        def fill(shared: SharedBuffer) -> None:
            _fill(shared, load(), ordinal, wait)
            # The private copy is unreachable now, but may be in a cycle and in PyTorch's cache.
            gc.collect()
            if torch.cuda.is_initialized():
                torch.cuda.empty_cache()

        with attached.get_or_create_shared(name, fill, keep=keep, wait=wait) as opened:
            if opened.size and opened.device != ordinal:
                raise StateError(
                    f"the shared buffer {name!r} is on device {opened.device}, not {ordinal}; "
                    "give each device's copy a name of its own"
                )
            return _state_dict(opened)


def _ordinal(client: Client, device: int | str | torch.device | None) -> int:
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


def _whole(shared: SharedBuffer) -> torch.Tensor:
    """PyTorch has no read-only tensors, so every version of it may have a legacy capsule."""
    view = shared.view("uint8")
    return torch.from_dlpack(view._capsule(view, versioned=False))


def _tied_parameters(state: Mapping[str, Any], table: Mapping[str, Layout]) -> list[str]:
    uses = Counter(table.values())
    return [n for n in table if uses[table[n]] > 1 and isinstance(state[n], torch.nn.Parameter)]


def _describe(state: Mapping[str, Any], parameters: list[str] | None) -> bytes:
    """What is no tensor. Unpickling would run the creator's code in every other process."""
    values = {key: value for key, value in state.items() if not isinstance(value, torch.Tensor)}
    for key, value in values.items():
        with contextlib.suppress(TypeError, ValueError):
            if json.loads(json.dumps(value)) == value:
                continue
        if isinstance(value, Mapping) and any(map(torch.is_tensor, value.values())):
            raise TypeError(
                f"the entry {key!r} is a dict of tensors; have `load` return that state dict "
                f"itself, as in checkpoint[{key!r}]"
            )
        raise TypeError(
            f"the entry {key!r} is a {type(value).__name__}; only tensors and what JSON holds "
            "can be shared"
        )
    description = {
        _FORMAT_KEY: _FORMAT,
        "values": values,
        "positions": [position for position, key in enumerate(state) if key in values],
        "parameters": parameters,
        "modules": getattr(state, "_metadata", None),
    }
    return json.dumps(description).encode()


def _fill(shared: SharedBuffer, loaded: object, device: int, wait: Wait) -> None:
    state = loaded.state_dict(keep_vars=True) if isinstance(loaded, torch.nn.Module) else loaded
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise TypeError(
            f"`load` returned a {type(loaded).__name__}; return a module, or a dict by names"
        )
    table, copies, size = plan({k: v for k, v in state.items() if isinstance(v, torch.Tensor)})
    # An ordinary state dict does not tell parameters from buffers.
    tells = state is not loaded or any(isinstance(v, torch.nn.Parameter) for v in state.values())
    description = _describe(state, _tied_parameters(state, table) if tells else None)
    shared.allocate(size, tensors=table, user_data=description, device=device, wait=wait)
    whole = _whole(shared)
    for source, offset in copies:
        whole[offset : offset + len(source)].copy_(source)


def _state_dict(shared: SharedBuffer) -> OrderedDict[str, Any]:
    description: Any = {}
    with contextlib.suppress(ValueError):
        description = json.loads(shared.user_data)
    version = description.get(_FORMAT_KEY) if isinstance(description, dict) else None
    if version is None and not shared.tensors:
        raise StateError(
            f"the shared buffer {shared.name!r} holds no tensors; remove it, or use another name"
        )
    if version not in (None, _FORMAT):
        raise StateError(f"a newer membroker made the shared buffer {shared.name!r}; update this")
    if version is None:
        return OrderedDict(rebuild(shared.tensors, _whole(shared), None))
    parameters = None if description["parameters"] is None else set(description["parameters"])
    entries = list(rebuild(shared.tensors, _whole(shared), parameters).items())
    for position, entry in zip(
        description["positions"], description["values"].items(), strict=True
    ):
        entries.insert(position, entry)
    state: Any = OrderedDict(entries)
    if description["modules"] is not None:
        state._metadata = OrderedDict(description["modules"])
    return state  # type: ignore[no-any-return]
