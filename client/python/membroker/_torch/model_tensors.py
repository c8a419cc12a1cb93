"""Listing and replacing the tensors of a model, including those outside its state dict."""

from collections.abc import Callable, Container, Iterator
from typing import Any, TypeAlias

import torch

from membroker._torch.copy_on_write import copy_parameters_on_write
from membroker._torch.tensor_store import is_shared

_Replace: TypeAlias = Callable[[str, torch.Tensor], torch.Tensor]

# What Module itself keeps in every instance: its tables of tensors, children and hooks.
_BOOKKEEPING = frozenset(vars(torch.nn.Module()))


def modules(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """Every module under each of its names, with the prefix of its attributes: "", "layers.0."."""
    for name, module in model.named_modules(remove_duplicate=False):
        yield f"{name}." if name else "", module


def attributes(module: torch.nn.Module) -> dict[str, Any]:
    """The plain attributes that the module's own code has set."""
    return {key: value for key, value in vars(module).items() if key not in _BOOKKEEPING}


def replace_tensors(model: torch.nn.Module, replace: _Replace) -> None:
    """Replaces each tensor by `replace(name, tensor)`, once for each name that it has.

    It covers parameters, buffers and plain attributes, and the lists, tuples and dicts in those.
    """
    for prefix, module in modules(model):
        for table, entries in (
            (module._parameters, dict(module._parameters)),
            (module._buffers, dict(module._buffers)),
            (vars(module), attributes(module)),
        ):
            for key, value in entries.items():
                table[key] = _replaced(prefix + key, value, replace, ())


def _replaced(name: str, value: Any, replace: _Replace, parents: tuple[int, ...]) -> Any:
    if isinstance(value, torch.Tensor):
        return replace(name, value)
    if not isinstance(value, list | tuple | dict) or id(value) in parents:
        return value
    changes = {}
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, torch.Tensor | list | tuple | dict):
            new = _replaced(f"{name}[{key!r}]", item, replace, (*parents, id(value)))
            if new is not item:
                changes[key] = new
    if not isinstance(value, tuple):
        for key, new in changes.items():
            value[key] = new
    elif changes:
        make = getattr(value, "_make", type(value))  # A named tuple has `_make`.
        return make([changes.get(index, item) for index, item in enumerate(value)])
    return value


def named_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """All that `replace_tensors` covers."""
    found: dict[str, torch.Tensor] = {}
    replace_tensors(model, found.setdefault)
    return found


def copy_writable_tensors(
    model: torch.nn.Module, writable: Container[str] = (), read_only: Container[str] = ()
) -> None:
    """Gives the model its own copy of each shared tensor that a forward pass may write.

    Those are the names in `writable`, and all others but parameters and the names in `read_only`.
    Tensors with a storage in common are copied together, or else all stay shared. Any other
    parameter is copied when one of its own methods is about to write to it.
    """
    copy_parameters_on_write()
    shared = {name: tensor for name, tensor in named_tensors(model).items() if is_shared(tensor)}
    # With max_norm, an embedding rescales the rows that it looks up, even in eval mode.
    rescaled = {
        f"{prefix}weight"
        for prefix, module in modules(model)
        if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag)
        and module.max_norm is not None
    }
    written, constant = set(), set()
    for name, tensor in shared.items():
        if name in writable or name in rescaled:
            written.add(_storage_key(tensor))
        elif name in read_only or isinstance(tensor, torch.nn.Parameter):
            constant.add(_storage_key(tensor))
    constant -= written

    storages: dict[tuple[int, int], torch.UntypedStorage] = {}
    copies: dict[int, torch.Tensor] = {}
    for tensor in shared.values():
        key = _storage_key(tensor)
        if key in constant or id(tensor) in copies:
            continue
        if key not in storages:
            storages[key] = tensor.untyped_storage().clone()
        copy = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        copy.set_(storages[key], tensor.storage_offset(), tensor.shape, tensor.stride())
        if isinstance(tensor, torch.nn.Parameter):
            copy = torch.nn.Parameter(copy, tensor.requires_grad)
        copies[id(tensor)] = copy
    if copies:
        replace_tensors(model, lambda _, tensor: copies.get(id(tensor), tensor))


def _storage_key(tensor: torch.Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.nbytes()
