"""What the namespace says about itself. The devices are those of the session that a call without one would use."""

from typing import Any

from teletensor.client.arrays.data_types import isdtype
from teletensor.client.dispatch.handles import Device
from teletensor.client.dispatch.placer import DeviceLike
from teletensor.client.tensor.open_sessions import evaluator_for
from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.specs import MAX_RANK

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_STANDARD_DTYPES = [dtype for dtype in dtypes.ALL if dtype not in dtypes.HALVES]


class NamespaceInfo:
    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> Device:
        placer = evaluator_for(None).placer
        return placer.requested(None) or placer.first

    def devices(self) -> tuple[Device, ...]:
        return evaluator_for(None).placer.devices

    def default_dtypes(self, *, device: DeviceLike | None = None) -> dict[str, DType]:
        return {
            "real floating": dtypes.FLOAT64,
            "complex floating": dtypes.COMPLEX128,
            "integral": dtypes.INT64,
            "indexing": dtypes.INT64,
        }

    def dtypes(self, *, device: DeviceLike | None = None, kind: Any = None) -> dict[str, DType]:
        """Only the standard's dtypes, as it demands. Every device also has float16 and bfloat16."""
        return {dtype.name: dtype for dtype in _STANDARD_DTYPES if kind is None or isdtype(dtype, kind)}


def __array_namespace_info__() -> NamespaceInfo:
    return NamespaceInfo()
