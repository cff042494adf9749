"""Building ops one part at a time, in a way that serves sessions and graphs alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Self

from teletensor.client.dispatch.placer import DeviceLike
from teletensor.common.errors import FailedPreconditionError, InvalidArgumentError, OutOfRangeError
from teletensor.common.ops import find_op
from teletensor.common.ops.attrs import Attrs
from teletensor.common.ops.registry import Op


class Operation:
    """An op that has been built. In a session it has been issued too, and its outputs are tensors."""

    __slots__ = ("control", "name", "outputs", "type")

    def __init__(self, name: str, op_type: str, outputs: Sequence[Any], control: object) -> None:
        self.name = name
        self.type = op_type
        self.outputs = list(outputs)
        self.control = control  # What its environment waits for when this op is a control input.

    def output(self, index: int = 0) -> Any:
        """A tensor in a session, and an `Output` in a graph."""
        if not -len(self.outputs) <= index < len(self.outputs):
            raise OutOfRangeError(f"{self.type} {self.name!r} has {len(self.outputs)} outputs, so none at {index}.")
        return self.outputs[index]

    def __repr__(self) -> str:
        return f"<Operation {self.name!r} of type {self.type}>"


@dataclass(slots=True)
class OpRequest:
    op: Op
    name: str | None
    inputs: Sequence[Any]
    attrs: Attrs
    device: DeviceLike | None = None
    controls: Sequence[Any] = field(default_factory=tuple)


class ExecutionEnvironment(ABC):
    """Where ops are built: an `EagerSession` runs each at once, and a `Graph` keeps them for later."""

    def op_builder(self, type: str, name: str | None = None) -> "OperationBuilder":
        """Starts an op of a type such as "MatMul". In a graph the name must be unique, and by default is made so."""
        return OperationBuilder(self._build, type, name)

    def execute(self, op_type: str, /, *inputs: Any, device: DeviceLike | None = None, **attrs: Any) -> list[Any]:
        """Builds one op in a single call, and returns its outputs, flat. A list of tensors is a Python list."""
        return self._build(OpRequest(find_op(op_type), None, inputs, attrs, device)).outputs

    @abstractmethod
    def device(self, device: DeviceLike | None) -> AbstractContextManager[Any]:
        """A scope in which the ops that this thread or task builds go to `device`."""

    @abstractmethod
    def _build(self, request: OpRequest) -> Operation: ...


class OperationBuilder:
    """Collects an op's parts. Every method but `build` returns the builder, and mistakes raise at `build`."""

    def __init__(self, build: Callable[[OpRequest], Operation], op_type: str, name: str | None) -> None:
        self._build = build
        self._type = op_type
        self._name = name
        self._inputs: list[tuple[bool, Any]] = []
        self._controls: list[Any] = []
        self._attrs: list[tuple[str, Any]] = []
        self._device: DeviceLike | None = None
        self._is_built = False

    def add_input(self, value: Any) -> Self:
        """Adds the next input: a tensor, an output, a variable, or a NumPy or Python value."""
        self._check_open()
        self._inputs.append((False, value))
        return self

    def add_input_list(self, values: Iterable[Any]) -> Self:
        """Adds the next input, where the op takes a list."""
        self._check_open()
        self._inputs.append((True, list(values) if isinstance(values, Iterable) else values))
        return self

    def add_control_input(self, operation: Any) -> Self:
        """Makes this op wait for another, on any worker, and fail if that one fails."""
        self._check_open()
        self._controls.append(operation)
        return self

    def set_attr(self, name: str, value: Any) -> Self:
        """A dtype is anything that `np.dtype` takes. Attrs that the inputs imply need not be set."""
        self._check_open()
        self._attrs.append((name, value))
        return self

    def set_device(self, device: DeviceLike | None) -> Self:
        """Places the op. A partial name is completed from the scope."""
        self._check_open()
        self._device = device
        return self

    def build(self) -> Operation:
        """Checks the op, and issues it or adds it to the graph. A builder can be used only once."""
        self._check_open()
        op = find_op(self._type)
        for arg, (is_list, _) in zip(op.inputs, self._inputs, strict=False):
            if is_list != arg.is_list:
                method = "add_input_list" if arg.is_list else "add_input"
                raise InvalidArgumentError(f"{op.name}: input {arg.name!r} must be given with {method}().")
        attrs = dict(self._attrs)
        for name, value in self._attrs:
            if value is not attrs[name] and not _are_equal(op, name, value, attrs[name]):
                raise InvalidArgumentError(f"{op.name}: attr {name!r} was set twice, to different values.")
        inputs = [value for _, value in self._inputs]
        operation = self._build(OpRequest(op, self._name, inputs, attrs, self._device, self._controls))
        self._is_built = True
        self._inputs, self._controls = [], []  # A builder that is kept around must not keep tensors alive.
        return operation

    def _check_open(self) -> None:
        if self._is_built:
            raise FailedPreconditionError(f"This {self._type} has been built. Start another with op_builder().")


def _are_equal(op: Op, name: str, first: Any, second: Any) -> bool:
    attr = op.attrs.get(name)
    if attr is None:
        return True  # The environment names the unknown attr.
    return attr.kind != "tensor" and bool(attr.convert(name, first) == attr.convert(name, second))
