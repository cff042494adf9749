"""Runs the same work on teletensor, its installed peers and the floors, checks each result, and prints ratios.

Each contender has a process of its own. They take turns within each round, so that a noisy moment hits them alike.
"""

import argparse
import contextlib
import json
import os
import platform
import signal
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks import network, report
from benchmarks.contenders import CONTENDERS, DISTRIBUTED, GLOO, PEERS, TENSORFLOW_ON_OURS
from benchmarks.player import Player
from benchmarks.rows import ROWS

# For every contender, and its workers.
ENVIRONMENT = {
    **dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1"),
    "SCIPY_ARRAY_API": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}
NO_NAMESPACE = "there is no network namespace, which takes `unshare`, iproute2, and root or user namespaces"


class Run:
    """Starts a contender for its first row and stops it after its last. One that fails is left out of that row."""

    def __init__(self, names, rounds):
        self.names, self.rounds = names, rounds
        self.players, self.failures = {}, []

    def measure(self, rows):
        for index, row in enumerate(rows):
            yield self._measure_row(row)
            needed = {entry.contender for later in rows[index + 1 :] for entry in later.entries}
            for name in self.players.keys() - needed:
                self.players.pop(name).close()

    def close(self):
        with contextlib.ExitStack() as stack:
            for player in self.players.values():
                stack.callback(player.close)

    def _measure_row(self, row):
        entries = [entry for entry in row.entries if entry.contender in self.names]
        warm_ups, rounds = (0, min(self.rounds, 3)) if row.is_long else (1, self.rounds)
        times = {entry.label: [] for entry in entries}
        for _ in range(warm_ups + rounds):
            for entry in entries.copy():
                try:
                    times[entry.label].append(self._take_turn(row, entry) / entry.size)
                except Exception as error:
                    self.failures.append(f"{entry.label} failed at {row.name}: {error}")
                    entries.remove(entry)
                    if player := self.players.pop(entry.contender, None):
                        player.close()
        return report.summarize(row, {entry.label: np.array(times[entry.label][warm_ups:]) for entry in entries})

    def _take_turn(self, row, entry):
        if entry.contender not in self.players:
            self.players[entry.contender] = Player(CONTENDERS[entry.contender])
        seconds, result = self.players[entry.contender].take_turn(row.name, entry.size, entry.options, row.spare_floats)
        expected = row.expected(entry.size, **entry.options)
        if not (np.size(result) and np.allclose(result, expected, rtol=row.tolerance, atol=0)):
            raise ValueError(f"the result is {result}, not {expected}")
        return seconds


def choose(rows, keys):
    """Gives the names of those who take part, and why others do not."""
    names, notes = [], []
    for name, contender in CONTENDERS.items():
        if (keys and contender.key not in keys) or all(e.contender != name for row in rows for e in row.entries):
            continue
        if not contender.version():
            notes.append(f"{name} is left out: {contender.packages[0]} is not installed.")
        elif contender.needs_veth and not network.can_make_hosts():
            reason = "`nsenter`, veth or bridges are missing" if network.is_isolated() else NO_NAMESPACE
            notes.append(f"{name} is left out: {reason}.")
        elif name in (*PEERS, DISTRIBUTED, GLOO, TENSORFLOW_ON_OURS) and not network.is_isolated() and not keys:
            notes.append(
                f"{name} is left out: {NO_NAMESPACE}. Peers may listen on every interface; name it in --contenders to "
                "run it all the same."
            )
        else:
            names.append(name)
    if not network.is_isolated():
        notes.append(f"This run is not kept off the network: {NO_NAMESPACE}.")
    return names, notes


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    rows, keys = [row.name for row in ROWS], [contender.key for contender in CONTENDERS.values()]
    parser.add_argument("--rounds", type=int, default=5, help="after one of warm-up (default: %(default)s)")
    parser.add_argument("--only", nargs="+", choices=rows, metavar="ROW", help="of: %(choices)s")
    parser.add_argument("--contenders", nargs="+", choices=keys, metavar="NAME", help="of: %(choices)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the figures of every round")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the rows that the peers enter")
    arguments = parser.parse_args(argv)
    if arguments.rounds < 1:
        parser.error("--rounds is at least 1")
    for path in arguments.json, arguments.chart:
        if path and not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    return arguments


def main(argv=None):
    arguments, start = parse(argv), time.monotonic()
    rows = [row for row in ROWS if not arguments.only or row.name in arguments.only]
    names, notes = choose(rows, arguments.contenders)
    for note in notes:
        print(note)
    with contextlib.closing(Run(names, arguments.rounds)) as run:
        results = {
            "machine": f"{os.cpu_count()} cores, {platform.platform()}, Python {platform.python_version()}",
            "versions": sorted({CONTENDERS[name].version() for name in names}),
            "notes": notes,
            "failures": run.failures,
            "rows": [],
        }
        for summary in run.measure(rows):
            print(report.describe(summary), flush=True)
            results["rows"].append(summary)
            if arguments.json:  # After each row, so that an interrupted run keeps what it has.
                arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    print(f"\n{results['machine']}; {', '.join(results['versions'])}; {time.monotonic() - start:.0f} s")
    for failure in run.failures:
        print(failure, file=sys.stderr)
    if arguments.chart:
        from benchmarks import chart  # Nothing else needs Matplotlib.

        chart.draw(results, arguments.chart)
    return 1 if run.failures else 0


if __name__ == "__main__":
    os.environ |= ENVIRONMENT
    network.isolate()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that suspended contenders are stopped too.
    sys.exit(main())
