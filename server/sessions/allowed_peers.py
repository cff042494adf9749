"""Which peers a worker may dial. This matters because clients name the peers, and the worker sends them its token."""

import contextlib
import ipaddress
from collections.abc import Sequence

from teletensor.common.addresses import Address, parse_address
from teletensor.common.errors import InvalidArgumentError

_Network = ipaddress.IPv4Network | ipaddress.IPv6Network
_ANY_PORT = 0


class AllowedPeers:
    """Each rule is `host`, `host:port` or a network. With no rules, every peer is allowed.

    Names are compared and never resolved, since they could resolve differently when they are dialled.
    """

    def __init__(self, rules: Sequence[str] = ()) -> None:
        texts = [text.strip() for rule in rules for text in rule.split(",") if text.strip()]
        if rules and not texts:
            raise InvalidArgumentError("Give a host, a host:port or a network such as 10.0.0.0/24.")
        self._rules = list(map(_parse, texts))

    def __contains__(self, address: Address) -> bool:
        return not self._rules or any(_matches(rule, address) for rule in self._rules)


def _parse(text: str) -> _Network | Address:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_network(text.strip("[]"), strict=False)
    for candidate in (text, f"{text}:{_ANY_PORT}"):
        with contextlib.suppress(InvalidArgumentError):
            return parse_address(candidate)
    raise InvalidArgumentError(f"{text!r:.100} is not a host, a host:port or a network such as 10.0.0.0/24.")


def _matches(rule: _Network | Address, address: Address) -> bool:
    if isinstance(rule, Address):
        return rule.host == address.host and rule.port in (_ANY_PORT, address.port)
    try:
        return ipaddress.ip_address(address.host.strip("[]")) in rule
    except ValueError:
        return False
