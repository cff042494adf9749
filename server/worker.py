"""A listening worker: the gRPC server, its services, and the port of the direct connection."""

from functools import partial

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from teletensor.common.errors import UnavailableError
from teletensor.common.tls import server_credentials
from teletensor.common.transport import INSPECTOR, SERVICE, server_options
from teletensor.server.devices.device import breakage_of
from teletensor.server.services.auth import TokenGuard
from teletensor.server.services.call_threads import CallThreads
from teletensor.server.services.inspection import InspectorService
from teletensor.server.services.listener import Listener
from teletensor.server.services.service import WorkerService
from teletensor.server.sessions.registry import Sessions
from teletensor.server.sessions.settings import Settings

# Every open stream holds a thread, made on demand. Past this many, a call is refused instead of queueing.
MAX_CALLS = 4096
_GRACE_SECONDS = 0.5
# TensorFlow's client makes a call for each tensor that it drops, all at once. gRPC would cancel those past 1,000.
_TENSORFLOW_OPTIONS = [(f"grpc.server.max_pending_requests{kind}", 1 << 16) for kind in ("", "_hard_limit")]


class Worker:
    def __init__(self, settings: Settings) -> None:
        listen, token = settings.listen, settings.token
        tls = settings.tls and server_credentials(settings.tls, settings.tls_require_client_cert)
        sessions = self._sessions = Sessions(settings)
        self._devices = settings.devices
        self._listener = Listener() if settings.has_direct else None
        self._service = WorkerService(settings, sessions, self._listener)
        self._health = health.HealthServicer()
        self._health.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        self._threads = CallThreads()
        guards = [] if token is None else [TokenGuard(token, partial(sessions.ledger.count, "refused_calls"))]
        self._server = grpc.server(
            self._threads,  # type: ignore[arg-type]
            interceptors=[*guards, self._threads],
            options=server_options(settings.client_timeout) + _TENSORFLOW_OPTIONS * settings.tensorflow,
            maximum_concurrent_rpcs=MAX_CALLS,
        )
        self._server.add_generic_rpc_handlers([self._service.handler(), InspectorService(settings, sessions).handler()])
        callback_server = None
        if settings.tensorflow:
            from teletensor.server.tensorflow.callback_server import CallbackServer
            from teletensor.server.tensorflow.service import TensorFlowService

            callback_server = CallbackServer(self._server, TensorFlowService(settings, sessions).methods())
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [SERVICE, INSPECTOR, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )
        try:
            port = (
                self._server.add_secure_port(str(listen), tls) if tls else self._server.add_insecure_port(str(listen))
            )
        except RuntimeError:
            raise UnavailableError(
                f"Cannot listen on {listen}: address in use, or not one of this machine's. "
                "Choose another with --listen; port 0 takes a free one."
            ) from None
        self.address = listen._replace(port=port)
        self._metrics = None
        if settings.metrics_port is not None:
            from teletensor.server.services.metrics import MetricsServer  # Other workers do not pay for loading it.

            self._metrics = MetricsServer(listen._replace(port=settings.metrics_port), sessions, settings.devices)
        self.metrics_address = self._metrics and self._metrics.address
        # Last, so that a free port is never one that another flag names.
        self.direct_address = self._listener and self._listener.start(listen._replace(port=settings.direct_port))
        self._server.start()
        if callback_server:
            callback_server.start()

    def tick(self) -> None:
        """Does what depends on the passing of time. Call it four times a second."""
        self._sessions.memory.tick()
        for session in self._sessions.all():
            session.context.presence.age_reservations()

    def stop(self) -> None:
        """Tells every client why its session ends, and frees the port."""
        self._health.enter_graceful_shutdown()
        try:
            stopped = self._server.stop(_GRACE_SECONDS)
        except RuntimeError:  # The grace period takes a thread, and none could start.
            stopped = self._server.stop(None)
        self._service.shut_down(breakage_of(self._devices))  # An answer that names the fault may be unsent.
        if self._listener:
            self._listener.stop()
        if self._metrics:
            self._metrics.stop()
        stopped.wait()
        self._threads.shutdown()
