"""What the client's and the worker's adapters for TensorFlow's protocol share: methods and rendezvous keys."""

from typing import Any, NamedTuple

from teletensor.protos import tensorflow_pb2 as tf

EAGER_SERVICE = "tensorflow.eager.EagerService"
WORKER_SERVICE = "tensorflow.WorkerService"
# The outputs of an op with this id come back in its response, and are not kept.
INLINE_OP_ID = -1
# A stock server disconnects clients that send keepalive pings, and its own methods queue behind its ops. So we check
# that it is alive by calling a method that it lacks, which gRPC refuses at once.
NO_PINGS = (("grpc.keepalive_time_ms", 2**31 - 1),)
PROBE_PATH = "/grpc.health.v1.Health/Check"


class Method(NamedTuple):
    service: str
    name: str
    request: Any
    response: Any

    @property
    def path(self) -> str:
        return f"/{self.service}/{self.name}"


GET_STATUS = Method(WORKER_SERVICE, "GetStatus", tf.GetStatusRequest, tf.GetStatusResponse)
RECV_TENSOR = Method(WORKER_SERVICE, "RecvTensor", tf.RecvTensorRequest, tf.RecvTensorResponse)
CREATE_CONTEXT = Method(EAGER_SERVICE, "CreateContext", tf.CreateContextRequest, tf.CreateContextResponse)
UPDATE_CONTEXT = Method(EAGER_SERVICE, "UpdateContext", tf.UpdateContextRequest, tf.UpdateContextResponse)
KEEP_ALIVE = Method(EAGER_SERVICE, "KeepAlive", tf.KeepAliveRequest, tf.KeepAliveResponse)
CLOSE_CONTEXT = Method(EAGER_SERVICE, "CloseContext", tf.CloseContextRequest, tf.CloseContextResponse)
WAIT_QUEUE_DONE = Method(EAGER_SERVICE, "WaitQueueDone", tf.WaitQueueDoneRequest, tf.WaitQueueDoneResponse)
ENQUEUE = Method(EAGER_SERVICE, "Enqueue", tf.EnqueueRequest, tf.EnqueueResponse)
STREAMING_ENQUEUE = Method(EAGER_SERVICE, "StreamingEnqueue", tf.EnqueueRequest, tf.EnqueueResponse)
RUN_COMPONENT_FUNCTION = Method(
    EAGER_SERVICE, "RunComponentFunction", tf.RunComponentFunctionRequest, tf.RunComponentFunctionResponse
)


def signed(number: int) -> int:
    """TensorFlow sends an unsigned context id as a signed step id, and a device's incarnation as a signed attr."""
    return (number + 2**63) % 2**64 - 2**63


def rendezvous_key(send_device: str, incarnation: int, recv_device: str, tensor_name: str) -> str:
    """With a step id, this key identifies a tensor between `_Send` and `RecvTensor`. "0:0" means outside any loop."""
    return f"{send_device};{incarnation % 2**64:016x};{recv_device};{tensor_name};0:0"
