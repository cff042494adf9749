"""`function`: runs Python code once per kind of call, and from then on the graph that workers keep of it."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec, TypeVar

from teletensor.client.dispatch.placer import GRAPH_SCOPE
from teletensor.client.support import trees
from teletensor.client.tensor.interpreter import STAND_INS, TRACE, Untraceable
from teletensor.client.tensor.open_sessions import session_for
from teletensor.client.tensor.tensor import Tensor
from teletensor.client.transforms.guards import Guard, Surroundings
from teletensor.client.transforms.traced_call import Replay, is_fed
from teletensor.client.transforms.tracing import Trace
from teletensor.common.errors import FailedPreconditionError, InvalidTypeError

P = ParamSpec("P")
R = TypeVar("R")

MAX_TRACES = 64


def function(f: Callable[P, R]) -> Callable[P, R]:
    """Gives a function with the results and effects of `f`, whose calls cost one message per worker.

    `f` runs once per signature: the dtypes, shapes and devices of tensor and NumPy arguments, and the values of the
    rest. Tensors and variables that it reaches in other ways are read anew on each call, and its writes reach them.
    """
    traces = _Traces(f)

    @functools.wraps(f)
    def traced(*args: P.args, **kwargs: P.kwargs) -> R:
        # Inside another trace or a gradient, the ops have to be seen one by one.
        if TRACE.get() is None and STAND_INS.get() is None:
            leaves: list[Any] = []
            structure = trees.flatten((args, kwargs), leaves)
            replay = traces.find(structure, leaves)
            if replay is not None and replay.fits(leaves):
                result: R = replay.run((args, kwargs), leaves)
                return result
        return f(*args, **kwargs)

    return traced


class _Traces:
    """The most recent traces of one function. Each goes when an object in its signature does."""

    def __init__(self, f: Callable[..., Any]) -> None:
        self._f = f
        self._replays: dict[Hashable, tuple[Replay | None, Guard | None, list[Any]]] = {}
        self._lock = threading.RLock()

    def find(self, structure: trees.Branch | None, leaves: list[Any]) -> Replay | None:
        has_tensors = any(type(leaf) is Tensor for leaf in leaves)
        key = (structure, GRAPH_SCOPE.get(), has_tensors or session_for(None), *map(_signature_of, leaves))
        with self._lock:
            known = self._replays.pop(key, None)
            if known is None or known[1] is None or not known[1].holds([self._f, *leaves]):
                is_repeat = known is not None and known[1] is None
                known = *self._trace(structure, leaves, is_repeat), self._watch(key, leaves)
            if len(self._replays) >= MAX_TRACES:
                del self._replays[next(iter(self._replays))]
            self._replays[key] = known
        return known[0]

    def _trace(
        self, structure: trees.Branch | None, leaves: list[Any], is_repeat: bool
    ) -> tuple[Replay | None, Guard | None]:
        """Without a guard, the trace is good for one call."""
        roots = [self._f, *leaves]
        before, trace = Surroundings(roots), Trace()
        try:
            replay = Replay(trace, self._f, structure, leaves)
        except Untraceable:
            return None, Guard({}, {}, [])
        guard = before.guard(trace)
        if not Surroundings(roots).hold_tensor_of(trace):
            return replay, guard
        if not guard.holds(roots):
            raise FailedPreconditionError(
                "A tt.function runs its Python code only once, so it cannot bind an outer name, attribute or item that "
                "it reads to a new tensor. Update the tensor in place: `self.m += g`, or `self.m[...] = new`."
            )
        # The function has kept a tensor. If that is state for the next call to read, tracing that call will raise.
        return replay, guard if is_repeat else None

    def _watch(self, key: Hashable, leaves: Sequence[Any]) -> list[Any]:
        """Keeps another object from taking the id of one in the signature."""
        owner = weakref.ref(self)

        def forget(_: object) -> None:
            if traces := owner():
                traces._replays.pop(key, None)

        objects = [leaf for leaf in leaves if not is_fed(leaf) and _goes_by_identity(leaf)]
        return [weakref.ref(leaf, forget) if hasattr(leaf, "__weakref__") else leaf for leaf in objects]


def _signature_of(leaf: Any) -> object:
    if type(leaf) is Tensor and is_fed(leaf):
        return leaf.dtype, leaf.shape, leaf._device
    if is_fed(leaf):
        return leaf.dtype, leaf.shape
    if isinstance(leaf, float | complex | slice):
        return repr(leaf)  # Unlike equality, it tells -0.0 from 0.0 and takes NaN for itself.
    if _goes_by_identity(leaf):
        return id(leaf)
    try:
        hash(leaf)
    except TypeError:
        raise InvalidTypeError(
            f"{leaf!r:.80} cannot be an argument of a tt.function, which has to recognize it. Pass it as a tuple."
        ) from None
    return type(leaf), leaf


def _goes_by_identity(leaf: Any) -> bool:
    hasher: object = type(leaf).__hash__
    return hasher is object.__hash__ or (hasher is None and hasattr(leaf, "__dict__"))
