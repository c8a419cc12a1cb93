"""The records in which a client reports its usage and heaps. They mirror the C structs."""

from dataclasses import dataclass

from membroker._base.enums import Backend, DomainKind


@dataclass(frozen=True, slots=True)
class ClientInfo:
    id: int
    domain: str
    domain_id: int
    generation: int
    kind: DomainKind
    device_count: int
    socket: str
    daemon_version: str


@dataclass(frozen=True, slots=True)
class DeviceInfo:
    index: int
    backend: Backend
    uuid: str
    name: str
    total_bytes: int
    budget_bytes: int


@dataclass(frozen=True, slots=True)
class Usage:
    held_bytes: int
    peak_bytes: int
    limit_bytes: int
    free_bytes: int
    domain_used_bytes: int
    domain_peak_bytes: int
    job_waited_ns: int
    job_spills: int
    job_spilled_ns: int


@dataclass(frozen=True, slots=True)
class HeapReport:
    segments: int
    reserved_bytes: int
    peak_reserved_bytes: int
    used_bytes: int
    peak_used_bytes: int
    graph_bytes: int
    quarantined_bytes: int
    growth_requests: int
    growths: int
    releases: int
    moves: int


@dataclass(frozen=True, slots=True)
class MemberReport:
    id: int
    max_bytes: int | None
    used_bytes: int
    peak_used_bytes: int
    refusals: int


@dataclass(frozen=True, slots=True)
class ParkedReport:
    pending: int
    pending_bytes: int
    leaked: int
    leaked_bytes: int
    submissions: int
