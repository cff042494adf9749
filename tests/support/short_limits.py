"""Makes this process give a worker up after about 3 s in place of 10, for tests that are not about those limits."""

from teletensor.common import outages, transport


def shorten_limits(monkeypatch):
    monkeypatch.setattr(outages, "GRACE_SECONDS", 3.5)
    monkeypatch.setattr(outages, "SILENCE_SECONDS", 2)
    for option in "keepalive_time_ms", "keepalive_timeout_ms", "http2.ping_timeout_ms":
        monkeypatch.setitem(transport._CHANNEL, f"grpc.{option}", 1000)
