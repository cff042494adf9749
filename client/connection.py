"""A session's links to all its workers: opening them, waiting on them together, and closing them."""

import contextlib
import secrets
from collections.abc import Callable, Mapping

from teletensor.client.bulk import Bulk
from teletensor.client.deadline import NEVER, Deadline
from teletensor.client.failures import FailureLog
from teletensor.client.link import Issuer, Link
from teletensor.client.outgoing import Outgoing
from teletensor.common import codec
from teletensor.common.addresses import Address
from teletensor.common.errors import DeadlineExceededError, Error, FailedPreconditionError, UnavailableError
from teletensor.common.failure import Failure
from teletensor.common.packed import ALL_OPS
from teletensor.common.placement import DevicePlacementPolicy
from teletensor.common.transport import PROTOCOL_VERSIONS, credentials
from teletensor.protos import worker_pb2 as pb

CLOSED = Failure.of(
    FailedPreconditionError("The session is closed, and its tensors are gone. Read them before closing")
)
FORKED = Failure.of(FailedPreconditionError("The session belongs to the parent of this forked process. Open a new one"))
_HASTY_CLOSE_SECONDS = 0.25


class Connection:
    def __init__(
        self, tasks: Mapping[str, Address], policy: DevicePlacementPolicy, token: str | None, timeout: float | None
    ) -> None:
        deadline = Deadline(timeout)
        self.failures = FailureLog(tasks)
        self.issuer = Issuer(secrets.token_bytes(16), credentials(token), self.failures, self._announce_loss)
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
                )
                self.links.append(Link(task, address, self.issuer, opening))
            addresses = {
                link.task: _await_opening(link, deadline).peer_address or str(link.address) for link in self.links
            }
        except BaseException:
            self._close_links(graceful=False)
            raise
        for link in self.links:
            link.send(pb.Item(peers=pb.Peers(addresses=addresses)))
            self.bulk[link] = Bulk(link)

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
        graceful = False
        try:
            if finish_work:
                self.settle(NEVER)
                # Every worker stays until all have finished, since one may still need another's tensors.
                if any(link.outgoing.finished < link.outgoing.settled for link in self.links):
                    for link in self.links:
                        link.send(pb.Item(stop_waiting=ALL_OPS))
                    self.finish(NEVER)
                graceful = True
            else:
                # Long enough for an idle worker to hear which staged elements were kept.
                with contextlib.suppress(DeadlineExceededError):
                    self.settle(Deadline(_HASTY_CLOSE_SECONDS))
            return self.failures.take_unreported(but_loss_of=[link.task for link in self.links if not link.lost_work])
        finally:
            self._close_links(graceful)

    def disown(self) -> None:
        """In a forked child: makes every call fail, and touches nothing that the parent still uses."""
        self.ended = FORKED
        self.failures.renew_lock()
        for link in self.links:
            link.fail(FORKED)

    def _wait_for(self, frontier: Callable[[Outgoing], int], deadline: Deadline) -> None:
        for link, barrier in [(link, link.barrier()) for link in self.links]:
            link.wait_until(lambda: barrier.passed(frontier(link.outgoing)), deadline)  # noqa: B023

    def _announce_loss(self, task: str) -> None:
        """The lost worker may still answer its peers, and leave them waiting for ops that it will never get."""
        for link in self.links:
            link.send(pb.Item(lost_task=task))

    def _close_links(self, graceful: bool) -> None:
        try:
            for link in self.links:
                link.fail(CLOSED)
                if graceful:
                    link.outgoing.end()
            for link in self.links if graceful else ():
                link.join()
        finally:
            for link in self.links:
                link.close()
            for bulk in self.bulk.values():
                bulk.close()


def _await_opening(link: Link, deadline: Deadline) -> pb.Opened:
    try:
        link.wait_until(lambda: link.opened is not None, deadline)
    except DeadlineExceededError:
        raise UnavailableError(
            f"No worker answered as {link} within connect_timeout. "
            f"Start one there with `teletensor worker --listen {link.address}`, or check the address."
        ) from None
    link.check()
    assert link.opened is not None
    return link.opened
