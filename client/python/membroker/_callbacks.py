"""Adapts a program's failure and pressure callbacks to what the extension module calls."""

import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

from membroker._base.enums import Action
from membroker._base.events import Failure, Pressure, read_failure

FailureCallback: TypeAlias = Callable[[Failure], Action | bool | None]
PressureCallback: TypeAlias = Callable[[Pressure], object]


def _action(answer: object) -> Action:
    if answer is None or isinstance(answer, bool):
        return Action.RETRY if answer else Action.DECLINE
    if isinstance(answer, str) and answer in list(Action):
        return Action(answer)
    raise TypeError(f"the failure callback returned {answer!r}; return an Action, a bool or None")


class InstalledCallback:
    """A callback that is installed on a client. The client holds the only strong reference.

    The library gets only weak references, so that a callback which refers to its client does not
    keep the client from being collected. A running callback holds the client, so no collection
    ever has to wait for the callback.
    """

    def __init__(self, client: object, callback: Callable[[Any], object]) -> None:
        if not callable(callback):
            raise TypeError(f"{callback!r} is not callable; give a function, or None to remove one")
        self._client = weakref.ref(client)
        self._callback = callback

    def _weak_caller(self) -> Callable[[object], object]:
        weak = weakref.ref(self)

        def call(argument: object) -> object:
            installed = weak()
            client = installed and installed._client()
            return installed._callback(argument) if installed and client else None

        return call

    def for_failure(self) -> Callable[[dict[str, Any]], int]:
        call = self._weak_caller()
        return lambda struct: _action(call(read_failure(struct))).number

    def for_pressure(self) -> Callable[[dict[str, Any]], object]:
        call = self._weak_caller()
        return lambda struct: call(Pressure(**struct))
