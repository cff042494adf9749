"""Attr declarations, and the conversion of what users pass to one canonical value per kind."""

import inspect
import itertools
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Final, Literal, TypeAlias, TypeVar

import numpy as np

from teletensor.common import dtypes
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.errors import Error, InvalidArgumentError
from teletensor.common.specs import MAX_RANK, PartialShape

Kind: TypeAlias = Literal["string", "int", "float", "bool", "type", "shape", "tensor"]
Attrs: TypeAlias = Mapping[str, Any]
F = TypeVar("F", bound=Callable[..., Any])

REQUIRED: Final = object()
MAX_LIST_ITEMS = 1 << 18
MAX_STRING_BYTES = 1 << 16


@dataclass(frozen=True, slots=True)
class Attr:
    """One attr of an op. `minimum` bounds an int's value, or a list's length."""

    kind: Kind
    default: Any = REQUIRED
    allowed: tuple[Any, ...] | None = None
    minimum: int | None = None
    is_list: bool = False

    @property
    def type_name(self) -> str:
        return f"list({self.kind})" if self.is_list else self.kind

    def convert(self, name: str, value: Any) -> Any:
        """Checks `value` and returns its canonical form, which is hashable unless it holds a tensor."""
        try:
            if not self.is_list:
                items = (_CONVERTERS[self.kind](value),)
            elif isinstance(value, str | bytes):
                raise TypeError
            else:
                items = tuple(map(_CONVERTERS[self.kind], _at_most(MAX_LIST_ITEMS, value, "items in a list")))
        except Error as error:
            raise type(error)(f"attr {name!r}: {error}") from None
        except (TypeError, ValueError, OverflowError):
            raise InvalidArgumentError(f"attr {name!r} takes a {self.type_name}, not {value!r:.80}") from None
        if self.allowed is not None:
            for item in items:
                if item not in self.allowed:
                    choices = ", ".join(map(show, self.allowed))
                    raise InvalidArgumentError(f"attr {name!r} cannot be {show(item)}; it takes one of: {choices}")
        if self.minimum is not None:
            measure, what = (len(items), "the length of attr") if self.is_list else (items[0], "attr")
            if measure < self.minimum:
                raise InvalidArgumentError(f"{what} {name!r} must be at least {self.minimum}, but is {measure}")
        return items if self.is_list else items[0]


def show(value: Any) -> str:
    """Formats an attr value for messages and docs."""
    if isinstance(value, tuple):
        return f"[{', '.join(map(show, value))}]"
    return dtypes.name_of(value) if isinstance(value, np.dtype) else repr(value)


def dtype(allowed: Iterable[DType] = dtypes.ALL, default: Any = REQUIRED) -> Attr:
    return Attr("type", default, tuple(allowed))


def index_dtype(default: Any = dtypes.INT32) -> Attr:
    return dtype(dtypes.INDICES, default)


def dtype_list(minimum: int | None = None) -> Attr:
    return Attr("type", allowed=dtypes.ALL, minimum=minimum, is_list=True)


def integer(default: Any = REQUIRED, minimum: int | None = None) -> Attr:
    return Attr("int", default, minimum=minimum)


def integers(default: Any = REQUIRED, minimum: int | None = None) -> Attr:
    return Attr("int", default, minimum=minimum, is_list=True)


def real(default: Any = REQUIRED) -> Attr:
    return Attr("float", default if default is REQUIRED else _to_float(default))


def flag(default: Any = REQUIRED) -> Attr:
    return Attr("bool", default)


def string(default: Any = REQUIRED, allowed: tuple[str, ...] | None = None) -> Attr:
    return Attr("string", default, allowed)


def as_keywords(*names: str) -> Callable[[F], F]:
    """Decorates a rule or kernel so that its `**keywords` receive these attrs, as if it had named each of them."""

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        *named, _ = signature.parameters.values()
        added = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        function.__signature__ = signature.replace(parameters=named + added)
        return function

    return decorate


def _at_most(limit: int, items: Iterable[Any], what: str) -> list[Any]:
    taken = list(itertools.islice(items, limit + 1))
    if len(taken) > limit:
        raise InvalidArgumentError(f"the limit is {limit:,} {what}")
    return taken


def _to_string(value: Any) -> str:
    # String attrs are bytes on the wire. With surrogate escapes, any bytes survive the round trip.
    data = value.encode(errors="surrogateescape") if isinstance(value, str) else value
    if not isinstance(data, bytes):
        raise TypeError
    if len(data) > MAX_STRING_BYTES:
        raise InvalidArgumentError(f"the limit is {MAX_STRING_BYTES:,} bytes in a string")
    return data.decode(errors="surrogateescape")


def _to_int(value: Any) -> int:
    number = operator.index(value)
    if isinstance(value, bool) or not -(2**63) <= number < 2**63:
        raise ValueError
    return number


def _to_float(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError
    with np.errstate(over="ignore"):
        return float(np.float32(float(value)))  # The wire's precision, so that both sides see one value.


def _to_bool(value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError
    return bool(value)


def _to_shape(value: Any) -> PartialShape:
    if value is None:
        return None
    sizes = tuple(-1 if size is None else _to_int(size) for size in _at_most(MAX_RANK, value, "dimensions"))
    if isinstance(value, str | bytes) or any(size < -1 for size in sizes):
        raise ValueError
    return tuple(None if size == -1 else size for size in sizes)


def _to_tensor(value: Any) -> HostArray:
    array = np.asarray(value)
    return np.array(array, dtypes.as_dtype(array.dtype), order="C")


_CONVERTERS: dict[Kind, Callable[[Any], Any]] = {
    "string": _to_string,
    "int": _to_int,
    "float": _to_float,
    "bool": _to_bool,
    "type": dtypes.as_dtype,
    "shape": _to_shape,
    "tensor": _to_tensor,
}
