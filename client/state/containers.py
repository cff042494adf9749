"""`share` and `attach`: a dict of tensors as the named variables of one container, on any number of workers.

Each worker that has a part is told how many variables the whole has, before it gets its own. So `attach` can tell a
whole container from one that is still being shared, or whose other part went with a worker.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from teletensor.client.dispatch.handles import Device, Handle
from teletensor.client.monitoring.resources import NamedResource, container_entry, resources_on, variable_handle
from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.state.checkpoints.saving import flat_names
from teletensor.client.state.variable import Variable
from teletensor.client.support.deadline import NEVER
from teletensor.client.tensor.eager import Eager
from teletensor.client.tensor.interpreter import refuse_in_trace
from teletensor.client.tensor.open_sessions import evaluator_for
from teletensor.client.transport.link import Link
from teletensor.common import errors
from teletensor.common.ops import OPS
from teletensor.common.ops.state import ANONYMOUS

# Each turns a front end's tensor into a `Tensor` on the same worker, and returns any other value as it is.
CONVERTERS: list[Callable[[Any], Any]] = []


def share(tensors: Mapping[str, Any], container: str) -> dict[str, Variable]:
    """Makes each tensor a named variable on its own device, and returns them once every session can `attach`.

    Args:
        tensors: A dict of tensors or variables, such as a model's state dict on `tele` devices. The keys of nested
            dicts are joined with dots. A NumPy array is uploaded.
        container: It keeps its other variables. One with the same name is replaced.
    """
    refuse_in_trace("share tensors", "Return them, and share them outside")
    _check_container(container)
    if not isinstance(tensors, Mapping):
        raise errors.InvalidTypeError(f"share takes a dict of tensors by name, not {tensors!r:.80}.")
    given = {name: _converted(value) for name, value in flat_names(tensors).items()}
    if not given or any(name.startswith(ANONYMOUS) for name in given):
        raise errors.InvalidArgumentError("share takes one or more tensors, and no name that TensorFlow reserves.")
    remote = [value for value in given.values() if isinstance(value, Tensor | Variable)]
    evaluator = remote[0].evaluator if remote else evaluator_for(None)
    values = {name: _snapshot(name, value, evaluator) for name, value in given.items()}
    _wait(evaluator, (value.root.handle for value in values.values() if value.known_shape is None))
    variables = {name: _variable(it.device, container, name, it) for name, it in values.items()}
    # Nothing changes unless all values and names are good.
    _wait(evaluator, (it.root.handle for it in (*values.values(), *(v.resource_tensor for v in variables.values()))))

    old = _listed(evaluator, container)[0]
    done = _enter(variables, old)
    replaced = {(it.shared_name, device): it for device, it in old if it.shared_name in variables}
    for name, variable in variables.items():
        found = replaced.pop((name, variable.device), None)
        if _is_same(given[name], variable):  # Assigning its own value could undo another session's update.
            continue
        if found and found.dtype != variable.dtype:
            done.append(_start("DestroyResourceOp", variable.resource_tensor))
        done.append(_start("AssignVariableOp", variable.resource_tensor, values[name]))
    _wait(evaluator, done)
    moved = (_variable(device, container, name, it) for (name, device), it in replaced.items())
    _wait(evaluator, [_start("DestroyResourceOp", it.resource_tensor) for it in moved])
    return variables


def attach(container: str, *, names: Iterable[str] | None = None) -> dict[str, Variable]:
    """The variables of a container, on whichever devices they are, in the order in which they were shared.

    It uses the session of the enclosing device scope, else the newest open one.

    Args:
        names: Only these. The rest of the container may then be missing.

    Raises:
        NotFoundError: The container has no variables, or lacks some that were shared.
        UnavailableError: Some may be on a worker that cannot be reached.
    """
    refuse_in_trace("attach to variables", "Attach outside, and use them inside")
    _check_container(container)
    if isinstance(names, str):
        raise errors.InvalidTypeError(f"`names` is a list of names, such as [{names!r:.80}].")
    listed, unreachable = _listed(evaluator_for(None), container)
    found = {it.shared_name: (device, it) for device, it in listed}
    wanted = list(found if names is None else names)
    counts = Counter(it.shared_name for _, it in listed)
    if twice := next((name for name in wanted if counts[name] > 1), None):
        places = " and ".join(it.device for _, it in listed if it.shared_name == twice)
        raise errors.FailedPreconditionError(
            f"The container {container!r} has a variable {twice!r} on each of {places}. Delete all but one with "
            "session.delete_resource, or share it again."
        )
    size = max((it.container_size for _, it in listed), default=0)
    lack = _lack(wanted, found, size if names is None else 0)
    if unreachable and (lack or (names is None and not size)):
        raise errors.UnavailableError(f"Cannot reach {unreachable[0]}, which may have variables of {container!r}.")
    if lack:
        raise errors.NotFoundError(f"The container {container!r} has {lack}.")
    return {name: _variable(found[name][0], container, name, found[name][1]) for name in wanted}


def _lack(wanted: Sequence[str], found: Mapping[str, object], size: int) -> str | None:
    if not found:
        return "no variables on this session's workers. session.list_resources() shows what they have"
    if len(found) < size:
        return (
            f"only {len(found)} of its {size} variables on this session's workers. It is still being shared, or the "
            "rest were destroyed, or on a worker that has restarted or is not in the session. Pass `names` to attach "
            "to a part"
        )
    return next((f"no variable {name!r:.80}" for name in wanted if name not in found), None)


def _enter(variables: Mapping[str, Variable], old: Sequence[tuple[Device, NamedResource]]) -> list[Handle]:
    """Gives new variables their positions, and tells each worker with a part of the container its new size."""
    positions = {it.shared_name: it.position for _, it in old}
    last = max(positions.values(), default=0)
    positions = {name: last + number for number, name in enumerate(variables, 1)} | positions
    entries = [(name, variable.resource_tensor) for name, variable in variables.items()]
    for device, it in {device.link: (device, it) for device, it in old}.values():
        entries.append((it.shared_name, variable_handle(device, it.container, it.shared_name, it.dtype, it.shape)))
    current = ((name, handle) for name, handle in entries if handle.device.is_current)
    return [container_entry(handle, positions[name], len(positions)) for name, handle in current]


def _listed(evaluator: Eager[Tensor], container: str) -> tuple[list[tuple[Device, NamedResource]], list[Link]]:
    """The container's variables in their order, and the workers that could not be asked."""
    connection = evaluator.dispatcher.connection
    connection.check()
    listed, unreachable = [], []
    for link in connection.links:
        if (resources := resources_on(link, evaluator.placer, NEVER)) is None:
            unreachable.append(link)
        listed += [pair for pair in resources or () if pair[1].kind == "variable" and pair[1].container == container]
    return sorted(listed, key=lambda pair: pair[1].position), unreachable


