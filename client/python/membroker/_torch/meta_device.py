"""Finding tensors that were left on the meta device, and making their use an error.

A meta tensor has a shape but no data. Some PyTorch operators take one beside real tensors without
complaint, and return uninitialized memory: an embedding with meta indices is one.
"""

import functools
import gc
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from membroker._base.errors import StateError
from membroker._torch.model_tensors import attributes, modules
from membroker._torch.tensor_store import is_shared

if TYPE_CHECKING:
    from typing_extensions import Self

# `Module.to_empty` compares a meta tensor with its replacement by this, which reads no data.
_COMPARES_TYPES = torch._has_compatible_shallow_copy_type
_READS_DEVICE = torch.Tensor.device.__get__


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


@functools.cache
def _refuse_meta_inputs() -> None:
    """From now on, a module with shared parameters raises StateError if it is given a meta tensor.

    Code that has read a guarded tensor's device can make new tensors there, which have no guard.
    The check slows every call of a module a little, so other programs do without it.
    """

    def check(module: torch.nn.Module, inputs: object) -> None:
        has_meta = any(not isinstance(t, _Guarded) and t.is_meta for t in _tensors_in(inputs))
        if has_meta and any(map(is_shared, module.parameters(recurse=False))):
            raise StateError(
                f"the input of a shared {type(module).__name__} has no data: it was made on the "
                "device of a tensor that was left on the meta device; get the model from "
                "membroker.torch.share_model or share_pretrained, which share every tensor"
            )

    torch.nn.modules.module.register_module_forward_pre_hook(check)


class _Guarded:
    """A meta tensor that raises StateError when it meets real data, as do those derived from it."""

    _membroker_message: str

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        _types: object,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        keywords = dict(keywords or {})
        with torch._C.DisableTorchFunctionSubclass():
            inputs = list(_tensors_in((arguments, keywords)))
            guarded = [t for t in inputs if t.is_meta and isinstance(t, _Guarded)]
            if not guarded or function is _COMPARES_TYPES:
                return function(*arguments, **keywords)
            if function == _READS_DEVICE:
                _refuse_meta_inputs()
            message = guarded[0]._membroker_message
            if not all(tensor.is_meta for tensor in inputs):
                raise StateError(message)
            try:
                result = function(*arguments, **keywords)
            except RuntimeError as error:  # Such as from copying it to a real device.
                raise StateError(message) from error
            for tensor in _tensors_in(result):
                guard(tensor, message)
            return result

    def __deepcopy__(self, memo: object) -> "Self":
        return self


class _GuardedTensor(_Guarded, torch.Tensor):  # type: ignore[misc]
    pass


class _GuardedParameter(_Guarded, torch.nn.Parameter):  # type: ignore[misc]
    pass


_GUARDED_CLASSES = {torch.Tensor: _GuardedTensor, torch.nn.Parameter: _GuardedParameter}


def guard(tensor: torch.Tensor, message: str) -> None:
    """If `tensor` is on the meta device, makes any later use of its data raise `message`.

    The tensor changes in place, so this holds wherever it is referenced. Replacing it stays
    possible, and so does never using it.
    """
    if type(tensor) in _GUARDED_CLASSES and tensor.is_meta:
        tensor.__class__ = _GUARDED_CLASSES[type(tensor)]
        tensor._membroker_message = message


class TensorRecorder(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Notes the tensors that this thread makes inside a `with`, without keeping them alive."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _types: object,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        result = function(*arguments, **(keywords or {}))
        for tensor in _tensors_in(result):
            self.alive[id(tensor)] = tensor
        return result


def replace_meta_devices(model: torch.nn.Module, device: torch.device) -> None:
    """Corrects attributes in which a module has noted the device that it was built on."""
    for _, module in modules(model):
        for key, value in attributes(module).items():
            if isinstance(value, torch.device) and value.type == "meta":
                vars(module)[key] = device


def meta_tensors(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The meta tensors that the model refers to, each with the attribute that leads to it.

    It looks inside any object and closure, but not into classes and global variables.
    """
    named = list(modules(model))
    seen = {id(module) for _, module in named}
    for prefix, module in named:
        for key, root in {**module._parameters, **module._buffers, **attributes(module)}.items():
            pending = [root]
            while pending:
                value = pending.pop()
                if id(value) in seen:
                    continue
                seen.add(id(value))
                kind = type(value)  # isinstance would run the code of a lazy proxy.
                if issubclass(kind, torch.Tensor):
                    if value.is_meta:
                        yield prefix + key, value
                elif kind is types.FunctionType:
                    pending += [*(value.__closure__ or ()), *(value.__defaults__ or ())]
                elif not issubclass(kind, type | types.ModuleType | types.FrameType):
                    pending += gc.get_referents(value)
