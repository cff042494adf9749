"""`select.poll`, with a stand-in for Windows and the builds of Python for macOS that lack it."""

import select
from typing import Protocol

POLLIN: int = getattr(select, "POLLIN", 1)
POLLOUT: int = getattr(select, "POLLOUT", 4)


class Poll(Protocol):
    def register(self, descriptor: int, events: int, /) -> None: ...

    def unregister(self, descriptor: int, /) -> None: ...

    def poll(self, milliseconds: float, /) -> list[tuple[int, int]]: ...


def new_poll() -> Poll:
    return select.poll() if hasattr(select, "poll") else _Select()


class _Select:
    """As with `poll`, another thread may change the sockets during a wait. `selectors` does not allow that."""

    def __init__(self) -> None:
        self._events: dict[int, int] = {}

    def register(self, descriptor: int, events: int, /) -> None:
        self._events[descriptor] = events

    def unregister(self, descriptor: int, /) -> None:
        del self._events[descriptor]

    def poll(self, milliseconds: float, /) -> list[tuple[int, int]]:
        watched = self._events.copy()
        writers = [descriptor for descriptor, events in watched.items() if events & POLLOUT]
        try:
            readable, writable, _ = select.select(list(watched), writers, [], milliseconds / 1000)
        except OSError:  # Another thread has closed one of them, and the next call leaves that one out.
            return []
        return [(it, POLLIN * (it in readable) | POLLOUT * (it in writable)) for it in {*readable, *writable}]
