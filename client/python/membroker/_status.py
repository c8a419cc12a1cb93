"""The operator's view. The fields are those of `membroker status --json`."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from membroker import _native
from membroker._base import dataclass_reader
from membroker._base.enums import Backend, DomainKind, Reason
from membroker._base.errors import Error, InvalidArgumentError, NoDaemonError, NotFoundError
from membroker._base.reports import PoolReport

_ERRORS_BY_EXIT_CODE: dict[int, type[Error]] = {2: InvalidArgumentError, 4: NoDaemonError}


@dataclass(frozen=True, slots=True)
class DomainStatus:
    name: str
    id: int
    generation: int
    kind: DomainKind
    job: bool
    frozen: bool
    priority: int
    min_bytes: int
    max_bytes: int | None
    peak_bytes: int | None
    held_bytes: int
    peak_held_bytes: int
    shared_bytes: int
    cached_bytes: int
    claim_bytes: int
    free_bytes: int
    excess_bytes: int
    pool: PoolReport | None


@dataclass(frozen=True, slots=True)
class MemberStatus:
    id: int
    name: str
    max_bytes: int | None
    used_bytes: int
    peak_used_bytes: int
    refusals: int


@dataclass(frozen=True, slots=True)
class HeapStatus:
    device: int
    segments: int
    reserved_bytes: int
    peak_reserved_bytes: int
    used_bytes: int
    peak_used_bytes: int
    graph_bytes: int
    quarantined_bytes: int
    members: tuple[MemberStatus, ...]


@dataclass(frozen=True, slots=True)
class ClientReport:
    heaps: tuple[HeapStatus, ...]
    parked: int
    parked_bytes: int
    leaked: int
    leaked_bytes: int
    submissions: int
    callback_generation: int | None
    callback_latched: bool


@dataclass(frozen=True, slots=True)
class ClientStatus:
    id: int
    pid: int
    uid: int
    user: str
    command: str
    domain: str
    detached: bool
    held_bytes: int
    reserved_bytes: int
    segments: int
    peak_bytes: int | None
    idle_ms: int
    report: ClientReport | None


@dataclass(frozen=True, slots=True)
class WaiterStatus:
    pid: int
    domain: str
    requested_bytes: int
    waited_ms: int
    reason: Reason


@dataclass(frozen=True, slots=True)
class UnmanagedUse:
    pid: int
    bytes: int


@dataclass(frozen=True, slots=True)
class DeviceStatus:
    index: int
    uuid: str
    name: str
    backend: Backend
    total_bytes: int
    budget_bytes: int
    held_bytes: int
    shared_bytes: int
    cached_bytes: int
    unmanaged_bytes: int
    free_bytes: int
    capacity_bytes: int
    quarantined_bytes: int
    unhealthy: str
    waiters: int
    domains: tuple[DomainStatus, ...]
    clients: tuple[ClientStatus, ...]
    queue: tuple[WaiterStatus, ...]
    unmanaged: tuple[UnmanagedUse, ...]

    def domain(self, name: str) -> DomainStatus:
        for domain in self.domains:
            if domain.name == name:
                return domain
        raise NotFoundError(f"device {self.index} has no domain {name!r}; `domains` lists them")


@dataclass(frozen=True, slots=True)
class Status:
    devices: tuple[DeviceStatus, ...]
    daemon_version: str


def status(socket: str | os.PathLike[str] | None = None) -> Status:
    """Every device with its domains, clients and waiters.

    The library has no operator's calls, so this runs `membroker status`.
    """
    own = Path(_native.__file__).with_name("bin") / "membroker"
    named = [] if socket is None else [f"--socket={os.fspath(socket)}"]
    command = [str(own) if own.exists() else "membroker", *named, "status", "--json"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode != 0:
        message = done.stderr.decode(errors="replace").strip().removeprefix("membroker: ")
        raise _ERRORS_BY_EXIT_CODE.get(done.returncode, Error)(message)
    return dataclass_reader.read(Status, json.loads(done.stdout))
