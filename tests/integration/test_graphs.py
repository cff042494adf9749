import collections
import inspect
import random

import numpy as np
import pytest

import teletensor as tt
from teletensor.client.transport.batching import Outgoing, SizedItem
from teletensor.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from tests.support.helpers import assert_same, tensor_counts


@pytest.fixture
def sent(monkeypatch):
    """Counts the items that go to workers, by kind. Eager ops and releases are not items."""
    kinds, initialize = collections.Counter(), Outgoing.__init__

    def counting(outgoing, *arguments):
        initialize(outgoing, *arguments)
        add = outgoing.add

        def count(entry):
            if isinstance(entry, SizedItem):
                kinds[entry.item.WhichOneof("kind")] += 1
            add(entry)

        outgoing.add = count

    monkeypatch.setattr(Outgoing, "__init__", counting)
    return kinds


def placeholder(graph, name="x", dtype="float64", shape=None, device=None):
    builder = graph.op_builder("Placeholder", name).set_attr("dtype", dtype).set_attr("shape", shape)
    return builder.set_device(device).build().output(0)


def model(environment):
    def op(kind):
        return environment.op_builder(kind)

    weights = op("Const").set_attr("value", np.float32([[1, 2], [3, 4]])).set_attr("dtype", "float32").build().output(0)
    product = op("MatMul").add_input(weights).add_input(weights).set_attr("transpose_b", True).set_device("/task:1")
    rows = op("Unpack").add_input(product.build().output(0)).set_attr("num", 2).build().outputs
    with environment.device("/task:2"):
        total = op("AddN").add_input_list(rows).build().output(0)
        return environment.execute("LeakyRelu", 20 - total, alpha=0.5)[0] * 2


def test_one_function_builds_for_a_session_or_a_graph(session):
    graph = tt.Graph()
    assert isinstance(graph, tt.ExecutionEnvironment)
    assert isinstance(session, tt.ExecutionEnvironment)
    for result in (model(session), *session.run(graph, [model(graph)])):
        assert_same(result, np.float32([8, -16]))
        assert result.device is session.devices[2]
        assert result.handle.device == str(session.devices[2])


def test_operands_have_the_operators_of_tensors(session):
    def program(x, n):
        scaled = (x.T @ x + 1) / n - np.arange(3) ** 2
        return (abs(-scaled[::-1, 1:]) > 2).sum(axis=0) + np.exp(x).mean() + x.reshape(-1).max().astype("int8") // 2

    graph, value = tt.Graph(), np.linspace(0, 3, 6, dtype="float32").reshape(2, 3)
    output = program(placeholder(graph, "x", "float32", [None, 3]), placeholder(graph, "n", "int32", []))
    assert_same(session.run(graph, [output], {"x:0": value, "n": 2})[0], program(value, np.int32(2)), rtol=1e-6)
    for use in (bool, np.asarray, list):
        with pytest.raises(FailedPreconditionError, match=r"session\.run"):
            use(output)
    with pytest.raises(InvalidArgumentError, match=r"session\.run"):
        session.execute("Neg", output)


def test_a_run_is_pruned_and_any_output_can_be_fed(session):
    graph, counter = tt.Graph(), tt.Variable(0)
    doubled = placeholder(graph) * 2
    result = graph.op_builder("Neg", "result").add_input(doubled).build().output(0)
    placeholder(graph, "unused", device="/task:9")
    bump = graph.op_builder("AssignAddVariableOp", "bump").add_input(counter).add_input(1).build()
    assert list(map(float, session.run(graph, ["result:0", doubled, "x:0", result], {"x:0": 3}))) == [-6, 6, 3, -6]
    assert float(session.run(graph, result, {doubled: session.put(5.0, "/task:1")})[0]) == -5
    assert int(counter) == 0
    assert session.run(graph, [], targets=[bump, "bump"]) == []
    assert int(counter) == 1
    with pytest.raises(InvalidArgumentError, match=r"placeholder 'x' \(built at .*test_graphs"):
        session.run(graph, [result])


def test_feeding_a_constant_overrides_what_was_inferred_from_it(session):
    graph = tt.Graph()
    (shape,) = graph.execute("Const", value=[2, 3])
    (default,) = graph.execute("PlaceholderWithDefault", np.arange(6), shape=[None])
    (fixed,), (free,) = graph.execute("Reshape", np.arange(6), shape), graph.execute("Neg", default)
    assert (fixed.shape, default.shape, free.shape) == ((2, 3), (None,), None)
    assert [result.shape for result in session.run(graph, [fixed, free])] == [(2, 3), (6,)]
    assert [result.shape for result in session.run(graph, [fixed, free], {shape: [3, 2], default: [1]})] == [
        (3, 2),
        (1,),
    ]


