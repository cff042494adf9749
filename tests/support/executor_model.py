"""What the executor should compute, worked out the slow and obvious way."""

from collections import deque
from dataclasses import dataclass

import numpy as np

CAPACITY = 2
LANES = {
    "AssignVariableOp": "variable",
    "AssignAddVariableOp": "variable",
    "ReadVariableOp": "variable",
    "Stage": "back",
    "Unstage": "front",
}
DONE = np.array(True)


@dataclass(frozen=True)
class Failed:
    cause: int  # The id of the op to blame. 0 blames the first op that uses the value.


@dataclass(eq=False)
class Node:
    """An op, a put, or a peer's tensor."""

    name: str
    inputs: tuple = ()
    op_id: int = 0
    batch: int = 0
    result: np.ndarray | Failed | None = None
    has_started: bool = False
    is_stalled_on_peer: bool = False


class Model:
    """Each lane keeps its order, so the results do not depend on which of the ops that can run goes first."""

    def __init__(self):
        self.nodes = []
        self.variable = np.zeros(2, np.int64)
        self.area = deque()
        self.root_failures = []

    def unfinished(self):
        return [node for node in self.nodes if node.result is None]

    def settle(self):
        while any(map(self._advance, self.unfinished())):
            pass

    def stalled(self):
        """The ops that wait on a staging area, directly or not."""
        found = []
        for node in self.unfinished():
            awaited = [given for given in node.inputs if given.result is None] + self._ahead(node, started=False)
            if node.has_started or any(other in found or other.is_stalled_on_peer for other in awaited):
                found.append(node)
        return found

    def _ahead(self, node, started):
        lane = LANES.get(node.name)
        return [
            other
            for other in self.unfinished()
            if lane and LANES.get(other.name) == lane and other.op_id < node.op_id and other.has_started == started
        ]

    def _advance(self, node):
        values = [given.result for given in node.inputs]
        if any(value is None for value in values) or self._ahead(node, started=False):
            return False
        was_started, node.has_started = node.has_started, True
        if causes := [value.cause for value in values if isinstance(value, Failed)]:
            node.result = Failed(min(causes) or node.op_id)
            self.root_failures += [] if min(causes) else [node.op_id]
        elif not self._ahead(node, started=True):
            node.result = self._run(node.name, *values)
        return node.result is not None or not was_started

    def _run(self, name, first=None, second=None):
        match name:
            case "Identity":
                return first
            case "Neg":
                return -first
            case "AddV2":
                return first + second
            case "ReverseV2":
                return first[::-1]
            case "ArrayWrite":
                return np.array([first[0], first[1] + 1000])
            case "ReadVariableOp":
                return self.variable
            case "AssignVariableOp" | "AssignAddVariableOp":
                self.variable = first if name == "AssignVariableOp" else self.variable + first
                return DONE
            case "Stage" if len(self.area) < CAPACITY:
                self.area.append(first)
                return DONE
            case "Unstage" if self.area:
                return self.area.popleft()
        return None
