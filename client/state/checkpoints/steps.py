"""Loads and saves move tensors in batches, and issue only a little ahead.

So progress shows, Ctrl-C stops the workers soon, and a writer holds few tensors of other workers at a time.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.support import progress
from teletensor.common import errors
from teletensor.common.specs import TensorSpec

_BATCH_BYTES = 16 << 20
_BATCH_TENSORS = 1024


class Step(NamedTuple):
    """One output of an issued op, and how many bytes the op moves."""

    output: Tensor
    nbytes: int


def batches(specs: Mapping[str, TensorSpec]) -> Iterator[dict[str, TensorSpec]]:
    batch: dict[str, TensorSpec] = {}
    size = 0
    for name, spec in specs.items():
        if batch and (size + spec.nbytes > _BATCH_BYTES or len(batch) == _BATCH_TENSORS):
            yield batch
            batch, size = {}, 0
        batch[name] = spec
        size += spec.nbytes
    if batch:
        yield batch


def declaration(specs: Mapping[str, TensorSpec]) -> dict[str, Any]:
    values = specs.values()
    return {"names": list(specs), "dtypes": [it.dtype for it in values], "shapes": [it.shape for it in values]}


def total_bytes(specs: Mapping[str, TensorSpec]) -> int:
    return sum(spec.nbytes for spec in specs.values())


def follow(steps: Iterator[Step], ahead: int, label: str, total: int) -> None:
    """Issues `steps` with at most `ahead` of them unfinished, and waits for them all."""
    issued: deque[Step] = deque()

    def run(transfer: progress.Transfer) -> None:
        issued.extend(itertools.islice(steps, ahead))
        while issued:
            _wait(issued[0].output)
            transfer.reach(transfer.done + issued.popleft().nbytes)
            issued.extend(itertools.islice(steps, 1))

    try:
        progress.show(label, total, run)
    except errors.Error:
        for step in issued:  # Otherwise their failures would be raised again when the session closes.
            with contextlib.suppress(errors.Error):
                _wait(step.output)
        raise
    finally:
        for step in issued:  # A traceback can keep the writer's handle alive, and with it the temporary file.
            step.output.root.handle.release()


def _wait(tensor: Tensor) -> None:
    tensor.evaluator.dispatcher.wait(tensor.root.handle)
