"""A worker's status, read from any thread while sessions keep running. Each list is a separate snapshot."""

import heapq
import itertools
import time
from collections.abc import Iterable, Iterator
from importlib import metadata

from teletensor.common import dtypes
from teletensor.common.packed import split_key
from teletensor.protos.inspection_pb2 import WorkerStatus
from teletensor.server.devices.device import Device
from teletensor.server.devices.numpy.buffers import owner_of
from teletensor.server.execution.entries import Pending, Table
from teletensor.server.execution.scheduler import Task
from teletensor.server.sessions.registry import Sessions
from teletensor.server.sessions.session import Session
from teletensor.server.state.resources import ResourceName, Resources
from teletensor.server.state.staging import Wait

VERSION = metadata.version("teletensor")
_CAUSES_SHOWN = 3


def status_of(sessions: Sessions, devices: Iterable[Device], limit: int) -> WorkerStatus:
    moment, open_sessions = time.monotonic(), sessions.ledger.open_sessions()
    status = WorkerStatus(
        version=VERSION,
        uptime_seconds=moment - sessions.ledger.began,
        memory_used=sessions.memory.in_use(),
        memory_limit=sessions.memory.limit,
    )
    for device in devices:
        own = device.memory()
        shown = status.devices.add(name=device.name.local_name, description=device.description)
        shown.breakage = device.breakage or ""
        if own:
            shown.memory_used, shown.memory_total, shown.memory_cached = own
    for session, info in open_sessions.items():
        usage = session.usage()
        status.sessions.add(
            number=info.number,
            client=info.client,
            protocol=info.protocol,
            task=session.context.task.task_name,
            connected=session.context.presence.is_present,
            age_seconds=moment - info.began,
            ops=session.executor.op_count,
            tensors=usage.tensors,
            bytes=usage.bytes,
            parked_ops=len(session.executor.scheduler.parked),
            transport=session.carrier if isinstance(session, Session) else "grpc",
        )
    executors = [(info.number, session.executor) for session, info in open_sessions.items()]
    tensors = (tensor for number, executor in executors for tensor in _largest_tensors(number, executor.table, limit))
    status.largest_tensors.extend(heapq.nlargest(limit, tensors, key=lambda tensor: tensor.bytes))
    # Round-robin, so that one session with many parked ops does not hide those of the others.
    turns = itertools.zip_longest(*(_parked_ops(number, it.scheduler.parked.copy()) for number, it in executors))
    parked = itertools.islice((op for turn in turns for op in turn if op is not None), limit)
    status.parked_ops.extend(sorted(parked, key=lambda op: op.session))
    _add_resources(status, sessions.resources, limit)
    return status


def _largest_tensors(session: int, table: Table, limit: int) -> Iterator[WorkerStatus.Tensor]:
    buffers = {}
    for key, (value, spec) in table.copy().items():
        if spec is not None and (owner := owner_of(value)) is not None and id(owner) not in buffers:
            buffers[id(owner)] = owner.nbytes, key, spec
    for size, key, spec in heapq.nlargest(limit, buffers.values(), key=lambda buffer: buffer[0]):
        op_id, output_num = split_key(key)
        yield WorkerStatus.Tensor(
            session=session,
            op_id=op_id,
            output_num=output_num,
            device=_local(spec.device),
            dtype=dtypes.name_of(spec.dtype),
            shape=spec.shape,
            bytes=size,
        )


def _parked_ops(session: int, parked: dict[int, Task]) -> Iterator[WorkerStatus.ParkedOp]:
    ahead: dict[Task, list[Task]] = {}  # The tasks before each in its strands, which the loop has already seen.
    for task in parked.values():
        for later in turn.dependents.copy() if (turn := task.turn) else ():
            ahead.setdefault(later, []).append(task)
        causes = list(dict.fromkeys(_causes(task, ahead.pop(task, []), parked))) or ["its turn to run"]
        if len(causes) > _CAUSES_SHOWN:
            causes[_CAUSES_SHOWN:] = [f"{len(causes) - _CAUSES_SHOWN:,} more"]
        yield WorkerStatus.ParkedOp(
            session=session,
            op_id=task.op_id,
            op_type=task.op.op_type or "(a reply)",
            device=_local(task.op.device_name),
            waits_for=" and ".join(causes),
        )


def _causes(task: Task, ahead: list[Task], parked: dict[int, Task]) -> Iterator[str]:
    if deferred := task.deferred:
        yield deferred.future.awaited if isinstance(deferred.future, Wait) else "a tensor or a function's end"
    for value, _ in task.inputs:
        if isinstance(value, Pending) and value.result is None:
            if value.origin:
                device, key = value.origin
                yield f"op {split_key(key)[0]} on {device}" + ", which waits on a staging area" * value.stalled
            else:
                producer = parked.get(split_key(value.key)[0])
                yield _named(producer) if producer and value in producer.outputs else "an input"
    yield from (f"its turn after {_named(earlier)}" for earlier in ahead)


def _add_resources(status: WorkerStatus, resources: Resources, limit: int) -> None:
    cells, areas = resources.named()
    variables = [(name, value) for name, cell in cells if (value := cell.value) is not None]
    status.variable_count, status.staging_area_count = len(variables), len(areas)
    for name, value in heapq.nlargest(limit, variables, key=lambda item: item[1].nbytes):
        dtype = dtypes.name_of(value.dtype)
        status.variables.add(**_name_fields(name), dtype=dtype, shape=value.shape, bytes=value.nbytes)
    for name, area in heapq.nlargest(limit, areas, key=lambda item: item[1].nbytes):
        status.staging_areas.add(
            **_name_fields(name),
            size=area.size(),
            reserved=area.reserved_count,
            capacity=area.capacity,
            bytes=area.nbytes,
            closed=area.is_closed,
        )


def _name_fields(name: ResourceName) -> dict[str, str]:
    """On the wire a name is any bytes, and here it must be UTF-8."""
    parts = name._asdict().items()
    return {field: text.encode(errors="surrogateescape").decode(errors="backslashreplace") for field, text in parts}


def _named(task: Task) -> str:
    return f"op {task.op_id} ({task.op.op_type})"


def _local(device: str) -> str:
    return device.rpartition("/device:")[2]
