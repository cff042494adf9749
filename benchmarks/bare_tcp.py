"""The floor for bulk between hosts: one plain TCP socket, read straight into a new array."""

import contextlib
import socket
import threading
import time

import numpy as np

from benchmarks import network, servers
from benchmarks.work import BULK_FLOATS, bulk

PORT = 7470
MAKE, DROP, UPLOAD, DOWNLOAD, PULL = (bytes([number]) for number in range(5))


def connect(host):
    for _ in range(1200):  # The server may not be up yet.
        with contextlib.suppress(ConnectionRefusedError):
            sock = socket.create_connection((host, PORT))
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return sock
        time.sleep(0.05)
    raise TimeoutError(f"nothing listens at {host}")


def receive(sock, count):
    array = np.empty(count, "float32")
    missing = array.view("uint8").data
    while missing:
        if not (received := sock.recv_into(missing, 0, socket.MSG_WAITALL)):
            raise ConnectionError("the other end has hung up")
        missing = missing[received:]
    return array


class Server:
    """Each command is a byte. What a transfer brings is held, so that freeing it is not part of its time."""

    def __init__(self, peer):
        self._peer, self._source, self._held = peer, None, None

    def obey(self, sock):
        while command := sock.recv(1):
            if command == DOWNLOAD:
                sock.sendall(self._held)
            elif command in (MAKE, DROP):
                self._held = bulk(BULK_FLOATS) if command == MAKE else None
                sock.sendall(np.float32(0))
            else:
                self._held = receive(sock if command == UPLOAD else self._ask_peer(), BULK_FLOATS)
                sock.sendall(self._held.max())

    def _ask_peer(self):
        self._source = self._source or connect(self._peer)
        self._source.sendall(DOWNLOAD)
        return self._source


def serve(host, peer):
    server, listener = Server(peer), socket.create_server((host, PORT))
    while True:
        threading.Thread(target=server.obey, args=listener.accept()[:1], daemon=True).start()


class BareTcp:
    def __init__(self, cleanup):
        prefixes = dict(network.make_hosts(cleanup, 2))
        for host, peer in zip(prefixes, reversed(prefixes), strict=True):
            servers.call(cleanup, serve, host, peer, prefix=prefixes[host])
        self.first, self.second = (cleanup.enter_context(connect(host)) for host in prefixes)

    def upload(self, clock, size):
        value = bulk(size)
        ask(self.first, DROP)
        with clock:
            return ask(self.first, UPLOAD, value)

    def download(self, clock, size):
        ask(self.first, MAKE)
        with clock:
            self.first.sendall(DOWNLOAD)
            array = receive(self.first, size)
            return array.max()

    def worker_to_worker(self, clock, _):
        ask(self.second, DROP)
        ask(self.first, MAKE)
        with clock:
            return ask(self.second, PULL)


def ask(sock, *parts):
    for part in parts:
        sock.sendall(part)
    return receive(sock, 1)
