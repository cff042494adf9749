"""How much sessions hold. A buffer counts once and in full, however many handles, views and variables refer to it."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from teletensor.common import dtypes
from teletensor.common.device_arrays import DeviceArray
from teletensor.common.dtypes import HostArray
from teletensor.common.ops.state import VariableCell
from teletensor.protos.worker_pb2 import Usage
from teletensor.server.devices.numpy.buffers import owners_of
from teletensor.server.execution.backups import backed_up
from teletensor.server.execution.context import SessionContext
from teletensor.server.execution.entries import Table
from teletensor.server.state.staging import StagingArea


def usage_of(context: SessionContext, table: Table, uploads: Iterable[HostArray] = ()) -> Usage:
    """Any thread may call it."""
    entries = list(table.copy().values())
    entries += list(backed_up(value for value, _ in entries))
    held = [(value, spec) for value, spec in entries if spec is not None]
    resources = {value for value, spec in held if spec.dtype == dtypes.RESOURCE}
    values: list[Any] = [value for value, spec in held if spec.dtype != dtypes.RESOURCE]
    values += uploads
    count = len(values) + len(resources)
    values += [resource for resource in resources if isinstance(resource, DeviceArray)]
    values += [resource.value for resource in resources if isinstance(resource, VariableCell)]
    values += [value for resource in resources if isinstance(resource, StagingArea) for value in resource.held()]
    return Usage(
        tensors=count,
        bytes=sum(owner.nbytes for owner in owners_of(values).values()),
        host_ops=dict(context.host_ops),
        peer_bytes_sent=context.counts["peer_bytes_sent"],
        peer_bytes_received=context.counts["peer_bytes_received"],
    )


def total_of(usages: Collection[Usage]) -> Usage:
    counts = (field.name for field in Usage.DESCRIPTOR.fields if field.message_type is None)
    totals = {name: sum(getattr(usage, name) for usage in usages) for name in counts}
    return Usage(host_ops=sum((Counter(usage.host_ops) for usage in usages), Counter()), **totals)
