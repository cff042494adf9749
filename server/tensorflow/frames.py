"""Runs the bodies of functions, and what calls them: calls, branches and loops.

A body's ops go to the executor one by one, so an op whose input is missing parks while the others run. Control flow
that must see a value is a *routine*: a generator that yields entries, and is resumed once they are ready.
"""

import contextlib
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

from teletensor.common import dtypes
from teletensor.common.device_arrays import to_host
from teletensor.common.errors import CancelledError, InvalidArgumentError, ResourceExhaustedError
from teletensor.common.failure import Failure
from teletensor.server.execution.entries import Entry
from teletensor.server.execution.plans import Deferred
from teletensor.server.execution.scheduler import Runnable
from teletensor.server.tensorflow.runner import DONE, CancelScope, Runner, as_error, check, deferred, error_of, settle

MAX_DEPTH = 64
_SLICE_SECONDS = 0.005

# Yielding None lets the context's other work go first.
Routine: TypeAlias = Generator[list[Entry] | None, list[Entry], list[Entry]]


class Frame(NamedTuple):
    """Where an op runs. Depth 0 is an eager op, and a greater depth is inside a function, which `run` can cancel."""

    runner: Runner
    call: CancelScope
    step_id: int
    source: int
    depth: int = 0
    run: CancelScope = CancelScope()


class Node(Protocol):
    """A validated op. An op with no outputs still produces one entry, which others can wait for."""

    @property
    def output_names(self) -> Sequence[str]: ...

    @property
    def result_count(self) -> int: ...

    def bind(self, frame: Frame) -> Runnable: ...


@dataclass(slots=True)
class Step:
    """One op of a body. The numbers index slots. A signal is a control edge: it tells later ops of a failure."""

    node: Node
    inputs: list[int]
    awaited: list[int]
    output: int
    signal: int | None
    repeat: Callable[..., Entry | None] | None  # The op's shortcut, if it may have one.
    spent: list[int] = field(default_factory=list)  # The input slots that no later step reads.
    unused: list[int] = field(default_factory=list)


@dataclass(slots=True, weakref_slot=True)
class Body:
    """`slots` is what a run starts with: room for the arguments, then constants among empty slots."""

    name: str
    argument_count: int
    slots: list[Any]
    steps: list[Step]
    results: list[int]
    signals: list[int]  # The signals of the steps that run for their effects.

    def run(self, frame: Frame, arguments: list[Entry], may_give_dead: bool = False) -> Routine:
        if len(arguments) != self.argument_count:
            raise InvalidArgumentError(f"{self.name} takes {self.argument_count} inputs, not {len(arguments)}")
        entries = yield self._start(frame, arguments)
        results = entries[: len(self.results)]
        if not (may_give_dead or all(spec for _, spec in results)):
            raise InvalidArgumentError(f"an output of {self.name} is on a branch that was not taken")
        return results

    def _start(self, frame: Frame, arguments: list[Entry]) -> list[Entry]:
        runner, call, _, source, _, run = frame
        slots = self.slots.copy()
        slots[: len(arguments)] = arguments
        runner.frames[id(slots)] = slots
        try:
            for step in self.steps:
                if run.error or call.error or runner.ending.error:
                    check(run, call, runner.ending)
                inputs = [slots[slot] for slot in step.inputs]
                for slot in step.awaited:
                    if slots[slot] is not DONE:
                        inputs.append(slots[slot])
                for slot in step.spent:
                    slots[slot] = None  # Lets the op reuse the buffer, if it is now the only owner.
                if step.repeat and (entry := step.repeat(*inputs)):
                    outputs = [entry]
                else:
                    outputs = runner.dispatch(step.node.bind(frame), source, inputs)
                slots[step.output : step.output + len(outputs)] = outputs
                if step.signal is not None:
                    slots[step.signal] = DONE if outputs[-1][1] else outputs[-1]
                for slot in step.unused:
                    slots[slot] = None
                entry = None
                del outputs
            return [slots[slot] for slot in (*self.results, *self.signals)]
        finally:
            runner.frames.pop(id(slots), None)


