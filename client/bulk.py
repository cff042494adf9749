"""Values to and from one worker. Large ones go in chunks, on a connection that ops do not share."""

import itertools
from collections.abc import Iterator
from typing import Any

import grpc
import numpy as np

from teletensor.client.deadline import Deadline
from teletensor.client.link import WINDOW, Link
from teletensor.client.templates import OP_WEIGHT
from teletensor.common import chunks, codec
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import Error, ResourceExhaustedError
from teletensor.common.packed import split_key
from teletensor.common.specs import TensorSpec
from teletensor.common.transport import INLINE_BYTES, error_of, open_channel
from teletensor.protos import worker_pb2 as pb
from teletensor.protos.worker_pb2_grpc import WorkerStub

# No single value fills the window, so that the next op can be issued while it moves.
MAX_VALUE_WEIGHT = WINDOW // 4


class Bulk:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._channel = open_channel(link.address)  # Connects when first used.
        self._stub = WorkerStub(self._channel)
        self._upload_ids = itertools.count(1)

    def put(self, array: HostArray, spec: TensorSpec, source: int) -> int:
        """Gives the new handle's op id. The array has been read in full by then."""
        link = self._link
        link.make_room()
        item = pb.Item(put=pb.Put(device=spec.device, source=source))
        is_inline = spec.nbytes <= INLINE_BYTES
        if is_inline:
            codec.write_tensor(item.put.tensor, array.astype(spec.dtype, copy=False))
        else:
            item.put.upload_id = self._upload(array, spec)
        with link.issuer.lock:
            item.put.op_id = op_id = next(link.issuer.ids)
            link.send(item, spec.nbytes if is_inline else 0, OP_WEIGHT + min(spec.nbytes, MAX_VALUE_WEIGHT))
            link.bytes_sent += spec.nbytes
        return op_id

    def fetch(self, key: int, deadline: Deadline) -> HostArray:
        tensor = self._link.read(key, False, deadline).tensor
        spec = codec.decode_header(tensor)
        if spec.nbytes <= INLINE_BYTES:
            return np.array(codec.array_from(tensor.tensor_content, spec))
        op_id, output_num = split_key(key)
        request = pb.DownloadRequest(session_id=self._link.issuer.session_id, op_id=op_id, output_num=output_num)
        call = self._stub.Download(request, deadline.remaining(), self._link.issuer.metadata)
        try:
            return chunks.assemble(spec, (chunk.data for chunk in call))
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                raise deadline.exceeded(self._link) from None
            raise self._explain(error, f"Cannot download {spec} from {self._link}") from None
        except MemoryError:
            raise ResourceExhaustedError(f"This machine has no room for a {spec} tensor. Fetch a part.") from None
        finally:
            call.cancel()

    def close(self) -> None:
        self._channel.close()

    def _upload(self, array: HostArray, spec: TensorSpec) -> int:
        header = pb.UploadRequest.Header(session_id=self._link.issuer.session_id, upload_id=next(self._upload_ids))
        codec.write_header(header.tensor, spec.dtype, array.shape)

        def requests() -> Iterator[pb.UploadRequest]:
            yield pb.UploadRequest(header=header)
            for data in chunks.split(array, spec.dtype):
                yield pb.UploadRequest(data=data)

        call: Any = self._stub.Upload.future(requests(), metadata=self._link.issuer.metadata)
        try:
            call.result()
        except BaseException as error:
            call.cancel()
            self._link.send(pb.Item(discard_upload=header.upload_id))
            if isinstance(error, grpc.RpcError):
                raise self._explain(error, f"Cannot upload {spec} to {self._link}") from None
            raise
        return header.upload_id

    def _explain(self, error: grpc.RpcError, context: str) -> Error:
        """A transfer mostly breaks because its worker is gone or its session closed, and the op stream says which."""
        if error.code() is not grpc.StatusCode.RESOURCE_EXHAUSTED:
            self._link.probe()
        return error_of(error, context)
