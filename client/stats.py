"""What `EagerSession.stats()` reports. Bytes are tensor payload."""

from dataclasses import dataclass

import grpc

from teletensor.client.deadline import Deadline
from teletensor.client.link import Link
from teletensor.protos.worker_pb2 import DescribeRequest, Description


@dataclass(frozen=True, slots=True)
class WorkerStats:
    """This session's share of one worker. A worker that is lost has zeros."""

    task: str
    address: str
    reachable: bool
    tensors: int
    bytes: int
    peer_bytes_sent: int
    peer_bytes_received: int


@dataclass(frozen=True, slots=True)
class SessionStats:
    ops: int
    round_trips: int
    bytes_sent: int
    bytes_received: int
    workers: tuple[WorkerStats, ...]


def describe(link: Link, deadline: Deadline, list_resources: bool = False) -> Description | None:
    """Gives None if the worker is lost."""
    if link.failure is not None:
        return None
    request = DescribeRequest(session_id=link.issuer.session_id, list_resources=list_resources)
    try:
        return link.stub.Describe(request, deadline.remaining(), link.issuer.metadata)
    except grpc.RpcError as error:
        if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            raise deadline.exceeded(link) from None
        return None


def worker_stats(link: Link, deadline: Deadline) -> WorkerStats:
    description = describe(link, deadline)
    usage = (description or Description()).session
    counts = (usage.tensors, usage.bytes, usage.peer_bytes_sent, usage.peer_bytes_received)
    return WorkerStats(link.task, str(link.address), description is not None, *counts)
