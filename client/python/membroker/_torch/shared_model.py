"""Sharing a whole model: storing the loaded one, and giving its tensors to a freshly built one."""

import ast
import fnmatch
import json
import math
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from membroker._base.errors import InvalidArgumentError, StateError
from membroker._torch import hugging_face
from membroker._torch.meta_device import TensorRecorder, guard, meta_tensors, replace_meta_devices
from membroker._torch.model_tensors import (
    attributes,
    copy_writable_tensors,
    modules,
    named_tensors,
    replace_tensors,
)
from membroker._torch.tensor_store import FORMAT_KEY, MODEL_FORMAT, Contents, Stored, check_json

_Model = TypeVar("_Model", bound=torch.nn.Module)

_LISTED_DIFFERENCES = 8
_OUT_OF_REACH = "keep it in a buffer or an attribute of a module, or make it with device='cpu'"


def build_empty(build: Callable[[], _Model]) -> _Model:
    """Calls `build` on the meta device, where its weights take no memory and no time."""
    if isinstance(build, torch.nn.Module) or not callable(build):
        raise TypeError(
            f"`build` must be a function that makes the model, but is a {type(build).__name__}"
        )
    try:
        with torch.device("meta"), TensorRecorder() as recorder:
            model: _Model = build()
    except RuntimeError as error:
        note = (
            "membroker calls `build` on the meta device, where tensors have no data. If it needs "
            "their data, have it make the model inside `with torch.device('cpu'):`."
        )
        if sys.version_info >= (3, 11):
            error.add_note(note)
        else:
            error.args = (f"{error}\n{note}",)
        raise
    if not issubclass(type(model), torch.nn.Module):
        raise TypeError(f"`build` returned a {type(model).__name__}; return a module")
    # Before it has shared weights, because some modules write to theirs when their mode changes.
    model.eval()
    # What `build` has put outside the model, such as in a global cache, never gets data.
    own = set(map(id, named_tensors(model).values()))
    for tensor in list(recorder.alive.values()):
        if id(tensor) not in own:
            guard(tensor, _no_data(f"a tensor of shape {tuple(tensor.shape)}"))
    return model


def _no_data(what: str) -> str:
    return f"`build` made {what} on the meta device, where it has no data; {_OUT_OF_REACH}"


def matching(model: torch.nn.Module, option: str, patterns: Iterable[str]) -> set[str]:
    """The names of the model's tensors that match any of the patterns."""
    matched: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        names = [n for n in named_tensors(model) if n == pattern or fnmatch.fnmatchcase(n, pattern)]
        if not names:
            raise InvalidArgumentError(
                f"`{option}` has {pattern!r}, which matches no tensor of the model; "
                "give a whole name or a pattern, such as 'head.*'"
            )
        matched.update(names)
    return matched


