"""Data types, and `Layout`: the dtype, shape, offset and strides of an array in a buffer."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex, TypeAlias

from membroker._base.errors import InvalidArgumentError

if TYPE_CHECKING:
    from typing_extensions import Self

Shape: TypeAlias = SupportsIndex | Iterable[SupportsIndex]

MAX_RANK = 64


class DataType(NamedTuple):
    size: int
    dlpack_code: int
    typestr: str | None = None  # In the array interfaces.
    lanes: int = 1


DATA_TYPES = {
    "bool": DataType(1, 6, "|b1"),
    **{f"int{8 * size}": DataType(size, 0, f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"uint{8 * size}": DataType(size, 1, f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"float{8 * size}": DataType(size, 2, f"<f{size}") for size in (2, 4, 8)},
    "bfloat16": DataType(2, 4),
    "complex32": DataType(4, 5),
    "complex64": DataType(8, 5, "<c8"),
    "complex128": DataType(16, 5, "<c16"),
    "float8_e4m3fn": DataType(1, 10),
    "float8_e4m3fnuz": DataType(1, 11),
    "float8_e5m2": DataType(1, 12),
    "float8_e5m2fnuz": DataType(1, 13),
    "float8_e8m0fnu": DataType(1, 14),
    "float4_e2m1fn_x2": DataType(1, 17, lanes=2),
}


def dtype_name(dtype: object) -> str:
    """Takes a name, or a dtype of NumPy, PyTorch, CuPy or JAX."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.").removesuffix("_")
    if name not in DATA_TYPES:
        raise InvalidArgumentError(f"{dtype!r} is not a dtype; use one of {', '.join(DATA_TYPES)}")
    return name


def _extents(what: str, given: Shape) -> tuple[int, ...]:
    extents = tuple(map(operator.index, given if isinstance(given, Iterable) else [given]))
    if len(extents) > MAX_RANK:
        raise InvalidArgumentError(f"the {what} has {len(extents)} entries; at most {MAX_RANK} fit")
    if not all(0 <= extent < 2**63 for extent in extents):
        raise InvalidArgumentError(f"the {what} {extents} must hold numbers from 0 to below 2**63")
    return extents


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))


def span(shape: Iterable[int], strides: Iterable[int]) -> int:
    """How many elements lie from the first of an array to its last."""
    last = 0
    for extent, stride in zip(shape, strides, strict=True):
        if extent == 0:
            return 0
        last += (extent - 1) * stride
    return last + 1


@dataclass(frozen=True, slots=True, init=False)
class Layout:
    """An array in a buffer. `offset` is in bytes, and `strides` in elements; default row-major."""

    dtype: str
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]

    def __init__(
        self, dtype: object, shape: Shape, offset: SupportsIndex = 0, strides: Shape | None = None
    ) -> None:
        name, extents, start = dtype_name(dtype), _extents("shape", shape), operator.index(offset)
        steps = _extents("strides", row_major(extents) if strides is None else strides)
        if len(steps) != len(extents):
            raise InvalidArgumentError(f"the strides {steps} do not match the shape {extents}")
        size = DATA_TYPES[name].size
        if start < 0 or start % size:
            raise InvalidArgumentError(
                f"{name} cannot start at byte {start}; use a multiple of {size}, from 0"
            )
        self._set(name, extents, start, steps)

    def _set(self, *values: object) -> None:
        for field, value in zip(self.__slots__, values, strict=True):
            object.__setattr__(self, field, value)

    @classmethod
    def _from_library(cls, tensor: dict[str, Any]) -> "Self":
        """The library has checked it. Checking again would double the time to open a model."""
        layout, shape = cls.__new__(cls), tensor["shape"]
        strides = tensor["strides"] or row_major(shape)
        layout._set(dtype_name(tensor["dtype"]), shape, tensor["offset_bytes"], strides)
        return layout

    @property
    def itemsize(self) -> int:
        return DATA_TYPES[self.dtype].size

    @property
    def end(self) -> int:
        """The size of the smallest buffer that holds the array."""
        return self.offset + span(self.shape, self.strides) * self.itemsize