def _check_container(container: Any) -> None:
    if not isinstance(container, str):
        raise errors.InvalidTypeError(f"A container's name is a string, not {container!r:.80}.")


def _converted(value: Any) -> Any:
    for convert in CONVERTERS:
        value = convert(value)
    return value


def _snapshot(name: str, value: Any, evaluator: Eager[Tensor]) -> Tensor:
    try:
        value = value.read_value() if isinstance(value, Variable) else value
        if not isinstance(value, Tensor):
            return evaluator.put(value)
        evaluator.placer.check_own(value.root)
        return Tensor(value.snapshot(), evaluator)
    except errors.InvalidArgumentError as error:
        raise type(error)(f"Cannot share {name!r}: {error}") from None


def _variable(device: Device, container: str, name: str, like: Tensor | NamedResource) -> Variable:
    return Variable.of_handle(variable_handle(device, container, name, like.dtype, like.shape))


def _is_same(given: Any, variable: Variable) -> bool:
    return isinstance(given, Variable) and given.resource_tensor.resource == variable.resource_tensor.resource


def _start(op_type: str, resource: Tensor, *inputs: Tensor) -> Handle:
    done = resource.evaluator.start(OPS[op_type], [resource, *inputs], {}).done
    assert done is not None
    return done.handle


def _wait(evaluator: Eager[Tensor], handles: Iterable[Handle]) -> None:
    """One round trip for each worker."""
    by_link: defaultdict[Link, list[Handle]] = defaultdict(list)
    for handle in handles:
        by_link[handle.device.link].append(handle)
    for group in by_link.values():
        evaluator.dispatcher.wait(*group)
