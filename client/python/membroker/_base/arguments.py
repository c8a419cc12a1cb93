"""Converts the sizes, times, devices and streams that a program passes into the C API's forms."""

import datetime
import math
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any, SupportsIndex, TypeAlias

from membroker import _native
from membroker._base.errors import InvalidArgumentError

Size: TypeAlias = SupportsIndex | float | str
"""Bytes, or text such as "512MiB", "4GB" or "25%"."""

Wait: TypeAlias = float | str | datetime.timedelta | None
"""Seconds, or text such as "250ms" or "1h30m". None, math.inf and "unlimited" wait for ever."""

Stream: TypeAlias = object
"""A stream of PyTorch, CuPy, Numba or cuda.core, or its handle. None is the legacy stream."""

UNLIMITED = 2**64 - 1
LEGACY_STREAM = 1
PER_THREAD_STREAM = 2

_UNIT_BYTES = 1
_SEGMENT_BYTES = 2 << 20
_BARE_NUMBER = re.compile(r"[0-9]*\.?[0-9]+")


def _count(size: Any) -> int:
    if isinstance(size, float):
        if not size.is_integer():
            raise InvalidArgumentError(f"{size!r} is not a whole number of bytes")
        size = int(size)
    if isinstance(size, bool) or not hasattr(size, "__index__"):
        raise TypeError(f"{size!r} is not a size; give a number of bytes, or text like '512MiB'")
    count = operator.index(size)
    if not 0 <= count <= UNLIMITED:
        raise InvalidArgumentError(f"{count} is not a size; give from 0 bytes to below 16 EiB")
    return count


def byte_count(size: Size, total: Callable[[], int]) -> int:
    """`total` gives the size of the device, of which `size` may be a share."""
    if isinstance(size, str):
        return _native.parse_bytes(size, total() if "%" in size else 0)
    return _count(size)


def _check_unit(size: Size, number: float) -> None:
    """Refuses a small limit without a unit, because whoever wrote 30 meant "30G" or "30%"."""
    if not 0 < number < _SEGMENT_BYTES:
        return
    percent = number * 100 if number <= 1 else number
    suggestion = f"'{number:.0f}M'" if number > 100 else f"'{number:g}G' or '{percent:g}%'"
    raise InvalidArgumentError(
        f"{size!r} has no unit, and is too small to be a limit in bytes; "
        f"add one, as in {suggestion}"
    )


def limit(size: Size | None) -> dict[str, int] | None:
    """A cap, a guarantee or a peak as the C struct membroker_size."""
    if size is None:
        return None
    if isinstance(size, str):
        if _BARE_NUMBER.fullmatch(size.strip()):
            _check_unit(size, float(size))
        return _native.parse_limit(size)
    _check_unit(size, size if isinstance(size, float) else _count(size))
    return {"unit": _UNIT_BYTES, "value": _count(size)}


def device_list(devices: Iterable[int | str] | str) -> list[int | str]:
    """Ordinals and UUIDs, from a list of them or from text such as "0,1". It is empty for "all"."""
    if isinstance(devices, str):
        devices = [] if devices.strip().lower() == "all" else devices.split(",")
    named = [device.strip() if isinstance(device, str) else device for device in devices]
    return [int(each) if isinstance(each, str) and each.isdecimal() else each for each in named]


def nanoseconds(wait: Wait) -> int:
    if isinstance(wait, str):
        return _native.parse_nanoseconds(wait)
    if wait is None:
        return UNLIMITED
    seconds = wait.total_seconds() if isinstance(wait, datetime.timedelta) else wait
    if isinstance(seconds, bool) or not hasattr(seconds, "__float__"):
        raise TypeError(f"{wait!r} is not a time; give seconds, or text like '250ms'")
    if seconds < 0 or seconds != seconds:
        raise InvalidArgumentError(f"{wait!r} is not a time to wait; give 0 seconds or more")
    return UNLIMITED if seconds >= UNLIMITED / 1e9 else math.ceil(seconds * 1e9)


def stream_handle(stream: Any) -> int:
    """The stream's CUDA handle. It is never 0, which DLPack and the array interface forbid."""
    if stream is None:
        return LEGACY_STREAM
    handle: object
    if isinstance(stream, int):
        handle = stream
    elif hasattr(stream, "cuda_stream"):
        handle = stream.cuda_stream
    elif hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "ptr", None)
    if isinstance(handle, bool) or not isinstance(handle, int):
        raise TypeError(f"{stream!r} is not a stream; give a stream object, its handle or None")
    if not 0 <= handle <= UNLIMITED:
        raise InvalidArgumentError(f"{handle} is not a stream's handle")
    return handle or LEGACY_STREAM
