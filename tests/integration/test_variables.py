from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import teletensor as tt
from teletensor.errors import FailedPreconditionError, InvalidArgumentError
from tests.support.helpers import assert_same, describe, failing, tensor_counts


def test_updates_leave_earlier_reads_and_the_assigned_tensor_alone(session):
    initial = session.put(np.float32([1, 2])) * 1
    variable = tt.Variable(initial)
    reads = [variable.read_value()]
    for update in (variable.assign_add, variable.assign_sub, variable.assign, variable.assign_add):
        update([10, 10])
        reads.append(variable.read_value())
    assert [read.numpy().tolist() for read in reads] == [[1, 2], [11, 12], [1, 2], [10, 10], [20, 20]]
    assert_same(initial, np.float32([1, 2]))


def test_writing_to_a_read_leaves_the_variable_alone(session):
    variable = tt.Variable([1])
    read = variable.read_value()
    read += 1
    assert_same(variable, [1])


def test_a_variable_is_an_operand_and_a_resource_without_round_trips(session):
    variable = tt.Variable(np.float32([[1, 2], [3, 4]]), device=session.devices[1])
    variable += np.ones((2, 2), "float32")
    session.execute("ResourceScatterAdd", variable, [1], 10)
    results = [variable @ variable[0], 1 - variable.T, session.execute("Neg", variable)[0], np.sqrt(variable).sum()]
    assert [result.shape for result in results] == [(2,), (2, 2), (2, 2), ()]
    assert session.stats().round_trips == 0
    assert_same(results[0], np.float32([13, 73]))
    assert_same(session.execute("ResourceGather", variable, 1)[0], np.float32([14, 15]))
    with pytest.raises(TypeError, match="assign"):
        variable *= 2


def test_its_handle_describes_it(session):
    variable = tt.Variable(np.zeros((2, 3), "int32"), device="/task:2")
    raw = session.execute("VarHandleOp", dtype="float64", shape=[None])[0]
    for handle, dtype, sizes in ((variable.handle, 3, [2, 3]), (session.execute("Identity", raw)[0].handle, 2, [-1])):
        (described,) = handle.resource_dtypes_and_shapes
        assert (handle.dtype, described.dtype, [dim.size for dim in described.shape.dim]) == (20, dtype, sizes)
    assert variable.handle.device == str(session.devices[2])


def test_ops_run_where_the_variable_lives_and_the_policy_judges_their_other_inputs(connect):
    session = connect(placement_policy=tt.DevicePlacementPolicy.EXPLICIT)
    home, other, _ = session.devices
    variable = tt.Variable(1.0, device=home)
    with session.device(other):
        assert variable.assign_add(1).read_value().device is home
        with pytest.raises(InvalidArgumentError, match="to_device"):
            variable.assign(session.put(5.0))
    with pytest.raises(InvalidArgumentError, match="one device"):
        session.execute("ResourceApplyMomentum", variable, tt.Variable(0.0, device=other), 1, 1, 1)
    assert_same(variable, 2.0)


def test_a_resource_handle_is_neither_read_nor_copied(session):
    (handle,) = session.execute("VarHandleOp", dtype="float32", shape=[])
    with pytest.raises(InvalidArgumentError, match="no value to read"):
        handle.numpy()
    with pytest.raises(InvalidArgumentError, match="stays on its device"):
        handle.to_device("/task:1")
    with pytest.raises(FailedPreconditionError, match="never assigned"):
        session.execute("ReadVariableOp", handle)[0].numpy()


def test_a_failed_update_changes_nothing(session):
    variable = tt.Variable(np.int32([1, 2]))
    for value, cause in (
        ([1, 2, 3], "shape"),
        (np.float32([1, 2]), "float32"),
        ([0.5, 1], "variable is int32, but the value is float64"),
    ):
        with pytest.raises(InvalidArgumentError, match=cause):
            variable.assign(value)
    variable.assign_add(failing(session, "/task:1"))
    session.execute("ResourceScatterAdd", variable, [0, 2], 1)
    assert_same(variable, np.int32([1, 2]))
    with pytest.raises(InvalidArgumentError, match="FloorDiv") as raised:
        session.sync()
    assert "indices[1] = 2" in raised.value.__notes__[0]


