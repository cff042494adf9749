"""What `EagerSession.stats()` reports. Bytes are tensor payload."""

from collections import Counter
from dataclasses import dataclass, field

from teletensor.client.support.deadline import Deadline
from teletensor.client.transport.link import Link
from teletensor.common.outages import CallFailed
from teletensor.protos.worker_pb2 import DescribeRequest, Description


@dataclass(frozen=True, slots=True)
class WorkerStats:
    """This session's share of one worker. A worker that is lost, or has not come up yet, has zeros."""

    task: str
    address: str
    reachable: bool
    tensors: int
    bytes: int
    peer_bytes_sent: int
    peer_bytes_received: int
    # By op type, how many ops on a GPU or on `torch:cpu` computed with NumPy on the worker's host instead.
    host_ops: Counter[str] = field(default_factory=Counter, hash=False)
    # What carries the session's ops: "unix" or "tcp" for the direct connection, or else "grpc".
    transport: str = "grpc"


@dataclass(frozen=True, slots=True)
class SessionStats:
    ops: int
    round_trips: int
    bytes_sent: int
    bytes_received: int
    workers: tuple[WorkerStats, ...]

    @property
    def host_ops(self) -> Counter[str]:
        """The sum over all workers."""
        return sum((worker.host_ops for worker in self.workers), Counter())


def describe(link: Link, deadline: Deadline, list_resources: bool = False) -> Description | None:
    """Returns None if the worker is lost or absent."""
    stream = link.revived(deadline)
    if stream.opened is None:
        return None
    request = DescribeRequest(session_id=link.issuer.session_id, list_resources=list_resources)
    try:
        return stream.call(stream.transport.channel, lambda call: stream.transport.describe(call, request), deadline)
    except CallFailed:
        return None


def worker_stats(link: Link, deadline: Deadline) -> WorkerStats:
    description = describe(link, deadline)
    usage = (description or Description()).session
    counts = (usage.tensors, usage.bytes, usage.peer_bytes_sent, usage.peer_bytes_received)
    is_reachable, host_ops = description is not None, Counter(usage.host_ops)
    return WorkerStats(link.task, str(link.address), is_reachable, *counts, host_ops, link.stream.carrier)
