"""`function`: runs Python code once per kind of call, and from then on the graph that workers keep of it."""

import functools
import logging
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

from teletensor.client.dispatch.placer import SCOPES
from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.support import trees
from teletensor.client.tensor import tape
from teletensor.client.tensor.interpreter import RECORDERS, Untraceable, is_tracing
from teletensor.client.tensor.open_sessions import evaluator_for
from teletensor.client.transforms.guards import Guard, Surroundings
from teletensor.client.transforms.traced_call import TracedCall, is_fed
from teletensor.client.transforms.tracing import Trace
from teletensor.common.errors import FailedPreconditionError, InvalidTypeError

P = ParamSpec("P")
R = TypeVar("R")

MAX_TRACES = 64
_DISCARDED_BEFORE_WARNING = 5

log = logging.getLogger("teletensor")


def function(f: Callable[P, R]) -> Callable[P, R]:
    """Gives a function with the results and effects of `f`, whose calls cost one message per worker.

    `f` runs once per signature: the dtypes, shapes and devices of tensor and NumPy arguments, and the values of the
    rest. Tensors and variables that it reaches in other ways are read anew on each call, and its writes reach them.
    """
    traces = _Traces(f)

    @functools.wraps(f)
    def traced(*args: P.args, **kwargs: P.kwargs) -> R:
        # Inside another trace or a gradient, the ops have to be seen one by one.
        if not is_tracing() and tape.STAND_INS.get() is None:
            leaves: list[Any] = []
            structure = trees.flatten((args, kwargs), leaves)
            call = traces.find(structure, leaves)
            if call is not None and call.fits(leaves) and not (RECORDERS and any(map(tape.tapes_by, call.resources))):
                result: R = call.run((args, kwargs), leaves)
                return result
        return f(*args, **kwargs)

    return traced


class _Known(NamedTuple):
    """What is kept for one signature.

    Attributes:
        call: None if the function has to be called as it is.
        guard: None if the function kept a tensor, so that the next call must be traced to see whether it reads that.
        objects: Those in the signature, or weak references to them, so that no other object can take their ids.
    """

    call: TracedCall | None
    guard: Guard | None
    objects: list[Any]


class _Traces:
    """The most recent traces of one function. Each goes when an object in its signature does."""

    __slots__ = ("__del__", "_discarded", "_f", "_known", "_lock")

    def __init__(self, f: Callable[..., Any]) -> None:
        self._f = f
        self._discarded = 0
        self._known: OrderedDict[Hashable, _Known] = OrderedDict()
        self.__del__ = self._known.clear  # The callbacks of `_watch` form a cycle, which would keep captured tensors.
        self._lock = threading.RLock()

    def find(self, structure: trees.Branch | None, leaves: list[Any]) -> TracedCall | None:
        has_tensors = any(type(leaf) is Tensor for leaf in leaves)
        key = (structure, SCOPES.get().graph_name, has_tensors or evaluator_for(None), *map(_signature_of, leaves))
        with self._lock:
            known = self._known.get(key)
            if known is None or known.guard is None or not known.guard.holds([self._f, *leaves]):
                call, guard, can_be_kept = self._trace(structure, leaves, known is not None and known.guard is None)
                if not can_be_kept:
                    self._note_discarded_trace()
                    return call
                known = _Known(call, guard, self._watch(key, leaves))
                for oldest in list(self._known)[: 1 - MAX_TRACES]:
                    self._known.pop(oldest, None)
            self._known[key] = known
            self._known.move_to_end(key)
        return known.call

    def _trace(
        self, structure: trees.Branch | None, leaves: list[Any], is_repeat: bool
    ) -> tuple[TracedCall | None, Guard | None, bool]:
        """Also returns whether the trace can serve later calls."""
        roots = [self._f, *leaves]
        before, trace = Surroundings(roots), Trace()
        try:
            call = TracedCall(trace, self._f, structure, leaves)
        except Untraceable:
            return None, Guard({}, {}, []), True
        if trace.used_elsewhere and not trace.used_elsewhere.isdisjoint(
            before.identities() | set(map(id, trace.captures))
        ):
            trace.check_order(call.written(leaves))
            return call, None, False  # The function may have asked for that work, which a replay would leave out.
        guard = before.guard(trace)
        if not Surroundings(roots).hold_tensor_of(trace):
            return call, guard, True
        if not guard.holds(roots):
            raise FailedPreconditionError(
                "A tt.function runs its Python code only once, so it cannot bind an outer name, attribute or item that "
                "it reads to a new tensor. Update the tensor in place: `self.m += g`, or `self.m[...] = new`."
            )
        # The function has kept a tensor. If that is state for the next call to read, tracing that call will raise.
        return call, guard if is_repeat else None, True

    def _note_discarded_trace(self) -> None:
        self._discarded += 1
        if self._discarded == _DISCARDED_BEFORE_WARNING:
            log.warning(
                "%r is traced anew on each call, because other threads use its tensors while it is being traced. "
                "Call it once before they start.",
                getattr(self._f, "__qualname__", type(self._f).__name__),
            )

    def _watch(self, key: Hashable, leaves: Sequence[Any]) -> list[Any]:
        # The callback is `pop(key, reference)`. It has no Python code in it, which would swallow a Ctrl-C.
        forget = functools.partial(self._known.pop, key)
        objects = [leaf for leaf in leaves if not is_fed(leaf) and _goes_by_identity(leaf)]
        return [weakref.ref(leaf, forget) if hasattr(leaf, "__weakref__") else leaf for leaf in objects]


def _signature_of(leaf: Any) -> object:
    if type(leaf) is Tensor and is_fed(leaf):
        return leaf.dtype, leaf.shape, leaf.device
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
