"""Sharing a state dict, and keeping a model that is assigned its tensors from going wrong."""

import functools
from collections import Counter, OrderedDict
from collections.abc import Container, Mapping
from typing import Any

import torch

from membroker._base.errors import StateError
from membroker._torch.meta_device import guard, meta_tensors, replace_meta_devices
from membroker._torch.model_tensors import copy_writable_tensors
from membroker._torch.tensor_store import (
    FORMAT_KEY,
    MODEL_FORMAT,
    STATE_DICT_FORMAT,
    Contents,
    Stored,
    check_json,
    is_shared,
)

# What a normalization layer writes in each forward pass, until its model is put in eval mode.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def contents(loaded: object) -> Contents:
    """What to store of the result of `load`."""
    state = loaded.state_dict(keep_vars=True) if isinstance(loaded, torch.nn.Module) else loaded
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise TypeError(
            f"`load` returned a {type(loaded).__name__}; return a module, or a dict by names"
        )
    tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
    values = {key: value for key, value in state.items() if key not in tensors}
    for key, value in values.items():
        if isinstance(value, Mapping) and any(map(torch.is_tensor, value.values())):
            raise TypeError(
                f"the entry {key!r} is a dict of tensors; have `load` return that state dict "
                f"itself, as in checkpoint[{key!r}]"
            )
        check_json(f"the entry {key!r}", value)
    parameters = [key for key, value in tensors.items() if isinstance(value, torch.nn.Parameter)]
    starts = {key: t.data_ptr() for key, t in tensors.items() if t.layout == torch.strided}
    uses = Counter(starts.values())
    tied = [key for key in parameters if key in starts and uses[starts[key]] > 1]
    description = {
        FORMAT_KEY: STATE_DICT_FORMAT,
        "values": values,
        "positions": [position for position, key in enumerate(state) if key in values],
        # An ordinary state dict does not tell parameters from buffers.
        "parameters": tied if parameters or state is not loaded else None,
        "modules": getattr(state, "_metadata", None),
    }
    return Contents(tensors, description)


def read(stored: Stored) -> OrderedDict[str, Any]:
    if stored.format == MODEL_FORMAT:
        raise StateError(
            f"the shared buffer {stored.name!r} holds a whole model; open it with "
            "membroker.torch.share_model, or use another name"
        )
    if stored.format is None:
        return OrderedDict(_tensor_entries(stored.tensors, None))
    description = stored.description
    parameters = None if description["parameters"] is None else set(description["parameters"])
    entries = _tensor_entries(stored.tensors, parameters)
    for position, entry in zip(
        description["positions"], description["values"].items(), strict=True
    ):
        entries.insert(position, entry)
    state: Any = OrderedDict(entries)
    if description["modules"] is not None:
        state._metadata = OrderedDict(description["modules"])
    return state  # type: ignore[no-any-return]


def _tensor_entries(
    tensors: Mapping[str, torch.Tensor], parameters: Container[str] | None
) -> list[tuple[str, Any]]:
    """Running statistics become private copies, and tied parameters get one Parameter.

    `parameters` has the tied names that were Parameters. If it is None, all floats count.
    """
    statistics = {id(t): t.clone() for n, t in tensors.items() if n.split(".")[-1] in _STATISTICS}
    uses = Counter(map(id, tensors.values()))
    tied: dict[int, torch.Tensor] = {}
    entries = []
    for name, tensor in tensors.items():
        floating = tensor.is_floating_point() or tensor.is_complex()
        if id(tensor) in statistics:
            entries.append((name, statistics[id(tensor)]))
        elif uses[id(tensor)] > 1 and (floating if parameters is None else name in parameters):
            # load_state_dict would wrap a plain tensor anew for each of its names.
            parameter = torch.nn.Parameter(tensor, requires_grad=False)
            entries.append((name, tied.setdefault(id(tensor), parameter)))
        else:
            entries.append((name, tensor))
    return entries


@functools.cache
def watch_load_state_dict() -> None:
    """Wraps `Module.load_state_dict`, once, to follow up on calls that assign shared tensors.

    A state dict does not say what it lacks, or which of its tensors a forward pass writes. Only
    the model knows, and PyTorch has no global hook that sees a model being loaded.
    """
    original = torch.nn.Module.load_state_dict

    @functools.wraps(original)
    def load_state_dict(
        self: torch.nn.Module, state_dict: Any, strict: bool = True, assign: bool = False
    ) -> Any:
        result = original(self, state_dict, strict, assign)
        assigned = filter(torch.is_tensor, state_dict.values() if assign else ())
        if (shared := next(filter(is_shared, assigned), None)) is not None:
            copy_writable_tensors(self)
            replace_meta_devices(self, shared.device)
            for name, tensor in list(meta_tensors(self)):
                guard(
                    tensor,
                    f"the tensor {name!r} of {type(self).__name__} has no data: it was built on "
                    "the meta device and is not in the shared state dict; get the model from "
                    "membroker.torch.share_model or share_pretrained, which share every tensor",
                )
        return result

    torch.nn.Module.load_state_dict = load_state_dict
