"""Checks that the last release and this checkout work together. Usage: python -m tests.released [COMMIT]

The release is taken from git's history, and runs on the dependencies of this environment. Each client runs its own
tests: against the other version's workers, and against a cluster in which the two versions are peers.
"""

import contextlib
import secrets
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

from tests.support.helpers import ROOT, environment, process

RELEASE = "4778639"
# The tests in tests/integration that cover what a client sends, and those that make workers send to each other.
CLIENT_TESTS = ("test_views.py", "test_indexing.py", "test_operators.py", "test_function.py", "test_autodiff.py")
PEER_TESTS = (
    "test_placement.py",
    "test_errors.py",
    "test_values.py::test_sizes_around_every_threshold",
    "test_values.py::test_a_large_view_on_a_worker_arrives_in_row_major_order",
)
# The "chunks" cases start workers of the client's own version. `-m` would refuse a marker that the release lacks.
SELECTION = ("-m", "not slow", "-k", "not chunks and not current_workers")
# The release's version of this test fails if a worker takes over 0.25 s to answer.
HASTY_TEST = "tests/integration/test_errors.py::test_an_unread_failure_raises_at_close_but_not_over_another_exception"


def extract(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"Cannot read commit {commit}. In a shallow clone, run `git fetch --unshallow` first.")
    subprocess.run(["tar", "--extract", "--directory", folder], input=archive.stdout, check=True)


def environment_for(checkout, cluster=None, **extra):
    """PYTHONPATH takes precedence over the installed package."""
    return environment(cluster, PYTHONPATH=str(checkout / "src"), **extra)


def assert_is_imported(checkout):
    """Without this, a wrong path would test one version against itself and pass."""
    code = "import teletensor; print(teletensor.__file__)"
    imported = subprocess.check_output([sys.executable, "-Pc", code], env=environment_for(checkout), text=True)
    assert imported.startswith(f"{checkout}/src/"), f"teletensor comes from {imported}, not from {checkout}"


@contextlib.contextmanager
def cluster_of(checkouts):
    """One worker from each checkout. The last uses gRPC alone, by the flag that both versions know."""
    token = secrets.token_hex()
    command = ["-Pm", "teletensor", "worker", "--supervised", "--listen=127.0.0.1:0", "--lease=2"]
    with contextlib.ExitStack() as stack:
        workers = []
        for checkout, flags in zip(checkouts, [[], [], ["--no-local-lane"]], strict=True):
            env = environment_for(checkout, TELETENSOR_TOKEN=token, OMP_NUM_THREADS="1")
            workers.append(stack.enter_context(process(*command, *flags, env=env)))
        reports = [worker.stdout.readline().split() for worker in workers]
        assert all(report[:1] == ["listening"] for report in reports), reports
        yield SimpleNamespace(addresses=[address for _, address in reports], token=token)


def passes(title, client, workers, tests):
    command = ["-m", "pytest", "-q", "-p", "no:cacheprovider", *SELECTION, *(f"tests/integration/{it}" for it in tests)]
    if client != ROOT:
        command += ["--deselect", HASTY_TEST, "--timeout=240"]
    with (
        cluster_of(workers) as cluster,
        process(*command, cwd=client, env=environment_for(client, cluster), stderr=subprocess.STDOUT) as child,
    ):
        print(f"{title}\n{child.communicate()[0]}", flush=True)
    return child.returncode == 0


def main(commit=RELEASE):
    with tempfile.TemporaryDirectory() as folder:
        old, new = Path(folder), ROOT
        extract(commit, old)
        for checkout in old, new:
            assert_is_imported(checkout)
        # Most tests compute on the first worker and send from it, so each version takes that role once among peers.
        runs = {
            "The released client on these workers": (old, [new, new, new], CLIENT_TESTS),
            "This client on released workers": (new, [old, old, old], CLIENT_TESTS),
            "This client on peers of both versions": (new, [old, new, new], PEER_TESTS),
            "The released client on peers of both versions": (old, [new, old, old], PEER_TESTS),
        }
        with ThreadPoolExecutor(2) as pool:
            verdicts = {title: pool.submit(passes, title, *run) for title, run in runs.items()}
    failed = [title for title, verdict in verdicts.items() if not verdict.result()]
    if failed:
        sys.exit(f"Failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
