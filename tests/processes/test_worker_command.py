"""`teletensor worker`, as a user starts and stops it."""

import contextlib
import re
import signal
import socket
import subprocess

import pytest

import teletensor as tt
from tests.support import assert_same, environment, process


def command(*flags, **variables):
    return process("-m", "teletensor", "worker", *flags, env=environment(**variables), stderr=subprocess.PIPE)


@contextlib.contextmanager
def worker(*flags, listen="127.0.0.1:0", **variables):
    with command("--listen", listen, *flags, **variables) as child:
        child.address = re.search(r"Listening on (\S+)", child.stderr.readline())[1]
        yield child


def refusal(*flags):
    with command(*flags) as child:
        complaint = child.communicate()[1]
    assert child.returncode in (1, 2)
    assert "Traceback" not in complaint
    return complaint


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_cleanly_and_frees_its_port(number):
    with worker() as first, tt.EagerSession([first.address]) as session:
        tensor = session.put([1]) + 1
        assert_same(tensor, [2])
        first.send_signal(number)
        assert first.wait() == 0
        with pytest.raises(tt.errors.UnavailableError, match="shutting down"):
            tensor.numpy()
    with worker(listen=first.address), tt.EagerSession([first.address]) as session:
        assert_same(session.put([1]), [1])


def test_a_second_worker_cannot_share_a_port():
    with worker() as first:
        assert "address in use" in refusal("--listen", first.address)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--listen", "0.0.0.0:0"], "--insecure"),
        (["--listen", "7470"], "host:port"),
        (["--device", "tpu"], "Give 'cpu'"),
        (["--token-file", "missing"], "No such file"),
        (["--token-file", "/dev/null"], "not empty"),
    ],
)
def test_bad_flags_are_named(flags, cause):
    assert cause in refusal(*flags)


def test_a_token_file_may_have_a_byte_order_mark_and_a_newline(tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfsecret\r\n")
    with worker("--token-file", tmp_path / "token", TELETENSOR_TOKEN="overridden") as child:
        with tt.EagerSession([child.address], token="secret\n") as session:
            assert_same(session.put(1), 1)
        child.terminate()
        assert "secret" not in child.stderr.read()


def test_a_broken_peer_path_names_both_ends_and_spares_the_rest():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        wrong = f"127.0.0.1:{unused.getsockname()[1]}"
        with (
            worker("--advertise", wrong) as first,
            worker() as second,
            tt.EagerSession([first.address, second.address]) as session,
        ):
            with pytest.raises(tt.errors.UnavailableError, match=f"task:1 cannot get .*task:0 at {wrong}.*--advertise"):
                session.put(1).to_device("/task:1").numpy()
            for _ in range(2):
                session.put(1).to_device("/task:1")
                with pytest.raises(tt.errors.UnavailableError, match="cannot get"):
                    session.sync()
            assert_same(session.put(1, "/task:1").to_device("/task:0"), 1)


def test_no_proxy_is_used():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{unused.getsockname()[1]}"
        code = "import teletensor as tt; print(tt.EagerSession().put(7).to_device('/task:1').item())"
        with process("-c", code, env=environment(http_proxy=proxy, https_proxy=proxy, grpc_proxy=proxy)) as child:
            assert child.communicate()[0] == "7\n"
