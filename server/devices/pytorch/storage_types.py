"""Which torch dtype stores each NumPy dtype."""

import torch

from teletensor.common import dtypes
from teletensor.common.dtypes import DType

# Torch has hardly any kernels for these, so their bits are stored in signed integers, which it can copy and add.
WIDE_UNSIGNED = {dtypes.UINT16: torch.int16, dtypes.UINT32: torch.int32, dtypes.UINT64: torch.int64}

STORED_AS = {dtype: getattr(torch, dtype.name) for dtype in dtypes.ALL} | WIDE_UNSIGNED
DTYPE_OF = {stored: dtype for dtype, stored in STORED_AS.items() if dtype not in WIDE_UNSIGNED}
BITS_OF_WIDTH = {2: torch.int16, 4: torch.int32, 8: torch.int64}

# NumPy's kind letters, except that "f" includes bfloat16, and "u" is uint8 alone: the wider ones are "w".
KIND = {dtype: dtype.kind for dtype in dtypes.ALL} | {dtypes.BFLOAT16: "f"} | dict.fromkeys(WIDE_UNSIGNED, "w")


def require_kind(dtype: DType, kinds: str) -> None:
    if KIND[dtype] not in kinds:
        raise NotImplementedError
