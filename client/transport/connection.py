"""A session's links to all its workers: opening them, waiting on them together, and closing them."""

import contextlib
import secrets
from collections.abc import Callable, Mapping, Sequence

from teletensor.client.clusters.cluster_spec import TensorFlowAddress, are_tensorflow
from teletensor.client.support.deadline import NEVER, Deadline
from teletensor.client.support.interrupts import uninterrupted
from teletensor.client.transport.batching import Outgoing
from teletensor.client.transport.bulk import Bulk
from teletensor.client.transport.failures import FailureLog
from teletensor.client.transport.link import Issuer, Link
from teletensor.client.transport.pace import Pace
from teletensor.client.transport.stream import Stream
from teletensor.common import codec
from teletensor.common.addresses import Address
from teletensor.common.dialing import Dialer
from teletensor.common.errors import DeadlineExceededError, Error, FailedPreconditionError, UnavailableError
from teletensor.common.failure import Failure
from teletensor.common.packed import ALL_OPS
from teletensor.common.placement import DevicePlacementPolicy
from teletensor.common.transport import PROTOCOL_VERSIONS
from teletensor.protos import worker_pb2 as pb

CLOSED = Failure.of(
    FailedPreconditionError("The session is closed, and its tensors are gone. Read them before closing")
)
FORKED = Failure.of(
    FailedPreconditionError('The session belongs to the parent of this forked process. Use the "spawn" start method')
)
_HASTY_CLOSE_SECONDS = 0.25
_FAREWELL_SECONDS = 5.0


class Connection:
    def __init__(
        self,
        tasks: Mapping[str, Address],
        current_address: Callable[[str], Address | None],
        policy: DevicePlacementPolicy,
        dialer: Dialer,
        timeout: float | None,
    ) -> None:
        deadline = Deadline(timeout)
        self._addresses = dict(tasks)
        self._current_address = current_address
        self.failures = FailureLog(self._addresses)
        self.is_tensorflow = are_tensorflow(tasks)
        new_stream: Callable[..., Stream] = Stream
        new_bulk = Bulk
        if self.is_tensorflow:
            from teletensor.client.tensorflow import wire  # Other sessions do not pay for loading it.

            # This dialer has no token, which such a server should not see.
            dialer, new_stream, new_bulk = wire.DIALER, wire.StockCluster(tasks).stream, wire.StockBulk
        session_id, pace = secrets.token_bytes(16), Pace(len(tasks))
        self.issuer = Issuer(
            session_id,
            dialer,
            self.failures,
            pace,
            self._locate,
            self._announce_loss,
            self._announce_return,
            new_stream,
        )
        self.links: list[Link] = []
        self.bulk: dict[Link, Bulk] = {}
        self.ended: Failure | None = None
        try:
            for task, address in tasks.items():
                opening = pb.Open(
                    min_protocol_version=PROTOCOL_VERSIONS[0],
                    max_protocol_version=PROTOCOL_VERSIONS[-1],
                    session_id=self.issuer.session_id,
                    task=task,
                    placement_policy=codec.encode_policy(policy),
                    resumable=True,
                )
                with uninterrupted():
                    self.links.append(link := Link(task, address, self.issuer, opening))
                    self.bulk[link] = new_bulk(link)
                    link.stream.start()
            for link in self.links:
                _await_opening(link, deadline)
        except BaseException:
            self._close_links(_HASTY_CLOSE_SECONDS)
            raise
        with self.issuer.lock:
            for link in self.links:
                self._introduce(self.links, to=link)

    def check(self) -> None:
        if self.ended is not None:
            raise FailedPreconditionError(f"{self.ended.message}.")

    def settle(self, deadline: Deadline) -> None:
        """Waits for everything issued, except what waits on a staging area."""
        self._wait_for(lambda outgoing: outgoing.settled, deadline)

    def finish(self, deadline: Deadline) -> None:
        self._wait_for(lambda outgoing: outgoing.finished, deadline)

    def close(self, finish_work: bool) -> Error | None:
        """Gives the failure that nobody has seen, if there is one."""
        if self.ended is not None:
            return None
        self.ended = CLOSED
        farewell_seconds = _HASTY_CLOSE_SECONDS
        try:
            if finish_work:
                self.settle(NEVER)
                # Every worker stays until all have finished, since one may still need another's tensors.
                if any(link.outgoing.finished < link.outgoing.settled for link in self.links):
                    for link in self.links:
                        link.send(pb.Item(stop_waiting=ALL_OPS))
                    self.finish(NEVER)
                farewell_seconds = _FAREWELL_SECONDS
            else:
                # Long enough for an idle worker to hear which staged elements were kept.
                with contextlib.suppress(DeadlineExceededError):
                    self.settle(Deadline(_HASTY_CLOSE_SECONDS))
            return self.failures.take_unreported(but_loss_of=[link.task for link in self.links if not link.lost_work])
        finally:
            self._close_links(farewell_seconds)

    def disown(self) -> None:
        """In a forked child: makes every call fail, and touches nothing that the parent still uses."""
        self.ended = FORKED
        self.failures.renew_lock()
        for link in self.links:
            link.fail(FORKED)

    def _wait_for(self, frontier: Callable[[Outgoing], int], deadline: Deadline) -> None:
        streams = [link.stream for link in self.links]
        for stream, barrier in [(stream, stream.outgoing.barrier()) for stream in streams if stream.failure is None]:
            stream.wait_until(lambda: barrier.passed(frontier(stream.outgoing)), deadline)  # noqa: B023

    def _locate(self, task: str) -> Address:
        # TensorFlow's servers keep the addresses of one another that they were first told.
        if not self.is_tensorflow and (address := self._current_address(task)):
            self._addresses[task] = address
        return self._addresses[task]

    def _introduce(self, peers: Sequence[Link], to: Link) -> None:
        to.send(pb.Item(peers=pb.Peers(addresses={peer.task: peer.peer_address for peer in peers})))
        for peer in peers:
            if peer.stream.failure is not None:
                to.send(pb.Item(lost_task=peer.task))

    def _announce_loss(self, lost: Link) -> None:
        """The lost worker may still answer its peers, and leave them waiting for ops that it will never get."""
        for link in self.links:
            link.send(pb.Item(lost_task=lost.task))

    def _announce_return(self, returned: Link) -> None:
        self.failures.forget_loss(returned.task, self.issuer.take_ids())
        for link in self.links:
            self._introduce(self.links if link is returned else [returned], to=link)

    def _close_links(self, farewell_seconds: float) -> None:
        with uninterrupted():
            for link in self.links:
                link.fail(CLOSED)
            streams = [link.close(farewell_seconds) for link in self.links]
            for bulk in self.bulk.values():
                bulk.close()
        for stream in streams:
            stream.join()


def _await_opening(link: Link, deadline: Deadline) -> None:
    stream = link.stream
    try:
        stream.wait_until(lambda: stream.opened, deadline)
    except DeadlineExceededError:
        remedy = (
            "Start a tf.distribute.Server there, or check the address."
            if isinstance(link.address, TensorFlowAddress)
            else f"Start one there with `teletensor worker --listen {link.address}`, or check the address, any port "
            "forward, and that `tls` matches the worker's --tls flags."
        )
        reason = stream.errand.last_failure or "no reply"
        raise UnavailableError(f"No worker answered as {link} within connect_timeout ({reason}). {remedy}") from None
    stream.check()
