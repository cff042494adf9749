"""One cluster's actors as seen from Ray's driver: starting them, tracking their workers' addresses, and stopping them.

Each actor always has one open call, which returns when its worker has moved. The program may shut Ray down at any time,
so no thread blocks inside Ray. Answers come by callback. Only the callback writes `locations`, so updates apply in
order of arrival.
"""

import logging
import queue
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent import futures
from typing import Any, TypeAlias

import ray

from teletensor.client.clusters.local_cluster import STOP_SECONDS
from teletensor.client.clusters.ray.actor import Location, WorkerActor, WorkerSpec
from teletensor.client.clusters.ray.driver import DRIVER
from teletensor.client.support.deadline import Deadline
from teletensor.common.errors import (
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnavailableError,
)
from teletensor.common.outages import GRACE_SECONDS
from teletensor.common.queues import Inbox

log = logging.getLogger("teletensor")

# A worker's index, with where it is or why it is gone for good.
_Answer: TypeAlias = tuple[int, Location | Error]
_NOWHERE = Location("", 0)
_CLOSED = "The cluster is closed, or Ray has been shut down."
# An actor that waits for a node after a restart never answers. One that is only slow must not be taken for it.
_ANSWER_SECONDS = STOP_SECONDS + GRACE_SECONDS


class RayWorkers:
    def __init__(self, spec: WorkerSpec, options: Mapping[str, Any], wait_for_nodes: bool, deadline: Deadline) -> None:
        self.locations: list[Location] = []
        self._spec = spec
        self._actors: list[Any] = []
        self._open_calls: dict[futures.Future[Any], Any] = {}  # With the actor of each.
        self._restarts: queue.SimpleQueue[_Answer | None] = queue.SimpleQueue()
        self._waiters: set[Inbox[_Answer]] = set()
        self._closing = threading.RLock()
        self._follower = threading.Thread(target=self._follow, name="teletensor-ray", daemon=True)
        try:
            actor = ray.remote(WorkerActor).options(**options, max_task_retries=-1, max_concurrency=2)
        except (TypeError, ValueError) as error:
            raise _refusal(error) from None
        try:
            DRIVER.register(self, deadline)
            if not wait_for_nodes:
                _check_room(spec)
            self._place(actor)
            self.wait(deadline)
            for index, location in enumerate(self.locations):
                self._ask(index, self._restarts.put, other_than=location)
            self._follower.start()
        except BaseException:
            self.close()
            raise

    @property
    def is_open(self) -> bool:
        return DRIVER.is_running(self)

    def wait(self, deadline: Deadline) -> None:
        answers: Inbox[_Answer] = Inbox()
        try:
            with self._closing:
                if not self.is_open:
                    raise FailedPreconditionError(_CLOSED)
                self._waiters.add(answers)
                for index in range(self._spec.workers):
                    self._ask(index, answers.put)
            for running in range(self._spec.workers):
                try:
                    _, outcome = deadline.take(answers, "Ray to run the workers")
                except DeadlineExceededError as error:
                    raise DeadlineExceededError(f"{error} {self._shortage(running)}") from None
                if isinstance(outcome, Error):
                    raise outcome
        finally:
            self._waiters.discard(answers)

    def close(self) -> None:
        with self._closing:
            try:
                for answers in self._waiters.copy():
                    answers.put((0, FailedPreconditionError(_CLOSED)))
                if self._follower.is_alive():
                    self._restarts.put(None)
                    self._follower.join()
                if self.is_open:
                    self._stop_actors()
            finally:
                DRIVER.unregister(self)

    def _shortage(self, running: int) -> str:
        if not self.is_open:
            return _CLOSED
        needs = self._spec.needs
        return (
            f"It runs {running} of {self._spec.workers}. Each needs {_show(needs, needs)}, and Ray has "
            f"{_show(ray.available_resources(), needs)} free. Free some, check `ray_options`, or raise `timeout`."
        )

    def _place(self, actor: Any) -> None:
        for _ in range(self._spec.workers):
            self.locations.append(_NOWHERE)
            try:
                self._actors.append(actor.remote(self._spec))
            except (TypeError, ValueError) as error:
                raise _refusal(error) from None

    def _stop_actors(self) -> None:
        """Lets every call end first. Ray would print a failure for each one that an actor runs when it is killed."""
        placed = [actor for actor, location in zip(self._actors, self.locations, strict=False) if location.pid]
        try:
            for actor in placed:
                self._call(actor, "stop")
            ending = [answer for answer, actor in self._open_calls.copy().items() if actor in placed]
            futures.wait(ending, _ANSWER_SECONDS)
        finally:
            for actor in self._actors:
                ray.kill(actor)

    def _follow(self) -> None:
        for index, outcome in iter(self._restarts.get, None):
            if not self.is_open:
                return
            if isinstance(outcome, Location):
                log.info("Ray has restarted worker %d, at %s.", index, outcome.address)
                self._ask(index, self._restarts.put, other_than=outcome)
            else:
                log.error("Worker %d will not come back. %s", index, outcome)

    def _ask(self, index: int, on_answer: Callable[[_Answer], None], other_than: Location | None = None) -> None:
        def take(answer: "futures.Future[Location | Error | None]") -> None:
            if error := answer.exception():
                outcome: Location | Error = UnavailableError(f"Ray cannot run worker {index}: {_one_line(error)}")
            else:
                outcome = answer.result() or FailedPreconditionError(_CLOSED)
            if isinstance(outcome, Location):
                self.locations[index] = outcome
            on_answer((index, outcome))

        self._call(self._actors[index], "locate", other_than).add_done_callback(take)

    def _call(self, actor: Any, method: str, *arguments: object) -> "futures.Future[Any]":
        answer: futures.Future[Any] = getattr(actor, method).remote(*arguments).future()
        self._open_calls[answer] = actor
        answer.add_done_callback(self._open_calls.pop)
        return answer


def _check_room(spec: WorkerSpec) -> None:
    """Ray itself would wait for ever for a node that is large enough."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if (room := sum(map(spec.room_in, nodes))) < spec.workers:
        needs = spec.needs
        raise ResourceExhaustedError(
            f"Ray has room for {room} of {spec.workers} workers. Each needs {_show(needs, needs)} on one node, and "
            f"all nodes together have {_show(ray.cluster_resources(), needs)}. Ask for less, or pass "
            "wait_for_nodes=True if more nodes will join."
        )


def _refusal(error: Exception) -> InvalidArgumentError:
    return InvalidArgumentError(f"Ray refuses the workers' options: {_one_line(error)}")


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


def _show(amounts: Mapping[str, float], names: Iterable[str]) -> str:
    return ", ".join(f"{name}={amounts.get(name, 0):.12g}" for name in names) or "no resources"
