"""The two kinds of storage for a staging area. Nothing here should block: `staging` checks the size first."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, TypeAlias

import grpc
import numpy as np

from teletensor.client.tensorflow.items import Remote, constant, item_of
from teletensor.client.tensorflow.jobs import IDLE_SECONDS, Job, Waiting
from teletensor.common import codec
from teletensor.common.dtypes import BOOL, INT32, DType
from teletensor.common.errors import AbortedError
from teletensor.common.ops.state import ANONYMOUS
from teletensor.common.specs import spec_of
from teletensor.common.tensorflow import ENQUEUE, INLINE_OP_ID
from teletensor.protos.tensorflow_pb2 import EnqueueRequest

Element: TypeAlias = Sequence[Remote]

_BLOCKED_SECONDS = 0.5  # A call that takes longer is most likely waiting in the area.
_TRIES_PER_LOCK = 1000
_REMEMBERED_PUTS = 1 << 16
_FREE = constant(np.int32(0))
_FATES = {"Stage": "add the element once there is room", "Unstage": "take the next element", "StagePeek": "wait"}


class Overtaken(Exception):
    """Another session has changed the area since the last look, so nothing was done."""


class PrivateArea:
    """An unnamed area is a queue of handles on the client. So it is freed with the context, even if the client dies."""

    poll_seconds = IDLE_SECONDS

    def __init__(self) -> None:
        self.changes = 0
        self.known_dtypes: tuple[DType, ...] = ()
        self._elements: deque[Element] = deque()
        self._bytes = 0
        self._is_closed = False

    def look(self, job: Job) -> tuple[int, bool]:
        """The size, and whether it is closed."""
        return len(self._elements), self._is_closed

    def bytes_in(self, size: int, usual: int) -> int:
        return self._bytes

    def add(self, job: Job, element: Element, most: int | None, is_returned: bool = False) -> Waiting[None]:
        yield from ()
        self._elements.insert(0 if is_returned else len(self._elements), element)
        self._bytes += bytes_of(element)

    def get(self, job: Job, index: int | None) -> Waiting[Element]:
        """Peeks at `index`, or without one takes the oldest element."""
        yield from ()
        if index is not None:
            return self._elements[index]
        self._bytes -= bytes_of(self._elements[0])
        return self._elements.popleft()

    def clear(self, job: Job) -> None:
        self._elements.clear()
        self._bytes = 0

    def set_closed(self, job: Job, is_closed: bool) -> None:
        self._is_closed = is_closed


class SharedArea:
    """A named area is TensorFlow's own. That cannot be closed, so an element in a second area marks it as closed."""

    poll_seconds = 0.001

    def __init__(self, container: str, name: str) -> None:
        self.changes = 0
        self.known_dtypes: tuple[DType, ...] = ()
        self._container = container
        self._name = name or f"unnamed/{ANONYMOUS}"  # Else each type of op would get an area of its own.
        self._mark = {**self._names("closed"), "dtypes": (BOOL,)}
        self._recent: deque[int] = deque(maxlen=_REMEMBERED_PUTS)
        self._locks: dict[str, Remote] = {}
        self._refusals: Counter[str] = Counter()

    def look(self, job: Job) -> tuple[int, bool]:
        tf = job.request
        # The mark is read first, so that the size counts all that was put before the area was closed.
        sizes = tf("Pack", tf("StageSize", **self._mark), tf("StageSize", **self._attrs(job)))
        marks, size = tf.value_of(sizes).tolist()
        return size, marks > 0

    def bytes_in(self, size: int, usual: int) -> int:
        """An estimate, since the server does not report bytes. It is exact if this session is the only producer."""
        while len(self._recent) > size:
            self._recent.popleft()
        return sum(self._recent) + (size - len(self._recent)) * usual

    def add(self, job: Job, element: Element, most: int | None, is_returned: bool = False) -> Waiting[None]:
        """Raises `Overtaken` if the area has more than `most` elements. A returned element also goes to the back."""
        types = tuple(x.dtype for x in element)
        yield from self._guarded(job, "Stage", element, types, "Less", 2**31 - 1 if most is None else most + 1)
        self._recent.append(bytes_of(element))

    def get(self, job: Job, index: int | None) -> Waiting[Element]:
        types, tf = job.task.action.attrs["dtypes"], job.request
        op_type, inputs = ("Unstage", []) if index is None else ("StagePeek", [constant(np.int32(index))])
        element = yield from self._guarded(job, op_type, inputs, types, "Greater", index or 0)
        for x in element:  # The server does not check the dtypes, but an empty slice shows them.
            found = tf.fetch(tf("Slice", tf.reshape(x, (x.size,)), (0,), (0,))).dtype
            x.spec, x.operand.remote_handle.dtype = spec_of(codec.decode_dtype(found), x.shape, x.spec.device), found
        return element

    def clear(self, job: Job) -> None:
        job.request.run("StageClear", [], self._attrs(job))

    def set_closed(self, job: Job, is_closed: bool) -> None:
        job.request.run("Stage" if is_closed else "StageClear", [np.True_] * is_closed, self._mark)

    def _names(self, companion: str = "") -> dict[str, Any]:
        name = f"{self._name}/{companion}/{ANONYMOUS}" if companion else self._name
        return {"container": self._container, "shared_name": name}

    def _attrs(self, job: Job) -> dict[str, Any]:
        """The first op to name the area sets its limits, whatever its type."""
        limits = {name: job.task.action.attrs.get(name, 0) for name in ("capacity", "memory_limit")}
        return {**self._names(), **limits, "dtypes": ()}

    def _lock(self, job: Job, end: str) -> Remote:
        """A lock is a variable that counts up to 1. If every try finds it taken, its holder has died, so reset it."""
        tf = job.request
        is_stale = self._refusals[end] >= _TRIES_PER_LOCK
        lock = self._locks.get(end) or tf("VarHandleOp", dtype=INT32, shape=(), **self._names(end))
        if is_stale or (end not in self._locks and not tf.value_of(tf("VarIsInitializedOp", lock))):
            tf.run("AssignVariableOp", [lock, _FREE], {})
            tf.settle()
        return self._locks.setdefault(end, lock)

    def _guarded(
        self, job: Job, op_type: str, inputs: Element, types: tuple[DType, ...], comparison: str, bound: int
    ) -> Waiting[Element]:
        """Runs the op if `comparison(size, bound)` holds for the area, and otherwise raises `Overtaken`.

        Sessions that all saw the last element, or the last free place, would block the server's threads between them.
        So one request takes a lock, looks again, acts and unlocks. It fails rather than waits, and leaves the lock free
        wherever it stops. Only TensorFlow's own clients, which take no lock, can make it block.
        """
        end = "back" if op_type == "Stage" else "front"
        lock, server, device = self._lock(job, end), job.request.server, job.task.action.device
        attrs, ids = self._attrs(job), [server.new_id() for _ in range(4)]
        size, can_run, stays_locked = steps = [
            Remote(spec_of(dtype, (), device), (op_id, 0))
            for op_id, dtype in zip(ids, (INT32, BOOL, INT32), strict=False)
        ]
        items = [
            item_of("ResourceCountUpTo", device, INLINE_OP_ID, [lock], limit=1, T=INT32),
            item_of("StageSize", device, ids[0], [], **attrs),
            item_of(comparison, device, ids[1], [size, constant(np.int32(bound))], T=INT32),
            item_of("Cast", device, ids[2], [can_run], SrcT=BOOL, DstT=INT32),
            item_of("AssignVariableOp", device, INLINE_OP_ID, [lock, stays_locked], dtype=INT32),
            item_of("Assert", device, INLINE_OP_ID, [can_run, can_run], T=(BOOL,)),
            item_of(op_type, device, ids[3], inputs, **attrs | {"dtypes": types}),
            item_of("AssignVariableOp", device, INLINE_OP_ID, [lock, _FREE], dtype=INT32),
        ]
        call = server.start(ENQUEUE, EnqueueRequest(queue=items))
        yield from _finish(job, call, op_type)
        failure = call.exception()
        if failure and failure.code() is grpc.StatusCode.OUT_OF_RANGE:
            self._refusals[end] += 1
            raise Overtaken
        self._refusals[end] = 0
        for step in steps:
            job.request.adopt(step)
        if failure and "assertion failed" in failure.details():
            raise Overtaken
        if failure:
            error = server.verdict(failure)
            job.request.refusal("AssignVariableOp", [lock, _FREE], dtype=INT32)
            raise error
        shapes = [tuple(dim.size for dim in shape.dim) for shape in call.result().queue_response[-2].shape]
        return job.adopted(ids[3], [spec_of(dtype, shape, device) for dtype, shape in zip(types, shapes, strict=False)])


Area: TypeAlias = PrivateArea | SharedArea


def bytes_of(element: Element) -> int:
    return sum(x.spec.nbytes for x in element)


def _finish(job: Job, call: Any, op_type: str) -> Waiting[None]:
    if not (yield from job.awaiting(call, _BLOCKED_SECONDS)):
        job.stall()
        if not (yield from job.awaiting(call, math.inf, unless=lambda: job.task.is_stopped)):
            call.cancel()
            raise AbortedError(f"the server has not finished {op_type}, cannot call it off, and will {_FATES[op_type]}")
