"""A laptop with one forwarded port per worker. It cannot reach the workers' network, nor they its ports."""

import contextlib
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import teletensor as tt
from tests.support.far_side import ADDRESSES
from tests.support.helpers import ROOT, assert_same, process
from tests.support.relay import TOKEN

UNSHARE = ["unshare", "--net", "--map-root-user"]


@pytest.fixture(scope="module")
def forwards():
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("It takes iproute2, and the right to make a network namespace")
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in ADDRESSES]
        numbers = [listener.fileno() for listener in listeners]
        command = [*UNSHARE[1:], sys.executable, "-m", "tests.support.far_side", *map(str, numbers)]
        far_side = stack.enter_context(process(*command, python=UNSHARE[0], pass_fds=numbers, cwd=ROOT))

        def carried():
            print(file=far_side.stdin, flush=True)
            return int(far_side.stdout.readline())

        assert carried() == 0
        yield SimpleNamespace(addresses=[f"localhost:{it.getsockname()[1]}" for it in listeners], carried=carried)
        far_side.communicate()


@pytest.mark.parametrize("size", [1 << 16, 1 << 20], ids=["inline", "large"])
def test_tensors_cross_between_workers_and_not_by_the_laptop(forwards, size, monkeypatch):
    monkeypatch.setenv("TELETENSOR_CLUSTER", ",".join(forwards.addresses[:2]))
    monkeypatch.setenv("TELETENSOR_TOKEN", TOKEN)
    values = np.arange(size)
    with tt.EagerSession() as session:
        x = session.put(values)
        session.sync()
        before = forwards.carried()
        y = (x.to_device("/task:1") + 1).to_device("/task:0")
        assert [worker.peer_bytes_received for worker in session.stats().workers] == [values.nbytes] * 2
        assert forwards.carried() - before < values.nbytes / 10
        assert_same(y, values + 1)
        assert forwards.carried() - before > values.nbytes


def test_a_worker_that_does_not_advertise_is_named_with_the_remedy(forwards):
    advertises, _, does_not, _ = forwards.addresses
    with tt.EagerSession([advertises, does_not], token=TOKEN) as session:
        remedy = f"from /job:worker/task:1 at {does_not} .*forwarded port.*--advertise"
        with pytest.raises(tt.errors.UnavailableError, match=remedy):
            session.put(1, "/task:1").to_device("/task:0").numpy()
        assert_same(session.put(1, "/task:0").to_device("/task:1"), 1)


def test_a_forward_with_no_worker_behind_it_is_named(forwards):
    with pytest.raises(tt.errors.UnavailableError, match=f"No worker answered .* at {forwards.addresses[3]}.*forward"):
        tt.EagerSession(forwards.addresses[3:], token=TOKEN, connect_timeout=0.2)
