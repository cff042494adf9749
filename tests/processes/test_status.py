"""`teletensor status`."""

import json
import os
import pty
import re
import signal
import socket
from importlib import metadata

import numpy as np
import pytest

import teletensor as tt
from teletensor.common.direct import sockets
from tests.support.helpers import await_transports, environment, frozen, process, status
from tests.support.terminals import ESCAPED, NAME, Terminal

DIRECT = "unix" if sockets.place() else "tcp"


@pytest.fixture
def local():
    with tt.LocalCluster(2, devices=["cpu", "cpu"], memory_limit="1G") as cluster:
        yield cluster


def workers(cluster, *arguments):
    code, output = status(cluster, "--json", *arguments)
    assert code == 0
    return json.loads(output)["workers"]


def pick(items, *fields):
    return [tuple(item[field] for field in fields) for item in items]


def test_what_workers_hold(local):
    with tt.EagerSession(local) as session, tt.EagerSession(local) as other:
        await_transports(session, DIRECT, DIRECT)
        small, large = session.put(np.ones(10, "int8")), other.put(np.ones((1024, 512), "float32"), "cpu:1")
        part = session.put(np.ones(1000))[:2]
        held = [small, large.T + 0, large, part, session.execute("Identity", small)]
        del held[1]
        tt.Variable(np.zeros((2, 3), "float16"), container="model", shared_name="w", device="/task:1")
        tt.StagingArea(["int32"], capacity=4, shared_name="batches", device="/task:1").put(np.int32([1, 2]))
        session.stats(), other.stats()
        first, second = workers(local)
        code, text = status(None, *local.addresses, TELETENSOR_TOKEN=local.token)
        assert session._connection.issuer.session_id.hex() not in text + json.dumps(first)
    assert pick([first, second], "address", "reachable", "version", "memory_limit") == [
        (address, True, metadata.version("teletensor"), 1 << 30) for address in local.addresses
    ]
    assert pick(first["devices"], "name", "description") == [(f"CPU:{n}", f"NumPy {np.__version__}") for n in (0, 1)]
    assert pick(first["sessions"], "number", "task", "connected", "tensors", "bytes") == [
        (1, "/job:worker/task:0", True, 3, 8010),
        (2, "/job:worker/task:0", True, 1, 2 << 20),
    ]
    assert re.fullmatch(r"127\.0\.0\.1:\d+", first["sessions"][0]["client"])
    assert first["sessions"][0]["transport"] == DIRECT
    assert re.search(rf"{first['sessions'][0]['client']} +{DIRECT} ", text)
    assert 2 << 20 < first["memory_used"] < (2 << 20) + 100_000
    assert pick(first["largest_tensors"], "session", "device", "dtype", "shape", "bytes") == [
        (2, "CPU:1", "float32", [1024, 512], 2 << 20),
        (1, "CPU:0", "float64", [1000], 8000),
        (1, "CPU:0", "int8", [10], 10),
    ]
    assert pick(second["variables"], "container", "shared_name", "dtype", "shape", "bytes") == [
        ("model", "w", "float16", [2, 3], 12)
    ]
    assert pick(second["staging_areas"], "shared_name", "size", "capacity", "bytes") == [("batches", 1, 4, 8)]
    rows = [" ".join(line.split()[1:]) for line in text.splitlines()]
    assert code == 0
    assert {"model/w CPU:0 float16[2, 3] 12 bytes", "batches CPU:0 1 of 4 0 8 bytes open"} <= set(rows)


