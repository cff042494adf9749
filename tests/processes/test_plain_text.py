"""Names stay text wherever they are shown, and the token is shown nowhere."""

import logging
import subprocess
import traceback

import numpy as np
import psutil
import pytest

import teletensor as tt
from teletensor import errors
from teletensor.common.failure import Failure
from teletensor.server.logs import log_to_stderr
from tests.support.helpers import environment, failing, process
from tests.support.terminals import ESCAPED, NAME


def built(session, op_type="NoOp", name="op", **attrs):
    builder = session.op_builder(op_type, name)
    for key, value in attrs.items():
        builder.set_attr(key, value)
    return builder.build()


REFUSED = {
    "job": lambda session: tt.EagerSession({NAME: ["localhost:1"]}),
    "address": lambda session: tt.EagerSession([NAME]),
    "device": lambda session: session.put(1, device=NAME),
    "dtype": lambda session: session.execute("Cast", 1, DstT=NAME),
    "op type": lambda session: session.execute(NAME),
    "attr name": lambda session: session.execute("NoOp", **{NAME: 1}),
    "attr value": lambda session: session.execute("Einsum", [np.ones(2)], equation=NAME),
    "container": lambda session: tt.StagingArea(["int32"], container=NAME).size(),
    "name in a graph": lambda session: built(tt.Graph(), name=NAME),
    "fetch": lambda session: session.run(tt.Graph(), [NAME]),
    "path": lambda session: tt.load(NAME),
    "empty variable": lambda session: session.execute(
        "ReadVariableOp", *session.execute("VarHandleOp", dtype="int32", shape=[], shared_name=NAME), dtype="int32"
    )[0].numpy(),
}


@pytest.mark.parametrize("use", REFUSED.values(), ids=REFUSED)
def test_an_error_spells_out_the_name_that_it_quotes(session, use):
    with pytest.raises(errors.Error) as caught:
        use(session)
    assert str(caught.value).isprintable()
    assert r"\x1b" in str(caught.value)


def test_so_does_an_error_that_quotes_another_exception_or_the_users_file(session):
    assert Failure.of(KeyError()).message.isprintable()
    assert Failure.of(ValueError(NAME + "\udc80")).to_proto().message.endswith(ESCAPED + r"\udc80")
    with pytest.raises(errors.InvalidArgumentError) as caught:
        eval(compile("session.execute('FloorDiv', 1, 0)[0].numpy()", NAME, "eval"))
    assert ESCAPED in str(caught.value)


def test_reprs_spell_out_names(session, container):
    area = tt.StagingArea(["int32"], container=container, shared_name=NAME)
    area.size()
    for shown in area, session.list_resources(), built(session, name=NAME):
        assert ESCAPED in repr(shown)


def test_the_log_spells_out_names_in_messages_and_tracebacks(monkeypatch, capfd):
    monkeypatch.setattr(logging.root, "handlers", [])
    log_to_stderr(logging.root.level)
    try:
        raise ValueError(NAME)
    except ValueError:
        logging.exception("about %s", NAME)
    lines = capfd.readouterr().err.removesuffix("\n").split("\n")
    assert all(line.isprintable() for line in lines)
    assert lines[0].endswith(f"about {ESCAPED}")
    assert lines[-1] == f"ValueError: {ESCAPED}"


def test_the_token_is_in_no_log_error_or_repr():
    token, shown = "the-secret-token", []
    command = "-m", "teletensor", "worker", "--listen", "127.0.0.1:0"
    with process(*command, env=environment(TELETENSOR_TOKEN=token), stderr=subprocess.PIPE) as worker:
        shown.append(worker.stderr.readline())
        address = shown[0].partition("Listening on ")[2].split()[0]

        def note_error(action):
            with pytest.raises(errors.Error) as caught:
                action()
            shown.extend(traceback.format_exception(caught.value))

        note_error(lambda: tt.EagerSession([address], token=token + "?"))
        note_error(lambda: tt.EagerSession([address], token=token + "é"))
        with tt.EagerSession([address], token=token) as session:
            tensor = session.put(1)
            shown += map(repr, [session, vars(session), session.devices, session.stats(), tensor, tensor.handle])
            note_error(lambda: failing(session).numpy())
            worker.terminate()
            shown.append(worker.stderr.read())
            note_error(lambda: (tensor + 1).numpy())
    assert not [text for text in shown if token in text]


def test_a_local_cluster_keeps_its_token_out_of_its_repr_and_command_line(two_device_cluster):
    cluster = two_device_cluster
    assert cluster.token not in repr(cluster) + "".join(psutil.Process(cluster.pids[0]).cmdline())
