"""Reads a Chrome trace as a viewer does, and fails one that a viewer would show wrongly."""

import itertools
import json
from typing import NamedTuple


class Slice(NamedTuple):
    process: str
    lane: str
    name: str
    start: int
    end: int
    args: dict


class Trace:
    """Times are in nanoseconds."""

    def __init__(self, path):
        content = json.loads(path.read_text())
        events, self.about = content["traceEvents"], content["otherData"]
        processes = {it["pid"]: it["args"]["name"] for it in events if it["name"] == "process_name"}
        lanes = {(it["pid"], it["tid"]): it["args"]["name"] for it in events if it["name"] == "thread_name"}
        by_lane = {lane: [] for lane in lanes}
        for event in (it for it in events if it["ph"] == "X"):
            lane, start, duration = (event["pid"], event["tid"]), round(event["ts"] * 1000), round(event["dur"] * 1000)
            assert start >= 0 < duration
            where = processes[event["pid"]], lanes[lane]
            by_lane[lane].append(Slice(*where, event["name"], start, start + duration, event["args"]))
        for slices in by_lane.values():
            _assert_nested(slices)
        self.slices = list(itertools.chain(*by_lane.values()))
        starts = {(lane, it.start): it for lane, slices in by_lane.items() for it in slices}
        ends = {"s": {}, "f": {}}
        for event in (it for it in events if it["ph"] in ends):
            ends[event["ph"]][event["id"]] = starts[(event["pid"], event["tid"]), round(event["ts"] * 1000)]
        assert ends["s"].keys() == ends["f"].keys()
        self.arrows = [(tail, ends["f"][number]) for number, tail in ends["s"].items()]
        for tail, head in self.arrows:
            self.assert_in_order(tail.start, head.start)

    def named(self, name):
        """The slices whose names begin with these words."""
        return [it for it in self.slices if f"{it.name} ".startswith(f"{name} ")]

    def route_from(self, first):
        following = [head for tail, head in self.arrows if tail is first]
        return [first, *(self.route_from(*following) if following else ())]

    def assert_in_order(self, *times):
        """Asserts that the times are in order, to within the clock error that the trace reports."""
        slack = 2000 * max(self.about["clock_error_us"].values(), default=0)
        assert all(earlier <= later + slack for earlier, later in itertools.pairwise(times)), times


def _assert_nested(slices):
    enclosing = []
    for it in sorted(slices, key=lambda it: (it.start, -it.end)):
        while enclosing and enclosing[-1].end <= it.start:
            enclosing.pop()
        assert not enclosing or it.end <= enclosing[-1].end, (enclosing[-1], it)
        enclosing.append(it)
