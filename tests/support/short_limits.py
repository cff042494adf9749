"""Changes how soon this process gives a worker up, for tests that are not about those limits."""

from teletensor.common import outages, transport


def lift_limits(monkeypatch):
    """A worker that is slow to start or to answer is waited for. Otherwise a lost one has a second to let us in."""
    monkeypatch.setattr(outages, "GRACE_SECONDS", 120)
    monkeypatch.setattr(outages.Outage, "connect_seconds", lambda *_: 60)


def shorten_limits(monkeypatch):
    """About 3 s in place of 10."""
    monkeypatch.setattr(outages, "GRACE_SECONDS", 3.5)
    monkeypatch.setattr(outages, "SILENCE_SECONDS", 2)
    for option in "keepalive_time_ms", "keepalive_timeout_ms", "http2.ping_timeout_ms":
        monkeypatch.setitem(transport._CHANNEL, f"grpc.{option}", 1000)
