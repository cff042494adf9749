"""Prometheus metrics. They are read at each scrape, so ops pay nothing for them.

The port has no token, so no label or value may contain a name that a client chose.
"""

import logging
import socket
import socketserver
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from teletensor.common.addresses import Address
from teletensor.common.errors import UnavailableError
from teletensor.server.devices.device import Device
from teletensor.server.services.status import VERSION
from teletensor.server.sessions.registry import Sessions

log = logging.getLogger(__name__)

_MAX_CONNECTIONS = 16
_SILENCE_SECONDS = 10

_COUNTERS = {
    "sessions": ("sessions_opened", "Sessions opened."),
    "ops": ("ops", "Ops received, those in graphs included."),
    "failed_ops": ("failed_ops", "Ops that failed themselves, and not through a failed input."),
    "host_ops": ("host_ops", "Ops on a torch device that computed on the host."),
    "peer_bytes_sent": ("peer_sent_bytes", "Tensor payload sent to other workers."),
    "peer_bytes_received": ("peer_received_bytes", "Tensor payload taken from other workers."),
    "refused_calls": ("refused_calls", "Calls whose token was missing or wrong."),
}


class _WorkerCollector(Collector):
    def __init__(self, sessions: Sessions, devices: Iterable[Device]) -> None:
        self._sessions = sessions
        self._devices = devices

    def collect(self) -> Iterator[Metric]:
        yield InfoMetricFamily("teletensor_build", "The worker's version.", {"version": VERSION})
        yield from self._counters()
        yield from self._gauges()
        yield from self._device_memory()

    def _counters(self) -> Iterator[Metric]:
        totals = self._sessions.ledger.totals()
        for count, (name, meaning) in _COUNTERS.items():
            yield CounterMetricFamily(f"teletensor_{name}", meaning, totals[count])
        meaning = "Time that sessions spent running ops, summed over them."
        yield CounterMetricFamily("teletensor_busy_seconds", meaning, totals["busy_nanoseconds"] / 1e9)

    def _gauges(self) -> Iterator[Metric]:
        sessions, memory = self._sessions.all(), self._sessions.memory
        cells, areas = self._sessions.resources.named()
        for name, meaning, value in (
            ("sessions", "Open sessions.", len(sessions)),
            (
                "sessions_away",
                "Open sessions without a connection.",
                sum(not session.context.presence.is_present for session in sessions),
            ),
            ("handles", "Handles that sessions hold.", sum(len(session.executor.table) for session in sessions)),
            ("parked_ops", "Ops that wait.", sum(len(session.executor.scheduler.parked) for session in sessions)),
            ("memory_used_bytes", "What counts against --memory-limit.", memory.in_use()),
            ("memory_limit_bytes", "--memory-limit.", memory.limit),
            ("variables", "Named variables.", sum(cell.value is not None for _, cell in cells)),
            ("staging_areas", "Named staging areas.", len(areas)),
            ("staged_elements", "Elements in named staging areas.", sum(area.size() for _, area in areas)),
        ):
            yield GaugeMetricFamily(f"teletensor_{name}", meaning, value)

    def _device_memory(self) -> Iterator[Metric]:
        used = GaugeMetricFamily("teletensor_device_memory_used_bytes", "Memory in use on a GPU.", labels=["device"])
        total = GaugeMetricFamily("teletensor_device_memory_total_bytes", "A GPU's memory.", labels=["device"])
        meaning = "What PyTorch's allocator holds for reuse."
        cached = GaugeMetricFamily("teletensor_device_memory_cached_bytes", meaning, labels=["device"])
        for device in self._devices:
            for gauge, size in zip((used, total, cached), device.memory() or (), strict=False):
                gauge.add_metric([device.name.local_name], size)
        yield from (used, total, cached)


class MetricsServer(socketserver.ThreadingTCPServer):
    """The library's own server would keep a thread for every idle connection, with no limit and no timeout."""

    allow_reuse_address = daemon_threads = True

    def __init__(self, address: Address, sessions: Sessions, devices: Iterable[Device]) -> None:
        registry = CollectorRegistry()
        registry.register(_WorkerCollector(sessions, devices))
        ProcessCollector(registry=registry)
        handler = type("Handler", (MetricsHandler,), {"registry": registry, "timeout": _SILENCE_SECONDS})
        self._open: set[object] = set()
        try:
            self.address_family, *_, where = socket.getaddrinfo(address.host.strip("[]"), address.port)[0]
            super().__init__(where, handler)  # type: ignore[arg-type]
        except OSError as error:
            raise UnavailableError(
                f"Cannot serve metrics on {address}: {error.strerror}. Choose another --metrics-port."
            ) from None
        self.address = address._replace(port=self.server_address[1])
        threading.Thread(target=self.serve_forever, name="teletensor-metrics", daemon=True).start()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        self._open.add(request)
        return len(self._open) <= _MAX_CONNECTIONS

    def shutdown_request(self, request: Any) -> None:
        self._open.discard(request)
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A stranger's bad request or reset must not print a traceback into the log."""
        log.debug("A scrape failed", exc_info=True)
