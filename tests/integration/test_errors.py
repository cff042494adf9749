"""Mistakes raise typed errors that name their cause, and cost nothing else."""

import inspect

import grpc
import numpy as np
import pytest

import teletensor as tt
from teletensor.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from tests.support.helpers import assert_same, failing

MISTAKES = {
    "op": (lambda s, x: s.execute("Matmul", x, x), NotFoundError, "Did you mean MatMul"),
    "attr": (lambda s, x: s.execute("MatMul", x, x, transpose=True), InvalidArgumentError, "attrs are: transpose_a"),
    "attr kind": (lambda s, x: s.execute("MatMul", x, x, transpose_a=1), InvalidArgumentError, "takes a bool"),
    "missing attr": (lambda s, x: s.execute("Cast", x), InvalidArgumentError, "'DstT'.*must be set"),
    "dtype name": (lambda s, x: s.execute("Cast", x, DstT="float7"), TypeError, "not a supported dtype"),
    "contradiction": (lambda s, x: s.execute("Neg", x, T="int32"), InvalidArgumentError, "was set to int32"),
    "device": (lambda s, x: s.put(1, "/job:worker/task:9"), InvalidArgumentError, "devices are: .*task:2"),
    "device name": (lambda s, x: x.to_device("worker one"), InvalidArgumentError, "not a device name"),
    "device type": (lambda s, x: x.to_device(1), TypeError, "session.devices"),
    "scope": (lambda s, x: s.device("GPU:0").__enter__(), InvalidArgumentError, "No device matches"),
    "mixed dtypes": (lambda s, x: s.execute("AddV2", x, np.ones(1)), InvalidArgumentError, "do not promote"),
    "dtype": (lambda s, x: s.execute("Invert", x), InvalidArgumentError, "cannot be float32"),
    "lossy value": (lambda s, x: s.execute("AddV2", np.int8(1), 0.5), InvalidArgumentError, "must be int8"),
    "large value": (lambda s, x: s.execute("AddV2", np.int8(1), 300), InvalidArgumentError, "must be int8"),
    "shape": (lambda s, x: x + np.ones(5, "float32"), InvalidArgumentError, r"\(2, 3\) and \(5,\)"),
    "inner size": (lambda s, x: x @ x, InvalidArgumentError, "MatMul"),
    "count": (lambda s, x: s.execute("AddV2", x), InvalidArgumentError, r"takes 2 inputs \(x, y\)"),
    "not a list": (lambda s, x: s.execute("AddN", x), InvalidArgumentError, "takes a list"),
    "a list": (lambda s, x: s.execute("Neg", [x, x]), InvalidArgumentError, "takes one tensor"),
    "builder list": (lambda s, x: s.op_builder("AddN").add_input(x).build(), InvalidArgumentError, "add_input_list"),
    "control": (lambda s, x: s.op_builder("NoOp").add_control_input(1).build(), InvalidArgumentError, "control input"),
    "timeout": (lambda s, x: x.numpy(timeout=-1), InvalidArgumentError, "timeout"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_raises_at_the_call(session, name):
    mistake, kind, cause = MISTAKES[name]
    x = session.put(np.ones((2, 3), "float32"))
    with pytest.raises(kind, match=cause) as raised:
        mistake(session, x)
    assert isinstance(raised.value, tt.errors.Error)
    assert_same(x + 1, np.full((2, 3), 2, "float32"))
    session.sync()


def test_another_sessions_tensor_or_device_is_refused(connect):
    ours, theirs = connect(), connect()
    x, y = ours.put(1.0), theirs.put(1.0)
    _ = x + x
    for use in (lambda: x + y, lambda: ours.execute("Neg", y), lambda: ours.put(y), lambda: x.to_device(y.device)):
        with pytest.raises(InvalidArgumentError, match="another session"):
            use()


def test_a_closed_session_says_so(cluster):
    with tt.EagerSession(cluster) as session:
        x = session.put(1.0)
        _ = x + x
    for use in (
        lambda: x + x,
        x.numpy,
        lambda: session.put(1),
        lambda: x.to_device("/task:1"),
        session.sync,
        session.stats,
    ):
        with pytest.raises(FailedPreconditionError, match="session is closed"):
            use()


def test_a_failure_reaches_only_its_dependents_and_names_the_line(session, cluster):
    _, second, third = session.devices
    bad, line = session.execute("FloorDiv", np.int32(1), 0, device=second)[0], inspect.currentframe().f_lineno
    dependent = (bad + 1).to_device(third) * 2
    assert_same(session.put(3, second).to_device(third) + 1, 4)
    for tensor in (dependent, bad, dependent):
        with pytest.raises(InvalidArgumentError) as raised:
            tensor.numpy()
        assert raised.value.code is grpc.StatusCode.INVALID_ARGUMENT
        for fact in ("FloorDiv", str(second), cluster.addresses[1], f"{__file__}:{line}"):
            assert fact in str(raised.value)
    session.sync()


def test_a_repeated_operator_names_its_own_line(session):
    two = session.put(2)
    _ = two**1
    bad, line = two**-1, inspect.currentframe().f_lineno
    with pytest.raises(InvalidArgumentError, match=f"test_errors.py:{line}"):
        bad.numpy()


def test_the_earliest_cause_wins(session):
    early, late = failing(session, "/task:1"), session.put(2) ** -1
    with pytest.raises(InvalidArgumentError, match="FloorDiv"):
        (late + early).numpy()
    with pytest.raises(InvalidArgumentError, match="Pow"):
        session.sync()


def test_unread_failures_raise_once_at_sync(session):
    failing(session)
    session.execute("Assert", False, [5], device="/task:2")
    with pytest.raises(InvalidArgumentError, match="FloorDiv") as raised:
        session.sync()
    assert "assertion failed: [5]" in raised.value.__notes__[0]
    session.sync()


def test_an_unread_failure_raises_at_close_but_not_over_another_exception(cluster, caplog):
    def run(error):
        with tt.EagerSession(cluster) as session:
            failing(session)
            if isinstance(error, KeyError):
                session.stats()  # A close over an exception waits only briefly for the failure to arrive.
            if error:
                raise error

    for clean_end in (None, SystemExit(0)):
        with pytest.raises(InvalidArgumentError, match="FloorDiv"):
            run(clean_end)
    with pytest.raises(KeyError):
        run(KeyError())
    assert "FloorDiv" in caplog.text


def test_a_flood_of_failures_does_not_hide_an_unread_one(session):
    flood = [failing(session) for _ in range(1024)]
    session.execute("Assert", False, [1])
    session.stats()
    for tensor in flood:
        with pytest.raises(InvalidArgumentError):
            tensor.numpy()
    with pytest.raises(InvalidArgumentError, match="Assert"):
        session.sync()
    session.sync()


def test_the_worker_checks_what_the_client_could_not(session):
    unknown = session.execute("Where", session.put([True, True, True]))[0]
    with pytest.raises(InvalidArgumentError, match=r"AddV2.*\(3, 1\) and \(2, 1\)"):
        (unknown + np.ones((2, 1), "int64")).numpy()


def test_an_allocation_larger_than_memory_is_an_error(session):
    with pytest.raises(tt.errors.ResourceExhaustedError, match="GiB"):
        session.execute("Fill", [1 << 20, 1 << 22], 1.0)[0].numpy()
    with pytest.raises(MemoryError, match="GiB"):
        session.put(np.broadcast_to(1.0, (1 << 20, 1 << 22)))
    assert_same(session.put(1) + 1, 2)


@pytest.mark.parametrize("token", ["wrong", None])
def test_a_session_needs_the_token(cluster, token, monkeypatch):
    monkeypatch.delenv("TELETENSOR_TOKEN", raising=False)
    with pytest.raises(tt.errors.UnauthenticatedError, match="TELETENSOR_TOKEN"):
        tt.EagerSession(cluster.addresses, token=token)
