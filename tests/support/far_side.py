"""Workers in a network namespace of their own, which a client reaches only through one forwarded port each.

The arguments are the descriptors of listening sockets from the client's namespace. Like `ssh -L`, this accepts on those
and connects in its own. It answers each line of stdin with the bytes that the forwards have carried.
"""

import contextlib
import socket
import subprocess
import sys

from tests.support.relay import Relay, Worker

# The first two workers are set up correctly. The third lacks --advertise, and nothing listens at the fourth address.
ADDRESSES = [f"10.0.0.{number}:7470" for number in (5, 6, 7, 8)]


def main():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["ip", "address", "add", "10.0.0.1/24", "dev", "lo"], check=True)
    workers = [*(Worker(f"--advertise={address}") for address in ADDRESSES[:2]), Worker()]
    with contextlib.ExitStack() as stack:
        for worker, address in zip(workers, ADDRESSES, strict=False):
            worker.address = address
            stack.callback(worker.launch().kill)
        for worker in workers:
            worker.await_ready()
        listeners = [socket.socket(fileno=int(number)) for number in sys.argv[1:]]
        forwards = [stack.enter_context(Relay(*ends)) for ends in zip(ADDRESSES, listeners, strict=True)]
        for _ in sys.stdin:
            print(sum(forward.carried for forward in forwards), flush=True)


if __name__ == "__main__":
    main()
