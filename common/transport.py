"""gRPC settings and conventions that clients, workers and peers share."""

from typing import TypeAlias

import grpc

from teletensor.common.addresses import Address
from teletensor.common.errors import InvalidArgumentError
from teletensor.protos import inspection_pb2, worker_pb2

Metadata: TypeAlias = tuple[tuple[str, str], ...]

SERVICE = worker_pb2.DESCRIPTOR.services_by_name["Worker"].full_name
INSPECTOR = inspection_pb2.DESCRIPTOR.services_by_name["Inspector"].full_name
PROTOCOL_VERSIONS = range(1, 2)
MAX_MESSAGE_BYTES = 64 << 20
MAX_LISTED = 5000  # Items in each list of a worker's status.
# Tensors up to this size ride on the op and peer streams. Larger ones go in chunks, on a connection of their own.
INLINE_BYTES = 1 << 20
# A tensor of this size or more goes to another worker as a loan, which both workers can wait for. See `Operation`.
MIN_LOAN_BYTES = 32 << 10
AUTHORIZATION = "authorization"
# Metadata that all tries of one call share, so that a worker can end the earlier ones.
CALL_ID = "teletensor-errand"
# Trailing metadata on the errors that come from the worker itself, which a new connection would not fix.
FINAL = ("teletensor-final", "1")
# The longest that the settings below take to notice a worker that has stopped answering.
SILENCE_SECONDS = 8

_BOTH = {
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.enable_channelz": 0,
    # A fixed window. Left to size it, gRPC buffers 70 MiB or more ahead of a receiver that is slower than its link.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 4 << 20,
    "grpc.http2.max_frame_size": 1 << 20,
}

# gRPC's own threads answer pings, so a busy worker is never taken for a dead one.
_CHANNEL = _BOTH | {
    "grpc.keepalive_time_ms": 2000,
    # Both are needed, and neither may be much shorter: where there are no `heartbeats`, pings queue behind data.
    "grpc.keepalive_timeout_ms": 6000,
    "grpc.http2.ping_timeout_ms": 6000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 500,
    # `RetryingCall` does the retrying, and gRPC's own retry layer would slow each round trip.
    "grpc.enable_retries": 0,
    # Otherwise `http_proxy` in the environment captures even loopback.
    "grpc.enable_http_proxy": 0,
    # Otherwise channels with equal options share one connection, and ops queue behind bulk data.
    "grpc.use_local_subchannel_pool": 1,
}


def server_options(client_timeout: float) -> list[tuple[str, int]]:
    """A connection is dropped once its client has not answered for `client_timeout` seconds."""
    interval = max(int(client_timeout * 100), 1)
    options = _BOTH | {
        "grpc.http2.min_ping_interval_without_data_ms": 1000,
        "grpc.keepalive_time_ms": interval,
        "grpc.keepalive_timeout_ms": 9 * interval,
        "grpc.http2.ping_timeout_ms": 9 * interval,
        "grpc.http2.max_pings_without_data": 0,
        # Otherwise a second worker silently shares the first one's port.
        "grpc.so_reuseport": 0,
    }
    return list(options.items())


def open_channel(
    address: Address,
    connect_seconds: float = SILENCE_SECONDS,
    tls: grpc.ChannelCredentials | None = None,
    server_name: str | None = None,
    overrides: tuple[tuple[str, int], ...] = (),
    target: str | None = None,
) -> grpc.Channel:
    """`target` is the result of a `Lookup`. Without it, gRPC resolves the host itself, whenever it connects."""
    # Despite its name, the first is the time that a connection has to open.
    limits = dict.fromkeys(
        ("grpc.min_reconnect_backoff_ms", "grpc.dns_ares_query_timeout"), int(connect_seconds * 1000)
    )
    # TLS and proxies go by the name, whatever it has resolved to.
    named = [("grpc.default_authority", server_name or str(address))]
    named += [] if tls is None else [("grpc.ssl_target_name_override", server_name or str(address))]
    options = [*(_CHANNEL | limits | dict(overrides)).items(), *named]
    # The scheme keeps a host named "unix" or "xds" from picking another resolver.
    target = target or f"dns:///{address.host}:{address.port}"
    return grpc.insecure_channel(target, options) if tls is None else grpc.secure_channel(target, tls, options)


def clean_token(text: str) -> str:
    token = text.strip() if isinstance(text, str) else ""
    if not token or not token.isascii() or not token.isprintable():
        raise InvalidArgumentError("A token is one line of printable ASCII, and is not empty.")
    return token


def credentials(token: str | None) -> Metadata:
    return () if token is None else ((AUTHORIZATION, f"Bearer {token}"),)
