"""gRPC settings and conventions that clients, workers and peers share."""

from typing import TypeAlias

import grpc

from teletensor.common.addresses import Address
from teletensor.common.errors import Error, InvalidArgumentError, error_class
from teletensor.protos.worker_pb2 import DESCRIPTOR, DownloadRequest

Metadata: TypeAlias = tuple[tuple[str, str], ...]

SERVICE = DESCRIPTOR.services_by_name["Worker"].full_name
PROTOCOL_VERSIONS = range(1, 2)
MAX_MESSAGE_BYTES = 64 << 20
# Tensors up to this size ride on the op and peer streams. Larger ones go in chunks, on a connection of their own.
INLINE_BYTES = 1 << 20
AUTHORIZATION = "authorization"

_BOTH = {
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.enable_channelz": 0,
    # A fixed window. Left to size it, gRPC buffers 70 MiB or more ahead of a receiver that is slower than its link.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 4 << 20,
    "grpc.http2.max_frame_size": 1 << 20,
}

# gRPC's own threads answer pings, so a busy worker is never taken for a dead one. A frozen one is found in 8 s.
_CHANNEL = _BOTH | {
    "grpc.keepalive_time_ms": 2000,
    # Both are needed, and neither may be much shorter: on a slow link, pings queue behind data.
    "grpc.keepalive_timeout_ms": 6000,
    "grpc.http2.ping_timeout_ms": 6000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 500,
    # No call here may be repeated, and the layer that could shows in the time of a round trip.
    "grpc.enable_retries": 0,
    # Otherwise `http_proxy` in the environment captures even loopback.
    "grpc.enable_http_proxy": 0,
    # Otherwise channels with equal options share one connection, and ops queue behind bulk data.
    "grpc.use_local_subchannel_pool": 1,
}

SERVER_OPTIONS = _BOTH | {
    "grpc.http2.min_ping_interval_without_data_ms": 1000,
    # Frees the sessions of a client whose machine vanished, yet outlasts one that was suspended for a moment.
    "grpc.keepalive_time_ms": 60_000,
    "grpc.keepalive_timeout_ms": 540_000,
    "grpc.http2.ping_timeout_ms": 540_000,
    "grpc.http2.max_pings_without_data": 0,
    # Otherwise a second worker silently shares the first one's port.
    "grpc.so_reuseport": 0,
}


def open_channel(address: Address) -> grpc.Channel:
    # The scheme keeps a host named "unix" or "xds" from picking another resolver.
    return grpc.insecure_channel(f"dns:///{address}", list(_CHANNEL.items()))


class BulkStub:
    """`Upload` and `Download` with their chunks left serialized, on their own connection, which opens on first use."""

    def __init__(self, address: Address) -> None:
        self.channel = open_channel(address)
        self.upload: grpc.StreamUnaryMultiCallable[bytes, bytes] = self.channel.stream_unary(f"/{SERVICE}/Upload")
        self.download: grpc.UnaryStreamMultiCallable[DownloadRequest, bytes] = self.channel.unary_stream(
            f"/{SERVICE}/Download", DownloadRequest.SerializeToString
        )


def clean_token(text: str) -> str:
    token = text.strip() if isinstance(text, str) else ""
    if not token or not token.isascii() or not token.isprintable():
        raise InvalidArgumentError("A token is one line of printable ASCII, and is not empty.")
    return token


def credentials(token: str | None) -> Metadata:
    return () if token is None else ((AUTHORIZATION, f"Bearer {token}"),)


def error_of(failed_call: grpc.RpcError, context: str) -> Error:
    return error_class(failed_call.code().value[0])(f"{context}: {failed_call.details()}")
