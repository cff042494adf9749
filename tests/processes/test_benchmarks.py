"""The benchmark suite runs, checks results and saves them. Nothing here depends on how long anything takes."""

import contextlib
import json
import os

import numpy as np
import psutil
import pytest

from benchmarks import network, report, run, servers
from benchmarks.contenders import BARE, CONTENDERS, DASK, OURS, RAY, TORCH, Contender
from benchmarks.player import Player
from benchmarks.rows import ROWS
from tests.support.helpers import ROOT, eventually, process

ROW = {row.name: row for row in ROWS}


class Faulty:
    def __init__(self, cleanup):
        self.child = servers.python(cleanup, "-c", "import signal; signal.pause()")

    def add_and_read(self, clock, count):
        with clock:
            return np.float32([count, count - 1])

    def bounce(self, clock, count):
        os._exit(1)

    def name_child(self, clock, _):
        with clock:
            return self.child.pid


FAULTY = Contender("faulty", f"{__name__}:Faulty", ("numpy",), polls=True)


@pytest.mark.slow
def test_a_run_prints_and_saves_its_figures_and_ratios(tmp_path):
    options = ["--rounds=1", "--only", "add_and_read", "--contenders", "ours", "grpc", "--json", tmp_path / "run.json"]
    with process("-m", "benchmarks.run", *options, cwd=ROOT) as child:
        printed = child.communicate()[0]
    assert child.returncode == 0
    results = json.loads((tmp_path / "run.json").read_text())
    (row,) = results["rows"]
    ours, bare = row["figures"]
    (ratio,) = row["ratios"]
    assert (ours["label"], bare["label"], results["failures"]) == (OURS, BARE, [])
    assert ratio["rounds"] == pytest.approx([ours["median"] / bare["median"]])
    assert report.describe(row) in printed


def test_a_wrong_result_fails_the_run_and_gets_no_figure(monkeypatch, tmp_path):
    monkeypatch.setitem(CONTENDERS, BARE, FAULTY)
    assert run.main(["--only", "add_and_read", "--contenders", "faulty", "--json", str(tmp_path / "run.json")]) == 1
    results = json.loads((tmp_path / "run.json").read_text())
    (failure,) = results["failures"]
    assert failure.startswith("bare gRPC failed at add_and_read: the result is [1000.  999.], not 1000")
    assert results["rows"][0]["figures"] == []


def test_one_that_polls_is_suspended_between_turns_and_leaves_nothing_when_it_crashes():
    with contextlib.closing(Player(FAULTY)) as player:
        child = psutil.Process(player.take_turn("name_child", 1, {}, 0)[1])
        eventually(lambda: child.status() == psutil.STATUS_STOPPED, "the child is suspended")
        with pytest.raises(RuntimeError, match="its process has ended"):
            player.take_turn("bounce", 1, {}, 0)

    def has_ended():
        with contextlib.suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE
        return True

    eventually(has_ended, "the child has ended")


def test_the_best_peer_is_the_one_with_the_best_median():
    times = {OURS: np.array([1.0, 1, 2]), TORCH: np.array([3.0, 4, 4]), RAY: np.array([1.0, 9, 9]), BARE: np.ones(3)}
    ratio = report.summarize(ROW["bounce"], times)["ratios"][0]
    assert (ratio["rounds"], ratio["median"], ratio["at_least"]) == ([3, 4, 2], 3, 3)


def test_without_a_namespace_a_peer_takes_part_only_when_it_is_named(monkeypatch):
    monkeypatch.setattr(network, "is_isolated", lambda: False)
    monkeypatch.setitem(CONTENDERS, DASK, FAULTY)
    names, notes = run.choose([ROW["upload"]], None)
    assert DASK not in names
    assert any(note.startswith("Dask is left out: there is no network namespace") for note in notes)
    assert any(note.startswith("teletensor over veth is left out") for note in notes)
    names, (note,) = run.choose([ROW["upload"]], ["faulty"])
    assert names == [DASK]
    assert note.startswith("This run is not kept off the network")
