"""Plans how a traced step changes all of its state on a worker, or none.

- *Tensors* get their new values from one commit, which keeps the old ones if any new one has failed.
- Keeping its old value would make a write to a part of a large tensor copy all of it. So such writes stay in place, and
  a *journal* keeps the parts that they overwrite.
- The step's last write needs no journal if it waits for the others: once it succeeds, so has the step.
- *Variables* are shared, so their updates cannot be undone. They wait at a *gate* instead, which fails if anything has
  failed that was computed before the first of them, and that one of the step's changes needs.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from teletensor.client.graphs.graph import Node, Ref
from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.transport.link import Link

_ENTRY_BYTES = 128 << 10  # An entry in a journal takes about as long as a copy of this size.


class Write(NamedTuple):
    """A fed tensor that is to take the value of one of the fetches."""

    old: Ref
    fetch: int


class StepPlan:
    """Nodes are given by their positions.

    Attributes:
        commits: The writes on each worker.
        in_place: The fed tensors whose old values are not kept.
        journaled: The writes in place that need an entry in a journal, and their fed tensors.
        last_writes: Those that need none, and the other new values on their workers.
        gated: The updates of variables, and their workers.
        gates: What each worker's gate awaits.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        fetches: Sequence[Ref],
        writes: Iterable[tuple[Link, Write]],
        targets: Iterable[int],
    ) -> None:
        self.commits: defaultdict[Link, list[Write]] = defaultdict(list)
        self.in_place: set[Ref] = set()
        self.journaled: dict[int, Ref] = {}
        self.last_writes: dict[int, list[Ref]] = {}
        self.gated: dict[int, Link] = {}
        self.gates: dict[Link, list[Ref]] = {}
        self._nodes = nodes
        for link, write in writes:
            if link.recovers:
                self.commits[link].append(write)
        updates: defaultdict[Link, list[int]] = defaultdict(list)
        for position in targets:
            if (home := _updated_worker(nodes[position])) and home.recovers:
                updates[home].append(position)
        for link, positions in updates.items():
            news = [fetches[fetch] for _, fetch in self.commits.get(link, ())]
            if len(positions) + len(news) > 1:
                self.gated |= dict.fromkeys(positions, link)
                self.gates[link] = self._needed_from_before(positions, news)
        for link, commit in self.commits.items():
            self._plan_journals([(old, fetches[fetch]) for old, fetch in commit], link in self.gates)

    def _plan_journals(self, pairs: list[tuple[Ref, Ref]], is_gated: bool) -> None:
        last = None if is_gated else max(new for _, new in pairs)
        for old, new in pairs:
            if (positions := self._writes_between(old, new)) is None:
                continue
            positions = positions[new == last :]
            spec, writes = self._nodes[old.node].outputs[old.output], [self._nodes[at] for at in positions]
            parts = (write.attrs["shape"] for write in writes if len(write.inputs) == 3)  # Those with no index arrays.
            if _ENTRY_BYTES * len(writes) + sum(map(math.prod, parts)) * spec.dtype.itemsize < spec.nbytes:
                self.in_place.add(old)
                self.journaled |= dict.fromkeys(positions, old)
                if new == last:
                    self.last_writes[new.node] = [other for _, other in pairs if other != new]

    def _writes_between(self, old: Ref, new: Ref) -> list[int] | None:
        """From last to first. None if any other op lies between."""
        positions = []
        while new != old:
            node = self._nodes[new.node]
            if node.type != "ArrayWrite" or not isinstance(node.inputs[0], Ref):
                return None
            positions.append(new.node)
            new = node.inputs[0]
        return positions

    def _needed_from_before(self, updates: Collection[int], news: Iterable[Ref]) -> list[Ref]:
        """The values that exist before the first update, and that the changes use from then on."""
        first, seen = min(updates), set(updates)
        pending = [*news, *(given for position in updates for given in _refs_of(self._nodes[position]))]
        found: dict[Ref, None] = {}
        while pending:
            ref = pending.pop()
            if ref.node < first or self._nodes[ref.node].type == "Placeholder":
                found[ref] = None
            elif ref.node not in seen:
                seen.add(ref.node)
                pending += _refs_of(self._nodes[ref.node])
        return list(found)


def _refs_of(node: Node) -> list[Ref]:
    return [given for given in node.inputs if isinstance(given, Ref)]


def _updated_worker(node: Node) -> Link | None:
    """That of the variable, if the node updates one."""
    variable = node.inputs[0] if node.inputs and not node.outputs else None
    return variable.device.link if isinstance(variable, Tensor) and variable.resource else None