def test_ops_on_one_variable_keep_their_order_while_others_go_ahead(session, container):
    gate = {"dtypes": ["int64"], "container": container, "device": "/task:1"}
    variable, bystander = tt.Variable(1), tt.Variable(1)
    variable.assign(session.execute("Unstage", **gate)[0])
    read = variable.assign_add(1).read_value()
    assert_same(bystander.assign_add(5), 6)
    session.execute("Stage", [10], **gate)
    assert_same(read, 11)


def test_updates_from_many_sessions_are_atomic(connect, container):
    # Large enough that NumPy lets go of the interpreter in the middle of each.
    ones = np.ones(20_000)

    def work(session):
        variable = tt.Variable(ones * 0, device=session.devices[0], container=container, shared_name="total")
        delta, spreads = session.put(ones), []
        for _ in range(200):
            read = variable.assign_add(delta).read_value()
            spreads.append(read.max() - read.min())
        assert float(sum(spreads)) == 0
        return variable

    with ThreadPoolExecutor(4) as pool:
        variables = list(pool.map(work, [connect() for _ in range(4)]))
    assert_same(variables[0], ones * 800)


def test_an_anonymous_variable_goes_with_its_last_handle(session, cluster):
    first, second = tt.Variable(np.zeros(1000)), tt.Variable(np.zeros(10))
    first.assign_add(np.ones(1000))
    assert_same(second, np.zeros(10))
    assert session.stats().workers[0].bytes == 8080
    del first
    assert tensor_counts(session) == [1, 0, 0]
    assert describe(cluster, 0).total.bytes == 80


def test_a_named_variable_outlives_its_session_until_it_is_deleted(connect, cluster, container):
    names = {"container": container, "shared_name": "wéights\n", "device": "/task:1"}
    with tt.EagerSession(cluster):
        tt.Variable(np.int8([1, 2]), **names).assign_add([1, 1])
    session = connect()
    attached = tt.Variable(np.int8([0, 0]), **names)
    assert_same(attached, np.int8([2, 3]))
    assert_same(tt.Variable(7, **names | {"device": "/task:2"}), 7)
    with pytest.raises(InvalidArgumentError, match=r"has shape \(2,\)"):
        tt.Variable(np.int8(0), **names)

    listed, _ = (resource for resource in session.list_resources() if resource.container == container)
    assert listed == tt.NamedResource("variable", str(attached.device), container, "wéights\n", 2, np.int8, (2,))
    session.delete_resource(listed)
    assert listed not in session.list_resources()
    with pytest.raises(FailedPreconditionError, match="deleted"):
        attached.numpy()
    assert_same(tt.Variable(0.5, **names), 0.5)


def test_a_variable_uses_the_newest_session_unless_its_device_or_value_has_one(connect):
    older, newer = connect(), connect()
    assert tt.Variable(1).device is newer.devices[0]
    assert tt.Variable(1, device=older.devices[1]).device is older.devices[1]
    assert tt.Variable(older.put(1, "/task:2")).device is older.devices[2]


def test_a_variable_needs_a_session():
    with pytest.raises(FailedPreconditionError, match="No session is open"):
        tt.Variable(1)


def test_seeded_random_ops_repeat_in_a_new_session(connect):
    def draws(session, **seeds):
        return [session.execute("RandomUniform", [4], dtype="float64", **seeds)[0].numpy().tolist() for _ in range(2)]

    first = draws(connect(), seed=1, seed2=2)
    assert first == draws(connect(), seed=1, seed2=2)
    assert first[0] != first[1]
    assert draws(connect()) != draws(connect())


def test_a_variable_reads_like_a_tensor_and_iterates_over_one_value(session):
    scalar, vector = tt.Variable(1.5), tt.Variable(np.zeros(3))
    assert (f"{scalar:.2f}", scalar.item(), len(vector), vector.size) == ("1.50", 1.5, 3, 3)
    for element in vector:
        vector += np.ones(3)
        assert float(element) == 0


def test_a_device_scope_chooses_its_own_session(connect):
    older, _ = connect(), connect()
    with older.device("/task:1"):
        assert tt.Variable(1).device is tt.StagingArea("int8").device is older.devices[1]