@pytest.mark.slow
def test_what_each_parked_op_waits_for(local):
    with tt.EagerSession(local) as session, tt.EagerSession(local) as other:
        variable = tt.Variable(0, device=session.devices[0])
        (taken,) = session.execute("Unstage", dtypes=["int64"], shared_name="empty")
        variable.assign_add(taken)
        read, copy = variable.read_value(), taken.to_device("/task:1")
        for _ in range(2):
            other.execute("Stage", [np.int64(1)], shared_name="full", capacity=1)
        session.stats(), other.stats()
        first, second = workers(local)
        unstage, assignment = (op["op_id"] for op in first["parked_ops"][:2])
        assert (unstage, first["parked_ops"][2]["op_id"]) == (taken.handle.op_id, read.handle.op_id)
        assert pick(first["parked_ops"], "session", "op_type", "waits_for") == [
            (1, "Unstage", "an element from staging area 'empty'"),
            (1, "AssignAddVariableOp", f"op {unstage} (Unstage)"),
            (1, "ReadVariable", f"its turn after op {assignment} (AssignAddVariableOp)"),
            (1, "Identity", f"op {unstage} (Unstage)"),  # This end of the copy.
            (2, "Stage", "room in staging area 'full'"),
        ]
        assert pick(second["parked_ops"], "op_id", "waits_for") == [
            (
                copy.handle.op_id,
                f"op {first['parked_ops'][3]['op_id']} on {taken.device}, which waits on a staging area",
            )
        ]
        text = status(local, "--limit=2")[1]
        assert all(shown in text for shown in ("'empty'", "'full'", "and 3 more. Raise --limit"))


def test_names_stay_text(cluster, session, container):
    tt.Variable(0, container=container, shared_name=f"[red]:smile:{NAME}\udc80")
    text = status(cluster)[1]
    assert rf"[red]:smile:{ESCAPED}\x80" in text
    assert all(line.isprintable() for line in text.split("\n"))


@pytest.mark.slow
def test_a_worker_that_gives_no_status_is_a_row_and_fails_the_command(cluster, local):
    with socket.socket() as unused, frozen(local.pids[0]):
        unused.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{unused.getsockname()[1]}"
        addresses = [cluster.addresses[0], closed, *local.addresses]
        code, output = status(cluster, "--json", "--timeout=4", ",".join(addresses))
        assert code == 1
        shown = json.loads(output)["workers"]
        assert pick(shown, "address", "reachable") == list(zip(addresses, [True, False, False, False], strict=True))
        for worker, cause in zip(shown[1:], ["refused", "no answer within 4 s|[Tt]ime", "token"], strict=True):
            assert re.search(cause, worker["error"])
        code, output = status(cluster, closed, cluster.addresses[0])
        assert code == 1
        assert re.search(rf"{closed} +unreachable\n{cluster.addresses[0]} +up ", output)


@pytest.mark.parametrize(("argument", "cause"), [("7470", "not an address"), ("--tls-ca=missing", "No such file")])
def test_bad_arguments_are_named(cluster, argument, cause):
    code, output = status(cluster, argument)
    assert (code, cause in output, "Traceback" in output) == (2, True, False)


@pytest.mark.slow
def test_watch_follows_a_worker_to_its_end(local):
    with process("-m", "teletensor", "status", "--watch", "--json", "--interval=0.1", env=environment(local)) as child:
        states = ([it["reachable"] for it in json.loads(line)["workers"]] for line in child.stdout)
        assert next(states) == [True, True]
        os.kill(local.pids[1], signal.SIGKILL)
        assert [True, False] in states
        child.send_signal(signal.SIGINT)
        assert child.wait() == 1


def test_watch_redraws_a_terminal_and_leaves_it_its_cursor(cluster, session, container):
    ours, theirs = pty.openpty()
    env = environment(cluster, TERM="xterm", COLUMNS="120", LINES="100")
    try:
        with process("-m", "teletensor", "status", "--watch", "--interval=0.1", env=env, stdout=theirs) as child:
            terminal = Terminal(ours)
            terminal.until("Sessions")
            tt.Variable(0, container=container, shared_name="latecomer")
            terminal.until("\x1b\\[2K(?s:.*)latecomer")
            child.send_signal(signal.SIGINT)
            terminal.until("\x1b\\[\\?25h")
            assert child.wait() == 0
    finally:
        os.close(ours), os.close(theirs)
