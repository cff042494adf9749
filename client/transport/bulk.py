"""Values to and from one worker. Small ones ride on the op stream, and large ones on a connection of their own."""

import contextlib
import itertools
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import grpc
import numpy as np

from teletensor.client.support import progress
from teletensor.client.support.deadline import NEVER, Deadline
from teletensor.client.transport.batching import SizedItem
from teletensor.client.transport.link import WINDOW, Link
from teletensor.client.transport.stream import Stream
from teletensor.client.transport.templates import OP_WEIGHT
from teletensor.common import codec
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import DeadlineExceededError, ResourceExhaustedError
from teletensor.common.outages import CallFailed
from teletensor.common.specs import TensorSpec
from teletensor.common.transport import INLINE_BYTES
from teletensor.protos import worker_pb2 as pb

T = TypeVar("T")

# No single value fills the window, so that the next op can be issued while the value moves.
MAX_VALUE_WEIGHT = WINDOW // 4
# When a transfer fails, the op stream has this long to tell whether the worker or the session is gone.
_VERDICT_SECONDS = 0.5


class Bulk:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._upload_ids = itertools.count(1)

    def put(self, array: HostArray, spec: TensorSpec, source: int, handle_of: Callable[[int], T]) -> T:
        """Returns `handle_of(op_id)`, once the array has been read in full. It may make and drop other handles."""
        self._link.make_room()
        stream, item = self._link.stream, pb.Item(put=pb.Put(device=spec.device, source=source))
        if spec.nbytes <= INLINE_BYTES:
            codec.write_tensor(item.put.tensor, array.astype(spec.dtype, copy=False))
            return self._issue(stream, SizedItem(item, spec.nbytes), spec, handle_of)
        overtakes = stream.outgoing.issued > stream.outgoing.settled_weight
        with contextlib.suppress(ResourceExhaustedError):
            return self._put_large(stream, item, array, spec, handle_of, overtakes)
        # An upload overtakes the op stream, so a refusal is final only once the queued releases have arrived.
        # Those of loans are queued when the other workers have taken them.
        for link in self._link.issuer.links:
            if link.pins:
                _settle(link.stream)
        _settle(stream)
        return self._put_large(stream, item, array, spec, handle_of)

    def fetch(self, key: int, spec: TensorSpec, deadline: Deadline) -> HostArray:
        stream = self._link.stream
        (answer,) = stream.read_all((key,), deadline)
        if spec.shape is None:
            spec = codec.spec_in(answer)
        if spec.nbytes <= INLINE_BYTES:
            return np.ndarray(spec.shape or (), spec.dtype, answer.content).copy()
        request = pb.DownloadRequest(session_id=self._link.issuer.session_id, key=key)
        try:
            array = np.empty(spec.shape or (), spec.dtype)
        except MemoryError:
            raise ResourceExhaustedError(f"This machine has no room for a {spec} tensor. Fetch a part.") from None
        download = partial(stream.transport.download, request=request, array=array)
        self._transfer(stream, f"Downloading {spec}", spec.nbytes, download, deadline)
        return array

    def _put_large(
        self,
        stream: Stream,
        item: pb.Item,
        array: HostArray,
        spec: TensorSpec,
        handle_of: Callable[[int], T],
        overtakes: bool = False,
    ) -> T:
        item.put.upload_id = next(self._upload_ids)
        header = pb.UploadRequest.Header(session_id=self._link.issuer.session_id, upload_id=item.put.upload_id)
        header.overtakes = overtakes
        codec.write_header(header.tensor, spec.dtype, array.shape)
        upload = partial(stream.transport.upload, header=header, array=array, dtype=spec.dtype)
        discard = SizedItem(pb.Item(discard_upload=header.upload_id))
        try:
            self._transfer(stream, f"Uploading {spec}", spec.nbytes, upload, NEVER)
            return self._issue(stream, SizedItem(item), spec, handle_of)
        except BaseException:
            stream.outgoing.add(discard)  # It does nothing if the Put was queued.
            raise

    def _issue(self, stream: Stream, put: SizedItem, spec: TensorSpec, handle_of: Callable[[int], T]) -> T:
        """Queues a Put as `Link.try_issue` does a record: again with a new id if a signal handler took a later one."""
        issuer, weight = self._link.issuer, OP_WEIGHT + min(spec.nbytes, MAX_VALUE_WEIGHT)
        with issuer.lock:
            while True:
                put.item.put.op_id = op_id = issuer.take_ids()
                stream.check()  # A later stream would not know the upload.
                handle = handle_of(op_id)
                if issuer.last_id == op_id:
                    stream.outgoing.add(put)
                    stream.outgoing.issued += weight
                    self._link.bytes_sent += spec.nbytes
                    return handle

    def _transfer(self, stream: Stream, label: str, size: int, move: Callable[..., None], deadline: Deadline) -> None:
        channel = stream.transport.bulk_channel
        try:
            progress.show(label, size, lambda shown: stream.call(channel, partial(move, meter=shown.reach), deadline))
        except CallFailed as failed:
            if failed.code is not grpc.StatusCode.RESOURCE_EXHAUSTED:
                with contextlib.suppress(DeadlineExceededError):
                    stream.wait_until(lambda: False, Deadline(_VERDICT_SECONDS))
                stream.check()
            raise failed.as_error(f"{label} failed on {self._link}") from None


def _settle(stream: Stream) -> None:
    barrier = stream.outgoing.barrier()
    stream.wait_until(lambda: barrier.passed(stream.outgoing.settled), NEVER)
