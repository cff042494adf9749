"""The token check."""

import hmac
from collections.abc import Callable
from typing import Any, NoReturn

import grpc

from teletensor.common.transport import AUTHORIZATION, credentials

_HEALTH = "/grpc.health.v1.Health/"


class TokenGuard(grpc.ServerInterceptor):
    """Checks the token on every method except health checks, which orchestrators probe without credentials."""

    def __init__(self, token: str, on_refusal: Callable[[], None]) -> None:
        self._on_refusal = on_refusal
        self._expected = dict(credentials(token))[AUTHORIZATION].encode()

    def intercept_service(
        self,
        continuation: "Callable[[grpc.HandlerCallDetails], grpc.RpcMethodHandler[Any, Any] | None]",
        handler_call_details: grpc.HandlerCallDetails,
    ) -> "grpc.RpcMethodHandler[Any, Any] | None":
        given = str(dict(handler_call_details.invocation_metadata).get(AUTHORIZATION, ""))
        if handler_call_details.method.startswith(_HEALTH) or hmac.compare_digest(given.encode(), self._expected):
            return continuation(handler_call_details)
        self._on_refusal()
        # A streaming handler fits any method, and refuses without waiting for a message.
        return grpc.stream_stream_rpc_method_handler(_refuse)


def _refuse(_: object, context: grpc.ServicerContext) -> NoReturn:
    context.abort(
        grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong. Pass token=, or set TELETENSOR_TOKEN"
    )
