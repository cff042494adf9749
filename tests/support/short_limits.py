"""Changes how soon this process gives a worker up, for tests that are not about those limits."""

from teletensor.common import dialing, outages

_QUICK_PINGS = tuple(
    (f"grpc.{name}_ms", 1000) for name in ("keepalive_time", "keepalive_timeout", "http2.ping_timeout")
)


def lift_limits(monkeypatch):
    """A worker that is slow to start or to answer is waited for. Otherwise a lost one has a second to let us in."""
    monkeypatch.setattr(outages, "GRACE_SECONDS", 120)
    monkeypatch.setattr(outages.Outage, "connect_seconds", lambda *_: 60)


def shorten_limits(monkeypatch, *victims):
    """Gives up a silent worker at these addresses after about 3 s. Others get the usual time to answer a ping."""
    open_channel = dialing.open_channel

    def open_quick_channel(address, seconds, tls, name, overrides, target):
        quick = _QUICK_PINGS if str(address) in victims else ()
        return open_channel(address, seconds, tls, name, quick + overrides, target)

    monkeypatch.setattr(outages, "GRACE_SECONDS", 3.5)
    monkeypatch.setattr(outages, "SILENCE_SECONDS", 2)
    monkeypatch.setattr(dialing, "open_channel", open_quick_channel)
