"""The traces of one function: which serves a call, when to trace again, and which new trace can be kept."""

import functools
import gc
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from teletensor.client.dispatch.placer import SCOPES
from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.support import trees
from teletensor.client.tensor.interpreter import Untraceable
from teletensor.client.tensor.open_sessions import evaluator_for
from teletensor.client.transforms.guards.bindings import are_sole_references, undo_rebindings
from teletensor.client.transforms.guards.guard import MAX_COMPARED_BYTES, Baseline, Guard, identities
from teletensor.client.transforms.guards.impurity import Impurity
from teletensor.client.transforms.guards.reach import MAX_PLACES, Reach
from teletensor.client.transforms.trace_warnings import Advice
from teletensor.client.transforms.traced_call import TracedCall, is_fed
from teletensor.client.transforms.tracing import Trace
from teletensor.common.errors import FailedPreconditionError, InvalidTypeError

MAX_SIGNATURES = 64
MAX_VARIANTS = 4

# How many traces in a row pass without a warning. One function may serve each layer of a model, by number or shape.
_PATIENCE_WITH_STATE = _PATIENCE_WITH_FLOATS = 10
_PATIENCE_WITH_INTEGERS = 16
_EVALUATING = frozenset({"eval", "exec", "globals"})
_SHAPES_FROM_DATA = (
    "it takes a gradient through a shape that depends on data, or returns two views of a tensor with such a shape. "
    "Unlike x[mask], `where` keeps the shape"
)


class _Variant(NamedTuple):
    """A trace, for one state of what the function reads.

    Attributes:
        used: The ids of the tensors and variables that the guard leads to, and that the trace keeps alive.
        tally: The path of a counter or list that the function added to.
    """

    call: TracedCall
    guard: Guard
    used: set[int]
    tally: str | None


@dataclass(slots=True)
class _Known:
    """What is kept for one signature.

    Attributes:
        objects: Those in the signature, or weak references to them, so that no other object can take their ids.
        variants: The latest to be used comes first.
        discarded: How many traces in a row could not be kept.
        is_plain: Whether the function has to be called as it is.
        has_subclasses: Whether a container among the arguments is of a subclass.
    """

    objects: list[Any]
    variants: list[_Variant] = field(default_factory=list)
    discarded: int = 0
    is_plain: bool = False
    has_subclasses: bool = False


