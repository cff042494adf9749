"""A port forward like ssh's: it reads far ahead of a slow link, so whatever is sent later waits behind that data."""

import asyncio
import contextlib
import math
import threading
import time

_PACKET_BYTES = 8192


class Tunnel:
    """Each way, it carries `rate` bytes a second for all connections together, and those take `delay` seconds.

    A connection is read up to `read_ahead` bytes ahead. Connections take turns on the link, unless `is_one_queue`.

    Attributes:
        sent: The bytes that it has read, as "requests" and "replies".
        rate: It may be set at any time, if connections take turns.
    """

    def __init__(self, rate=math.inf, delay=0.0, read_ahead=2 << 20, is_one_queue=False):
        self.rate, self.delay, self.read_ahead, self.is_one_queue = rate, delay, read_ahead, is_one_queue
        self.sent = {"requests": 0, "replies": 0}
        self._free_at = dict.fromkeys(self.sent, 0.0)
        self._servers = []
        started = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=(self._run(started),), daemon=True)
        self._thread.start()
        started.wait()

    def forward(self, target, host="127.0.0.1", port=0):
        """Returns the address that leads to `target`."""

        async def serve(near_reader, near_writer):
            with contextlib.closing(near_writer), contextlib.suppress(OSError, asyncio.CancelledError):
                far_reader, far_writer = await asyncio.open_connection(*target.split(":"))
                with contextlib.closing(far_writer):
                    await asyncio.gather(
                        self._carry(near_reader, far_writer, "requests"),
                        self._carry(far_reader, near_writer, "replies"),
                    )

        server = asyncio.run_coroutine_threadsafe(asyncio.start_server(serve, host, port), self._loop).result()
        self._servers.append(server)
        return "{}:{}".format(*server.sockets[0].getsockname())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._closed.set)
        self._thread.join()

    async def _run(self, started):
        self._loop, self._closed = asyncio.get_running_loop(), asyncio.Event()
        started.set()
        await self._closed.wait()
        for server in self._servers:
            server.close()

    def _book(self, read_at, size, way):
        """Returns when the link will have sent a packet."""
        self._free_at[way] = max(self._free_at[way], read_at) + size / self.rate
        return self._free_at[way]

    async def _carry(self, source, sink, way):
        queued, on_the_link = asyncio.Queue(self.read_ahead // _PACKET_BYTES), asyncio.Queue()

        async def read():
            with contextlib.suppress(OSError):
                while data := await source.read(_PACKET_BYTES):
                    self.sent[way] += len(data)
                    now = time.monotonic()
                    await queued.put((now, self.is_one_queue and self._book(now, len(data), way), data))
            await queued.put(None)

        async def send():
            while packet := await queued.get():
                read_at, sent_at, data = packet
                await asyncio.sleep((sent_at or self._book(read_at, len(data), way)) - time.monotonic())
                on_the_link.put_nowait((time.monotonic() + self.delay, data))
            on_the_link.put_nowait(None)

        async def deliver():
            with contextlib.closing(sink):
                while packet := await on_the_link.get():
                    await asyncio.sleep(packet[0] - time.monotonic())
                    if not sink.is_closing():
                        sink.write(packet[1])

        await asyncio.gather(read(), send(), deliver())
