"""The placement policy, which client and worker both apply to an input that is on another device than its op."""

import enum

from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.ops import OPS


class DevicePlacementPolicy(enum.Enum):
    """What happens to a tensor input that is on another device than its op. The values are TensorFlow's."""

    EXPLICIT = 0
    """It is refused."""
    WARN = 1
    """It is copied, with a `PlacementWarning`."""
    SILENT = 2
    """It is copied."""
    SILENT_FOR_INT32 = 3
    """It is copied if it is int32, and refused otherwise."""


class PlacementWarning(UserWarning):
    """An input was copied to another device under `DevicePlacementPolicy.WARN`."""


def judge(
    policy: DevicePlacementPolicy, op_type: str, input_name: str, dtype: DType, source: str, target: str
) -> str | None:
    """Raises if the policy refuses the input, and returns a warning's text if the policy asks for one."""
    is_explicit = op_type in OPS and OPS[op_type].is_explicit_copy
    if source == target or is_explicit or policy is DevicePlacementPolicy.SILENT:
        return None
    if policy is DevicePlacementPolicy.SILENT_FOR_INT32 and dtype == dtypes.INT32:
        return None
    facts = f"input {input_name!r} ({dtypes.name_of(dtype)}) is on {source}, but the op runs on {target}"
    if policy is DevicePlacementPolicy.WARN:
        return f"{op_type}: {facts}, so it is copied. Copy it with to_device() to silence this."
    raise InvalidArgumentError(
        f"{facts}, and the placement policy is {policy.name}. Copy it first with to_device(), or Identity"
    )
