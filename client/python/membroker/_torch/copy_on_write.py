"""Giving a process its own copy of a shared parameter just before the process writes to it.

Some models rescale their weights in their first forward pass, and `load_state_dict` copies into
them. Shared memory is read-only, so either would end the process.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from membroker._torch.tensor_store import is_shared

_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__")
# These methods are in place too, but leave the data alone.
_CHANGE_NO_DATA = frozenset(
    "as_strided_ detach_ rename_ requires_grad_ resize_ resize_as_ set_ share_memory_ squeeze_ "
    "swapaxes_ swapdims_ t_ transpose_ unsqueeze_".split()
)


def _copying_first(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def write(self: torch.nn.Parameter, *arguments: Any, **keywords: Any) -> Any:
        if is_shared(self):
            self.data = self.data.clone()
        return method(self, *arguments, **keywords)

    return write


@functools.cache
def copy_parameters_on_write() -> None:
    """Wraps the in-place methods of `Parameter`, once. Reading a parameter costs nothing more."""
    in_place = [name for name in dir(torch.Tensor) if name.endswith("_") and name[0] != "_"]
    for name in (*in_place, *_OPERATORS):
        if name not in _CHANGE_NO_DATA:
            setattr(torch.nn.Parameter, name, _copying_first(getattr(torch.Tensor, name)))
