"""A group of open calls.

When a connection breaks, the worker may not notice for minutes, during which its calls hold their threads and tensors.
So a retried call cancels its earlier attempt, and a session that ends cancels all its calls.
"""

import threading
from collections.abc import Hashable

import grpc

from teletensor.common.transport import CALL_ID


class Calls:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[Hashable, grpc.ServicerContext] = {}
        self._has_ended = False

    def add(self, call: grpc.ServicerContext) -> None:
        call_id = next((value for key, value in call.invocation_metadata() if key == CALL_ID), call)
        with self._lock:
            stale = call if self._has_ended else self._open.get(call_id)
            self._open[call_id] = call

        def forget() -> None:
            with self._lock:
                if self._open.get(call_id) is call:
                    del self._open[call_id]

        if not call.add_callback(forget):
            forget()
        if stale is not None:
            stale.cancel()

    def end(self) -> None:
        with self._lock:
            self._has_ended = True
            calls = list(self._open.values())
        for call in calls:
            call.cancel()
