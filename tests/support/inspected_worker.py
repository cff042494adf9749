"""`teletensor worker`, which on SIGUSR1 prints the stacks of its threads that are at work, as one line of JSON.

With `WORKER_IS_REMOTE` set it acts as if on a host of its own, so that its direct connections use TCP.
"""

import json
import os
import signal
import sys
import threading
import traceback

from teletensor.__main__ import main
from teletensor.common.direct import route, sockets

# The innermost frames of threads that belong to no session: idle ones of a pool, the listeners, the reader of stdin.
AT_REST = {
    ("thread.py", "_worker"),
    ("call_threads.py", "_serve"),
    ("_server.py", "_serve"),
    ("listener.py", "_await_callers"),
    ("command.py", "<lambda>"),
}


def report(*_):
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    stacks = [traceback.extract_stack(frame) for frame in frames.values()]
    busy = [stack for stack in stacks if (stack[-1].filename.rpartition("/")[2], stack[-1].name) not in AT_REST]
    print(json.dumps(["".join(stack.format()) for stack in busy]), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, report)
    route.CHUNKED_BYTES_PER_SECOND = 1  # So that a transfer's way does not depend on how fast this machine is.
    if os.environ.get("WORKER_IS_REMOTE"):
        sockets.place = str
    main()
