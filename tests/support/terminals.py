"""Reads a pseudo-terminal, and has a name whose control characters must never reach one."""

import os
import re
import select
import time


class Terminal:
    def __init__(self, descriptor):
        self._descriptor = descriptor
        self._seen = b""

    def until(self, *patterns):
        """Waits until the output matches every pattern, and returns all of it."""
        deadline = time.monotonic() + 60
        while not all(re.search(pattern, self._seen.decode(errors="replace")) for pattern in patterns):
            is_readable = select.select([self._descriptor], [], [], max(deadline - time.monotonic(), 0))[0]
            assert is_readable, f"{patterns} never showed in {self._seen[-4000:]}"
            self._seen += os.read(self._descriptor, 65536)
        return self._seen.decode(errors="replace")


NAME = "a\nb\x1b[2J\r\x9b\u202e"
ESCAPED = r"a\nb\x1b[2J\r\x9b\u202e"
