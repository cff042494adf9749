"""Server processes for the other contenders."""

import contextlib
import multiprocessing
import socket


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]


def start(cleanup, function, *arguments):
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    cleanup.callback(process.join)
    cleanup.callback(process.kill)
