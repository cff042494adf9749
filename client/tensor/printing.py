"""A tensor's value as text, exactly as NumPy shows it. Of a large tensor, only the elements that show are fetched."""

import numpy as np

from teletensor.client.dispatch.notebooks import tensor_html
from teletensor.client.dispatch.placer import Scope
from teletensor.client.support.deadline import NEVER, Deadline
from teletensor.client.tensor.eager import Remote
from teletensor.client.tensor.interpreter import is_tracing
from teletensor.client.tensor.scalars import is_scalar
from teletensor.common import dtypes
from teletensor.common.errors import DeadlineExceededError, Error

# A notebook waits this long: enough for a round trip, and too short to hold anyone up.
_READY_SECONDS = 0.3


def text_of(tensor: Remote, deadline: Deadline = NEVER, as_field: bool = False) -> str:
    """`str`, or with `as_field` what an f-string shows. They differ for NumPy's narrow floats."""
    if is_tracing() or tensor.dtype is dtypes.RESOURCE:
        return repr(tensor)
    try:
        return _fetch_text(tensor, deadline, as_field)
    except Error as error:
        if deadline is not NEVER and isinstance(error, DeadlineExceededError):
            raise
        return f"{repr(tensor).removesuffix('>')} has no value. {type(error).__name__}: {error}>"


def text_if_ready(tensor: Remote) -> str | None:
    try:
        return text_of(tensor, Deadline(_READY_SECONDS))
    except DeadlineExceededError:
        return None


def html_of(kind: str, tensor: Remote) -> str | None:
    """For a traced value this returns None, so the notebook uses `repr`."""
    if is_tracing() or not tensor.root.is_real:
        return None
    text = text_if_ready(tensor)
    return tensor_html(kind, tensor.dtype, tensor.known_shape, tensor.region.type.device, text)


def _fetch_text(tensor: Remote, deadline: Deadline, as_field: bool) -> str:
    dispatcher, options = tensor.evaluator.dispatcher, np.get_printoptions()
    dispatcher.connection.check()
    if tensor.known_shape is None and not is_scalar(tensor.resolved()):
        dispatcher.wait(tensor.snapshot().handle, deadline=deadline)
    shown, shape = tensor, tensor.known_shape or ()
    if shape and options["edgeitems"] and tensor.resolved().size > options["threshold"]:
        with Scope(tensor.evaluator.placer, tensor.region.type.device):  # Another scope would copy all of it.
            shown = tensor[np.ix_(*(_edges(size, options["edgeitems"]) for size in shape))]
    array = dispatcher.fetch(shown.snapshot().handle, deadline)
    if not array.ndim:
        return format(array[()]) if as_field else str(array[()])
    with np.printoptions(threshold=options["threshold"] if shown is tensor else 0):
        return str(array)


def _edges(size: int, count: int) -> list[int]:
    """The positions that a summary shows, and one between them for NumPy to replace with "..."."""
    return list(range(size)) if size <= 2 * count + 1 else [*range(count + 1), *range(size - count, size)]
