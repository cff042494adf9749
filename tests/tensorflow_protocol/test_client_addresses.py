"""What a session makes of `tensorflow://` addresses, with no TensorFlow about."""

import pytest

import teletensor as tt
from tests.support.helpers import script
from tests.support.tensorflow.stock_servers import free_port


def test_a_native_session_loads_none_of_the_adapter(cluster):
    code = """
        import sys
        with tt.EagerSession() as session:
            print(float(session.put(1.0) + 1), [name for name in sys.modules if "tensorflow" in name])
    """
    with script(code, cluster) as child:
        assert child.stdout.read() == "2.0 []\n"


@pytest.mark.parametrize(
    ("addresses", "options", "error", "words"),
    [
        (["tensorflow://localhost:1", "localhost:2"], {}, tt.errors.UnimplementedError, "cannot mix"),
        (["tensorflow://localhost:1"], {"token": "secret"}, tt.errors.UnimplementedError, "tunnel"),
        (["tensorflow://localhost:1"], {"tls": True}, tt.errors.UnimplementedError, "tunnel"),
        (["tensorflow://localhost"], {}, tt.errors.InvalidArgumentError, "not an address"),
        ("tensorflow://localhost:1,TensorFlow://localhost:1", {}, tt.errors.InvalidArgumentError, "twice"),
        ({"my-job": ["tensorflow://localhost:1"]}, {}, tt.errors.InvalidArgumentError, "no job named"),
    ],
)
def test_what_cannot_work_is_refused_before_dialing(addresses, options, error, words):
    with pytest.raises(error, match=words):
        tt.EagerSession(addresses, **options)


def test_a_missing_server_is_named():
    address = f"tensorflow://127.0.0.1:{free_port()}"
    with pytest.raises(tt.errors.UnavailableError, match=f"{address} .*tf.distribute.Server"):
        tt.EagerSession([address], connect_timeout=0.2)


def test_a_worker_is_not_taken_for_a_server(cluster):
    with pytest.raises(tt.errors.Error, match=r"no TensorFlow server.*leave out tensorflow://"):
        tt.EagerSession([f"tensorflow://{cluster.addresses[0]}"])
