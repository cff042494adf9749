"""Asks workers for their status, and formats the answers."""

import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import Message

from teletensor.client.clusters.cluster_spec import TensorFlowAddress
from teletensor.client.support.tables import Table, left_out, show_seconds
from teletensor.common.addresses import Address
from teletensor.common.dialing import Dialer
from teletensor.common.names import Lookup
from teletensor.common.sizes import show_size
from teletensor.common.transport import open_channel
from teletensor.protos.inspection_pb2 import ClockRequest, StatusRequest, WorkerStatus
from teletensor.protos.inspection_pb2_grpc import InspectorStub

_MAX_CALLS = 256
_LISTING_SECONDS = 120
_PREAMBLE = re.compile(r"^.*last error: [A-Z_]+: (ipv[46]:\S+: )?")


class Report(NamedTuple):
    """With an `error`, the status is empty."""

    task: str
    address: Address
    status: WorkerStatus
    error: str | None = None


def survey(tasks: Mapping[str, Address], dialer: Dialer, limit: int, timeout: float) -> list[Report]:
    """Asks all workers concurrently, so that any number of frozen workers cost one timeout in total."""

    def ask(task: str, address: Address) -> Report:
        if isinstance(address, TensorFlowAddress):
            return Report(task, address, WorkerStatus(), "a TensorFlow server gives no status")
        allowed = timeout
        try:
            target = Lookup(address).target(timeout)
            with open_channel(address, timeout, dialer.tls, dialer.server_name, target=target) as channel:
                # The timeout applies to a quick liveness check. Listing millions of tensors takes seconds even on a
                # healthy worker, so it gets longer.
                stub = InspectorStub(channel)
                stub.Clock(ClockRequest(), allowed, dialer.metadata)
                allowed += _LISTING_SECONDS
                status = stub.Status(StatusRequest(limit=limit), allowed, dialer.metadata)
        except grpc.RpcError as error:
            return Report(task, address, WorkerStatus(), _explained(error, allowed))
        except OSError as error:
            return Report(task, address, WorkerStatus(), str(error))
        return Report(task, address, status)

    pool = ThreadPoolExecutor(_MAX_CALLS)
    try:
        return list(pool.map(ask, tasks, tasks.values()))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def as_data(reports: Sequence[Report]) -> dict[str, Any]:
    return {
        "workers": [
            {"task": task, "address": str(address), "reachable": not error, "error": error}
            | ({} if error else _plain(status))
            for task, address, status, error in reports
        ]
    }


def as_tables(reports: Sequence[Report]) -> list[Table]:
    def table(title: str, field: str, headings: list[str], row: Any, count: Any = None) -> Table:
        rows = [(report.address, *row(item)) for report in reports for item in getattr(report.status, field)]
        missing = sum(count(report.status) for report in reports) - len(rows) if count else 0
        return Table(title, ["Worker", *headings], rows, left_out(missing, "Raise --limit to see them."))

    return [
        Table(
            "Workers",
            ["Worker", "State", "Version", ">Up for", ">Memory", ">Limit", ">Sessions"],
            list(map(_worker, reports)),
        ),
        Table("Problems", ["Worker", "Cause"], [(report.address, report.error) for report in reports if report.error]),
        table("Devices", "devices", ["Device", "Kind", ">Own memory"], _device),
        table(
            "Sessions",
            "sessions",
            [">Session", "Client", "Transport", "Calls it", ">Age", ">Ops", ">Tensors", ">Size", ">Parked"],
            _session,
        ),
        table(
            "Largest tensors",
            "largest_tensors",
            [">Session", ">Op", "Device", "Tensor", ">Size"],
            lambda it: (it.session, str(it.op_id), it.device, _spec(it), show_size(it.bytes)),
        ),
        table(
            "Variables",
            "variables",
            ["Name", "Device", "Tensor", ">Size"],
            lambda it: (_name(it), it.device, _spec(it), show_size(it.bytes)),
            count=lambda status: status.variable_count,
        ),
        table(
            "Staging areas",
            "staging_areas",
            ["Name", "Device", ">Elements", ">Reserved", ">Size", "State"],
            _staging_area,
            count=lambda status: status.staging_area_count,
        ),
        table(
            "Parked ops",
            "parked_ops",
            [">Session", ">Op", "Type", "Device", "Waits for"],
            lambda it: (it.session, str(it.op_id), it.op_type, it.device, it.waits_for),
            count=lambda status: sum(session.parked_ops for session in status.sessions),
        ),
    ]


def _explained(error: grpc.RpcError, timeout: float) -> str:
    match error.code():
        case grpc.StatusCode.UNAUTHENTICATED:
            return "the token is missing or wrong. Set TELETENSOR_TOKEN, or pass --token-file"
        case grpc.StatusCode.UNIMPLEMENTED:
            return "it gives no status: it is an older worker, or some other gRPC server"
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            return f"no answer within {timeout:g} s"
        case _:
            return _PREAMBLE.sub("", error.details() or error.code().name)


def _plain(value: Any) -> Any:
    """Unlike protobuf's own JSON, this keeps zeros, and gives 64-bit integers as numbers."""
    if isinstance(value, Message):
        return {
            field.name: None
            if field.has_presence and not value.HasField(field.name)
            else _plain(getattr(value, field.name))
            for field in value.DESCRIPTOR.fields
        }
    return value if isinstance(value, str | int | float) else list(map(_plain, value))


def _worker(report: Report) -> tuple[object, ...]:
    status = report.status
    if report.error:
        return report.address, "unreachable", *[""] * 5
    memory = show_size(status.memory_used), show_size(status.memory_limit)
    return report.address, "up", status.version, show_seconds(status.uptime_seconds), *memory, len(status.sessions)


def _device(device: WorkerStatus.Device) -> tuple[object, ...]:
    memory = f"{show_size(device.memory_used)} of {show_size(device.memory_total)}" if device.memory_total else ""
    memory += f", and {show_size(device.memory_cached)} cached" if device.memory_cached else ""
    return device.name, device.description + (f" (broken: {device.breakage})" if device.breakage else ""), memory


def _session(it: WorkerStatus.Session) -> tuple[object, ...]:
    client = (it.client or it.protocol) + ("" if it.connected else " (away)")
    age, size = show_seconds(it.age_seconds), show_size(it.bytes)
    return it.number, client, it.transport, it.task, age, it.ops, it.tensors, size, it.parked_ops


def _staging_area(area: WorkerStatus.StagingArea) -> tuple[object, ...]:
    elements = f"{area.size:,} of {area.capacity:,}" if area.capacity else area.size
    state = "closed" if area.closed else "open"
    return _name(area), area.device, elements, area.reserved, show_size(area.bytes), state


def _name(resource: WorkerStatus.Variable | WorkerStatus.StagingArea) -> str:
    return f"{resource.container}/{resource.shared_name}" if resource.container else resource.shared_name


def _spec(tensor: WorkerStatus.Tensor | WorkerStatus.Variable) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"
