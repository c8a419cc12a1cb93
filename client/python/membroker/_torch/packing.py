"""Packs tensors into one buffer, and makes tensors over that buffer again."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from membroker._base.errors import InvalidArgumentError
from membroker._base.layout import DATA_TYPES, Layout, dtype_name, span

_ALIGNMENT = 256
_LARGEST_ELEMENT = max(kind.size for kind in DATA_TYPES.values())


class _Extent(NamedTuple):
    start: int
    end: int
    name: str


class Copy(NamedTuple):
    """Bytes of the private tensors, and their offset in the buffer."""

    source: torch.Tensor
    offset: int


def _overlapping(extents: Iterable[_Extent]) -> list[tuple[int, int, list[_Extent]]]:
    """Groups what overlaps, as the start, end and members of each group."""
    groups: list[tuple[int, int, list[_Extent]]] = []
    for extent in sorted(extents):
        if groups and extent.start < groups[-1][1]:
            start, end, members = groups[-1]
            members.append(extent)
            groups[-1] = (start, max(end, extent.end), members)
        else:
            groups.append((extent.start, extent.end, [extent]))
    return groups


def _plain(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta:
        raise InvalidArgumentError(f"the tensor {name!r} is on the meta device; load its data")
    dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    if not dense or (tensor.numel() > 0 and tensor.data_ptr() == 0):
        raise InvalidArgumentError(
            f"the tensor {name!r} is sparse, quantized, nested or a wrapper; share its dense parts"
        )
    return tensor.detach().resolve_conj().resolve_neg()


def _extent(name: str, tensor: torch.Tensor) -> _Extent:
    size = span(tensor.shape, tensor.stride()) * tensor.element_size()
    return _Extent(tensor.data_ptr(), tensor.data_ptr() + size, name)


def _bytes_of(tensor: torch.Tensor, skip: int, count: int) -> torch.Tensor:
    start = tensor.storage_offset() * tensor.element_size() + skip
    raw = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return raw.set_(tensor.untyped_storage(), start, (count,), (1,))


def pack(given: Mapping[str, torch.Tensor]) -> tuple[dict[str, Layout], list[Copy], int]:
    """Returns each tensor's layout in the buffer, the copies that fill it, and its size.

    Tensors that share memory go on sharing it.
    """
    tensors = {name: _plain(name, tensor) for name, tensor in given.items()}
    offsets = dict.fromkeys(tensors, 0)
    copies: list[Copy] = []
    size = 0
    for device in dict.fromkeys(tensor.device for tensor in tensors.values()):
        extents = (_extent(n, t) for n, t in tensors.items() if t.device == device and t.numel())
        for start, end, members in _overlapping(extents):
            size += -size % _ALIGNMENT
            views = {(m.start, *_dtype_and_geometry(tensors[m.name])) for m in members}
            first = tensors[members[0].name]
            if len(views) > 1:
                size += start % _LARGEST_ELEMENT  # Each member stays aligned to its elements.
            elif end - start > first.nbytes:
                # Nothing else lies in its gaps, so they are left out.
                tensors |= dict.fromkeys((m.name for m in members), first.contiguous())
                members = [_extent(m.name, tensors[m.name]) for m in members]
                start, end, _ = members[0]
            copied = start
            for member in members:
                offsets[member.name] = size + member.start - start
                if member.end > copied:
                    rest = _bytes_of(
                        tensors[member.name], copied - member.start, member.end - copied
                    )
                    copies.append(Copy(rest, size + copied - start))
                    copied = member.end
            size += end - start
    table = {n: Layout(t.dtype, t.shape, offsets[n], t.stride()) for n, t in tensors.items()}
    return table, copies, size


def _dtype_and_geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    return dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride()


def unpack(table: Mapping[str, Layout], whole: torch.Tensor) -> dict[str, torch.Tensor]:
    """The tensors of `table` in the bytes `whole`. Names with equal layouts get the same tensor.

    Only those that overlap have a storage in common, so that saving one does not save them all.
    """
    storage, device = whole.untyped_storage(), whole.device
    made: dict[Layout, torch.Tensor] = {}
    extents = [_Extent(layout.offset, layout.end, name) for name, layout in table.items()]
    for start, end, members in _overlapping(e for e in extents if e.end > e.start):
        start -= start % _LARGEST_ELEMENT
        part = storage[start:end]
        for layout in {table[member.name] for member in members}:
            tensor = torch.empty(0, dtype=_dtype(layout), device=device)
            first = (layout.offset - start) // layout.itemsize
            made[layout] = tensor.set_(part, first, layout.shape, layout.strides)
    return {
        name: made[t] if t in made else torch.empty(t.shape, dtype=_dtype(t), device=device)
        for name, t in table.items()
    }


def _dtype(layout: Layout) -> Any:
    if not hasattr(torch, layout.dtype):
        raise InvalidArgumentError(f"PyTorch {torch.__version__} has no {layout.dtype}; update it")
    return getattr(torch, layout.dtype)
