"""Opens a worker's sessions, and finds the session that a call refers to."""

import secrets
import threading
from collections.abc import Callable
from typing import TypeVar

import grpc

from teletensor.common import codec, errors
from teletensor.common.device_names import DeviceName, parse_device_name
from teletensor.common.dialing import Dialer
from teletensor.common.packed import MAX_OP_ID
from teletensor.common.placement import DevicePlacementPolicy
from teletensor.common.tls import channel_credentials
from teletensor.common.transport import credentials
from teletensor.protos import worker_pb2 as pb
from teletensor.server.execution.context import SessionContext
from teletensor.server.memory.budget import Memory
from teletensor.server.memory.quotas import Backlogs, PlanCache
from teletensor.server.memory.resident import Resident
from teletensor.server.sessions.ledger import AnySession, Ledger
from teletensor.server.sessions.replies import ClientReplies
from teletensor.server.sessions.session import Session
from teletensor.server.sessions.settings import Settings
from teletensor.server.state.resources import Resources

MAX_SESSIONS = 256

_POLICIES = {codec.encode_policy(policy): policy for policy in DevicePlacementPolicy}


T = TypeVar("T", bound=AnySession)


class Sessions:
    def __init__(self, settings: Settings) -> None:
        self.incarnation = secrets.randbits(64) or 1
        self.resources = Resources()
        self.ledger = Ledger()
        self._settings = settings
        self._dialer = Dialer(
            credentials(settings.token),
            channel_credentials(settings.tls) if settings.tls else None,
            wants_direct=settings.has_direct,
            may_dial=settings.allowed_peers.__contains__,
        )
        capacities = [own.total for device in settings.devices if (own := device.memory())]
        resident = Resident(settings.memory_limit, counts_waste=not capacities) if settings.owns_process else None
        self.memory = Memory(settings.memory_limit, max(capacities, default=0), resident)
        self._plans, self._backlogs = PlanCache(settings.memory_limit), Backlogs()
        self.memory.add_holder(self.resources)
        self._lock = threading.RLock()
        self._open: dict[bytes, Session] = {}

    def all(self) -> list[AnySession]:
        return list(self.ledger.open_sessions())

    def get(self, session_id: bytes) -> Session | None:
        return self._open.get(session_id)

    def find(self, session_id: bytes) -> Session:
        if (session := self._open.get(session_id)) is None:
            raise errors.NotFoundError("the worker has no such session: it has ended, or the worker has restarted")
        return session

    def find_for_transfer(self, session_id: bytes, call: grpc.ServicerContext) -> Session:
        """Like `find`, and also cancels the call when the session ends."""
        session = self.find(session_id)
        session.transfers.add(call)
        return session

    def open(self, request: pb.Open, client: str) -> Session:
        """Returns a new session, or the existing one that the request resumes."""
        task = _checked_task(request)
        with self._lock:
            known = self._open.get(request.session_id)
            if known is not None:
                if known.context.task != task or not (known.is_resumable and request.resumable):
                    raise errors.AlreadyExistsError(
                        "it is in this session already, so two addresses lead to one worker"
                    )
                if request.epoch == known.epoch:
                    return known
                if request.epoch < known.epoch:
                    raise errors.AbortedError("the session has been opened afresh since")
                known.end(errors.AbortedError("the session has been opened afresh"))
            if request.resumed_incarnation == self.incarnation:
                lease = self._settings.lease
                raise errors.NotFoundError(f"the session's lease there ran out, {lease:g} s after its connection ended")
            if request.resumed_incarnation:
                raise errors.NotFoundError("it has restarted")
            self._check_room()
            session = self._open[request.session_id] = self._new(request, task)
            self.ledger.add(session, "teletensor", client)
        return session

    def open_tensorflow(self, make: Callable[[], T]) -> T:
        """Opens a TensorFlow context, which has ids of its own. It counts as a session while it is in the ledger."""
        with self._lock:
            self._check_room()
            self.ledger.add(session := make(), "tensorflow")
        return session

    def new_context(
        self, task: DeviceName, policy: DevicePlacementPolicy, warn: Callable[[str], None]
    ) -> SessionContext:
        settings = self._settings
        devices = {device.name: device for device in (device.within(task) for device in settings.devices)}
        return SessionContext(
            task,
            devices,
            policy,
            self.memory,
            self.resources,
            warn,
            settings.data_dir,
            settings.pytorch,
            plans=self._plans,
            backlogs=self._backlogs,
        )

    def _check_room(self) -> None:
        if len(self.ledger.open_sessions()) >= MAX_SESSIONS:
            raise errors.ResourceExhaustedError(f"it has {MAX_SESSIONS} sessions, which is the limit. Close some")

    def _new(self, request: pb.Open, task: DeviceName) -> Session:
        replies = ClientReplies(request.resumable)
        context = self.new_context(task, _POLICIES[request.placement_policy], replies.warn)
        return Session(request, context, replies, self._dialer, self._settings, on_end=self._forget)

    def _forget(self, session: Session) -> None:
        with self._lock:
            if self._open.get(session.id) is session:
                del self._open[session.id]
            lapse = "its lease ran out" if session.is_resumable else "its stream ended"
            self.ledger.remove(session, session.error or lapse)


def _checked_task(request: pb.Open) -> DeviceName:
    task = parse_device_name(request.task)
    if task.job is None or task.task is None:
        raise errors.InvalidArgumentError(f"{request.task!r:.100} is not a task's name, like '/job:worker/task:0'")
    if not 16 <= len(request.session_id) <= 64:
        raise errors.InvalidArgumentError("a session's id is 16 to 64 random bytes")
    if request.placement_policy not in _POLICIES:
        raise errors.InvalidArgumentError(f"{request.placement_policy} is not a placement policy")
    if not 0 <= request.last_lost_op_id < MAX_OP_ID:
        raise errors.InvalidArgumentError(f"{request.last_lost_op_id} cannot be an op id")
    return DeviceName(job=task.job, replica=0, task=task.task)
