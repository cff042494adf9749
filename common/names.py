"""Looks host names up with the system's resolver, as ssh does. gRPC's own knows nothing of split DNS on a VPN."""

import ipaddress
import queue
import socket
import threading

from teletensor.common.addresses import Address
from teletensor.common.queues import get_within


class Lookup:
    """The system's call has no timeout, so it runs on a thread that may be left behind. Any thread may cancel it."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._outcome: queue.SimpleQueue[str | OSError] = queue.SimpleQueue()

    def target(self, seconds: float) -> str:
        """Returns a gRPC target that lists the host's IP addresses in the system's order, or raises `OSError`."""
        try:
            version = ipaddress.ip_address(self.address.host.strip("[]")).version
            return f"ipv{version}:{self.address.host}:{self.address.port}"
        except ValueError:
            pass
        try:
            threading.Thread(target=self._resolve, name="teletensor-lookup", daemon=True).start()
        except RuntimeError:  # The process is out of threads.
            self._resolve()
        try:
            outcome = get_within(self._outcome, seconds)
        except queue.Empty:
            outcome = self._failure("no answer came in time")
        if isinstance(outcome, OSError):
            raise outcome
        return outcome

    def cancel(self) -> None:
        self._outcome.put(self._failure("the lookup was cancelled"))

    def _resolve(self) -> None:
        host, port = self.address
        try:
            found = [entry[4] for entry in socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)]
        except (OSError, UnicodeError) as error:
            self._outcome.put(self._failure(getattr(error, "strerror", None) or error))
            return
        if all(len(place) == 2 for place in found):
            self._outcome.put("ipv4:" + ",".join(f"{place[0]}:{port}" for place in found))
        else:
            self._outcome.put("ipv6:" + ",".join(f"[{_as_ipv6(*place)}]:{port}" for place in found))

    def _failure(self, reason: object) -> OSError:
        return OSError(f"cannot resolve {self.address.host}: {reason}")


def _as_ipv6(ip: object, *rest: object) -> str:
    """A target lists one family. gRPC dials an IPv4 address in this form over IPv4, even on a host without IPv6."""
    match rest:
        case (_,):
            return f"::ffff:{ip}"
        case (_, _, scope) if scope:
            return f"{ip}%25{scope}"
    return str(ip)
