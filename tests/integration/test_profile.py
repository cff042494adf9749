"""`session.profile`: what the trace and the summary hold."""

import inspect
import json
import threading

import numpy as np
import pytest

import teletensor as tt
from teletensor import errors
from teletensor.client.support import waits
from tests.support.helpers import assert_same, failing
from tests.support.traces import Trace


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


def calls_in(profile):
    return {(total.op_type, total.device): total.calls for total in profile.ops}


@pytest.mark.parametrize("size", [4, 1024], ids=["inline", "large"])
def test_a_value_can_be_followed_from_its_put_to_its_read(session, path, size):
    first, second, _ = session.devices
    with session.profile(path) as profile:
        a = session.put(np.ones((size, size), "float32"), first)
        squared_at = next_line()
        b = a * a
        with session.device(second):
            c = b + 1
        read_at = next_line()
        c.numpy()
    trace = Trace(path)
    (put,), (read,) = trace.named("put at"), trace.named("read at")
    route = trace.route_from(put)
    assert [(it.process.partition(" at ")[0], it.lane, it.name) for it in route[1:]] == [
        ("worker task:0", "CPU:0", "put")
    ]
    (squared,) = trace.named("Mul")
    assert [(it.process.partition(" at ")[0], it.lane, it.name) for it in trace.route_from(squared)] == [
        ("worker task:0", "CPU:0", "Mul"),
        ("worker task:0", "transfers", f"float32[{size}, {size}] to /job:worker/task:1"),
        ("worker task:1", "CPU:0", "Identity"),
    ]
    assert trace.route_from(squared)[1].args["bytes"] == 4 * size * size
    (added,) = trace.named("AddV2")
    assert trace.route_from(added)[1].name == f"received float32[{size}, {size}]"
    assert (squared.args["source"], squared.args["code"]) == (squared_at, "b = a * a")
    assert (read.process, read.args["source"], read.args["code"]) == ("client", read_at, "c.numpy()")
    trace.assert_in_order(put.start, squared.start, squared.end, added.start, added.end, read.end)
    assert calls_in(profile) == {("Mul", str(first)): 1, ("Identity", str(second)): 1, ("AddV2", str(second)): 1}
    assert read_at in profile.summary()


def test_only_the_blocks_ops_count_however_they_run(session, path):
    @tt.function
    def double(x):
        with session.device("/task:1"):
            y = -x
        return abs(y).to_device("/task:0") * 2

    x = session.put(np.ones(3))
    for _ in range(3):
        double(x + 1)
    with session.profile(path) as profile:
        for _ in range(50):
            y = double(x + 1)
    assert_same(-y, np.full(3, -4.0))
    calls = {op_type: count for (op_type, _), count in calls_in(profile).items() if op_type != "Identity"}
    assert calls == {"AddV2": 50, "Neg": 50, "Abs": 50, "Mul": 50}
    trace = Trace(path)
    assert all(len(trace.route_from(it)) == 3 for it in trace.named("AddV2"))
    assert [total.seconds for total in profile.ops] == sorted((total.seconds for total in profile.ops), reverse=True)
    added = next(total for total in profile.ops if total.op_type == "AddV2")
    assert added.seconds == pytest.approx(sum(it.end - it.start for it in trace.named("AddV2")) / 1e9, rel=0.01)


def test_many_transfers_at_once_keep_to_a_few_lanes(session, path):
    tensors = [session.put(number) for number in range(200)]
    with session.profile(path):
        copies = [tensor.to_device("/task:1") for tensor in tensors]
    transfers = Trace(path).named("int64[] to")
    assert len(transfers) == len(copies)
    assert len({it.lane for it in transfers}) <= 4


def test_each_device_of_a_worker_has_a_lane(connect, two_device_cluster, path):
    session = connect(two_device_cluster)
    with session.profile(path):
        (session.put(1.0) * 2).to_device(session.devices[1]) + 1
    trace = Trace(path)
    assert [it.lane for it in trace.route_from(*trace.named("Mul"))] == ["CPU:0", "transfers", "CPU:1"]


