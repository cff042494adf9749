"""The `Inspector` gRPC service."""

from collections.abc import Iterator
from typing import Any

import grpc

from teletensor.common import errors
from teletensor.common.transport import INSPECTOR, MAX_LISTED
from teletensor.protos import inspection_pb2 as pb
from teletensor.server.execution import profiling
from teletensor.server.services.rpc import as_status, parsed
from teletensor.server.services.status import status_of
from teletensor.server.sessions.registry import Sessions
from teletensor.server.sessions.settings import Settings


class InspectorService:
    def __init__(self, settings: Settings, sessions: Sessions) -> None:
        self._devices = settings.devices
        self._sessions = sessions

    def handler(self) -> grpc.GenericRpcHandler:
        """Unlike the generated handler, this passes requests on as bytes, for `parsed` to decode."""
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Status": grpc.unary_unary_rpc_method_handler(self.Status, None, pb.WorkerStatus.SerializeToString),
            "Clock": grpc.unary_unary_rpc_method_handler(self.Clock, None, pb.ClockReply.SerializeToString),
            "Record": grpc.unary_unary_rpc_method_handler(self.Record, None, pb.RecordReply.SerializeToString),
            "Collect": grpc.unary_stream_rpc_method_handler(self.Collect, None, pb.RecordingPart.SerializeToString),
        }
        return grpc.method_handlers_generic_handler(INSPECTOR, methods)

    def Status(self, message: bytes, context: grpc.ServicerContext) -> pb.WorkerStatus:
        with as_status(context):
            limit = parsed(pb.StatusRequest, message).limit
            if limit > MAX_LISTED:
                raise errors.InvalidArgumentError(f"the limit is {MAX_LISTED:,} items in a list, not {limit:,}")
            return status_of(self._sessions, self._devices, limit)

    def Clock(self, message: bytes, context: grpc.ServicerContext) -> pb.ClockReply:
        with as_status(context):
            parsed(pb.ClockRequest, message)
        return pb.ClockReply(time=profiling.now())

    def Record(self, message: bytes, context: grpc.ServicerContext) -> pb.RecordReply:
        with as_status(context):
            request = parsed(pb.RecordRequest, message)
            session = self._sessions.find(request.session_id)
        session.executor.recorder = profiling.Recorder(self._sessions.memory) if request.begin else None
        return pb.RecordReply()

    def Collect(self, message: bytes, context: grpc.ServicerContext) -> Iterator[pb.RecordingPart]:
        with as_status(context):
            session = self._sessions.find_for_transfer(parsed(pb.CollectRequest, message).session_id, context)
            if (recorder := session.executor.recorder) is None:
                raise errors.FailedPreconditionError("the session is not being recorded there")
        yield from recorder.parts()
