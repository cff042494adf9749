"""Network addresses, as people type them."""

import ipaddress
import re
from typing import NamedTuple

from teletensor.common.errors import InvalidArgumentError

_ADDRESS = re.compile(
    r"(?:grpc://)?(?P<host>\[[0-9a-f:.]{1,45}\]|[\w.-]{1,254}):(?P<port>\d{1,5})/?", re.IGNORECASE | re.ASCII
)
_MISTAKES = {
    r"\w+://.*": "only grpc:// may come before the host",
    r":?\d+": "it has no host",
    r"([\w.-]+|\[[0-9a-f:.]+\]):?": "it has no port",
    r"([\w.-]{1,254}|\[[0-9a-f:.]{1,45}\]):\d+": "its port is past 65535",
    r"([0-9a-f]{0,4}:){2,8}[0-9a-f.]*": "an IPv6 host goes in brackets",
}


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return self.host == "localhost"


def parse_address(text: str) -> Address:
    match = _ADDRESS.fullmatch(text.strip()) if isinstance(text, str) else None
    if match is None or int(match["port"]) > 65535:
        raise InvalidArgumentError(
            f"{text!r:.100} is not an address{_mistake(text)}. Write host:port, as in 'localhost:7470' or '[::1]:7470'."
        )
    return Address(match["host"].lower(), int(match["port"]))


def _mistake(text: object) -> str:
    if not isinstance(text, str):
        return ""
    bare = text.strip().lower().removeprefix("grpc://")
    return next((f": {mistake}" for pattern, mistake in _MISTAKES.items() if re.fullmatch(pattern, bare, re.ASCII)), "")