def test_parts_are_registered_once_and_a_run_is_one_item_per_worker(sent, session):
    graph = tt.Graph()
    x = y = placeholder(graph)
    for step in range(30):
        with graph.device(f"/task:{step // 5 % 2}"):
            y = y + 1
    feeds = [session.put(np.zeros(size)) for size in (1, 2, 3, 3)]
    sent.clear()
    results = [session.run(graph, [y], {x: feed})[0] for feed in feeds]
    assert sent == {"register_graph": 2, "run_graph": 8}
    assert [result.shape for result in results] == [(1,), (2,), (3,), (3,)]
    assert (session.stats().ops, session.stats().round_trips) == (120, 0)
    assert_same(results[-1], np.full(3, 30.0))
    assert tensor_counts(session) == [4, 4, 0]
    del graph, x, y
    assert sent["drop_graph"] == 2


def test_edges_are_never_refused_and_cross_once(connect, two_device_cluster):
    session = connect(two_device_cluster, placement_policy=tt.DevicePlacementPolicy.EXPLICIT)
    graph = tt.Graph()
    x = -placeholder(graph, device=session.devices[0])
    outputs = []
    for device in session.devices:
        with session.device(device):
            outputs.append(x * x + x)
    results = session.run(graph, outputs, {"x": np.full(10, 3.0)})
    assert [result.device for result in results] == session.devices
    assert [float(result[0]) for result in results] == [6] * 4
    assert session.stats().workers[1].peer_bytes_received == 80


def test_unplaced_ops_follow_the_scope_of_the_run_or_else_their_data(session):
    graph = tt.Graph()
    y = placeholder(graph) + np.ones(1000)
    feeds = {"x": session.put(1.0, "/task:2")}
    assert session.run(graph, [y], feeds)[0].device is session.devices[2]
    with session.device("/task:1"):
        assert session.run(graph, [y], feeds)[0].device is session.devices[1]


def test_a_large_constant_goes_up_once_and_with_its_graph(session):
    graph, value = tt.Graph(), np.ones(9 << 20)  # More than a message holds.
    total = graph.execute("Const", value=value, device="/task:1")[0].sum()
    value[:] = 0
    assert [float(session.run(graph, [total])[0]) for _ in range(3)] == [9 << 20] * 3
    assert session.stats().bytes_sent == value.nbytes
    del graph, total
    assert tensor_counts(session) == [0, 0, 0]


def test_tensors_and_variables_are_read_anew_on_each_run(session):
    graph, tensor, variable = tt.Graph(), session.put(1.0), tt.Variable(10.0, device="/task:1")
    total = tensor + placeholder(graph) + variable
    assert float(session.run(graph, [total], {"x": 100})[0]) == 111
    tensor += 1
    variable.assign(20)
    assert float(session.run(graph, [total], {"x": variable})[0]) == 42


def test_a_graph_with_its_own_variable_serves_several_sessions(connect, container):
    graph = tt.Graph()
    (handle,) = graph.execute("VarHandleOp", dtype="int32", shape=[], container=container, device="/task:1")
    start = graph.op_builder("AssignVariableOp").add_input(handle).add_input(0).build()
    bump = graph.op_builder("AssignAddVariableOp").add_input(handle).add_input(1).set_device("/task:2").build()
    read = graph.op_builder("ReadVariableOp").add_input(handle).add_control_input(bump).build().output(0)
    first, second = connect(), connect()
    first.run(graph, [], targets=start)
    assert [int(session.run(graph, [read])[0]) for session in (first, second, first)] == [1, 2, 3]
    assert len(second.run(graph, [handle])[0].handle.resource_dtypes_and_shapes) == 1


def test_a_failed_assert_stops_what_it_guards_on_another_worker(session):
    graph, counter = tt.Graph(), tt.Variable(0, device="/task:1")
    x = placeholder(graph, device="/task:0")
    check = graph.op_builder("Assert").add_input(x > 0).add_input_list([x]).build()
    line = inspect.currentframe().f_lineno - 1
    bump = graph.op_builder("AssignAddVariableOp").add_input(counter).add_input(1).add_control_input(check).build()
    guarded = graph.op_builder("Const").set_attr("value", 7).add_control_input(bump).set_device("/task:2").build()
    fetches = [guarded.output(0), -x]
    assert int(session.run(graph, fetches, {x: 1})[0]) == 7
    stopped, unguarded = session.run(graph, fetches, {x: -2})
    with pytest.raises(InvalidArgumentError, match=rf"test_graphs.py:{line}.*assertion failed: \[-2.0\]"):
        stopped.numpy()
    assert (float(unguarded), int(counter)) == (2, 1)


def test_a_synchronous_run_raises_for_its_targets(connect):
    graph = tt.Graph()
    check = graph.op_builder("Assert").add_input(False).add_input_list([1]).build()
    with pytest.raises(InvalidArgumentError, match="assertion failed"):
        connect(asynchronous=False).run(graph, [], targets=[check])


