"""A session's links to all its workers: opening them, waiting on them together, and closing them."""

import contextlib
import secrets
import threading
from collections.abc import Callable, Mapping

from teletensor.client.clusters.cluster_spec import are_tensorflow
from teletensor.client.support.deadline import NEVER, Deadline
from teletensor.client.support.interrupts import uninterrupted
from teletensor.client.transport.batching import Outgoing, Pacer
from teletensor.client.transport.bulk import Bulk
from teletensor.client.transport.failures import FailureLog
from teletensor.client.transport.link import Issuer, Link
from teletensor.client.transport.stream import Stream, Transport
from teletensor.common import codec
from teletensor.common.addresses import Address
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
# How long closing waits for the workers to free the session: after Ctrl-C or an error, and otherwise.
_QUICK_FAREWELL_SECONDS = 0.25
_FAREWELL_SECONDS = 5.0
# Once enough workers have answered, how long opening waits for another that has neither answered nor refused.
_STRAGGLER_SECONDS = 2.0
_ARRIVAL_SECONDS = 1.0  # How long a call waits for an absent worker, as it does for a lost one.
_POLL_SECONDS = 0.01


class Connection:
    """A worker that has never answered is *absent*. Its stream keeps trying in the background."""

    def __init__(
        self,
        tasks: Mapping[str, Address],
        current_address: Callable[[str], Address | None],
        policy: DevicePlacementPolicy,
        new_transport: Callable[[Address], Transport],
        timeout: float | None,
        min_workers: int,
    ) -> None:
        deadline = Deadline(timeout)
        self._addresses = dict(tasks)
        self._current_address = current_address
        self.failures = FailureLog(self._addresses)
        self.is_tensorflow = are_tensorflow(tasks)
        self.issuer = Issuer(secrets.token_bytes(16), self.failures, Pacer(len(tasks)), self._locate, new_transport)
        self.links = self.issuer.links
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
                    self.links.append(link := Link(address, self.issuer, opening))
                    link.stream.start()
            self._await_openings(min_workers, deadline)
            self._latecomers = self._absent()
            for link in self.links:
                link.introduce(self.links)
            self.bulk = {link: Bulk(link) for link in self.links}
        except BaseException:
            self._close_links(_QUICK_FAREWELL_SECONDS)
            self._join_links()
            raise

    def check(self) -> None:
        if self.ended is not None:
            raise FailedPreconditionError(f"{self.ended.message}.")

    def await_arrival(self, link: Link) -> None:
        """Waits a moment for an absent worker, and raises if it stays away."""
        _await_opening(link.revived(NEVER), _ARRIVAL_SECONDS)
        link.stream.check()
        if link.stream.opened is None:
            raise self._no_answer(link, " since the session opened")

    def admit(self, link: Link, opened: pb.Opened) -> None:
        """Call it before the first op for a worker. A latecomer may advertise another address to its peers."""
        link.takes_views = opened.takes_views
        for peer in self.links if link in self._latecomers else ():
            peer.introduce([link])

    def settle(self, deadline: Deadline) -> None:
        """Waits for everything issued, except what waits on a staging area."""
        self._wait_for(lambda outgoing: outgoing.settled, deadline)

    def finish(self, deadline: Deadline) -> None:
        """Waits for everything issued."""
        self._wait_for(lambda outgoing: outgoing.finished, deadline)

    def cancel(self) -> None:
        """Raises for a worker that cannot cancel, once the others have been told."""
        with uninterrupted(), self.issuer.lock:
            links = [link for link in self.links if link.stream.opened and link.stream.failure is None]
            op_id = self.issuer.take_ids()
            for link in links:
                if link.recovers:
                    link.cancel_before(op_id)
        for link in links:
            link.stream.push()
        for link in links:
            link.check_recovers("session.cancel()")

    def close(self, finish_work: bool) -> Error | None:
        """Returns the failure that no caller has seen, if there is one."""
        if self.ended is not None:
            return None
        try:
            self.ended = CLOSED
            if finish_work:
                self.settle(NEVER)
                # Every worker stays until all have finished, since one may still need another's tensors.
                if any(link.outgoing.finished < link.outgoing.settled for link in self.links):
                    for link in self.links:
                        link.send(pb.Item(stop_waiting=ALL_OPS))
                    self.finish(NEVER)
            else:
                # Long enough for an idle worker to hear which staged elements were kept.
                with contextlib.suppress(DeadlineExceededError):
                    self.settle(Deadline(_QUICK_FAREWELL_SECONDS))
            error = self.failures.take_unreported(but_loss_of=[link.task for link in self.links if not link.lost_work])
            self._close_links(_FAREWELL_SECONDS if finish_work else _QUICK_FAREWELL_SECONDS)
        except BaseException:
            self._close_links(_QUICK_FAREWELL_SECONDS)
            raise
        finally:
            self._join_links()
        return error

    def disown(self) -> None:
        """In a forked child: makes every call fail, and touches nothing that the parent still uses."""
        self.ended = FORKED
        self.issuer.lock = threading.RLock()  # The thread that held the old one does not exist here.
        for link in self.links:
            link.fail(FORKED)

    def _wait_for(self, frontier: Callable[[Outgoing], int], deadline: Deadline) -> None:
        streams = [link.stream for link in self.links if link.stream.opened]
        for stream, barrier in [(stream, stream.outgoing.barrier()) for stream in streams if stream.failure is None]:
            stream.wait_until(lambda: barrier.passed(frontier(stream.outgoing)), deadline)  # noqa: B023

    def _await_openings(self, min_workers: int, deadline: Deadline) -> None:
        while len(self.links) - len(absent := self._absent()) < min_workers:
            if deadline.remaining() == 0:
                count = f", and {min_workers} of the {len(self.links)} are needed" * (min_workers < len(self.links))
                raise self._no_answer(absent[0], f" within connect_timeout{count}")
            _await_opening(absent[0].stream, deadline.capped(_POLL_SECONDS))
        grace = Deadline(deadline.capped(_STRAGGLER_SECONDS))
        while grace.remaining() and (silent := [it for it in self._absent() if not it.stream.state.outage.details]):
            _await_opening(silent[0].stream, _POLL_SECONDS)

    def _absent(self) -> list[Link]:
        """Raises if a worker has rejected the session."""
        for link in self.links:
            link.stream.check()
        return [link for link in self.links if link.stream.opened is None]

    def _no_answer(self, link: Link, when: str) -> UnavailableError:
        remedy = (
            "Start a tf.distribute.Server there, or check the address."
            if self.is_tensorflow
            else f"Start one there with `teletensor worker --listen {link.address}`, or check the address, any "
            "port forward, and that `tls` matches the worker's --tls flags."
        )
        reason = link.stream.state.outage.details or "no reply"
        return UnavailableError(f"No worker answered as {link}{when} ({reason}). {remedy}")

    def _locate(self, task: str) -> Address:
        # TensorFlow's servers keep the addresses of one another that they were first told.
        if not self.is_tensorflow and (address := self._current_address(task)):
            self._addresses[task] = address
        return self._addresses[task]

    def _close_links(self, farewell_seconds: float) -> None:
        with uninterrupted(), self.issuer.lock:
            for link in self.links:
                link.fail(CLOSED)
                # An absent worker has the session only if it is answering at this moment.
                link.newest.close(farewell_seconds if link.stream.opened else _QUICK_FAREWELL_SECONDS)

    def _join_links(self) -> None:
        for link in self.links:
            link.newest.join()


def _await_opening(stream: Stream, seconds: float) -> None:
    with contextlib.suppress(DeadlineExceededError):
        stream.wait_until(lambda: stream.opened, Deadline(seconds))
