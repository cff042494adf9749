"""TLS, and whom a worker dials. test_protocol.py tries every method without the token."""

import math

import numpy as np
import pytest
import trustme

import teletensor as tt
from teletensor.client.transport import watchdog
from teletensor.common.addresses import parse_address
from teletensor.errors import InvalidArgumentError, UnavailableError
from teletensor.server.sessions.allowed_peers import AllowedPeers
from tests.support.helpers import assert_same, status
from tests.support.relay import Relay


@pytest.fixture
def issue(tmp_path):
    """Gives the files of a certificate for some names, from the authority of that name."""
    authorities = {}

    def certificate(*names, by="ours"):
        authority = authorities.setdefault(by, trustme.CA())
        leaf = authority.issue_cert(*names)
        files = {part: tmp_path / f"{by} {names[0]} {part}.pem" for part in ("ca", "cert", "key")}
        for part, blob in zip(files, (authority.cert_pem, leaf.cert_chain_pems[0], leaf.private_key_pem), strict=True):
            blob.write_to_path(files[part])
        return files

    return certificate


def serving(files, workers=2, **flags):
    return tt.LocalCluster(workers, **{f"tls_{part}": path for part, path in files.items()}, **flags)


def every_route_works(cluster, tls):
    with tt.EagerSession(cluster, tls=tls) as session:
        for array in np.arange(3), np.arange(1 << 18):
            assert_same(session.put(array).to_device(session.devices[1]), array)
        assert all(worker.reachable for worker in session.stats().workers)


@pytest.mark.slow
def test_the_status_over_mutual_tls(issue):
    files = issue("workers.example")
    flags = [f"--tls-{part}={path}" for part, path in files.items()]
    with serving(files, workers=1, tls_require_client_cert=True) as cluster:
        assert status(cluster, *flags, "--timeout=60", TELETENSOR_TLS_SERVER_NAME="workers.example")[0] == 0
        assert status(cluster, flags[0], "--tls-server-name=workers.example")[0] == 1


def test_tls_on_client_and_peer_links(issue):
    files = issue("127.0.0.1", "workers.example")
    with serving(files) as cluster:
        every_route_works(cluster, tt.Tls(ca=files["ca"]))
        every_route_works(cluster, tt.Tls(ca=str(files["ca"]), server_name="workers.example"))
        strangers = tt.Tls(ca=issue("127.0.0.1", by="others")["ca"]), True, tt.Tls(ca=files["ca"], server_name="other")
        for tls in strangers:
            with pytest.raises(UnavailableError, match="TLS failed"):
                tt.EagerSession(cluster, tls=tls, connect_timeout=None)
        with pytest.raises(UnavailableError, match="`tls` matches"):
            tt.EagerSession(cluster, connect_timeout=0.2)
        with pytest.raises(tt.errors.UnauthenticatedError):
            tt.EagerSession(cluster, tls=tt.Tls(ca=files["ca"]), token="wrong")


def test_mutual_tls(issue):
    files = issue("127.0.0.1")
    with serving(files, tls_require_client_cert=True) as cluster:
        every_route_works(cluster, tt.Tls(**issue("client")))
        for stranger in {}, issue("client", by="others"):
            with pytest.raises(UnavailableError, match=r"(?i)tls"):
                tt.EagerSession(cluster, tls=tt.Tls(**stranger | {"ca": files["ca"]}), connect_timeout=0.3)


def test_a_worker_checks_its_peers_certificate(issue):
    files = issue("127.0.0.1")
    distrusting = files | {"ca": issue("127.0.0.1", by="others")["ca"]}
    with serving(distrusting) as cluster, tt.EagerSession(cluster, tls=tt.Tls(ca=files["ca"])) as session:
        moved = session.put(1).to_device(session.devices[1])
        with pytest.raises(UnavailableError, match=r"task:1 cannot get an input from .*TLS failed"):
            moved.numpy()


def test_a_tls_client_is_told_that_the_worker_has_none(cluster, issue):
    with pytest.raises(UnavailableError, match=r"(?i)tls"):
        tt.EagerSession(cluster, tls=tt.Tls(ca=issue("127.0.0.1")["ca"]), connect_timeout=0.3)


def test_bad_certificates_are_named(cluster, issue):
    files, other = issue("127.0.0.1"), issue("other")
    for changes, cause in [
        ({"key": other["key"]}, "not a PEM certificate and its key"),
        ({"ca": files["key"]}, "holds no PEM certificate"),
        ({"ca": files["ca"].with_name("absent")}, "No such file.*absent"),
        ({"key": None}, "go together"),
        ({"key": files["key"].read_text()}, "^Cannot read a TLS file: that is not a file's path.$"),
    ]:
        with pytest.raises(InvalidArgumentError, match=cause):
            tt.EagerSession(cluster, tls=tt.Tls(**files | changes))
    with pytest.raises(InvalidArgumentError, match="--tls-ca"):
        serving(files | {"ca": None}, 1, tls_require_client_cert=True)


def test_a_worker_dials_only_the_peers_that_it_is_allowed(monkeypatch):
    monkeypatch.setattr(watchdog, "QUIET_TICKS", math.inf)  # Its connection would count.
    with Relay() as listed, Relay() as unlisted, tt.LocalCluster(2, allow_peer=listed.address) as cluster:
        listed.target, unlisted.target = cluster.addresses
        with tt.EagerSession([listed.address, unlisted.address], token=cluster.token) as session:
            first, second = session.devices
            there, connections = session.put(1, first).to_device(second), unlisted.connections
            with pytest.raises(tt.errors.PermissionDeniedError, match=f"{unlisted.address}.*--allow-peer"):
                (there + 1).to_device(first).numpy()
            assert (there.item(), unlisted.connections) == (1, connections)


def test_the_rules_for_peers():
    allowed = AllowedPeers(["10.0.0.0/24, Worker-1", "grpc://worker-2:7470", "[::1]", "[fd00::2]:7470,"])
    inside = "10.0.0.9:1 worker-1:80 worker-2:7470 [0:0::1]:5 [fd00::2]:7470"
    outside = "10.0.1.9:1 worker-10:80 worker-2:7471 10.0.0.9.example:1 [fd00::2]:1"
    assert [text for text in f"{inside} {outside}".split() if parse_address(text) in allowed] == inside.split()
    for rules in [""], ["a b"], ["*"], ["10.0.0.0/40"]:
        with pytest.raises(InvalidArgumentError, match="a network such as"):
            AllowedPeers(rules)