def _as_model(loaded: object, build: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    if isinstance(loaded, torch.nn.Module):
        return loaded
    if not isinstance(loaded, Mapping):
        raise TypeError(
            f"`load` returned a {type(loaded).__name__}; return the model, or its state dict"
        )
    # A real model has the values of the tensors that a state dict leaves out.
    model = build()
    try:
        model.load_state_dict(loaded, assign=True)
    except RuntimeError as error:
        raise InvalidArgumentError(
            f"the state dict from `load` does not fit the model from `build`: {error}"
        ) from error
    return model


def contents(
    result: object, build: Callable[[], torch.nn.Module], built: torch.nn.Module
) -> Contents:
    """What to store of the `result` of `load`. It is refused unless `built` could take it."""
    loaded = _as_model(result, build)
    loaded.eval()
    tensors = named_tensors(loaded)
    for name, tensor in tensors.items():
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta:
            raise InvalidArgumentError(
                f"the tensor {name!r} is a {type(tensor).__name__}, which other processes cannot "
                "make again; share a model of plain tensors and Parameters"
            )
    extra_states = {p: module.get_extra_state() for p, module in _with_extra_state(loaded).items()}
    for prefix, state in extra_states.items():
        check_json(f"the extra state of {_label(prefix)}", state)
    # Most modules have the same settings as many others, and the user data's size is limited.
    distinct: dict[str, int] = {}
    indices = {
        prefix: distinct.setdefault(json.dumps(_settings(module)), len(distinct))
        for prefix, module in modules(loaded)
    }
    description = {
        FORMAT_KEY: MODEL_FORMAT,
        "settings": list(map(json.loads, distinct)),
        "modules": indices,
        "non_parameters": [name for name, tensor in tensors.items() if not _is_parameter(tensor)],
        "on_host": _kept_on_host(loaded, tensors),
        "extra_states": extra_states,
        "attributes": _changed_attributes(loaded, built),
        "transformers": hugging_face.describe(loaded),
    }
    _prepare(built, tensors, description, "the model from `load`", "")
    return Contents(tensors, description)


def assign(
    model: torch.nn.Module, stored: Stored, writable: Container[str], read_only: Container[str]
) -> None:
    """Replaces every tensor of the built `model` by the stored one of its name."""
    if stored.format != MODEL_FORMAT:
        raise StateError(
            f"the shared buffer {stored.name!r} holds a state dict or other tensors, not a whole "
            "model; remove it with `membroker buffer rm`, or use another name"
        )
    origin = f"the shared buffer {stored.name!r}"
    _prepare(model, stored.tensors, stored.description, origin, ", or use another name")

    on_host = set(stored.description["on_host"])
    converted: dict[tuple[int, bool], torch.Tensor] = {}

    def convert(name: str, built: torch.Tensor) -> torch.Tensor:
        """Tied names have one stored tensor, and so get one result."""
        tensor = stored.tensors[name]
        key = id(tensor), _is_parameter(built)
        if key not in converted:
            if _is_parameter(built):
                tensor = torch.nn.Parameter(tensor, requires_grad=False)
            converted[key] = tensor.cpu() if name in on_host else tensor
        return converted[key]

    empty = named_tensors(model)
    expected = {name: convert(name, built) for name, built in empty.items()}
    replace_tensors(model, lambda name, _: expected[name])
    for name, built in empty.items():
        guard(built, _no_data(f"another reference to {name!r}"))
    if merged := [name for name, t in named_tensors(model).items() if t is not expected[name]]:
        raise InvalidArgumentError(
            f"`build` uses one module in several places, but {origin} has separate tensors for "
            f"them: {_listed(map(repr, merged), ', ')}; make `build` and `load` give the same model"
        )
    if left := dict(meta_tensors(model)):
        raise InvalidArgumentError(_no_data(f"a tensor inside {_listed(map(repr, left), ', ')}"))
    replace_meta_devices(model, stored.device)
    copy_writable_tensors(model, writable, read_only)


def _prepare(
    model: torch.nn.Module,
    tensors: Mapping[str, torch.Tensor],
    description: Mapping[str, Any],
    origin: str,
    other_remedy: str,
) -> None:
    """Gives the built `model` the stored state that is no tensor, and checks that it matches."""
    for prefix, module in _with_extra_state(model).items():
        if prefix in description["extra_states"]:
            module.set_extra_state(description["extra_states"][prefix])
    differences = [
        *_tensor_differences(model, tensors, set(description["non_parameters"])),
        *_module_differences(model, description),
    ]
    if differences:
        raise InvalidArgumentError(
            f"the model from `build` differs from {origin}: {_listed(differences, '; ')}; "
            f"make `build` and `load` give the same model{other_remedy}"
        )
    for prefix, module in modules(model):
        for key, literal in description["attributes"].get(prefix, {}).items():
            vars(module)[key] = ast.literal_eval(literal)
    hugging_face.restore(model, description["transformers"])


def _tensor_differences(
    model: torch.nn.Module, tensors: Mapping[str, torch.Tensor], non_parameters: Container[str]
) -> Iterator[str]:
    built = named_tensors(model)
    yield from (f"`build` lacks the tensor {name!r}" for name in tensors if name not in built)
    for name, tensor in built.items():
        if name not in tensors:
            yield f"only `build` has the tensor {name!r}"
        elif _is_parameter(tensor) == (name in non_parameters):
            yield f"the tensor {name!r} is a parameter in only one of them"
        elif tensor.shape != tensors[name].shape:
            shapes = f"{tuple(tensor.shape)}, not {tuple(tensors[name].shape)}"
            yield f"`build` gives the tensor {name!r} the shape {shapes}"


def _module_differences(model: torch.nn.Module, description: Mapping[str, Any]) -> Iterator[str]:
    built, indices = dict(modules(model)), description["modules"]
    yield from (f"`build` lacks {_label(prefix)}" for prefix in indices if prefix not in built)
    for prefix, module in built.items():
        if prefix not in indices:
            yield f"only `build` has {_label(prefix)}"
            continue
        stored = description["settings"][indices[prefix]]
        for key, value in _settings(module).items():
            # As text, so that a tuple equals its list, and NaN equals itself.
            if key in stored and _text(value) != _text(stored[key]):
                values = f"{_text(value)[:80]}, not {_text(stored[key])[:80]}"
                yield f"`build` gives {_label(prefix)} the {key} {values}"


def _settings(module: torch.nn.Module) -> dict[str, Any]:
    """What decides a module's output besides its tensors, as far as that can be compared."""
    own = attributes(module)
    settings = {
        "class": type(module).__name__,
        "number of hooks": len(module._forward_pre_hooks) + len(module._forward_hooks),
        "replaced methods": sorted(k for k in own if callable(getattr(type(module), k, None))),
    }
    for key, value in own.items():
        if not key.startswith("_") and key != "name_or_path" and _is_plain(value):
            settings[f"attribute {key}"] = value
    return settings | hugging_face.settings(module)


def _is_plain(value: object) -> bool:
    """A number, a string or None, or a tuple of those. Other attributes are taken from `load`."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str)


def _is_literal(value: Any, depth: int = 8) -> bool:
    """Whether `ast.literal_eval` can make `value` again from its repr."""
    if type(value) in (list, tuple, set, dict):
        items = [*value, *value.values()] if type(value) is dict else value
        return depth > 0 and all(_is_literal(item, depth - 1) for item in items)
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) in (bool, int, str, bytes)


def _changed_attributes(
    loaded: torch.nn.Module, built: torch.nn.Module
) -> dict[str, dict[str, str]]:
    """The plain data that `load` has given each module and `build` has not, as Python literals."""
    before = {prefix: attributes(module) for prefix, module in modules(built)}
    changed: dict[str, dict[str, str]] = {}
    for prefix, module in modules(loaded):
        was = {k: repr(v) for k, v in before.get(prefix, {}).items() if _is_literal(v)}
        for key, value in attributes(module).items():
            # transformers leaves this mark on every module, and reads it only while it loads.
            if key != "_is_hf_initialized" and _is_literal(value) and repr(value) != was.get(key):
                changed.setdefault(prefix, {})[key] = repr(value)
    return changed


def _kept_on_host(model: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """The tensors that a model whose parameters are all on a GPU keeps in host memory."""
    on_gpu = {parameter.is_cuda for parameter in model.parameters()} == {True}
    return [name for name, tensor in tensors.items() if on_gpu and tensor.is_cpu]


def _with_extra_state(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    default = torch.nn.Module.get_extra_state
    return {p: module for p, module in modules(model) if type(module).get_extra_state != default}


def _is_parameter(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter)


def _text(value: object) -> str:
    return json.dumps(value, sort_keys=True)


def _label(prefix: str) -> str:
    return f"the module {prefix.removesuffix('.')!r}" if prefix else "the model"


def _listed(items: Iterable[str], separator: str) -> str:
    shown = list(items)
    if len(shown) > _LISTED_DIFFERENCES:
        shown[_LISTED_DIFFERENCES:] = [f"and {len(shown) - _LISTED_DIFFERENCES} more"]
    return separator.join(shown)
