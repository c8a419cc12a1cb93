"""Refusals and the records of the event rings. A field that was not observed is None."""

from dataclasses import dataclass
from typing import Any

from membroker._base.enums import Action, DomainKind, EventKind, ReadState, Reason, Source


@dataclass(frozen=True, slots=True)
class PoolUsage:
    reserved_current_bytes: int
    reserved_high_bytes: int
    used_current_bytes: int
    used_high_bytes: int


@dataclass(frozen=True, slots=True)
class Failure:
    """One refused attempt. `domain` is the one whose limit refused."""

    device_index: int
    source: Source
    reason: Reason
    requested_bytes: int
    callback_attempt: int
    trim_retry_count: int
    domain: str | None
    domain_kind: DomainKind | None
    domain_id: int | None
    domain_generation: int | None
    member_id: int | None
    pool_usage: PoolUsage | None
    limit_bytes: int | None
    shortfall_bytes: int | None


@dataclass(frozen=True, slots=True)
class Event:
    sequence: int
    kind: EventKind
    device_index: int
    domain: str | None
    monotonic_ns: int | None
    wall_ns: int | None
    pid: int | None
    uid: int | None
    client_id: int | None
    generation: int | None
    bytes: int | None
    held_bytes: int | None
    charge_id: int | None
    actor_pid: int | None
    actor_uid: int | None
    failure: Failure | None
    action: Action | None
    callback_generation: int | None
    duration_ns: int | None = None


@dataclass(frozen=True, slots=True)
class RingBounds:
    """`first_available` is None while the ring is empty."""

    capacity: int
    first_available: int | None
    next_sequence: int


@dataclass(frozen=True, slots=True)
class RingRead:
    """`event` is None unless `state` is AVAILABLE."""

    state: ReadState
    event: Event | None


@dataclass(frozen=True, slots=True)
class Pressure:
    """A request to free `bytes` on `device`, which is this process's ordinal."""

    device_index: int
    device: int
    bytes: int


# The fields that each bit of a struct's `present` stands for, from the lowest.
_FAILURE_BITS = (
    ("domain", "domain_kind", "domain_id", "domain_generation"),
    ("member_id",),
    ("pool_usage",),
    ("limit_bytes",),
    ("shortfall_bytes",),
)
_EVENT_BITS = (
    ("monotonic_ns",),
    ("wall_ns",),
    ("pid",),
    ("uid",),
    ("client_id",),
    ("generation",),
    ("bytes",),
    ("held_bytes",),
    ("charge_id",),
    ("actor_pid",),
    ("actor_uid",),
    ("failure",),
    ("action",),
    ("callback_generation",),
    ("duration_ns",),
)


def _observed(fields: dict[str, Any], bits: tuple[tuple[str, ...], ...]) -> dict[str, Any]:
    present = fields.pop("present")
    absent = (name for bit, names in enumerate(bits) if not present >> bit & 1 for name in names)
    return fields | dict.fromkeys(absent)


def read_failure(struct: dict[str, Any]) -> Failure:
    fields = struct | {
        "source": Source.from_number(struct["source"]),
        "reason": Reason.from_number(struct["reason"]),
        "domain_kind": DomainKind.from_number(struct["domain_kind"]),
    }
    pool = [name for name in struct if name.startswith("pool_")]
    fields["pool_usage"] = PoolUsage(**{n.removeprefix("pool_"): fields.pop(n) for n in pool})
    return Failure(**_observed(fields, _FAILURE_BITS))


def read_event(struct: dict[str, Any], failure: dict[str, Any]) -> Event:
    fields = struct | {
        "kind": EventKind.from_number(struct["kind"]),
        "action": Action.from_number(struct["action"]),
        "domain": struct["domain"] or None,
        "failure": read_failure(failure),
    }
    return Event(**_observed(fields, _EVENT_BITS))
