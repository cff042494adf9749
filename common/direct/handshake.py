"""How the two ends of a new socket prove that they know an offer's secret, without revealing it.

1. The caller sends a greeting: the offer's ticket, and a nonce.
2. The worker sends a nonce of its own, and its proof.
3. The caller checks that proof, and only then sends its own.
"""

import hmac
import secrets

from teletensor.common.direct.sockets import NO_SIGPIPE, Socket
from teletensor.protos.worker_pb2 import DirectOffer

TOKEN_BYTES = 16  # Of a ticket, a secret, a nonce or a socket's name.
MESSAGE_BYTES = 32  # Of a greeting or a proof.
SECONDS = 5.0


def new_token() -> bytes:
    return secrets.token_bytes(TOKEN_BYTES)


def answer(greeting: bytes, secret: bytes) -> tuple[bytes, bytes]:
    """Returns what the worker sends, and the proof that it then expects."""
    nonce = new_token()
    return nonce + _proof(secret, b"worker", greeting + nonce), _proof(secret, b"caller", greeting + nonce)


def greet(sock: Socket, offer: DirectOffer) -> None:
    """Plays the caller's part. Every failure is an `OSError`."""
    greeting = offer.ticket + new_token()
    sock.sendall(greeting, NO_SIGPIPE)
    sock.fill(reply := memoryview(bytearray(TOKEN_BYTES + MESSAGE_BYTES)))
    transcript = greeting + reply[:TOKEN_BYTES]
    if not hmac.compare_digest(reply[TOKEN_BYTES:], _proof(offer.secret, b"worker", transcript)):
        raise ConnectionError("the other end does not know the secret")
    sock.sendall(_proof(offer.secret, b"caller", transcript), NO_SIGPIPE)


def _proof(secret: bytes, role: bytes, transcript: bytes) -> bytes:
    return hmac.digest(secret, role + transcript, "sha256")