class TraceCache:
    """The most recent traces of one function. Each goes when an object in its signature does."""

    __slots__ = ("__del__", "_advice", "_f", "_known", "_latest", "_lock")

    def __init__(self, f: Callable[..., Any]) -> None:
        self._f = f
        self._advice = Advice(getattr(f, "__qualname__", type(f).__name__))
        self._known: OrderedDict[Hashable, _Known] = OrderedDict()
        self._latest: Sequence[object] | None = None  # The arguments' signatures at the latest trace.
        self.__del__ = self._known.clear  # The callbacks of `_watch` form a cycle, which would keep captured tensors.
        self._lock = threading.RLock()

    def find(self, arguments: Any, structure: trees.Branch | None, leaves: list[Any]) -> TracedCall | None:
        """A trace that fits the call, or None if the function has to be called as it is."""
        has_tensors = any(type(leaf) is Tensor for leaf in leaves)
        signatures = list(map(_signature_of, leaves))
        key = (structure, SCOPES.get().graph_name, has_tensors or evaluator_for(None), *signatures)
        with self._lock:
            known = self._known.get(key)
            if known is not None and known.is_plain:
                return None
            parts = _parts_of_subclasses(arguments) if known is None or known.has_subclasses else []
            roots = [self._f, *leaves, *parts]
            if known is not None and (variant := self._valid_variant(known, roots)):
                self._known.move_to_end(key)
                call, is_new = variant.call.bound_to(variant.guard.bindings(roots)), False
            else:
                self._note_trace(known, roots, signatures)
                known = known or self._remember(key, leaves)
                known.has_subclasses = bool(parts)
                try:
                    call, is_new = self._trace(known, arguments, roots), True
                except Untraceable as reason:
                    known.is_plain = True
                    self._advice.warn_of_plain_call(str(reason) or _SHAPES_FROM_DATA, was_traced=True)
                    return None
        if (obstacle := call.obstacle(leaves)) is None:
            return call
        # Tracing each call, only to call the function again, would repeat its effects on Python's state.
        known.is_plain = is_new and known.discarded > 0
        self._advice.warn_of_plain_call(obstacle, was_traced=is_new)
        return None

    def _valid_variant(self, known: _Known, roots: list[Any]) -> _Variant | None:
        for variant in known.variants:
            if variant.guard.holds(roots):
                if variant is not known.variants[0]:
                    known.variants = [variant, *(other for other in known.variants if other is not variant)]
                self._advice.note_replay()
                if variant.tally:
                    self._advice.note_skipped_tally(variant.tally)
                return variant
        return None

    def _remember(self, key: Hashable, leaves: list[Any]) -> _Known:
        for oldest in list(self._known)[: 1 - MAX_SIGNATURES]:
            self._known.pop(oldest, None)
        return self._known.setdefault(key, _Known(self._watch(key, leaves)))

    def _trace(self, known: _Known, arguments: Any, roots: list[Any]) -> TracedCall:
        """Adds the trace to `known` if it can serve later calls."""
        leaves: list[Any] = []
        structure, trace = trees.flatten(arguments, leaves), Trace()
        first = next(iter(arguments[0]), None)
        searched = [None if is_fed(root) else root for root in roots]  # A trace knows only the signature of those.
        with Reach(searched, first) as before:
            baseline, impurity, reachable = Baseline(before), Impurity(before), identities(before)
            # A trace for a tensor that has been replaced would only keep that alive.
            known.variants = [variant for variant in known.variants if variant.used <= reachable]
            try:
                traced = impurity.watch(lambda: TracedCall(trace, self._f, arguments, structure, leaves))
            finally:
                rebindings = undo_rebindings(before, trace)
            bindings = [rebinding.binding for rebinding in rebindings]
            can_swap = traced.rebind(rebindings)
            call, captured = traced.bound_to(bindings), set(map(id, trace.captures))
            if not trace.used_elsewhere.isdisjoint(reachable | captured):
                trace.check_order(call.written(leaves))
                self._advice.note_other_threads()
                return call  # The function may have asked for that work, which a replay would leave out.
            with Reach(searched, first) as after:
                changes, cause = baseline.changes(roots), impurity.cause() or _kept_generator(trace)
                _refuse_rebinding(changes, after, trace)
                if changes or cause:
                    known.discarded += 1
                    # What a function does only at first, such as to fill a cache or to seed, shows in the next trace.
                    if cause and (known.discarded > 1 or not (changes or _seeds(before))):
                        self._advice.warn_of_impurity(cause)
                    elif changes:
                        self._advice.note_own_change(changes[0][0], known.discarded)
                    return call
                if not (can_swap and are_sole_references(rebindings, after)):
                    known.discarded += 1  # As a rule the first call gives each of them a scalar of its own.
                    self._advice.note_own_change(rebindings[0].path, known.discarded)
                    return call
                guard = Guard(after, before, trace, bindings)
                used = reachable & captured.union(map(id, trace.resources)) - {id(it.old.root) for it in rebindings}
                variant = _Variant(traced, guard, used, baseline.grown_tally(after))
                known.variants, known.discarded = [variant, *known.variants[: MAX_VARIANTS - 1]], 0
                if blind_spot := _blind_spot(after, guard):
                    self._advice.warn_of_blind_spot(blind_spot)
                return call

    def _note_trace(self, known: _Known | None, roots: list[Any], signatures: Sequence[object]) -> None:
        latest, self._latest = self._latest, signatures
        if known is not None:
            if known.variants and not known.discarded:
                cause = f"{known.variants[0].guard.change(roots)} keeps changing. Pass it as a tensor or a NumPy value"
                self._advice.note_retrace(cause, _PATIENCE_WITH_STATE)
        elif latest is not None:
            pairs = zip(roots[1:], signatures, latest, strict=False) if len(latest) == len(signatures) else ()
            changed = {type(leaf) for leaf, new, old in pairs if new != old}
            if changed and changed <= {int, float, complex}:
                cause = "a Python number among its arguments keeps changing. Pass it as np.float32(x) or np.int64(i)"
                self._advice.note_retrace(cause, _PATIENCE_WITH_INTEGERS if changed == {int} else _PATIENCE_WITH_FLOATS)
            else:
                cause = "the shapes, dtypes or objects among its arguments keep changing"
                self._advice.note_retrace(cause, MAX_SIGNATURES)

    def _watch(self, key: Hashable, leaves: Sequence[Any]) -> list[Any]:
        # The callback is `pop(key, reference)`. It has no Python code in it, which would swallow a Ctrl-C.
        forget = functools.partial(self._known.pop, key)
        objects = [leaf for leaf in leaves if not is_fed(leaf) and _goes_by_identity(leaf)]
        return [weakref.ref(leaf, forget) if type(leaf).__weakrefoffset__ else leaf for leaf in objects]


def _parts_of_subclasses(arguments: Any) -> list[Any]:
    """What containers have besides their items, such as a named tuple's methods. A signature leaves that out."""
    return [part for it in trees.subclassed_parts(arguments) for part in (type(it), trees.attributes(it))]


def _refuse_rebinding(changes: list[tuple[str, Any]], after: Reach, trace: Trace) -> None:
    rebound = [path for path, old in changes if type(old) is Tensor and old.root in trace.captures]
    if rebound and any(type(it.value) is Tensor and trace.owns(it.value.root.handle) for it in after.places):
        raise FailedPreconditionError(
            f"A tt.function runs its Python code only once, so it cannot bind `{rebound[0]}`, which it reads, to a new "
            "tensor. Update the tensor in place: `self.m += g`, or `self.m[...] = new`."
        )


def _kept_generator(trace: Trace) -> str | None:
    if any(made() for made in trace.generators):
        gc.collect()  # Only a cycle may be keeping it.
    if any(made() for made in trace.generators):
        return "makes a generator that outlives the call. Make it outside, and pass it in"
    return None


def _seeds(reach: Reach) -> bool:
    return any("seed" in place.names for place in reach.places)


def _blind_spot(reach: Reach, guard: Guard) -> str | None:
    if not reach.is_complete:
        return f"reaches over {MAX_PLACES:,} Python values, too many to check on each call. Put large tables in tensors"
    if guard.unchecked:
        return (
            f"reads `{guard.unchecked[0]}`, and NumPy arrays above {MAX_COMPARED_BYTES >> 20} MiB are not checked for "
            "changes. Put it on a worker, or set its flags.writeable to False"
        )
    if names := sorted(reach.builtins & _EVALUATING):
        return f"calls {names[0]}(), which hides what it reads"
    return None


def _signature_of(leaf: Any) -> object:
    if type(leaf) is Tensor and is_fed(leaf):
        return leaf.dtype, leaf.shape or leaf.settled_as_scalar(), leaf.device
    if is_fed(leaf):
        return leaf.dtype, leaf.shape or isinstance(leaf, np.generic)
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
