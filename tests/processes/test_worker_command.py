"""`teletensor worker`, as a user starts and stops it."""

import json
import signal
import socket
import subprocess

import pytest

import teletensor as tt
from teletensor.__main__ import main
from tests.support.helpers import ROOT, assert_same, environment, process, script, status
from tests.support.worker_command import refusal, worker


@pytest.fixture
def kept_address():
    """A socket that does not listen keeps the system from giving the port to another process, but not to a worker."""
    with socket.socket() as keeper:
        keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        keeper.bind(("127.0.0.1", 0))
        yield "{}:{}".format(*keeper.getsockname())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_cleanly_and_frees_its_port(number, kept_address):
    with worker(listen=kept_address) as first, tt.EagerSession([first.address]) as session:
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
        *((["--advertise", address], "not dialed") for address in ("0.0.0.0:7470", "[::]:7470", "gpu1:0")),
        (["--device", "tpu"], "Give 'cpu'"),
        (["--device", "cpu:1"], "cannot be CPU 0"),
        (["--device", "cuda", "--device", "cuda:0"], "cuda:0 is given twice"),
        (["--device", "torch:cpu", "--tf32"], "--tf32 is for GPUs"),
        (["--threads", "0"], "--threads"),
        (["--token-file", "missing"], "No such file"),
        (["--token-file", "/dev/null"], "not empty"),
    ],
)
@pytest.mark.slow
def test_bad_flags_are_named(flags, cause):
    assert cause in refusal(*flags)


def test_every_flag_has_a_variable_and_is_in_the_manual():
    manual = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    for option in (it for command in main.commands.values() for it in command.params if it.param_type_name == "option"):
        if not option.hidden:
            assert option.envvar == "TELETENSOR" + option.opts[0][1:].replace("-", "_").upper()
            assert f"`{option.opts[0]}" in manual


def test_variables_stand_in_for_flags_and_give_way_to_them(tmp_path):
    (tmp_path / "token").write_text("secret")
    variables = {
        "TELETENSOR_LISTEN": "not read",
        "TELETENSOR_DEVICE": "cpu, cpu cpu",
        "TELETENSOR_MEMORY_LIMIT": "64M\r",
        "TELETENSOR_TOKEN_FILE": str(tmp_path / "token"),
        "TELETENSOR_TENSORFLOW": "False",
        "TELETENSOR_LOG_LEVEL": "INFO",
        "TELETENSOR_LEASE": "",
    }
    with worker(**variables) as child:
        (shown,) = json.loads(status(None, "--json", child.address, TELETENSOR_TOKEN="secret")[1])["workers"]
    assert (len(shown["devices"]), shown["memory_limit"]) == (3, 64 << 20)


@pytest.mark.parametrize(
    ("variable", "text"), [("METRICS_PORT", "tcp://10.0.0.1:9090"), ("INSECURE", "perhaps"), ("TOKEN", "a\nb")]
)
@pytest.mark.slow
def test_a_bad_variable_is_named(variable, text):
    assert f"TELETENSOR_{variable}" in refusal(**{f"TELETENSOR_{variable}": text})


def test_a_local_cluster_ignores_the_variables_for_flags(monkeypatch):
    monkeypatch.setenv("TELETENSOR_ADVERTISE", "not read")
    with tt.LocalCluster(1) as cluster, tt.EagerSession(cluster) as session:
        assert_same(session.put(1), 1)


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


@pytest.mark.slow
@pytest.mark.unsampled
def test_a_hundred_starts_and_stops_with_blocked_calls_leave_nothing_behind():
    code = """
        import psutil, threading
        from teletensor.common.addresses import parse_address
        from teletensor.server.devices.device import open_devices
        from teletensor.server.sessions.settings import Settings
        from teletensor.server.worker import Worker
        from tests.support.helpers import eventually

        address, me = parse_address("127.0.0.1:0"), psutil.Process()
        for number in range(100):
            worker = Worker(Settings(listen=address, devices=open_devices(["cpu"]), memory_limit=1 << 30))
            address, session = worker.address, tt.EagerSession([str(worker.address)])
            (blocked,) = session.execute("Unstage", dtypes=["int64"])
            session.stats()
            worker.stop()
            try:
                blocked.numpy()
            except tt.errors.UnavailableError:
                session.close()
            eventually(lambda: threading.active_count() == 1, "all threads ended")
            if number == 10:
                files = me.num_fds()
        print(number, me.num_fds() <= files + 2)
    """
    with script(code, cwd=ROOT) as child:
        assert child.communicate()[0] == "99 True\n"


@pytest.mark.slow
def test_insecure_serves_without_a_token_where_others_could_reach_it(monkeypatch):
    monkeypatch.delenv("TELETENSOR_TOKEN", raising=False)
    code = """
        from teletensor.__main__ import main
        from teletensor.common.addresses import Address
        Address.is_loopback = False  # So that the test need not open a port to others.
        main(["worker", "--supervised", "--listen=127.0.0.1:0", *input().split()])
    """
    for flags, expected in ("", "refused"), ("--insecure", "listening"):
        with script(code) as child:
            print(flags, file=child.stdin, flush=True)
            answer, address = child.stdout.readline().split()[:2]
            assert answer == expected
            if flags:
                with tt.EagerSession([address]) as session:
                    assert_same(session.put(1), 1)


def test_a_worker_without_torch_says_how_to_install_it():
    code = """
        import runpy, sys
        sys.modules["torch"], sys.argv[1:] = None, ["worker", "--listen", "127.0.0.1:0", "--device", "cuda:0"]
        runpy.run_module("teletensor", run_name="__main__")
    """
    with script(code, stderr=subprocess.PIPE) as child:
        complaint = child.communicate()[1]
    assert child.returncode == 1
    assert complaint.startswith("Error: --device cuda:0 needs PyTorch")
    assert "pip install torch" in complaint
