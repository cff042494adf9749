"""Copies between the host and a device, one piece at a time, through pinned memory that the GPU reads by DMA.

Torch keeps pinned buffers for reuse, and does not reuse one while a copy from it is queued.
"""

import math
from collections.abc import Iterator

import torch

from teletensor.common import chunks
from teletensor.common.dtypes import HostArray
from teletensor.server.devices.pytorch.faults import typed
from teletensor.server.devices.pytorch.storage_types import STORED_AS

# Each piece of a download queues behind the kernels launched since the last, so pieces should be few.
PIECE_BYTES = 16 << 20
# Pinned memory is never swapped out or returned to the system. An upload waits for the device before more than this is
# queued.
MAX_QUEUED_BYTES = 64 << 20


class Transfers:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._is_cuda = device.type == "cuda"
        self._queued = 0  # A race on this count only changes when an upload waits.

    def synchronize(self) -> None:
        """Waits on a CUDA event, which lets the thread sleep and ignores kernels that are launched later."""
        self._queued = 0
        if self._is_cuda:
            with torch.cuda.device(self.device):
                event = torch.cuda.Event(blocking=True)
                event.record()
                event.synchronize()

    def upload(self, array: HostArray, out: torch.Tensor | None = None) -> torch.Tensor:
        """Returns when `array` may be changed, which can be before its data has reached the device.

        `out` is a contiguous tensor of the array's dtype and size.
        """
        tensor = torch.empty(array.shape, dtype=STORED_AS[array.dtype], device=self.device) if out is None else out
        if not array.size:
            return tensor
        content, filled = tensor.view(-1).view(torch.uint8), 0
        if array.flags.carray and not self._is_cuda:  # The CPU needs no pinned memory. Torch takes only such arrays.
            content.copy_(torch.from_numpy(array.reshape(-1).view("uint8")))
            return tensor
        for piece in chunks.pieces(array, array.dtype):
            if self._queued >= MAX_QUEUED_BYTES:
                self.synchronize()
            buffer = self._pinned(len(piece))
            buffer.numpy()[:] = piece
            content[filled : filled + len(piece)].copy_(buffer, non_blocking=True)
            filled += len(piece)
            self._queued += len(piece)
        return tensor

    def download(self, tensor: torch.Tensor, begin: int, end: int) -> Iterator[memoryview]:
        """Yields bytes `begin` to `end` of the row-major content. Each piece is valid only until the next is taken."""
        width = tensor.element_size()
        try:
            for part in _parts(tensor, begin // width, end // width) if begin < end else ():
                buffer = self._pinned(part.numel() * width)
                buffer.view(tensor.dtype).copy_(part)
                yield buffer.numpy().data
        except RuntimeError as error:
            raise typed(error, self.device) from None

    def _pinned(self, size: int) -> torch.Tensor:
        if not self._is_cuda:
            return torch.empty(size, dtype=torch.uint8, device="cpu")
        with torch.cuda.device(self.device):  # Otherwise a new thread would open a context on GPU 0.
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def _parts(tensor: torch.Tensor, begin: int, end: int) -> Iterator[torch.Tensor]:
    """Vectors of the elements from `begin` to `end`. A view, which can be huge, is never copied as a whole."""
    if tensor.is_contiguous():
        tensor = tensor.view(-1)
    row = math.prod(tensor.shape[1:])
    count = PIECE_BYTES // tensor.element_size() // row
    last = -(-end // row)
    for first in range(begin // row, last, count or 1):
        start, stop = max(begin - first * row, 0), end - first * row
        if count:
            yield tensor[first : min(first + count, last)].reshape(-1)[start:stop]
        else:
            yield from _parts(tensor[first], start, min(stop, row))
