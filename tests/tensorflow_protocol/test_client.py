"""Sessions on stock TensorFlow servers."""

import gc
import inspect
import json

import numpy as np
import pytest

import teletensor as tt
from teletensor import array_api as xp
from teletensor.client.tensorflow import server, transport
from teletensor.protos import tensorflow_pb2 as tf
from tests.support.helpers import assert_same, environment, eventually, failing, script, tensor_counts

pytestmark = pytest.mark.tensorflow
POLICY = tt.DevicePlacementPolicy


def server_of(session, task=0):
    return session._connection.links[task].stream.transport.server


def exists(connection, operand):
    """Asks the server itself."""
    probe = tf.Operation(id=-1, name="Rank", op_inputs=[operand], attrs={"T": tf.AttrValue(type=1)})
    try:
        connection.enqueue(tf.EnqueueRequest(context_id=connection.context_id, queue=[tf.QueueItem(operation=probe)]))
    except tt.errors.InvalidArgumentError:
        return False
    return True


def operand_of(tensor):
    tensor.numpy()
    return tensor.device.link.stream.transport.executor.intake.table[tensor.snapshot().handle.key].value.operand


def test_the_client_imports_no_tensorflow_and_does_not_listen(stock):
    code = """
        import sys, psutil
        with tt.EagerSession() as session:
            x = session.put(np.arange(3.0), "/job:ps")
            with session.device("/job:worker"):
                print((x * x).numpy().tolist(), "tensorflow" in sys.modules)
            print({it.status for it in psutil.Process().net_connections("inet")})
    """
    cluster = json.dumps({"ps": stock[:1], "worker": stock[1:]})
    with script(code, env=environment(TELETENSOR_CLUSTER=cluster, TELETENSOR_TOKEN="for workers")) as child:
        assert child.stdout.read().splitlines() == ["[0.0, 1.0, 4.0] False", "{'ESTABLISHED'}"]


def test_ops_run_by_name_and_by_builder(on_stock):
    assert [str(device) for device in on_stock.devices] == [
        f"/job:worker/replica:0/task:{task}/device:CPU:{number}" for task in (0, 1) for number in (0, 1)
    ]
    x = on_stock.put(np.float32([3, 1, 3, 2]))
    values, positions = on_stock.execute("Unique", x)
    assert_same(values + 1, np.float32([4, 2, 3]))
    assert_same(positions, np.int32([0, 1, 0, 2]))
    built = on_stock.op_builder("ConcatV2").add_input_list([x, values]).add_input(0).set_device("/task:1/cpu:1").build()
    assert built.output(0).device is on_stock.devices[3]
    assert_same(built.output(0), np.float32([3, 1, 3, 2, 3, 1, 2]))
    (reshaped,) = on_stock.execute("Reshape", x, on_stock.put(np.int32([1, 1])) + 1)
    assert_same(reshaped, np.float32([[3, 1], [3, 2]]))