def while_loop(frame: Frame, values: list[Entry], condition: Body, body: Body) -> Routine:
    with _running_loop(frame, values) as should_yield:
        while is_true((yield from condition.run(frame, values))):
            values[:] = yield from body.run(frame, values)
            if should_yield():
                yield None
    return values


def lowered_loop(frame: Frame, values: list[Entry], iteration: Body) -> Routine:
    """`lowered.Loop` says what an iteration returns."""
    with _running_loop(frame, values) as should_yield:
        while True:
            goes_on, *results = yield from iteration.run(frame, values, may_give_dead=True)
            if not is_true([goes_on]):
                return results[len(values) :]
            values[:] = results[: len(values)]
            if should_yield():
                yield None


@contextlib.contextmanager
def _running_loop(frame: Frame, values: list[Entry]) -> Iterator[Callable[[], bool]]:
    pause_at = time.monotonic() + _SLICE_SECONDS

    def should_yield() -> bool:
        nonlocal pause_at
        if is_due := (now := time.monotonic()) > pause_at:
            pause_at = now + _SLICE_SECONDS
        return is_due

    frame.runner.frames[id(values)] = values
    try:
        yield should_yield
    finally:
        frame.runner.frames.pop(id(values), None)


def is_true(entries: list[Entry]) -> bool:
    """TensorFlow's rule: a scalar is true unless it is zero, and any other tensor unless it is empty."""
    if len(entries) != 1 or (spec := entries[0][1]) is None or spec.dtype is dtypes.RESOURCE:
        raise InvalidArgumentError("a condition is one tensor")
    return all(spec.shape) if spec.shape else bool(to_host(entries[0][0]).any())


def enter(frame: Frame, routine: Callable[[Frame], Routine], result_count: int) -> list[Entry] | Deferred:
    """Runs a routine one level down, as the kernel of an op."""
    if frame.depth >= MAX_DEPTH:
        raise ResourceExhaustedError(f"the limit is {MAX_DEPTH} nested calls, branches and loops")
    future: Future[list[Entry]] = Future()
    frame = frame._replace(depth=frame.depth + 1) if frame.depth else _begin_run(frame, future)
    _Activation(frame, routine(frame), result_count, future).advance()
    return deferred(future)


def _begin_run(outer: Frame, future: Future[list[Entry]]) -> Frame:
    """Starts an outermost function run. The first failure inside it fails the whole run and ends all its waits."""
    runner, run, source = outer.runner, CancelScope(), outer.runner.new_number()

    def fail(failure: Failure) -> None:
        run.error = run.error or error_of(failure)
        settle(future, error_of(failure))

    def end(done: Future[list[Entry]]) -> None:
        runner.on_failure.pop(source, None)
        if done.cancelled() or done.exception():
            run.error = run.error or CancelledError("the function has ended")
            runner.post(lambda: runner.cancel(source))

    runner.on_failure[source] = fail
    future.add_done_callback(end)
    return outer._replace(source=source, depth=1, run=run)


class _Activation(NamedTuple):
    frame: Frame
    routine: Routine
    result_count: int
    future: Future[list[Entry]]

    def advance(self, entries: Any = None) -> None:
        runner, call, _, source, _, run = self.frame
        try:
            while True:
                check(run, call, runner.ending)
                try:
                    entries = self.routine.send(entries)
                except StopIteration as stop:
                    return self._finish(stop.value)
                if entries is None:
                    return runner.post(self.advance)
                if not all(spec for _, spec in entries):
                    return runner.join(source, entries, self.advance)
        except Exception as error:
            self.routine.close()
            settle(self.future, as_error(error))

    def _finish(self, results: list[Entry]) -> None:
        if len(results) != self.result_count:
            raise InvalidArgumentError(f"its function gives {len(results)} outputs, but {self.result_count} are due")
        settle(self.future, results or [DONE])
