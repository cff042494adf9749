"""`function`: runs Python code once per kind of call, and from then on the graph that workers keep of it."""

import copy
import functools
import pkgutil
import types
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from teletensor.client.support import trees
from teletensor.client.tensor import tape
from teletensor.client.tensor.interpreter import RECORDERS, is_tracing
from teletensor.client.transforms.trace_cache import TraceCache

P = ParamSpec("P")
R = TypeVar("R")


def function(f: Callable[P, R]) -> Callable[P, R]:
    """Gives a function with the results and effects of `f`, whose calls cost one message per worker.

    `f` runs once per signature: the dtypes, shapes and devices of tensor and NumPy arguments, and the values of the
    rest. Tensors and variables that it reaches in other ways are read anew on each call, and its writes reach them. If
    anything else that it reads has changed, it is traced again.
    """
    return TracedFunction(f)


class TracedFunction:
    """A class, and not a closure, so that a copy of a model gets a traced method of its own."""

    __slots__ = ("__dict__", "__weakref__", "_cache")
    __wrapped__: Callable[..., Any]

    def __init__(self, f: Callable[..., Any]) -> None:
        functools.update_wrapper(self, f)
        self._cache = TraceCache(f)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Inside another trace or a gradient, the ops have to be seen one by one.
        if not is_tracing() and tape.STAND_INS.get() is None:
            leaves: list[Any] = []
            arguments = (args, kwargs)
            structure = trees.flatten(arguments, leaves)
            call = self._cache.find(arguments, structure, leaves)
            if call is not None and not (RECORDERS and any(map(tape.tapes_by, call.resources))):
                return call.run(arguments, leaves)
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"tt.function({self.__wrapped__!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "TracedFunction":
        f = copy.deepcopy(self.__wrapped__, memo)
        return self if f is self.__wrapped__ else TracedFunction(f)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A decorated function goes by its name, under which `f` itself is no longer found."""
        name = vars(self).get("__qualname__", "")
        try:
            has_name = pkgutil.resolve_name(f"{self.__module__}:{name}") is self
        except (AttributeError, ImportError, ValueError):
            has_name = False
        return name if has_name else (function, (self.__wrapped__,))
