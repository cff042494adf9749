"""Hands tensors from `_Send` to `RecvTensor` or a local `_Recv`. Either side may come first.

A request names a step and no context, and may come before the worker has heard of that step. So there is one
rendezvous for the whole worker. A step is in it only while it has a tensor or a waiter.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from teletensor.common.errors import AbortedError, Error, InvalidArgumentError, ResourceExhaustedError
from teletensor.server.execution.entries import Entry
from teletensor.server.tensorflow.runner import as_error, settle

MAX_UNRECEIVED = 65536
_MAX_KEY_CHARS = 2048
_REMEMBERED_FAILURES = 1024


@dataclass(slots=True)
class _Step:
    sent: dict[str, Entry] = field(default_factory=dict)
    waiting: dict[str, Future[list[Entry]]] = field(default_factory=dict)
    sender: object = None


class Rendezvous:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._steps: dict[int, _Step] = {}
        self._failed: dict[int, Error] = {}  # For requests between a step's failure and its clean-up.
        self._unreceived = 0

    def send(self, sender: object, step_id: int, key: str, entry: Entry) -> None:
        with self._lock:
            step = self._open(step_id, key)
            try:
                if (waiter := step.waiting.pop(key, None)) is None:
                    if key in step.sent:
                        raise AbortedError(f"{key!r} was sent already")
                    if self._unreceived >= MAX_UNRECEIVED:
                        raise ResourceExhaustedError(f"the limit is {MAX_UNRECEIVED:,} tensors sent and not received")
                    step.sent[key], step.sender = entry, sender
                    self._unreceived += 1
            finally:
                self._tidy(step_id, step)
        if waiter is not None:
            settle(waiter, [entry])

    def receive(self, step_id: int, key: str) -> Future[list[Entry]]:
        """Cancelling the future withdraws the request."""
        future: Future[list[Entry]] = Future()
        with self._lock:
            step = self._open(step_id, key)
            if key in step.waiting:
                raise AbortedError(f"{key!r} is awaited already")
            if key in step.sent:
                future.set_result([step.sent.pop(key)])
                self._unreceived -= 1
                self._tidy(step_id, step)
                return future
            step.waiting[key] = future

        def withdraw(done: object) -> None:
            with self._lock:
                if step.waiting.get(key) is done:
                    del step.waiting[key]
                    self._tidy(step_id, step)

        future.add_done_callback(withdraw)
        return future

    def fail(self, step_id: int, error: Error) -> None:
        """Fails every present and future request for the step's tensors."""
        with self._lock:
            self._drop(step_id, error)
            self._failed.setdefault(step_id, as_error(error))
            if len(self._failed) > _REMEMBERED_FAILURES:
                del self._failed[next(iter(self._failed))]

    def waiters(self, step_id: int) -> list[Future[list[Entry]]]:
        with self._lock:
            return list(self._steps[step_id].waiting.values()) if step_id in self._steps else []

    def clean_up(self, step_id: int) -> None:
        with self._lock:
            self._drop(step_id, AbortedError("the step is over"))
            self._failed.pop(step_id, None)

    def forget(self, sender: object) -> None:
        with self._lock:
            for step_id in [step_id for step_id, step in self._steps.items() if step.sender is sender]:
                self._drop(step_id, AbortedError("the sender's context has ended"))

    def held(self) -> Iterator[Any]:
        return (value for step in self._steps.copy().values() for value, _ in step.sent.copy().values())

    def held_count(self) -> int:
        return self._unreceived

    def _open(self, step_id: int, key: str) -> _Step:
        if len(key) > _MAX_KEY_CHARS:
            raise InvalidArgumentError(f"the limit is {_MAX_KEY_CHARS:,} characters in a rendezvous key")
        if step_id in self._failed:
            raise as_error(self._failed[step_id])
        return self._steps.setdefault(step_id, _Step())

    def _tidy(self, step_id: int, step: _Step) -> None:
        if not (step.sent or step.waiting) and self._steps.get(step_id) is step:
            del self._steps[step_id]

    def _drop(self, step_id: int, error: Error) -> None:
        if step := self._steps.pop(step_id, None):
            self._unreceived -= len(step.sent)
            for waiter in list(step.waiting.values()):
                settle(waiter, as_error(error))
