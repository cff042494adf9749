"""Recovers the loops of a component function from their lowered form.

The client lowers each `While` to a cycle: values `Enter` it, `Merge` with those from `NextIteration`, and are switched
by `LoopCond` to the body or to `Exit`. Cut at `NextIteration`, the cycle is a function that runs one iteration.
"""

from collections import defaultdict
from typing import NamedTuple

from teletensor.common.errors import InvalidArgumentError, ResourceExhaustedError, UnimplementedError
from teletensor.protos import tensorflow_pb2 as tf
from teletensor.server.tensorflow.frames import MAX_DEPTH
from teletensor.server.tensorflow.nodes import RECEIVES, SENDS

_MARKERS = ("Enter", "Exit", "NextIteration", "LoopCond")


class Loop(NamedTuple):
    """`iteration` returns whether to continue, the next arguments, and the loop's outputs. Some of those are dead."""

    iteration: tf.FunctionDef
    output_count: int


def producer(reference: str) -> str:
    return reference.removeprefix("^").partition(":")[0]


def extract_loops(function: tf.FunctionDef) -> dict[str, Loop]:
    """Replaces each outermost loop by one node, and returns the loops by node name."""
    if not any(node.op == "Enter" for node in function.node_def):
        return {}
    places = _places(function)
    members: dict[str, list[tf.NodeDef]] = defaultdict(list)
    for node in function.node_def:
        members[places.get(node.name, _OUTSIDE).loop].append(node)
    nodes, loops = members.pop("", []), {}
    for name, inside in members.items():
        own = {kind: [it for it in inside if it.op == kind and places[it.name].depth == 1] for kind in _MARKERS}
        nodes.append(tf.NodeDef(name=name, op="While", input=[it for enter in own["Enter"] for it in enter.input]))
        nodes += [
            tf.NodeDef(name=node.name, op="Identity", input=[f"{name}:output:{number}"])
            for number, node in enumerate(own["Exit"])
        ]
        loops[name] = Loop(_iteration(name, inside, own), len(own["Exit"]))
    del function.node_def[:]
    function.node_def.extend(nodes)
    return loops


class _Place(NamedTuple):
    loop: str  # The outermost loop, under a name that no node has.
    depth: int


_OUTSIDE = _Place("", 0)


def _places(function: tf.FunctionDef) -> dict[str, _Place]:
    """A node is in the same loop as its inputs, except that `Enter` goes into a loop and `Exit` leads out of it."""
    consumers = defaultdict(list)
    for node in function.node_def:
        for reference in node.input or [""]:
            consumers[producer(reference)].append(node)
    places: dict[str, _Place] = {}
    reached = [(name, _OUTSIDE) for name in ("", *(arg.name for arg in function.signature.input_arg))]
    for name, (loop, depth) in reached:
        for node in consumers.pop(name, ()):
            if node.name in places:
                continue
            place = _Place(loop, depth)
            if node.op == "Enter":
                place = _Place(loop or f"({node.attr['frame_name'].s.hex()})", depth + 1)
            if place.depth > MAX_DEPTH:
                raise ResourceExhaustedError(f"the limit is {MAX_DEPTH} nested calls, branches and loops")
            places[node.name] = place
            if node.op == "Exit":
                place = _Place(loop, depth - 1) if depth > 1 else _OUTSIDE
            reached.append((node.name, place))
    return places


def _iteration(name: str, nodes: list[tf.NodeDef], own: dict[str, list[tf.NodeDef]]) -> tf.FunctionDef:
    if crossing := next((node.op for node in nodes if node.op in SENDS + RECEIVES), None):
        raise UnimplementedError(
            f"{crossing} in a loop: teletensor's workers run no loop that is split across tasks or devices. Put the "
            "tf.device scope around the call of the tf.function, so that one worker runs all of it"
        )
    if len(own["LoopCond"]) != 1:
        raise InvalidArgumentError(f"a loop has one LoopCond, not {len(own['LoopCond'])}")
    iteration = tf.FunctionDef(signature=tf.OpDef(name="a loop"))
    next_of = {enter.name: enter.name for enter in own["Enter"]}  # Loop invariants are passed on unchanged.
    back_edges = {node.name for node in own["NextIteration"]}
    for merge in (node for node in nodes if node.op == "Merge"):
        if back_edge := next((it for it in merge.input if producer(it) in back_edges), None):
            merge.input.remove(back_edge)
            next_of |= {producer(it): producer(back_edge) for it in merge.input[:1] if producer(it) in next_of}
    for number, enter in enumerate(own["Enter"]):
        enter.input[:] = [iteration.signature.input_arg.add(name=f"{name}{number}").name]
    for markers in own.values():
        for node in markers:
            node.op = "Identity"
    iteration.node_def.extend(nodes)
    for number, result in enumerate([own["LoopCond"][0].name, *next_of.values(), *(it.name for it in own["Exit"])]):
        iteration.ret[iteration.signature.output_arg.add(name=str(number)).name] = f"{result}:output:0"
    return iteration
