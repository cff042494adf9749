"""Staging areas on a stock server.

There, an op that waits holds one of a few threads, and goes on even if its call is cancelled. So the client does the
waiting: it polls the area's size, and sends an op only when that shows it can run.
"""

import contextlib
import math
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from teletensor.client.tensorflow.areas import Area, Element, Overtaken, PrivateArea, SharedArea, bytes_of
from teletensor.client.tensorflow.items import constant
from teletensor.client.tensorflow.jobs import Job, Waiting
from teletensor.client.tensorflow.schedule import Action
from teletensor.common import errors
from teletensor.common.dtypes import name_of
from teletensor.common.ops import OPS
from teletensor.common.ops.state import ANONYMOUS
from teletensor.common.scheduling import CANCELLED

SETTLE = "settle"  # The task that follows the release of a receipt.
_ENDS = {"Stage": "back", "Unstage": "front", "StageTake": "front"}
_LONGEST_POLL_SECONDS = 0.05


@dataclass(slots=True)
class Receipt:
    area: Area
    element: Element
    is_kept: bool = False


class Areas:
    """The areas on one server. Each lives as long as a handle or a task refers to it."""

    def __init__(self) -> None:
        self._areas: weakref.WeakValueDictionary[Hashable, Area] = weakref.WeakValueDictionary()

    def run(self, job: Job) -> Waiting[Sequence[Any]]:
        action = job.task.action
        if action.op_type == SETTLE:
            (receipt,) = job.inputs
            area = receipt.area
            if not receipt.is_kept:
                yield from area.add(job, receipt.element, None, is_returned=True)
            outputs: Sequence[Any] = []
        else:
            container, name = action.attrs["container"], action.attrs["shared_name"]
            new = PrivateArea() if name.startswith(ANONYMOUS) else SharedArea(container, name)
            area = self._areas.setdefault(_key(action), new)
            outputs = yield from _run(job, area)
        area.changes += 1
        return outputs


def strands(action: Action) -> tuple[list[Hashable], list[Hashable]]:
    """The op's strict and loose strands.

    Puts keep their order, and so do gets. Any op on the area also follows the earlier ones, unless those have stalled.
    """
    end = _ENDS.get(action.op_type)
    return [(end, _key(action))] if end else [], [("area", _key(action))]


def _key(action: Action) -> Hashable:
    return action.device, action.attrs["container"], action.attrs["shared_name"]


def _run(job: Job, area: Area) -> Waiting[Sequence[Any]]:
    match job.task.action.op_type:
        case "Stage":
            yield from _put(job, area)
        case "Unstage":
            return (yield from _get(job, area, None))
        case "StageTake":
            element = yield from _get(job, area, None)
            return [Receipt(area, element), *element]
        case "StagePeek":
            index = int(job.request.value_of(job.inputs[0]))
            if index < 0:
                raise errors.InvalidArgumentError(f"index {index} is negative")
            return (yield from _get(job, area, index))
        case "StageSize":
            return [job.request.stored(constant(np.int32(area.look(job)[0])))]
        case "StageClear":
            area.clear(job)
        case "StageClose":
            area.set_closed(job, True)
        case "StageDelete":
            area.clear(job)
            area.set_closed(job, False)
        case "StagingAreaHandle":
            area.look(job)
            return [area]
    return []


def _put(job: Job, area: Area) -> Waiting[None]:
    capacity, limit = (job.task.action.attrs[name] or math.inf for name in ("capacity", "memory_limit"))
    nbytes = bytes_of(job.inputs)
    if nbytes > limit:
        raise errors.ResourceExhaustedError(f"an element of {nbytes:,} bytes exceeds the area's limit of {limit:,}")

    def has_room(size: int, is_closed: bool) -> bool:
        if is_closed:
            raise errors.FailedPreconditionError("the staging area is closed")
        return bool(size < capacity and (limit == math.inf or area.bytes_in(size, nbytes) + nbytes <= limit))

    element = list(map(job.request.stored, job.inputs))
    job.request.settle()
    while True:
        size = yield from _until(job, area, has_room)
        most = size if limit < math.inf else int(capacity) - 1 if capacity < math.inf else None
        with contextlib.suppress(Overtaken):
            return (yield from area.add(job, element, most))


def _get(job: Job, area: Area, index: int | None) -> Waiting[Element]:
    def is_there(size: int, is_closed: bool) -> bool:
        if is_closed and size <= (index or 0):
            raise errors.OutOfRangeError(f"the staging area is closed, and has {size} elements left")
        return size > (index or 0)

    wanted = job.task.action.attrs["dtypes"]
    if index is None and area.known_dtypes != wanted:
        yield from _get(job, area, 0)  # A server would drop an element with another number of tensors.
    element = None
    while element is None:
        yield from _until(job, area, is_there)
        with contextlib.suppress(Overtaken):
            element = yield from area.get(job, index)
    found = area.known_dtypes = tuple(x.dtype for x in element)
    if found != wanted:
        if index is None:
            yield from area.add(job, element, None, is_returned=True)
        shown = (", ".join(map(name_of, types)) for types in (found, wanted))
        raise errors.InvalidTypeError("the element is ({}), not ({}). It stays in the area".format(*shown))
    return element


def _until(job: Job, area: Area, is_ready: Callable[[int, bool], bool]) -> Waiting[int]:
    """Polls the area until `is_ready`, and returns its size. A task that has been stopped still gets one look."""
    pause = area.poll_seconds
    while True:
        size, is_closed = area.look(job)
        if is_ready(size, is_closed):
            return size
        if job.task.is_stopped:
            raise errors.CancelledError(str(CANCELLED))
        job.stall()
        changes, due = area.changes, time.monotonic() + pause
        while area.changes == changes and not job.task.is_stopped and (left := due - time.monotonic()) > 0:
            yield left
        pause = max(min(2 * pause, _LONGEST_POLL_SECONDS), area.poll_seconds)


OPERATIONS = frozenset(name for name, op in OPS.items() if op.strand and "shared_name" in op.attrs)
