"""The floor for bulk transfers over gRPC in Python: raw 1 MiB messages into a fresh array, with no protobuf."""

import struct
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

from benchmarks import servers
from benchmarks.work import BULK_FLOATS

CHUNK = 1 << 20


def channel_to(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


def chunks(array):
    content = array.view("uint8")
    return (content[start : start + CHUNK].tobytes() for start in range(0, len(content), CHUNK))


def maximum(messages):
    array = np.empty(BULK_FLOATS, "float32")
    content, filled = array.view("uint8").data, 0
    for message in messages:
        content[filled : filled + len(message)] = message
        filled += len(message)
    return array.max()


def serve(address, peer):
    held = {}
    download = channel_to(peer).unary_stream("/Bare/Download")

    def make(*_):
        held["ones"] = np.ones(BULK_FLOATS, "float32")
        return b""

    methods = {
        "Make": grpc.unary_unary_rpc_method_handler(make),
        "Upload": grpc.stream_unary_rpc_method_handler(lambda messages, _: maximum(messages).tobytes()),
        "Download": grpc.unary_stream_rpc_method_handler(lambda *_: chunks(held["ones"])),
        "Pull": grpc.unary_unary_rpc_method_handler(lambda *_: maximum(download(b"")).tobytes()),
    }
    server = grpc.server(ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("Bare", methods)])
    server.add_insecure_port(address)
    server.start()
    server.wait_for_termination()


class BareGrpc:
    def __init__(self, cleanup):
        addresses = servers.free_addresses(2)
        for pair in (addresses, addresses[::-1]):
            servers.start(cleanup, serve, *pair)
        self.first, self.second = (cleanup.enter_context(channel_to(address)) for address in addresses)
        for channel in (self.first, self.second):
            grpc.channel_ready_future(channel).result(60)

    def upload(self, clock, size):
        value = np.ones(size, "float32")
        with clock:
            return struct.unpack("f", self.first.stream_unary("/Bare/Upload")(chunks(value)))[0]

    def download(self, clock, size):
        self.first.unary_unary("/Bare/Make")(b"")
        with clock:
            return maximum(self.first.unary_stream("/Bare/Download")(b""))

    def worker_to_worker(self, clock, size):
        self.first.unary_unary("/Bare/Make")(b"")
        with clock:
            return struct.unpack("f", self.second.unary_unary("/Bare/Pull")(b""))[0]
