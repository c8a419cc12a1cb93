"""The enumerations. A member equals its name in the command's JSON, such as "trim_and_retry"."""

import enum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from typing_extensions import Self


class NumberedEnum(str, enum.Enum):
    """A subclass lists its members in the order of their numbers in the C API, from 1."""

    # These two make it an enum.StrEnum, which Python 3.10 lacks.
    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[str]) -> str:
        return name.lower()

    def __str__(self) -> str:
        return str.__str__(self)

    @classmethod
    def _missing_(cls, value: object) -> "Self | None":
        """Accepts "unknown(n)", which stands for a value from a newer daemon."""
        if not (isinstance(value, str) and value.startswith("unknown(")):
            return None
        member = str.__new__(cls, value)
        member._name_, member._value_ = value.upper(), value
        return member

    def __reduce_ex__(self, protocol: object) -> "tuple[type[Self], tuple[str]]":
        return type(self), (self.value,)

    @classmethod
    def from_number(cls, number: int) -> "Self":
        members = list(cls)
        return members[number - 1] if 0 < number <= len(members) else cls(f"unknown({number})")

    @property
    def number(self) -> int:
        members = list(type(self))
        return members.index(self) + 1 if self in members else int(self[len("unknown(") : -1])


class Backend(NumberedEnum):
    CUDA = enum.auto()
    HOST = enum.auto()


class Backing(NumberedEnum):
    IPC = enum.auto()
    VMM = enum.auto()
    AUTO = enum.auto()


class DomainKind(NumberedEnum):
    QUERY = enum.auto()
    CACHE = enum.auto()


class PoolPolicy(NumberedEnum):
    BEST_FIT = "best-fit"
    FIRST_FIT = "first-fit"
    DIRECT = enum.auto()


class Source(NumberedEnum):
    PHYSICAL = enum.auto()
    RESERVATION_LIMIT = enum.auto()
    ALLOCATION_LIMIT = enum.auto()


class Reason(NumberedEnum):
    NEVER_FITS = enum.auto()
    NO_ROOM = enum.auto()
    QUEUED = enum.auto()
    DEADLOCK = enum.auto()
    FROZEN = enum.auto()
    DRIVER = enum.auto()
    UNHEALTHY = enum.auto()
    MEMBER_LIMIT = enum.auto()
    SUSPENDED = enum.auto()


class Action(NumberedEnum):
    DECLINE = enum.auto()
    RETRY = enum.auto()
    TRIM_AND_RETRY = enum.auto()
    CALLBACK_PANICKED = enum.auto()


class EventKind(NumberedEnum):
    FAILURE = enum.auto()
    GRANT = enum.auto()
    FREE = enum.auto()
    WAIT = enum.auto()
    RECLAIM = enum.auto()
    DEATH = enum.auto()
    ASK = enum.auto()
    ANSWER = enum.auto()
    EVICTION = enum.auto()
    QUARANTINE = enum.auto()
    BUFFER_SEAL = enum.auto()
    BUFFER_OPEN = enum.auto()
    BUFFER_CLOSE = enum.auto()
    BUFFER_REMOVAL = enum.auto()
    BUFFER_EVICTION = enum.auto()
    SPILL = enum.auto()
    RESTORE = enum.auto()
    ADMIT = enum.auto()
    CANCEL = enum.auto()


class Ring(NumberedEnum):
    FAILURES = enum.auto()
    ACTIVITY = enum.auto()


class ReadState(NumberedEnum):
    AVAILABLE = enum.auto()
    PENDING = enum.auto()
    OVERWRITTEN = enum.auto()
    NOT_YET_RECORDED = enum.auto()


class SharedState(NumberedEnum):
    CLAIMED = enum.auto()
    FILLING = enum.auto()
    SEALED = enum.auto()
    REMOVED = enum.auto()
    LOST = enum.auto()