def test_a_graph_may_wait_on_a_staging_area(session, container):
    graph, area = tt.Graph(), {"dtypes": ["int64"], "container": container, "device": "/task:0"}
    with graph.device("/task:1"):
        y = graph.execute("Unstage", **area)[0] * 2
    results = [session.run(graph, [y])[0] for _ in range(3)]
    session.stats()
    for number in range(3):
        session.execute("Stage", [number], **area)
    assert list(map(int, results)) == [0, 2, 4]


@pytest.mark.parametrize("seed", range(10))
def test_random_graphs_agree_with_numpy(session, seed):
    choose, graph = random.Random(seed), tt.Graph()
    local, outputs = [np.arange(4.0)], [placeholder(graph)]
    for _ in range(60):
        ufunc, picks = choose.choice([np.add, np.subtract, np.maximum]), choose.choices(range(len(local)), k=2)
        with graph.device(choose.choice([None, *session.devices])):
            outputs.append(ufunc(*(outputs[pick] for pick in picks)))
        local.append(ufunc(*(local[pick] for pick in picks)))
    for _ in range(3):
        picks = choose.choices(range(len(local)), k=4)
        for result, pick in zip(
            session.run(graph, [outputs[pick] for pick in picks], {"x": local[0]}), picks, strict=True
        ):
            assert_same(result, local[pick])


def test_names():
    graph = tt.Graph()
    graph.op_builder("NoOp", "NoOp_1").build()
    assert [graph.op_builder("NoOp").build().name for _ in range(2)] == ["NoOp", "NoOp_2"]
    output = placeholder(graph, "scope/x")
    assert (output.name, output.operation.type) == ("scope/x:0", "Placeholder")
    assert graph.operation("scope/x").output(0).name == output.name
    assert len(graph.operations) == 4


BUILD_MISTAKES = {
    "taken name": (lambda g, x: g.op_builder("Neg", "x").add_input(x), "already has"),
    "bad name": (lambda g, x: g.op_builder("Neg", "a:0").add_input(x), "not a name"),
    "attr": (lambda g, x: g.op_builder("Neg").add_input(x).set_attr("fast", True), "no attr"),
    "attr twice": (
        lambda g, x: g.op_builder("Cast").add_input(x).set_attr("DstT", "i4").set_attr("DstT", "f4"),
        "twice",
    ),
    "dtype": (lambda g, x: g.op_builder("Invert").add_input(x), "cannot be float64"),
    "shape": (lambda g, x: g.op_builder("AddV2").add_input(x).add_input([1, 2, 3]), "broadcast"),
    "count": (lambda g, x: g.op_builder("AddV2").add_input(x), "takes 2 inputs"),
    "list": (lambda g, x: g.op_builder("Neg").add_input_list([x]), "add_input"),
    "device": (lambda g, x: g.op_builder("Neg").add_input(x).set_device("there"), "not a device name"),
    "other graph": (lambda g, x: g.op_builder("Neg").add_input(placeholder(tt.Graph())), "not an output of this"),
    "control": (
        lambda g, x: g.op_builder("NoOp").add_control_input(tt.Graph().op_builder("NoOp").build()),
        "not an op",
    ),
}


@pytest.mark.parametrize("name", BUILD_MISTAKES)
def test_mistakes_raise_at_build_and_add_nothing(name):
    mistake, cause = BUILD_MISTAKES[name]
    graph = tt.Graph()
    builder = mistake(graph, placeholder(graph, shape=[2]))
    with pytest.raises(InvalidArgumentError, match=cause):
        builder.build()
    with pytest.raises(NotFoundError):
        graph.op_builder("Nothing").build()
    assert len(graph.operations) == 1


@pytest.mark.parametrize(
    ("fetch", "feeds", "cause"),
    [
        ("z:0", {}, "no op named 'z'"),
        ("x:1", {}, "has 1 outputs"),
        ("y:0", {"x": np.ones((1, 2), "float32")}, "must be float64"),
        ("y:0", {"x": [1, 2]}, r"must have shape \(None, 2\)"),
        ("y:0", {"x": np.ones((2, 2))}, "AddV2 'y'.*broadcast"),
        ("y:0", {"x": [[1, 2]], "x:0": [[1, 2]]}, "twice"),
        ("far:0", {"x": [[1, 2]]}, "Neg 'far'.*No device matches"),
    ],
)
def test_mistakes_in_a_run_raise_at_the_call(session, fetch, feeds, cause):
    graph = tt.Graph()
    x = placeholder(graph, shape=[None, 2])
    graph.op_builder("AddV2", "y").add_input(x).add_input(np.ones((3, 2))).build()
    graph.op_builder("Neg", "far").add_input(x).set_device("/job:elsewhere").build()
    with pytest.raises(InvalidArgumentError, match=cause):
        session.run(graph, [fetch], feeds)
    assert_same(session.run(graph, ["y"], {x: [[1, 2]]})[0], [[2.0, 3.0]] * 3)
