"""Importing this makes workers' devices PyTorch's devices: `model.to("tele:0")`. See docs/pytorch.md."""

from teletensor.client.support.requirements import require_torch

require_torch()

from teletensor.client.pytorch.interop import attach, from_tensor, load, to_tensor  # noqa: E402
from teletensor.client.pytorch.registration import register  # noqa: E402

__all__ = ["attach", "from_tensor", "load", "to_tensor"]

register()
