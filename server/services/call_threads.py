"""The threads that run gRPC's calls.

The standard pool raises if it cannot start a thread, which kills the thread on which gRPC accepts calls. Here a
streaming call, which may last for days, is refused unless it leaves a thread to spare. So health checks, status and the
closing of sessions always get a turn.
"""

import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, ParamSpec, TypeVar

import grpc

from teletensor.common.errors import ResourceExhaustedError
from teletensor.common.failure import NO_THREAD
from teletensor.server.services.rpc import as_status

P = ParamSpec("P")
T = TypeVar("T")


class CallThreads(Executor, grpc.ServerInterceptor):
    """It is both the server's pool and an interceptor. gRPC calls the two on one thread, one after the other."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = self._unfinished = 0
        self._add_thread()

    def intercept_service(
        self,
        continuation: "Callable[[grpc.HandlerCallDetails], grpc.RpcMethodHandler[Any, Any] | None]",
        handler_call_details: grpc.HandlerCallDetails,
    ) -> "grpc.RpcMethodHandler[Any, Any] | None":
        handler = continuation(handler_call_details)
        with contextlib.suppress(RuntimeError, MemoryError):
            while self._threads < self._unfinished + 2:
                self._add_thread()
            return handler
        if handler is None or handler.unary_unary:
            return handler
        return grpc.stream_stream_rpc_method_handler(_refuse)

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._unfinished += 1
        self._calls.put((future, partial(function, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        """Each thread ends once no call is left. It never waits for that, since a call may be waiting for a kernel."""
        for _ in range(self._threads):
            self._calls.put(None)

    def _add_thread(self) -> None:
        threading.Thread(target=self._serve, name="teletensor-call", daemon=True).start()
        self._threads += 1

    def _serve(self) -> None:
        while call := self._calls.get():
            future, function = call
            future.set_result(function())  # gRPC has already turned a handler's exception into a status.
            del call, future, function
            with self._lock:
                self._unfinished -= 1


def _refuse(_: object, context: grpc.ServicerContext) -> Any:
    with as_status(context):
        raise ResourceExhaustedError(NO_THREAD)
