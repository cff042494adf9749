"""Values to and from one worker. Large ones go in chunks, on a connection that ops do not share."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import TypeVar

import grpc
import numpy as np

from teletensor.client.support import progress
from teletensor.client.support.deadline import NEVER, Deadline
from teletensor.client.support.interrupts import uninterrupted
from teletensor.client.transport.errands import run_errand
from teletensor.client.transport.link import WINDOW, Link
from teletensor.client.transport.stream import Stream
from teletensor.client.transport.templates import OP_WEIGHT
from teletensor.common import codec, transfers
from teletensor.common.dialing import Broken, Line
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import DeadlineExceededError, ResourceExhaustedError
from teletensor.common.specs import TensorSpec
from teletensor.common.transport import INLINE_BYTES
from teletensor.protos import worker_pb2 as pb

T = TypeVar("T")

# No single value fills the window, so that the next op can be issued while it moves.
MAX_VALUE_WEIGHT = WINDOW // 4
_VERDICT_SECONDS = 0.5


class Bulk:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._line = Line(link.issuer.dialer, link.address)
        self._upload_ids = itertools.count(1)

    def put(self, array: HostArray, spec: TensorSpec, source: int, handle_of: Callable[[int], T]) -> T:
        """Returns `handle_of(op_id)`, once the array has been read in full."""
        link = self._link
        link.make_room()
        stream, item = link.stream, pb.Item(put=pb.Put(device=spec.device, source=source))
        is_inline = spec.nbytes <= INLINE_BYTES
        if is_inline:
            codec.write_tensor(item.put.tensor, array.astype(spec.dtype, copy=False))
        else:
            item.put.upload_id = self._upload_when_room(stream, array, spec)
        with link.issuer.lock, uninterrupted():
            stream.check()  # A later stream would not know the upload.
            item.put.op_id = link.issuer.take_ids()
            link.send(item, spec.nbytes if is_inline else 0, OP_WEIGHT + min(spec.nbytes, MAX_VALUE_WEIGHT))
            link.bytes_sent += spec.nbytes
            return handle_of(item.put.op_id)

    def fetch(self, key: int, spec: TensorSpec, deadline: Deadline) -> HostArray:
        stream = self._link.stream
        answer = stream.read(key, deadline)
        if spec.shape is None:
            spec = codec.spec_in(answer)
        if spec.nbytes <= INLINE_BYTES:
            return np.ndarray(spec.shape or (), spec.dtype, answer.content).copy()
        return self._download(stream, key, spec, deadline)

    def close(self) -> None:
        self._line.close()

    def _download(self, stream: Stream, key: int, spec: TensorSpec, deadline: Deadline) -> HostArray:
        request = pb.DownloadRequest(session_id=self._link.issuer.session_id, key=key)
        try:
            array = np.empty(spec.shape or (), spec.dtype)
        except MemoryError:
            raise ResourceExhaustedError(f"This machine has no room for a {spec} tensor. Fetch a part.") from None
        move = functools.partial(transfers.download, request=request, array=array)
        return self._transfer(stream, "Downloading", spec, move, deadline)

    def _upload_when_room(self, stream: Stream, array: HostArray, spec: TensorSpec) -> int:
        """An upload overtakes the op stream, so a refusal is final only once the releases on that have arrived."""
        with contextlib.suppress(ResourceExhaustedError):
            return self._upload(stream, array, spec)
        barrier = stream.outgoing.barrier()
        stream.wait_until(lambda: barrier.passed(stream.outgoing.settled), NEVER)
        return self._upload(stream, array, spec)

    def _upload(self, stream: Stream, array: HostArray, spec: TensorSpec) -> int:
        header = pb.UploadRequest.Header(session_id=self._link.issuer.session_id, upload_id=next(self._upload_ids))
        codec.write_header(header.tensor, spec.dtype, array.shape)
        move = functools.partial(transfers.upload, header=header, array=array, dtype=spec.dtype)
        try:
            self._transfer(stream, "Uploading", spec, move, NEVER)
        except BaseException:
            self._link.send(pb.Item(discard_upload=header.upload_id))
            raise
        return header.upload_id

    def _transfer(self, stream: Stream, verb: str, spec: TensorSpec, move: Callable[..., T], deadline: Deadline) -> T:
        self._line.move(self._link.address)
        try:
            with progress.showing(f"{verb} {spec}", spec.nbytes) as shown:
                return run_errand(stream, self._line, lambda errand: move(errand, meter=shown.reach), deadline)
        except Broken as broken:
            # A transfer mostly breaks because its worker or session is gone, and the op stream is about to say which.
            if broken.code is not grpc.StatusCode.RESOURCE_EXHAUSTED:
                with contextlib.suppress(DeadlineExceededError):
                    stream.wait_until(lambda: False, Deadline(_VERDICT_SECONDS))
                stream.check()
            raise broken.as_error(f"{verb} {spec} failed on {self._link}") from None
