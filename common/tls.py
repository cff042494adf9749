"""TLS certificates. They are checked when read, because with a bad one gRPC would just fail every handshake."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import grpc

from teletensor.common.errors import InvalidArgumentError

File: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Tls:
    """How to reach workers over TLS. The files are PEM.

    Args:
        ca: The certificate authorities that signed the workers' certificates. By default, the public ones.
        cert: This side's certificate chain, for workers that ask for one.
        key: Its private key, without a password.
        server_name: The name in the workers' certificates, if not the host in their addresses.
    """

    ca: File | None = None
    cert: File | None = None
    key: File | None = None
    server_name: str | None = None


def channel_credentials(tls: Tls) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(*_read(tls))


def server_credentials(tls: Tls, require_client_cert: bool) -> grpc.ServerCredentials:
    ca, key, cert = _read(tls)
    if key is None or cert is None:
        raise InvalidArgumentError("To serve TLS, give --tls-cert and --tls-key.")
    if require_client_cert and ca is None:
        raise InvalidArgumentError("To require clients' certificates, give the authority that signs them as --tls-ca.")
    return grpc.ssl_server_credentials([(key, cert)], ca if require_client_cert else None, require_client_cert)


def _read(tls: Tls) -> tuple[bytes | None, bytes | None, bytes | None]:
    import ssl  # Importing it is slow, and most sessions never need it.

    if (tls.cert is None) != (tls.key is None):
        raise InvalidArgumentError("A TLS certificate and its key go together. Give both.")
    ca, key, cert = map(_content, (tls.ca, tls.key, tls.cert))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        message = f"{str(tls.ca)!r} holds no PEM certificate"
        if tls.ca is not None:
            context.load_verify_locations(tls.ca)
        message = f"{str(tls.cert)!r} and {str(tls.key)!r} are not a PEM certificate and its key, with no password"
        if tls.cert is not None:
            context.load_cert_chain(tls.cert, tls.key, password="")
    except OSError as error:
        raise InvalidArgumentError(f"{message} ({error}).") from None
    return ca, key, cert


def _content(file: File | None) -> bytes | None:
    try:
        return None if file is None else Path(file).read_bytes()
    except (OSError, TypeError, ValueError) as error:
        # A long "path" may be the private key itself, so the message leaves it out.
        cause = error if isinstance(error, OSError) and len(str(file)) < 200 else "that is not a file's path"
        raise InvalidArgumentError(f"Cannot read a TLS file: {cause}.") from None
