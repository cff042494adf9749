"""Progress bars, as a terminal gets them. A frozen worker keeps a transfer going until the test has seen its bar."""

import contextlib
import os
import pty
import re
import signal
import subprocess

import pytest

import teletensor as tt
from tests.support.helpers import environment, frozen, script
from tests.support.terminals import Terminal

PROLOGUE = """
import os, signal, sys, threading
from teletensor.client.support import progress
from teletensor.common import outages
progress._ERASE_SECONDS = outages.GRACE_SECONDS = 60
session = tt.EagerSession()
big = np.ones(2**18)
def pause():
    import rich.progress  # A first import is slow, and the worker may be frozen for a few seconds only.
    session.sync()
    print("ready")
    input()
def finish():
    session.close()
    print("done", "rich" in sys.modules, file=sys.stderr)
"""
ERASE_LINE = "\x1b[2K"


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with tt.LocalCluster(1, data_dir=tmp_path_factory.mktemp("data")) as cluster:
        yield cluster


@pytest.fixture
def on_terminal(workers):
    @contextlib.contextmanager
    def run(*lines, term="xterm"):
        ours, theirs = pty.openpty()
        env = environment(workers, TERM=term, COLUMNS="120")
        try:
            with script("\n".join([PROLOGUE, *lines, "finish()"]), env=env, stderr=theirs) as child:
                yield child, Terminal(ours)
        finally:
            os.close(ours), os.close(theirs)

    return run


@contextlib.contextmanager
def held_up(child, workers):
    assert child.stdout.readline() == "ready\n"
    with frozen(workers.pids[0]):
        print(file=child.stdin, flush=True)
        yield


def test_threads_share_a_display_that_shows_names_as_text_and_goes_away(on_terminal, workers):
    lines = [
        "x = session.put(1); pause()",
        "other = threading.Thread(target=session.put, args=(big,)); other.start()",
        r"tt.save({'x': x}, '[red]\x1b[5m{0}.st'); other.join()",
    ]
    with on_terminal(*lines) as (child, terminal):
        with held_up(child, workers):
            terminal.until(r"Uploading float64\[262144\].*/2.1 MB", re.escape(r"Saving [red]\x1b[5m{0}.st"))
        output = terminal.until("done True")
    assert "\x1b[5m" not in output
    assert output.rpartition(ERASE_LINE)[2].strip() == "done True"
    assert output.rfind("\x1b[?25h") > output.rfind("\x1b[?25l")


@pytest.mark.slow
def test_ctrl_c_erases_the_bar_before_the_handler_runs(on_terminal, workers):
    lines = ["pause()", "try: session.put(big)", "except KeyboardInterrupt: print('stopped', file=sys.stderr)"]
    with on_terminal(*lines) as (child, terminal):
        with held_up(child, workers):
            terminal.until("Uploading")
            child.send_signal(signal.SIGINT)
            terminal.until("stopped")
        assert terminal.until("done True").rpartition(ERASE_LINE)[2].split() == ["stopped", "done", "True"]


@pytest.mark.slow
def test_downloads_and_loads_count_their_bytes(on_terminal):
    lines = [
        "x = session.put(np.ones(2**21))",
        "tt.save({'a': x, 'b': x}, 'w')",
        "progress.DELAY_SECONDS, seen, turn = 0, set(), threading.Lock()",
        "def reach_and_wait(transfer, done):",
        "    with turn:",
        "        transfer.done = done",
        "        if done >= 10**6 and transfer.label not in seen:",
        "            seen.add(transfer.label), input()",
        "progress.Transfer.reach = reach_and_wait",
        "x.numpy(); tt.load('w')",
    ]
    with on_terminal(*lines) as (child, terminal):
        for bar in r"Downloading float64\[2097152\][^\r]*m[1-9][\d.]*/16.8 MB", r"Loading w[^\r]*m16.8/33.6 MB":
            terminal.until(bar)
            print(file=child.stdin, flush=True)
        terminal.until("done")


@pytest.mark.slow
def test_a_short_transfer_shows_nothing_and_imports_nothing(on_terminal):
    with on_terminal("progress.DELAY_SECONDS = 60", "session.put(big).numpy()") as (_, terminal):
        assert terminal.until("done.*\n") == "done False\r\n"


LONG_UPLOAD = "progress.DELAY_SECONDS = 0; session.put(np.ones(2**24))"


@pytest.mark.slow
def test_a_pipe_and_a_dumb_terminal_get_nothing(on_terminal, workers):
    with script(
        f"{PROLOGUE}\n{LONG_UPLOAD}\nfinish()", env=environment(workers, FORCE_COLOR="1"), stderr=subprocess.PIPE
    ) as child:
        assert child.communicate() == ("", "done False\n")
    with on_terminal(LONG_UPLOAD, term="dumb") as (_, terminal):
        assert terminal.until("done").startswith("done")


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", "redirect_stdout=False, redirect_stderr=False", "auto_refresh=False"])
def test_it_gives_way_to_the_programs_own_bar(on_terminal, options):
    lines = [
        "from rich.console import Console; from rich.progress import Progress",
        f"with Progress(console=Console(stderr=True), {options}) as bars: bars.add_task('Epochs'); {LONG_UPLOAD}",
    ]
    with on_terminal(*lines) as (_, terminal):
        assert "Uploading" not in terminal.until("Epochs", "done")
