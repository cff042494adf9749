"""Who can reach TensorFlow's protocol on a worker."""

import signal

import pytest
import trustme

import teletensor as tt
from teletensor.common import tensorflow as protocol
from teletensor.common.addresses import parse_address
from teletensor.common.transport import open_channel
from tests.support.helpers import script
from tests.support.tensorflow import raw_client as raw
from tests.support.worker_command import command, refusal, worker


def test_it_is_off_and_not_imported_by_default():
    with worker() as plain, open_channel(parse_address(plain.address)) as channel, raw.refused("UNIMPLEMENTED"):
        raw.Context(channel)
    with script("import sys, teletensor.server.command; print(*sys.modules)") as child:
        assert "server.tensorflow" not in child.stdout.read()


@pytest.mark.slow
def test_it_cannot_be_combined_with_a_token_or_tls(tmp_path):
    (token := tmp_path / "token").write_text("secret")
    assert "cannot send a token" in refusal("--tensorflow", "--insecure", "--token-file", token)
    with command("--tensorflow", TELETENSOR_TOKEN="secret") as child:
        assert "Unset TELETENSOR_TOKEN" in child.communicate()[1]
    trustme.CA().issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "worker.pem")
    assert "cannot use TLS" in refusal("--tensorflow", "--tls-cert", pem, "--tls-key", pem)


def test_it_needs_insecure_off_loopback():
    assert "Pass --insecure" in refusal("--tensorflow", "--listen", "0.0.0.0:0")


def test_a_local_cluster_has_no_token_and_so_no_data_dir(monkeypatch):
    monkeypatch.setenv("TELETENSOR_TOKEN", "secret")
    with tt.LocalCluster(1, tensorflow=True) as local, tt.EagerSession(local):
        assert local.token is None
        with pytest.raises(tt.errors.Error, match="--data-dir"):
            tt.load("model.safetensors")


def test_a_worker_stops_with_calls_open():
    with worker("--tensorflow") as child, open_channel(parse_address(child.address)) as channel:
        context = raw.Context(channel)
        read = context.receive("x", step_id=5)
        stream = context.stream(*raw.loop_functions(2**62), raw.op(1, "count", 0))
        next(stream)
        context.call(protocol.KEEP_ALIVE)
        child.send_signal(signal.SIGTERM)
        assert child.wait() == 0
        stream.close()
        for wait in read.result, lambda: list(stream):
            with raw.refused("UNAVAILABLE"):
                wait()
        assert "Traceback" not in child.stderr.read()