def test_a_tensor_beyond_a_workers_message_limit_moves_whole(on_stock):
    value = np.arange((65 << 20) // 8)
    assert np.array_equal(on_stock.put(value).to_device("/task:1").numpy(), value)


def test_a_large_value_is_taken_as_it_is_at_the_call(on_stock):
    value = np.arange(1 << 19, dtype=">i4").reshape(2, -1).T
    expected, tensor = value.astype("int32"), on_stock.put(value)
    value[:] = 0
    tensor.numpy()[:] = 0
    assert_same(tensor, expected)


def test_a_tensor_beyond_protobufs_limit_is_refused(on_stock):
    with pytest.raises(tt.errors.ResourceExhaustedError, match="in parts"):
        on_stock.put(np.broadcast_to(np.int8(1), 2**31))


def test_placement_policies(stock):
    with tt.EagerSession(stock, placement_policy=POLICY.EXPLICIT) as session:
        x = session.put(np.ones(2))
        with pytest.raises(tt.errors.InvalidArgumentError, match="to_device"):
            session.execute("Neg", x, device="/task:1")
        assert_same(-x.to_device("/task:1"), -np.ones(2))
    with tt.EagerSession(stock, placement_policy=POLICY.WARN) as session, pytest.warns(tt.PlacementWarning):
        assert_same(session.execute("Neg", session.put(np.ones(2)), device="/task:1")[0], -np.ones(2))


def test_a_tensor_crosses_once_and_not_through_the_client(on_stock):
    x = xp.ones(1000, device=on_stock.devices[0])
    with on_stock.device("/task:1"):
        y = x + x * x
    del x
    stats = on_stock.stats()
    assert (stats.bytes_sent, stats.bytes_received) == (0, 0)
    assert [(it.peer_bytes_sent, it.peer_bytes_received) for it in stats.workers] == [(8000, 0), (0, 8000)]
    assert [(it.tensors, it.bytes) for it in stats.workers] == [(0, 0), (1, 8000)]
    assert_same(y, np.full(1000, 2.0))


def test_many_copies_cross_in_both_directions_at_once(on_stock):
    tensors = [on_stock.put(float(number), on_stock.devices[number % 4]) for number in range(16)]
    for _ in range(3):
        tensors = [x.to_device(on_stock.devices[on_stock.devices.index(x.device) - 2]) + 1 for x in tensors]
    assert [float(x) for x in tensors] == [number + 3 for number in range(16)]


def test_a_dropped_tensor_leaves_an_idle_server(on_stock):
    x = on_stock.put(np.ones(3, "float32")) + 1
    operand, connection = operand_of(x), server_of(on_stock)
    assert exists(connection, operand)
    del x
    eventually(lambda: not exists(connection, operand), "the release")
    eventually(lambda: not connection._outputs, "all releases")


def test_closing_ends_the_context(stock):
    with tt.EagerSession(stock) as session:
        x, old = session.put(np.ones(3, "float32")), server_of(session)
        operand = operand_of(x)
    probe = server.Server(transport.Channel(transport.DIALER, session._connection.links[0].address), old.task)
    probe.context_id = old.context_id
    with pytest.raises(server.CallFailed, match="dropped the session"):
        exists(probe, operand)
    probe.channel.close()


def test_ids_go_round_past_those_in_use(on_stock):
    connection = server_of(on_stock)
    connection._id = 0
    first = on_stock.put(1.0)
    on_stock.sync()
    connection._id = 2**31 - 3
    assert [float(x) for x in [first + number for number in range(5)]] == [1, 2, 3, 4, 5]
    assert float(first) == 1
    assert connection._id < 10


def test_a_failure_names_its_op_and_line_and_takes_only_its_dependents(on_stock):
    counter, x = tt.Variable(0), on_stock.put(np.int32([4, 6]))
    zeros, results = x * 0, []
    for step in range(40):
        counter += 1
        line = inspect.currentframe().f_lineno + 1
        (quotient,) = on_stock.execute("FloorDiv", x, zeros if step % 8 == 3 else x)
        results.append((quotient + step).to_device(on_stock.devices[step % 4]))
    for step, result in enumerate(results):
        if step % 8 == 3:
            where = rf"FloorDiv .*test_client.py:{line}\) failed on .*task:0.* at tensorflow://.*division by zero"
            with pytest.raises(tt.errors.InvalidArgumentError, match=where):
                result.numpy()
        else:
            assert_same(result, np.int32([1, 1]) + step)
    assert int(counter) == 40, "each update ran once"
    del counter, x, zeros, results, result, quotient
    gc.collect()
    assert tensor_counts(on_stock) == [0, 0]
    eventually(lambda: not server_of(on_stock)._outputs, "the releases")


def test_an_op_without_outputs_fails_alone_and_stops_what_it_controls(on_stock):
    counter = tt.Variable(0, device="/task:1")
    check = on_stock.op_builder("Assert").add_input(False).add_input_list([7]).build()
    on_stock.op_builder("AssignAddVariableOp").add_input(counter).add_input(10).add_control_input(check).build()
    counter += 1
    with pytest.raises(tt.errors.InvalidArgumentError, match=r"Assert .*\[7\]"):
        on_stock.sync()
    on_stock.sync()
    assert int(counter) == 1


def test_a_synchronous_session_raises_at_the_call(stock):
    with tt.EagerSession(stock, asynchronous=False) as session:
        with pytest.raises(tt.errors.InvalidArgumentError, match="division by zero"):
            failing(session)
        assert float(session.put(2.0) * 2) == 4


def test_what_a_server_cannot_do_says_so(on_stock, tmp_path):
    x = on_stock.put(np.eye(2))
    with pytest.raises(tt.errors.UnimplementedError, match=r"ArrayPinv .*test_client.py.*teletensor worker"):
        xp.linalg.pinv(x).numpy()
    with pytest.raises(tt.errors.UnimplementedError, match="teletensor worker"):
        tt.load(tmp_path / "weights")
    with pytest.raises(tt.errors.UnimplementedError, match="no kernel"):
        on_stock.execute("Round", x.astype("int8"))[0].numpy()
    with pytest.raises(tt.errors.UnimplementedError, match="by name"):
        on_stock.list_resources()
    with pytest.raises(tt.errors.UnimplementedError, match="TensorFlow's profiler"), on_stock.profile():
        pass


def test_variables(on_stock, stock, container):
    weights = tt.Variable(np.zeros(3, "float32"), device="/task:1", container=container, shared_name="weights")
    before = weights.read_value()
    weights.assign_add(on_stock.put(np.float32([1, 2, 3]), "/task:0"))
    on_stock.execute("ResourceScatterMul", weights, [2], 10)
    assert_same(weights * 2, np.float32([2, 4, 60]))
    assert_same(before, np.zeros(3, "float32"))
    with tt.EagerSession(stock) as other:
        names = {"device": other.devices[2], "container": container, "shared_name": "weights"}
        assert_same(tt.Variable(np.ones(3, "float32"), **names), np.float32([1, 2, 30]))
        for wrong in np.ones(4, "float32"), np.ones(3, "int32"):
            with pytest.raises(tt.errors.InvalidArgumentError, match="InitializeVariable"):
                tt.Variable(wrong, **names)
    on_stock.execute("AssignVariableOp", weights, np.ones(5, "float32"))
    with pytest.raises(tt.errors.InvalidArgumentError, match="ReadVariable"):
        weights.numpy()
    assert [float(it) for it in [tt.Variable(1.0), tt.Variable(2.0)]] == [1, 2]


def test_a_traced_training_step_over_two_servers_matches_numpy(on_stock):
    random = np.random.default_rng(0)
    x, first, second = (random.normal(size=shape) for shape in [(8, 4), (4, 5), (5,)])
    weights = [tt.Variable(first, device="/task:0"), tt.Variable(second, device="/task:1")]

    def loss(weights, x):
        hidden = xp.tanh(x @ weights[0])
        with on_stock.device("/task:1"):
            return xp.mean((hidden @ weights[1])[1:] ** 2)

    @tt.function
    def step(x):
        value, gradients = tt.value_and_grad(loss)([it.read_value() for it in weights], x)
        for variable, gradient in zip(weights, gradients, strict=True):
            variable.assign_sub(0.1 * gradient)
        return value

    for _ in range(3):
        hidden = np.tanh(x @ first)
        output = np.append(0, (hidden @ second)[1:])
        assert_same(step(on_stock.put(x)), np.sum(output**2) / 7, rtol=1e-9)
        pull = 0.1 * 2 * output / 7
        first, second = first - x.T @ (np.outer(pull, second) * (1 - hidden**2)), second - hidden.T @ pull


def test_a_graph_runs_across_servers(on_stock):
    graph = tt.Graph()
    x = graph.op_builder("Placeholder", "x").set_attr("dtype", "int32").build().output(0)
    halved = graph.op_builder("FloorDiv").add_input(8).add_input(x).set_device("/task:1").build().output(0)
    result = graph.op_builder("Neg").add_input(halved).set_device("/task:0").build().output(0)
    (bad,), (good,) = (on_stock.run(graph, [result], {x: value}) for value in ([0], [2, 4]))
    assert_same(good, np.int32([-4, -2]))
    with pytest.raises(tt.errors.InvalidArgumentError, match="FloorDiv"):
        bad.numpy()
