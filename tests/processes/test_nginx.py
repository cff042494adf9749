"""A real nginx in front of workers, with the configuration from the docs."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess

import numpy as np
import pytest

import teletensor as tt
from teletensor.common.outages import GRACE_SECONDS
from teletensor.errors import UnavailableError
from tests.support.helpers import ROOT, assert_same, eventually, frozen, script

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("nginx"), reason="nginx is not on the PATH")]

(DOCUMENTED,) = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/deployment.md").read_text("utf-8"), re.DOTALL)
HOGGING_WORKER = f"""
    import ctypes, signal
    from teletensor.__main__ import main
    signal.signal(signal.SIGUSR1, lambda *_: (print("hogging"), ctypes.PyDLL(None).sleep({GRACE_SECONDS + 3})))
    main(["worker", "--supervised", "--listen=127.0.0.1:0", "--no-direct"])
"""


@contextlib.contextmanager
def nginx(folder, worker, configuration=DOCUMENTED):
    """Yields the address that leads to the worker."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    text = configuration.replace("127.0.0.1:7470", worker).replace(":8470", f":{address[1]}")
    version = subprocess.run(["nginx", "-v"], capture_output=True, text=True).stderr
    if tuple(map(int, re.findall(r"\d+", version)[:3])) < (1, 25, 1):
        text = re.sub(r";\s+http2 on;", " http2;", text)
    files = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "scgi", "uwsgi"))
    folder.mkdir(exist_ok=True)
    (folder / "nginx.conf").write_text(text.replace("http {", "http { access_log off;" + files))
    settings = "daemon off; master_process off; pid nginx.pid;" + " user root root;" * (os.geteuid() == 0)
    with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr", "-g", settings]) as process:
        try:
            eventually(lambda: process.poll() is not None or (folder / "nginx.pid").exists(), "nginx started")
            assert process.poll() is None
            yield "{}:{}".format(*address)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def local():
    with tt.LocalCluster(1, no_direct=True) as cluster:
        yield cluster


def test_the_documented_configuration_carries_tensors_of_every_size(local, tmp_path):
    with nginx(tmp_path, local.addresses[0]) as address, tt.EagerSession(address, token=local.token) as session:
        for size in 1, 1 << 17, 1 << 22:
            assert_same(session.put(np.arange(size)) + 1, np.arange(size) + 1)


def test_nginxs_default_limit_on_size_is_named(local, tmp_path):
    limited = DOCUMENTED.replace("client_max_body_size 0;", "")
    with nginx(tmp_path, local.addresses[0], limited) as proxy, tt.EagerSession(proxy, token=local.token) as session:
        with pytest.raises(UnavailableError, match=r"413.*client_max_body_size"):
            session.put(np.ones(4 << 20, "uint8"))
        assert sum(session.put(np.ones(1 << 18, "uint8")).sum().item() for _ in range(8)) == 2 << 20
        with pytest.raises(UnavailableError, match=r"413.*client_max_body_size"):
            session.put(np.ones(1 << 20, "uint8")), session.sync()


def test_behind_nginx_a_frozen_worker_is_reported_and_a_busy_one_is_not(local, tmp_path):
    with contextlib.ExitStack() as stack:
        busy = stack.enter_context(script(HOGGING_WORKER, local))
        targets = {"busy": busy.stdout.readline().split()[1], "frozen": local.addresses[0]}
        addresses = [stack.enter_context(nginx(tmp_path / name, target)) for name, target in targets.items()]
        session = stack.enter_context(tt.EagerSession(addresses, token=local.token))
        x, y = (session.put(1, device) for device in session.devices)
        session.sync()
        os.kill(busy.pid, signal.SIGUSR1)
        assert busy.stdout.readline() == "hogging\n"
        with frozen(local.pids[0]), pytest.raises(UnavailableError, match=f"task:1 at {addresses[1]} .*frozen"):
            (y + 1).item()
        assert (x + 1).item() == 2