def test_an_op_that_waits_shows_when_it_ends_and_each_thread_has_a_lane(session, path):
    area = tt.StagingArea(["int64"])
    with session.profile(path):
        (taken,) = session.execute("Unstage", **area._attrs)
        session.stats()
        producer = threading.Thread(target=area.put, args=(7,), name="producer")
        producer.start()
        assert taken.item() == 7
        producer.join()
        session.sync()
    trace = Trace(path)
    (unstage,), (stage,) = trace.named("Unstage"), trace.named("Stage")
    trace.assert_in_order(unstage.start - 1000 * unstage.args["parked_us"], stage.start, unstage.start)
    assert {it.lane for it in trace.named("wait at")} == {"producer #2"}
    assert {it.lane for it in trace.named("sync at") + trace.named("stats at")} == {"MainThread"}


def test_a_failure_is_in_the_trace_and_still_raises(session, path, monkeypatch):
    monkeypatch.setattr("teletensor.client.monitoring.profile._CLEANUP_SECONDS", 60)  # For a worker that stalls.
    with pytest.raises(errors.InvalidArgumentError, match="FloorDiv"), session.profile(path) as profile:
        (failing(session) + 1).numpy()
    assert len(Trace(path).named("FloorDiv (failed)")) == 1
    assert [total.op_type for total in profile.ops] == ["FloorDiv"]
    with session.profile():
        failing(session)
    with pytest.raises(errors.InvalidArgumentError, match="FloorDiv"):
        session.sync()


def test_an_op_that_still_waits_holds_up_neither_end(session, container):
    (stuck,) = session.execute("Unstage", dtypes=["int64"], container=container)
    with session.profile() as profile:
        later = stuck + 1
    assert profile.ops == []
    session.execute("Stage", [np.int64(1)], container=container)
    assert_same(later, 2)


def test_another_sessions_ops_are_left_out(session, connect):
    other = connect()
    with session.profile() as profile:
        (other.put(1) + 1).numpy()
    assert profile.ops == []


def test_waits_past_the_limit_count_only_in_the_summary(session, path, monkeypatch):
    monkeypatch.setattr(waits, "MAX_WAITS", 3)
    with session.profile(path) as profile:
        for _ in range(5):
            session.sync()
    assert len(Trace(path).named("sync at")) == 3
    assert "lacks the client's last 3 waits" in profile.summary()
    assert ["sync", "5"] in [line.split()[:2] for line in profile.summary().splitlines()]


def test_misuse_is_refused_before_any_work(session, tmp_path):
    for bad, cause in (tmp_path / "missing/trace.json", "No such file"), (tmp_path, "Is a directory"):
        with pytest.raises(errors.FailedPreconditionError, match=cause), session.profile(bad):
            pytest.fail("The block ran.")
    with pytest.raises(TypeError, match="path"):
        session.profile(3)
    with session.profile() as profile:
        with pytest.raises(errors.FailedPreconditionError, match="one profile at a time"), session.profile():
            pass
        with pytest.raises(errors.FailedPreconditionError, match="after its `with` block"):
            profile.summary()
        assert (repr(profile), profile._repr_html_()) == ("<Profile, running>", None)
        session.put(1) + 1
    assert [total.calls for total in profile.ops] == [1]
    with pytest.raises(errors.FailedPreconditionError, match="serves once"), profile:
        pass


def test_the_path_is_as_it_was_meant_at_the_start(session, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with session.profile("é 1.json") as profile:
        monkeypatch.chdir("/")
    profile.save("~/again.json")
    assert json.loads((tmp_path / "é 1.json").read_text()) == json.loads((tmp_path / "again.json").read_text())


def test_a_session_that_closes_in_the_block_leaves_the_clients_part(cluster, path):
    session = tt.EagerSession(cluster)
    with session.profile(path) as profile:
        session.put(1).numpy()
        session.close()
    assert len(Trace(path).named("read at")) == 1
    assert "no record from /job:worker/task:0" in profile.summary()


def test_the_summary_in_a_notebook_is_the_same_table(session):
    with session.profile() as profile:
        eval(compile("(session.put(1.0) * 2).numpy()", "<i>\x1b", "eval"))
    cells = ["Mul", "100.0%", r"&lt;i&gt;\x1b:1"]
    assert all(f">{cell}</td>" in profile._repr_html_() for cell in cells)
    assert r"<i>\x1b:1" in profile.summary()
