"""Fills a dataclass from a C struct's dict, by the types of its fields."""

import dataclasses
import functools
import types
import typing
from typing import Any, TypeVar

from membroker._base.arguments import UNLIMITED
from membroker._base.enums import NumberedEnum

T = TypeVar("T")

_hints: Any = functools.cache(typing.get_type_hints)


def _convert(kind: Any, value: Any) -> Any:
    if isinstance(kind, types.UnionType):
        absent = value is None or value == UNLIMITED
        return None if absent else _convert(typing.get_args(kind)[0], value)
    if typing.get_origin(kind) is tuple:
        return tuple(_convert(typing.get_args(kind)[0], item) for item in value)
    if dataclasses.is_dataclass(kind):
        return read(typing.cast(type[Any], kind), value)
    if issubclass(kind, NumberedEnum) and isinstance(value, int):
        return kind.from_number(value)
    return kind(value)


def read(record: type[T], fields: dict[str, Any]) -> T:
    """Ignores keys that `record` has no field for. In an optional field, UNLIMITED becomes None."""
    return record(**{name: _convert(kind, fields[name]) for name, kind in _hints(record).items()})
