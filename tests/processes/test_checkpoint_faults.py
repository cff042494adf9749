"""Saves that meet a kill, Ctrl-C, a full disk or one another, and the memory that files cost."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import teletensor as tt
from tests.support.helpers import environment, eventually, frozen
from tests.support.peak_memory import growth

OLD = {"old": np.arange(3)}


@pytest.fixture
def file(tmp_path):
    save_file(OLD, tmp_path / "w")
    return tmp_path / "w"


def half_here_half_there(session):
    """With the second worker frozen, a save on the first stops in the middle of the file."""
    tensors = {
        str(task): session.execute("Fill", [2**21], 1.0, device=f"/task:{task}")[0] * np.float64(1) for task in (0, 1)
    }
    session.sync()
    return tensors


def await_half_a_draft(folder):
    eventually(lambda: any(path.stat().st_size > 2**24 for path in folder.glob(".*")), "half the file was written")


def test_a_kill_leaves_the_old_file_and_the_next_save_tidies_up(tmp_path, file):
    old = file.read_bytes()
    with (
        tt.LocalCluster(data_dir=tmp_path) as cluster,
        tt.EagerSession(cluster) as session,
        ThreadPoolExecutor() as pool,
    ):
        tensors = half_here_half_there(session)
        with frozen(cluster.pids[1]):
            saving = pool.submit(tt.save, tensors, "w", "/task:0")
            await_half_a_draft(tmp_path)
            os.kill(cluster.pids[0], signal.SIGKILL)
            assert isinstance(saving.exception(), tt.errors.UnavailableError)
        assert file.read_bytes() == old
        assert tt.load("w")["old"].numpy().tolist() == [0, 1, 2]
        tt.save(OLD, "other", "/task:1")
        assert sorted(os.listdir(tmp_path)) == ["other", "w"]


@pytest.mark.slow
def test_ctrl_c_drops_the_draft_and_the_session_carries_on(tmp_path, file):
    def interrupt():
        await_half_a_draft(tmp_path)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with tt.LocalCluster(data_dir=tmp_path) as cluster, tt.EagerSession(cluster) as session:
        here, there = half_here_half_there(session).values()
        with frozen(cluster.pids[1]):
            threading.Thread(target=interrupt).start()
            with pytest.raises(KeyboardInterrupt) as still_held:
                tt.save({"a": here, "b": there, "c": there, "d": here}, "w", "/task:0")
        session.sync()
        eventually(lambda: os.listdir(tmp_path) == ["w"], "the draft was deleted")
        assert still_held.tb
        assert list(tt.load("w")) == ["old"]


@pytest.mark.slow
def test_saves_to_one_path_spare_each_others_drafts(tmp_path):
    def save_and_check(number):
        tt.save({name: np.full(50_000, number) for name in "ab"}, "w", f"/task:{number % 2}")
        loaded = tt.load("w")
        assert len({*loaded["a"].numpy(), *loaded["b"].numpy()}) == 1

    with tt.LocalCluster(data_dir=tmp_path) as cluster, tt.EagerSession(cluster), ThreadPoolExecutor(4) as pool:
        list(pool.map(save_and_check, range(60)))
    assert os.listdir(tmp_path) == ["w"]
    assert list(load_file(tmp_path / "w")) == ["a", "b"]


@pytest.mark.slow
def test_a_full_disk_and_a_read_only_one(tmp_path):
    own_mounts = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*own_mounts, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    code = """if True:
        import os, subprocess, sys, numpy as np, teletensor as tt
        folder = sys.argv[1]
        def attempt(size):
            try:
                tt.save({name: np.ones(size) for name in "abc"}, "w")
            except OSError as error:
                print(type(error).__name__, str(error).partition("cannot save")[2], os.listdir(folder))
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", folder], check=True)
        with tt.LocalCluster(1, data_dir=folder) as cluster, tt.EagerSession(cluster):
            attempt(1)
            attempt(2**21)
            subprocess.run(["mount", "-o", "remount,bind,ro", folder], check=True)
            attempt(2)
            print(tt.load("w")["a"].shape)
    """
    output = subprocess.check_output([*own_mounts, sys.executable, "-c", code, tmp_path], env=environment(), text=True)
    assert output.splitlines() == [
        f"DiskFullError  'w' in the data folder '{tmp_path}': No space left on device. ['w']",
        f"PermissionDeniedError  'w' in the data folder '{tmp_path}': Read-only file system. ['w']",
        "(1,)",
    ]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_memory_stays_near_the_tensors_own_size(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Otherwise glibc keeps a freed tensor for each thread that has received one, which hides what is in use.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(2**21))
    warm_up = """
        def filled(rows, device):
            return session.execute("Fill", [rows, 4096], np.float64(1), device=device)[0]
        tensors = {"transposed": filled(8192, first).T} | {str(index): filled(512, second) for index in range(16)}
    """
    client, writer, other = growth(warm_up, "tt.save(tensors, 'w', first)")
    assert max(client, other) < 30
    assert writer < 100  # Of 512 MiB, half of it strided and half on the other worker.
    client, *readers = growth("", "kept = tt.load('w', {'transposed': second})")
    assert client < 10
    assert all(250 < reader < 280 for reader in readers)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_a_conversion_and_a_part_take_memory_only_for_their_results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez_compressed("w.npz", w=np.zeros((2048, 4096), ">f8"))
    work = "tt.load('w.npz', first, dtype='float16'), tt.load('w.npz', second, index=np.s_[::-2, -2048:])"
    _, *readers = growth("tt.save({}, 'none', first), tt.save({}, 'none', second)", work)
    assert all(15 < reader < 28 for reader in readers)  # Each keeps 16 of 64 MiB.
