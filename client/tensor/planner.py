"""The one cache of plans, and how a call that misses it is lowered, placed and planned."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from teletensor.client.dispatch.dispatcher import Dispatcher, named
from teletensor.client.dispatch.handles import Device
from teletensor.client.dispatch.plans import LITERAL_BYTES, WEAK, Call, Plan, PlanKey, make_plan
from teletensor.client.tensor.operand import kind_of
from teletensor.client.tensor.storage import Region
from teletensor.client.tensor.ufuncs import Lowering, lower, without_casts
from teletensor.client.tensor.values import WEAK_TYPES
from teletensor.common import dtypes
from teletensor.common.errors import Error
from teletensor.common.ops.registry import Op
from teletensor.common.specs import TensorSpec, spec_of

MAX_PLANS = 8192


class Planner:
    """Inputs are regions, NumPy values and Python numbers. `Eager.apply` reads `plans` directly."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.plans: dict[PlanKey, Plan] = {}
        self._dispatcher = dispatcher
        self._placer = dispatcher.placer

    def plan(self, call: Call, inputs: Sequence[Any], device: Device | None) -> Plan:
        types = [given.type if isinstance(given, Region) else host_key(given) for given in inputs]
        if plan := self.plans.get(key := (call, device or self._placer.scope, *types)):
            return plan
        dispatcher, regions = self._dispatcher, [given for given in inputs if isinstance(given, Region)]
        dispatcher.connection.check()
        lowering = lowered(call, inputs)
        try:
            requested = self._placer.requested(device)
            chosen = self.place(regions, requested)
            if requested is None and any(region.device is not chosen for region in regions):
                key = (call, chosen, *types)  # The choice went by sizes, so the next call has to make it again.
            if call.function is np.matmul and chosen.is_current:
                lowering = without_casts(lowering, list(map(kind_of, inputs)))
            op, attrs, input_dtypes, _ = lowering
            given = [it.type if isinstance(it, Region) else _host_spec(it) for it in inputs]
            plan = self.plans.get(key) or make_plan(
                call, op, attrs, given, input_dtypes, chosen, dispatcher.policy, dispatcher.asynchronous
            )
        except Error as error:
            raise named(error, lowering.op.name) from None
        if len(self.plans) >= MAX_PLANS:
            self.plans.clear()
        self.plans[key] = plan
        return plan

    def place(self, regions: Sequence[Region], requested: Device | None) -> Device:
        for region in regions:
            self._placer.check_own(region)
        return self._placer.choose(regions, requested)


def host_key(value: Any) -> Any:
    """What a plan depends on. An array's shape matters only if the array can be a literal."""
    if type(value) is np.ndarray:
        return value.dtype, value.shape if value.size <= LITERAL_BYTES else value.ndim
    return type(value)


def lowered(call: Call, inputs: Sequence[Any]) -> Lowering:
    """For a call of an op, the output dtype is left as `WEAK`."""
    if isinstance(call.function, Op):
        return Lowering(call.function, call.attrs, tuple([dtypes.as_dtype(given.dtype) for given in inputs]), WEAK)
    shapes = [getattr(given, "shape", ()) for given in inputs]
    return lower(call.function, list(map(kind_of, inputs)), [None if it is None else len(it) for it in shapes])


def _host_spec(value: Any) -> TensorSpec:
    dtype = WEAK if type(value) in WEAK_TYPES or not value.dtype.isnative else dtypes.as_dtype(value.dtype)
    return spec_of(dtype, np.shape(value), "")
