"""`recover`: gives tensors back the values that they had before a write failed."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from teletensor.client.dispatch.handles import Device, Handle
from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.state.variable import Variable
from teletensor.client.support.deadline import Deadline
from teletensor.client.support.waits import waiting
from teletensor.client.tensor.interpreter import refuse_in_trace
from teletensor.client.tensor.open_sessions import evaluator_for
from teletensor.client.tensor.storage import Storage
from teletensor.client.tensor.tape import STAND_INS, is_marked
from teletensor.client.transport.link import Link
from teletensor.common import dtypes
from teletensor.common.errors import DataLossError, FailedPreconditionError, InvalidTypeError, UnavailableError
from teletensor.common.packed import split_key
from teletensor.common.recovery import RECOVER, RECOVER_BUFFER, Recovery


class _Buffer(NamedTuple):
    """The memory of a torch tensor. `sealed_key` is as for `Storage`."""

    handle: Handle
    sealed_key: int

    @property
    def device(self) -> Device:
        return self.handle.device


_Memory = Storage | _Buffer  # What views share.


class _Request(NamedTuple):
    memory: _Memory
    before: Handle
    after: Handle
    recovery: Handle


def recover(tensors: Any, timeout: float | None = None) -> list[Any]:
    """Gives each tensor that failed or cancelled writes have spoilt the value that it had before the first of them.

    It waits for the writes issued so far. A tensor that is well, never had a value, or went with its worker stays as it
    is. So does a variable, which a failed update does not spoil.

    Args:
        tensors: A tensor, or any nest of them, such as a state dict. They may be PyTorch's on `tele`, and an object
            with a `state_dict` method stands for its result. Views recover together with their base.
        timeout: The most seconds to wait.

    Returns:
        The tensors that have changed, in the order of the nest.

    Raises:
        DataLossError: A kernel failed while it was overwriting one of the tensors. The others have been recovered.
        FailedPreconditionError: It is called under `grad` or `function`.
    """
    refuse_in_trace("recover tensors", "Call tt.recover outside")
    deadline = Deadline(timeout)
    tensors = list(tensors) if isinstance(tensors, Iterator) else tensors
    if not (_is_tensor(tensors) or _parts_of(tensors) is not None):
        raise InvalidTypeError(f"recover() takes a tensor, or a list or dict of them, not {type(tensors).__name__}.")
    leaves = [(leaf, memory) for leaf in _leaves_of(tensors, {}) if (memory := _memory_of(leaf)) is not None]
    if STAND_INS.get() is not None or any(isinstance(memory, Storage) and is_marked(memory) for _, memory in leaves):
        raise FailedPreconditionError("grad cannot take a failed write back. Call tt.recover once grad has returned.")
    outcomes = _recover_all(dict.fromkeys(memory for _, memory in leaves), deadline)
    if lost := [leaf for leaf, memory in leaves if outcomes.get(memory) is Recovery.HALF_WRITTEN]:
        others = f", and so may {len(lost) - 1} more" if len(lost) > 1 else ""
        raise DataLossError(
            f"A kernel failed while it was writing to the tensor of shape {tuple(lost[0].shape)} on {lost[0].device}, "
            f"which may be half overwritten{others}. Make it anew or load it. Any other tensors have been recovered."
        )
    return [leaf for leaf, memory in leaves if outcomes.get(memory) is Recovery.RESTORED]


def _recover_all(memories: Iterable[_Memory], deadline: Deadline) -> dict[_Memory, Recovery]:
    """Asks all workers before it waits for any. A worker that is lost has nothing to give back."""
    requests: defaultdict[Link, list[_Request]] = defaultdict(list)
    for memory in memories:
        link = memory.device.link
        evaluator_for(memory.device).dispatcher.connection.check()
        if link.stream.failure is None:
            link.check_recovers("tt.recover")
            with contextlib.suppress(UnavailableError):
                requests[link].append(_ask(memory))
    outcomes: dict[_Memory, Recovery] = {}
    for link, asked in requests.items():
        with contextlib.suppress(UnavailableError), waiting(link.issuer.waits, "recover"):
            answers = link.stream.read_all([request.recovery.key for request in asked], deadline)
            for request, answer in zip(asked, answers, strict=True):
                outcomes[request.memory] = recovery = Recovery(answer.content[0])
                if recovery is Recovery.RESTORED and not _adopt(request):
                    outcomes |= _recover_all([request.memory], deadline)
    return outcomes


def _ask(memory: _Memory) -> _Request:
    name, before = (RECOVER, memory.read().handle) if isinstance(memory, Storage) else (RECOVER_BUFFER, memory.handle)
    device = before.device
    outputs = [(before.type, before.shape), (device.types(dtypes.UINT8)[0], ())]
    since, _ = split_key(memory.sealed_key)
    return _Request(memory, before, *evaluator_for(device).dispatcher.issue_own(name, [before], outputs, since))


def _adopt(request: _Request) -> bool:
    """False if another thread has written to the tensor meanwhile."""
    storage = request.memory
    if not isinstance(storage, Storage):
        return True
    with storage.lock:
        if is_current := storage.handle is request.before:
            storage.rebind(Storage.of(request.after))
    return is_current


def _leaves_of(nest: Any, seen: dict[int, object]) -> Iterator[Any]:
    """Unlike `trees.flatten`, whose nests must be rebuilt, this takes any collection, and skips repeats and cycles.

    `seen` keeps what it has met alive, so that no id is used twice.
    """
    if id(nest) in seen:
        return
    seen[id(nest)] = nest
    if _is_tensor(nest):
        yield nest
    else:
        for part in _parts_of(nest) or ():
            yield from _leaves_of(part, seen)


def _parts_of(nest: Any) -> Iterable[Any] | None:
    """None for a leaf. Not all that can be iterated is a nest: a staging area would give up its elements."""
    if isinstance(nest, Mapping):
        return nest.values()
    if callable(getattr(nest, "state_dict", None)) and not isinstance(nest, type):
        return [nest.state_dict()]
    is_value = isinstance(nest, str | bytes | range) or hasattr(nest, "shape")
    return nest if isinstance(nest, Collection | Generator) and not is_value else None


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor | Variable) or hasattr(value, "untyped_storage")


def _memory_of(leaf: Any) -> _Memory | None:
    """None for a tensor that no write can spoil, or whose failed write autograd would still pass back through."""
    if isinstance(leaf, Variable):
        return None
    if isinstance(leaf, Tensor):
        return None if leaf.dtype is dtypes.RESOURCE else leaf.root
    whole = leaf if (base := leaf._base) is None else base  # noqa: SLF001 - Torch has no public name for it.
    if leaf.device.type != "tele" or leaf.is_sparse or whole.grad_fn:
        return None
    storage = leaf.untyped_storage()
    return _Buffer(storage.handle, getattr(storage, "sealed_key", 0)) if hasattr(storage, "handle") else None
