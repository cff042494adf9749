"""What a worker tells Prometheus, and its log."""

import contextlib
import fcntl
import http.client
import json
import re
import socket

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import teletensor as tt
from tests.support.helpers import ROOT, assert_same, eventually, failing
from tests.support.worker_command import command, refusal, worker


@contextlib.contextmanager
def metered_worker():
    with worker("--metrics-port=0", "--memory-limit=1G", TELETENSOR_TOKEN="secret") as child:
        child.port = int(re.search(r"http://127.0.0.1:(\d+)/metrics", child.stderr.readline())[1])
        yield child


def scrape(child):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", child.port, timeout=20)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    assert "private" not in text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {sample.name.removeprefix("teletensor_"): sample.value for sample in samples}


def test_metrics_follow_the_work_and_counters_outlive_sessions():
    with metered_worker() as first, metered_worker() as second:
        with pytest.raises(tt.errors.UnauthenticatedError):
            tt.EagerSession([first.address], token="wrong")
        with tt.EagerSession([first.address, second.address], token="secret") as session:
            large = session.put(np.ones(1 << 18)) + 1
            copy = large.to_device("/task:1")
            with pytest.raises(tt.errors.InvalidArgumentError):
                (failing(session) + 1).numpy()
            session.execute("Stage", [np.int64(1)], shared_name="private")
            parked = session.execute("Unstage", dtypes=["int64"], shared_name="private too")
            session.stats()
            during = scrape(first)
            assert scrape(second)["peer_received_bytes_total"] == copy.nbytes
            del parked
        after = scrape(first)
    counters = {"sessions_opened_total": 1, "ops_total": 5, "failed_ops_total": 1, "peer_sent_bytes_total": 2 << 20}
    gauges = {"staging_areas": 2, "staged_elements": 1, "memory_limit_bytes": 1 << 30, "build_info": 1}
    assert (counters | gauges | {"sessions": 1, "parked_ops": 1, "handles": 2}).items() <= during.items()
    assert (counters | gauges | {"sessions": 0, "parked_ops": 0, "handles": 0}).items() <= after.items()
    assert during["memory_used_bytes"] > 2 << 20 > 100_000 > after["memory_used_bytes"]
    assert after["refused_calls_total"] > 0 < after["busy_seconds_total"]
    assert after["process_resident_memory_bytes"] > 0
    manual = (ROOT / "docs/monitoring.md").read_text("utf-8")
    assert not [name for name in after if not name.startswith("process_") and f"`{name}`" not in manual]


def test_a_metrics_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--metrics-port" in refusal("--listen=127.0.0.1:0", f"--metrics-port={taken.getsockname()[1]}")


def test_silent_and_garbled_scrapes_harm_nothing():
    with metered_worker() as child:
        with contextlib.ExitStack() as stack:
            calls = [stack.enter_context(socket.create_connection(("127.0.0.1", child.port), 20)) for _ in range(17)]
            assert calls[-1].recv(1) == b""
            calls[0].sendall(b"\x1b[2J nonsense\r\n\r\n")
            assert b"400" in calls[0].makefile("rb", buffering=0).read()

        def answers():
            with contextlib.suppress(ConnectionError):
                return scrape(child)

        eventually(answers, "a scrape was served")
        child.terminate()
        assert child.stderr.read().endswith(" Stopped\n")
        assert child.wait() == 0


def test_the_json_log_tells_of_each_session():
    with command("--listen=127.0.0.1:0", TELETENSOR_LOG_FORMAT="json") as child:
        listening = json.loads(child.stderr.readline())
        with tt.EagerSession([listening["address"]]) as session:
            assert_same(session.put(1) + 1, 2)
        child.terminate()
        opened, ended, stopped = map(json.loads, child.stderr)
    events = [line["event"] for line in (listening, opened, ended, stopped)]
    assert events == ["listening", "session_opened", "session_ended", "stopped"]
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]{12}\+00:00", opened["time"])
    assert (opened["level"], opened["session"], opened["task"]) == ("info", 1, "/job:worker/task:0")
    assert (ended["session"], ended["ops"], ended["reason"]) == (1, 1, "the session was closed")


def test_a_log_that_nobody_reads_does_not_stop_the_worker():
    with worker() as child:
        fcntl.fcntl(child.stderr, fcntl.F_SETPIPE_SZ, 4096)
        for _ in range(40):
            tt.EagerSession([child.address]).close()
        child.stderr.buffer.read1()
        child.terminate()
        assert re.search(r"Dropped \d+ lines while stderr was full\n.* Stopped", child.stderr.read())
