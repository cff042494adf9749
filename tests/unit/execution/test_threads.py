"""The pool that kernels share, the draws that use it, and how many threads it gets."""

import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from teletensor.common.sizes import usable_cores
from teletensor.server.devices.numpy import draws
from teletensor.server.devices.numpy.threads import POOL
from teletensor.server.memory.process import use_threads

PATIENCE = 30


@pytest.fixture(autouse=True)
def four_threads():
    POOL.resize(4)
    yield
    POOL.resize(1)


def test_a_lone_job_gets_every_thread_and_each_part_runs_once():
    together, done = threading.Barrier(4, timeout=PATIENCE), []
    POOL.run(lambda number: (together.wait(), done.append(number)), 40)
    assert sorted(done) == list(range(40))


def test_a_job_finishes_while_another_holds_every_helper():
    together, release, done = threading.Barrier(5, timeout=PATIENCE), threading.Event(), []
    with ThreadPoolExecutor(1) as other:
        stuck = other.submit(POOL.run, lambda _: (together.wait(), release.wait(PATIENCE)), 4)
        together.wait()
        POOL.run(done.append, 10)
        assert not stuck.done()
        release.set()
    assert done == list(range(10))


def test_a_long_job_gives_up_half_of_the_threads_to_a_later_one():
    workers, has_all, is_over = set(), threading.Event(), threading.Event()

    def long_part(_):
        workers.add(threading.get_ident())
        if len(workers) == 4:
            has_all.set()
        is_over.wait(0.001)

    with ThreadPoolExecutor(1) as other:
        other.submit(POOL.run, long_part, 30_000)
        assert has_all.wait(PATIENCE)
        pair, partners = threading.Barrier(2, timeout=PATIENCE), set()
        POOL.run(lambda _: (pair.wait(), partners.add(threading.get_ident())), 20)
        is_over.set()
    assert len(partners) == 2


def test_a_helpers_error_is_raised_and_the_pool_keeps_nothing_of_the_job():
    class Work:
        def __call__(self, _):
            together.wait()
            if threading.current_thread() is not threading.main_thread():
                raise KeyError

    together, work = threading.Barrier(4, timeout=PATIENCE), Work()
    with pytest.raises(KeyError):
        POOL.run(work, 4)
    reference = weakref.ref(work)
    del work
    assert reference() is None


@pytest.mark.parametrize("has_half_a_word", [False, True])
@pytest.mark.parametrize(
    ("method", "parameters", "options"),
    [
        ("random", (), {}),
        ("random", (), {"dtype": "float32"}),
        ("standard_normal", (), {}),
        ("standard_normal", (), {"dtype": "float32"}),
        ("standard_exponential", (), {"dtype": "float32"}),
        ("uniform", (-1, 3), {}),
        ("normal", (5, 2), {}),
        ("exponential", (2,), {}),
        ("normal", (5, 0), {}),
        ("normal", (1e16, 9), {}),
    ],
)
def test_a_draw_gives_numpys_values_and_leaves_its_state(method, parameters, options, has_half_a_word, monkeypatch):
    ours, numpys, joins = np.random.default_rng(7), np.random.default_rng(7), []
    for generator in (ours, numpys):
        generator.random(int(has_half_a_word), "float32")
    monkeypatch.setattr(draws, "_end_of", lambda *given, find=draws._end_of: joins.append(find(*given)) or joins[-1])
    found = draws.draw(ours, method, 500_001, *parameters, **options)
    assert found.tobytes() == getattr(numpys, method)(*parameters, size=500_001, **options).tobytes()
    assert ours.bit_generator.state == numpys.bit_generator.state
    assert joins
    assert all(joins) == (parameters not in [(5, 0), (1e16, 9)])


@pytest.mark.parametrize(
    ("flag", "variables", "ours", "blas"),
    [
        (None, {}, usable_cores(), 1),
        (None, {"OMP_NUM_THREADS": "3,1"}, 3, 1),
        (None, {"OMP_NUM_THREADS": "many"}, usable_cores(), 1),
        (2, {}, 2, 2),
        (2, {"OMP_NUM_THREADS": "3"}, 2, 1),
    ],
)
def test_the_flag_decides_and_blas_follows_it_unless_it_has_a_variable(monkeypatch, flag, variables, ours, blas):
    monkeypatch.setattr(os, "environ", variables.copy())
    with threadpool_limits(1):
        use_threads(flag)
        assert (POOL.size, {it["num_threads"] for it in threadpool_info() if it["user_api"] == "blas"}) == (
            ours,
            {blas},
        )


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("2:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": 300000, "cpu/a/cpu.cfs_period_us": 100000}, 3),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
    ],
)
def test_a_container_has_the_cores_of_its_control_group(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{it}": files[it] for it in files}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cores(tmp_path) == cores
