"""The kernel of an operator that runs on workers."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import torch

from teletensor.client.pytorch import generators, inference, views
from teletensor.client.pytorch.calls import PLANS, new_plan, read_report
from teletensor.client.pytorch.plans import Plan, Prediction, layouts_of
from teletensor.client.pytorch.scratch import FIRST_KEYS, seal_own
from teletensor.client.pytorch.signatures import Description, common_device, describe, leaves_of, on_two_devices
from teletensor.common.pytorch.schemas import Schema
from teletensor.protos.pytorch_pb2 import PytorchCall

Predictor: TypeAlias = Callable[[Schema, Sequence[Any], dict[str, Any]], Prediction]

# Their numbers give the size of the result.
_SIZED_BY_NUMBERS = ("arange", "range")
_DATA_TYPES = ("Tensor", "number", "Device", "Generator")
# As on CUDA, these may be CPU tensors of any shape.
_HOST_PARAMETERS = frozenset({"lengths", "batch_sizes", "input_lengths", "target_lengths", "scalars"})

_default_dtype = torch.get_default_dtype


class Operator:
    """Its `run` is the kernel.

    Args:
        draws: Whether it takes a random generator. By default, if the schema says that it may.
        needs_gradient: For each tensor argument. If given, the results are flat, and end with the worker's graph.
    """

    def __init__(
        self,
        schema: Schema,
        predict: Predictor = inference.predict,
        draws: bool | None = None,
        needs_gradient: Sequence[bool] = (),
    ) -> None:
        self._schema = schema
        self._predict = predict
        self._draws = schema.is_random if draws is None else draws
        self._needs_gradient = needs_gradient
        self._sources = None if needs_gradient else schema.sources
        self._is_functional = self._sources == [None]
        self._written_lists = [at for at in schema.written if str(schema.parameters[at].type).startswith("List")]
        self._are_data = [_is_data(schema, str(parameter.type)) for parameter in schema.parameters]
        self._are_keywords_data = dict(zip(schema.positions, self._are_data, strict=True))

    def run(self, *args: Any, **kwargs: Any) -> Any:
        keys: list[int] = []
        numbers: list[Any] = []
        descriptions = describe(args, self._are_data, keys, numbers)
        if kwargs:
            descriptions += describe(kwargs.values(), map(self._are_keywords_data.__getitem__, kwargs), keys, numbers)
        signature = self, _default_dtype(), *kwargs, *descriptions
        plan = PLANS.get(signature) or self._plan(args, kwargs, descriptions, len(keys), signature)
        if plan.resized:
            outs = self._schema.tensors_at(self._schema.outs, args, kwargs)
            for number, layout in plan.resized:
                views.lay_out(outs[number], layout.shape, layout.strides)
            return self.run(*args, **kwargs)
        if self._draws:
            position = self._schema.positions.get("generator")
            given = None if position is None else self._schema.argument(position, args, kwargs)
            state = generators.state_for(given, plan.device)  # Held, since another thread may seed it meanwhile.
            keys.append(state.key)
        handles = plan.device.issue(plan.template, keys, numbers, plan.count)
        if plan.only and self._is_functional:
            return plan.only.tensor(handles[0])
        if (first_keys := FIRST_KEYS.get()) is not None:
            seal_own(self._schema.tensors_at(self._schema.written, args, kwargs), first_keys)
        if self._written_lists:  # Autograd leaves it to the kernel to count a write to a list of tensors.
            torch.autograd.graph.increment_version(self._schema.tensors_at(self._written_lists, args, kwargs))
        if not plan.is_report:
            return self._returned(plan.results(handles), args, kwargs)
        results, layouts = read_report(plan.device, handles[0])
        for out, layout in zip(self._schema.tensors_at(self._schema.outs, args, kwargs), layouts, strict=True):
            views.lay_out(out, layout.shape, layout.strides)
        if inference.depends_on_device(self._schema, args):
            self._keep_plan(kwargs, descriptions, len(keys), Prediction(layouts_of(results)), signature)
        return self._returned(results, args, kwargs)

    def _returned(self, results: list[Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._sources is None:
            return results
        new, argument = iter(results), self._schema.argument
        values = [next(new) if source is None else argument(source, args, kwargs) for source in self._sources]
        return values[0] if len(values) == 1 else tuple(values) or None

    def _plan(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        descriptions: list[Description],
        inputs: int,
        signature: Hashable,
    ) -> Plan:
        schema = self._schema
        positions = [*range(len(args)), *(schema.positions[name] for name in kwargs)]
        for position, description in zip(positions, descriptions, strict=True):
            for leaf in leaves_of([description]):
                is_refused = leaf[0] == "host" and schema.parameters[position].name not in _HOST_PARAMETERS
                if is_refused or (leaf[0] == "number" and position in schema.written):
                    raise on_two_devices(common_device(descriptions), "cpu")
        prediction = self._predict(schema, args, kwargs)
        return self._keep_plan(kwargs, descriptions, inputs + self._draws, prediction, signature)

    def _keep_plan(
        self,
        kwargs: dict[str, Any],
        descriptions: list[Description],
        inputs: int,
        prediction: Prediction,
        signature: Hashable,
    ) -> Plan:
        call = PytorchCall(
            schema=self._schema.text,
            torch_version=torch.__version__,
            keywords=kwargs,
            draws=self._draws,
            needs_gradient=self._needs_gradient,
        )
        return new_plan(self._schema.name, call, descriptions, inputs, prediction, signature)


def _is_data(schema: Schema, type_name: str) -> bool:
    if type_name == "number" and schema.base_name in _SIZED_BY_NUMBERS:
        return False
    return type_name in ("float", "Optional[float]") or any(name in type_name for name in _DATA_TYPES)
