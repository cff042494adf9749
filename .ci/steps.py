"""The steps of CI, and the loop that runs several of them at once. Start it through `.ci/run`.

Most steps wait for part of their time: on a download, a lease or another process. Running a few side by side keeps both
cores of a small machine busy. A step has at most two test processes, and most have one, so `SLOTS` also bounds the load
that a test with a real-time limit has to bear. A step's output is printed when the step ends.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass

SLOTS = 4


@dataclass(frozen=True)
class Step:
    """A bash script, and the steps that must pass before it starts."""

    name: str
    script: str
    needs: tuple[str, ...] = ()
    runs_alone: bool = False


@dataclass(frozen=True)
class Result:
    status: int
    output: str
    seconds: float
    processor_seconds: float  # Leaves out containers, and other processes that the step did not wait for.


SLOW = '.venv/bin/pytest --quiet --sample --chaos-seeds 7 -m "slow and not (huge or tensorflow or torch or ray)"'
# TensorFlow, torch and Ray get an environment of their own. The other steps then show that none of them is required.
MAKE_OPTIONAL = 'make VENV="$OPTIONAL" PROCESSES=0 ${ISOLATED:+"ISOLATED=$ISOLATED"}'

# A free slot takes the first step that is ready. So steps that others need come first, and then the longest.
STEPS = (
    Step("install", "make .venv/.test .venv/.gpt2 .venv/.lint .venv/.demo .venv/.library-test"),
    Step("package", 'bash .ci/package "$WHEELS"'),
    # On a new machine this sets up a Docker engine, which mostly waits for downloads. It needs no wheels for that.
    Step(
        "engine",
        """
        mkdir "$SCRATCH/no-wheels"
        ${WITH_DOCKER:+"$WITH_DOCKER" "$SCRATCH/no-wheels"} docker version --format "Docker {{.Server.Version}}"
        """,
    ),
    Step(
        "install-optional",
        f"""
        {MAKE_OPTIONAL} "$OPTIONAL/bin/python"
        "$OPTIONAL/bin/pip" install --quiet torch==2.13.0
        {MAKE_OPTIONAL} "$OPTIONAL"/.{{tensorflow-test,cluster-test,gpt2,test,torch,torch-test}}
        """,
    ),
    # This rewrites the protobuf modules, so every step that imports them waits for it.
    Step(
        "generated",
        """
        make protos docs
        git diff --exit-code
        test -z "$(git status --porcelain)"
        """,
        ("install",),
    ),
    Step("slow-processes-1", f"{SLOW} tests/processes/test_[a-k]*.py", ("generated",)),
    Step("slow-processes-2", f"{SLOW} tests/processes/test_[!a-k]*.py", ("generated",)),
    Step("slow", f"{SLOW} --ignore tests/processes", ("generated",)),
    Step("test", "make test PROCESSES=2 ARGS='--quiet --sample'", ("generated",)),
    # The engine's set-up also installs iproute2, which a step needs to enter a network namespace.
    Step(
        "tensorflow",
        f"{MAKE_OPTIONAL} test-tensorflow ARGS='--quiet --sample'",
        ("generated", "install-optional", "engine"),
    ),
    Step("compose", '${WITH_DOCKER:+"$WITH_DOCKER" "$WHEELS"} bash .ci/compose', ("generated", "package", "engine")),
    Step("tele", f"{MAKE_OPTIONAL} test-tele ARGS='--quiet --sample'", ("generated", "install-optional")),
    Step("versions", "bash .ci/versions", ("generated",)),
    Step("torch", f"{MAKE_OPTIONAL} test-torch ARGS='--quiet --sample'", ("generated", "install-optional")),
    Step("clusters", f"{MAKE_OPTIONAL} test-clusters ARGS=--quiet", ("generated", "install-optional", "engine")),
    Step("released", "make test-released", ("generated",)),
    Step("lint", "make lint", ("generated",)),
    Step(
        "recorded",
        """
        [ -f ../shared/checks/op_vectors.py ] || { echo "No results recorded from TensorFlow are at hand."; exit; }
        .venv/bin/python ../shared/checks/op_vectors.py
        "$OPTIONAL/bin/python" ../shared/checks/op_vectors.py --device torch:cpu
        .venv/bin/python .ci/signatures.py ../shared/data/op-signatures.json
        """,
        ("generated", "install-optional"),
    ),
    # This takes about 14 GiB, and its bound on buffered chunks is tight when the receiver has to share a core.
    Step("huge", ".venv/bin/pytest --quiet -m huge -k direct-4GiB tests/processes", ("generated",), runs_alone=True),
)


def select(names):
    """The named steps and those that they need, in the order of `STEPS`. No names means all."""
    known = [step.name for step in STEPS]
    if not set(names) <= set(known):
        sys.exit(f"The steps are: {', '.join(known)}")
    wanted = set(names or known)
    for step in reversed(STEPS):  # A step needs only earlier ones.
        if step.name in wanted:
            wanted.update(step.needs)
    return [step for step in STEPS if step.name in wanted]


def environment_in(scratch):
    variables = {
        "SCRATCH": scratch,
        "WHEELS": f"{scratch}/wheels",
        "OPTIONAL": f"{scratch}/optional",
        "PIP_COMPILE": "0",
    }
    for name, tool in {"ISOLATED": "../shared/bin/isolated", "WITH_DOCKER": "../shared/bin/with-docker"}.items():
        if os.access(tool, os.X_OK):
            variables[name] = tool
    # Modules are compiled when first imported, and then kept. Most of those in TensorFlow, torch and Ray never are.
    return {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"} | variables


def run(step, environment):
    """Output goes to a file, since a process that the step leaves behind would hold a pipe open."""
    start, command = time.monotonic(), ["bash", "-euo", "pipefail", "-c", step.script]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        shell = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        _, status, usage = os.wait4(shell.pid, 0)
        shell.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        return Result(shell.returncode, log.read(), time.monotonic() - start, usage.ru_utime + usage.ru_stime)


def run_all(steps, environment):
    """Yields each step with its result as it ends. A step whose prerequisite failed is never started."""
    waiting, running, passed = list(steps), {}, set()
    with ThreadPoolExecutor(SLOTS) as pool:
        while True:
            for step in [step for step in waiting if passed.issuperset(step.needs)]:
                must_wait = any(it.runs_alone for it in (step, *running.values()))
                if not running or (len(running) < SLOTS and not must_wait):
                    waiting.remove(step)
                    running[pool.submit(run, step, environment)] = step
                    print(f"== {step.name} starts", flush=True)
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                step, result = running.pop(future), future.result()
                if result.status == 0:
                    passed.add(step.name)
                yield step, result


def describe(result):
    if result is None:
        return "not run, since a step that it needs failed"
    verdict = "passed" if result.status == 0 else "FAILED"
    return f"{verdict} in {result.seconds:4.0f} s, with {result.processor_seconds:4.0f} s of processor time"


def main(names):
    steps, results, start = select(names), {}, time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        for step, result in run_all(steps, environment_in(scratch)):
            results[step] = result
            print(f"\n== {step.name} {describe(result)}\n{result.output}", flush=True)
    print(f"== Finished in {time.monotonic() - start:.0f} s")
    for step in steps:
        print(f"{step.name:18}{describe(results.get(step))}")
    return int(any(result.status for result in results.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
