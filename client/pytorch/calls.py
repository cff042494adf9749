"""Issues an op for a call, by the plan for its signature."""

from collections.abc import Hashable, Sequence
from itertools import repeat
from typing import Any

from teletensor.client.dispatch.handles import Handle
from teletensor.client.pytorch.devices import TeleDevice
from teletensor.client.pytorch.mirrors import Blueprint
from teletensor.client.pytorch.plans import HANDLE, Plan, Prediction, Result, as_array
from teletensor.client.pytorch.signatures import Description, common_device, describe, encode
from teletensor.client.tensor.open_sessions import AFTER_CLOSE
from teletensor.client.transport.link import SLOTS
from teletensor.common import dtypes
from teletensor.common.pytorch.values import Layout, decode_constant
from teletensor.protos.pytorch_pb2 import PytorchCall, PytorchReport, PytorchValue

PLANS: dict[Hashable, Plan] = {}

AFTER_CLOSE.append(PLANS.clear)


def new_plan(
    name: str,
    call: PytorchCall,
    descriptions: Sequence[Description],
    inputs: int,
    prediction: Prediction,
    signature: Hashable,
) -> Plan:
    """Makes a plan and keeps it. `call` lacks only its arguments and results."""
    call.arguments.extend(map(encode, descriptions))
    plan = Plan(name, call, inputs, common_device(descriptions), prediction)
    if len(PLANS) >= SLOTS:
        PLANS.clear()
    PLANS[signature] = plan
    return plan


def call_helper(name: str, result: Result, *arguments: Any) -> Any:
    """Issues one of the worker's ops "teletensor::...", which has one result."""
    return _call_helper(name, (result,), arguments)


def ask_helper(name: str, *arguments: Any) -> Any:
    """Waits for the result of such an op."""
    return _call_helper(name, None, arguments)


def read_report(device: TeleDevice, handle: Handle) -> tuple[list[Any], list[Layout]]:
    """Waits for an op that reports. Returns its results, and the layouts of its `out` tensors."""
    report = PytorchReport.FromString(device.fetch(as_array(handle, dtypes.UINT8, None)).tobytes())
    count = sum(it.HasField("tensor") for result in report.results for it in (result, *result.list.items))
    buffers = iter(call_helper("unpack", (HANDLE,) * count, handle) if count else ())

    def decode(message: PytorchValue) -> Any:
        if message.HasField("tensor"):
            return Blueprint(Layout.from_proto(message.tensor), device).tensor(next(buffers))
        return list(map(decode, message.list.items)) if message.HasField("list") else decode_constant(message)

    return list(map(decode, report.results)), list(map(Layout.from_proto, report.outs))


def _call_helper(name: str, results: tuple[Result, ...] | None, arguments: Sequence[Any]) -> Any:
    keys: list[int] = []
    numbers: list[Any] = []
    descriptions = describe(arguments, repeat(True), keys, numbers)
    signature = name, results, *descriptions
    plan = PLANS.get(signature) or new_plan(
        f"teletensor::{name}", PytorchCall(), descriptions, len(keys), Prediction(results), signature
    )
    handles = plan.device.issue(plan.template, keys, numbers, plan.count)
    return (read_report(plan.device, handles[0])[0] if plan.is_report else plan.results(handles))[0]
