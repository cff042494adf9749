"""`teletensor worker`, which on SIGUSR1 prints the stacks of its threads that are at work, as one line of JSON."""

import json
import signal
import sys
import threading
import traceback

from teletensor.__main__ import main

# The innermost frames of threads that belong to no session: an idle one of a pool, gRPC's poller, the reader of stdin.
AT_REST = {("thread.py", "_worker"), ("_server.py", "_serve"), ("command.py", "<lambda>")}


def report(*_):
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    stacks = [traceback.extract_stack(frame) for frame in frames.values()]
    busy = [stack for stack in stacks if (stack[-1].filename.rpartition("/")[2], stack[-1].name) not in AT_REST]
    print(json.dumps(["".join(stack.format()) for stack in busy]), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, report)
    main()
