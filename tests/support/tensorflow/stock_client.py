"""A stock TensorFlow client, and what it must be able to do. Each line of stdin names a scenario and a mode.

Its cluster is two of our workers, with two devices each, and a stock one.
"""

import faulthandler
import gc
import json
import sys
import threading
import traceback
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import teletensor as tt
from tests.support.helpers import describe, eventually

OURS, OTHER, STOCK, CLIENT = "/job:worker/task:0", "/job:worker/task:1", "/job:stock/task:0", "/job:localhost/task:0"
SECOND_DEVICE = f"{OURS}/device:CPU:1"
PAIRS = [(OURS, OTHER), (OURS, STOCK), (STOCK, OURS), (OURS, SECOND_DEVICE)]
DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 bfloat16 float16 float32 float64 complex64 complex128"
workers = SimpleNamespace(addresses=sys.argv[1:], token=None)


def same(tensor, expected):
    np.testing.assert_array_equal(tensor.numpy(), expected)


def on(device, value):
    with tf.device(device):
        return tf.identity(tf.constant(value))


def variable_on(device, value):
    with tf.device(device):
        variable = tf.Variable(value)
    context.async_wait()  # Nothing else orders its first assignment before another task's use of it.
    return variable


def fails(kind, match, compute):
    def read():
        result = compute()
        # Or the read could overtake the failure, and be called cancelled or complain of a missing tensor.
        context.async_wait()
        result.numpy()

    with pytest.raises(kind, match=match):
        read()
    context.async_clear_error()


def test_values_of_every_dtype_come_back():
    for name in DTYPES.split():
        for shape in (), (2, 3), (0, 4):
            value = np.arange(np.prod(shape)).reshape(shape).astype(tf.as_dtype(name).as_numpy_dtype)
            np.testing.assert_array_equal(on(OURS, value).numpy(), value, strict=bool(shape))
    for text in b"", [[b"ab", b"\0\xff"], [b"", b"c" * 300]]:
        assert np.array(on(SECOND_DEVICE, text).numpy(), object).tolist() == text


def test_ops_give_their_shapes_and_devices():
    with tf.device(SECOND_DEVICE):
        x = tf.reshape(tf.range(6.0), (2, 3))
        product, (left, right) = x @ tf.transpose(x), tf.split(x, [1, 2], axis=1)
        found = tf.where(x > 3)
    assert product.device == "/job:worker/replica:0/task:0/device:CPU:1"
    assert (left.shape, right.shape, found.shape) == ((2, 1), (2, 2), (2, 2))
    same(product, [[5, 14], [14, 50]])
    same(product + 1, [[6, 15], [15, 51]])  # Outside a scope, it goes by a component function.


def test_variables_are_distinct_and_keep_the_order_of_their_updates():
    first, second = variable_on(OURS, [1.0, 2.0]), variable_on(OURS, [5.0, 6.0])
    with tf.device(OURS):
        before = first.read_value()
        for _ in range(50):
            first.assign_add([1.0, 1.0])
        second.scatter_nd_update([[1]], [0.0])
    same(before, [1, 2])
    same(first, [51, 52])
    same(second, [5, 0])


def test_tensors_cross_between_tasks():
    for source, target in PAIRS:
        x = on(source, [1.0, 2.0])
        with tf.device(target):
            same(x * x + x, [2, 6])
            same(tf.identity(on(source, ["a", "bc"])), [b"a", b"bc"])


def test_an_unstage_waits_for_a_later_stage():
    with tf.device(OURS):
        (first,) = tf.raw_ops.Unstage(dtypes=[tf.int32], shared_name="later")
        for number in 1, 2:
            tf.raw_ops.Stage(values=[number], shared_name="later")
        (second,) = tf.raw_ops.Unstage(dtypes=[tf.int32], shared_name="later")
    same(first, 1)
    same(second, 2)


def test_a_native_session_shares_its_staging_areas():
    with tf.device(OURS):
        (x,) = tf.raw_ops.Unstage(dtypes=[tf.float64], shared_name="both")
    with tt.EagerSession(workers) as session:
        tt.StagingArea(["float64"], shared_name="both", device=session.devices[0]).put([np.arange(3.0)])
    same(x, [0, 1, 2])


def test_dropped_tensors_are_freed_even_in_thousands():
    def held():
        return describe(workers, 1).total.bytes

    with tf.device(OTHER):
        variable = tf.Variable(tf.zeros(1 << 20))
        pieces = [piece + 1 for piece in tf.unstack(tf.zeros((2, 1 << 20)))]
        pieces += tf.unstack(tf.zeros((5000, 256)))
        same(pieces[-1], np.zeros(256))
    assert held() > 16 << 20
    del variable, pieces
    gc.collect()
    eventually(lambda: held() < 1 << 20, "the tensors were freed")


def test_a_tape_spans_workers():
    weights = variable_on(OURS, [[1.0, 2.0], [3.0, 4.0]])
    with tf.device(OTHER):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.nn.relu(tf.constant([[1.0, 1.0]]) @ weights) ** 2)
        same(tape.gradient(loss, weights), [[8, 12], [8, 12]])


def test_errors_have_tensorflows_types_and_the_context_goes_on():
    x = on(OURS, [1, 2])
    with tf.device(OURS):
        fails(tf.errors.InvalidArgumentError, "FloorDiv.*zero", lambda: x // (x - 1))
        handle = tf.raw_ops.VarHandleOp(dtype=tf.int32, shape=[], shared_name="unset")
        fails(
            tf.errors.FailedPreconditionError,
            "no value",
            lambda: tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int32),
        )
        fails(tf.errors.ResourceExhaustedError, "memory-limit", lambda: tf.range(1 << 30))
        same(x + 1, [2, 3])


def test_a_read_raises_the_failure_of_its_op():
    with tf.device(OURS), context.execution_mode(context.SYNC):
        x, zero = tf.identity(1), tf.identity(0)
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"FloorDiv.*zero"):
            tf.raw_ops.FloorDiv(x=x, y=zero).numpy()
        context.async_clear_error()


def test_a_tensor_crosses_in_one_message_or_is_refused():
    with tf.device(OURS):
        assert tf.identity(np.ones((64 << 20) - 1024, np.int8)).numpy().all()
        fails(tf.errors.ResourceExhaustedError, "larger than max", lambda: tf.identity(np.ones(65 << 20, np.int8)))
        fails(tf.errors.ResourceExhaustedError, "Move it in slices", lambda: tf.fill([17 << 20], 1.0))


def test_what_stays_out_names_the_op_and_the_way_round():
    @tf.function
    def split_loop(x):
        for _ in tf.range(3):
            with tf.device(OURS):
                x = x * 2
            with tf.device(OTHER):
                x = x + 1
        return x

    fails(tf.errors.UnimplementedError, "in a loop: .*around the call", lambda: split_loop(tf.constant(1.0)))
    with tf.device(OURS):
        same(split_loop(tf.constant(1.0)), 15)
        fails(
            tf.errors.UnimplementedError,
            r"(Dataset|Iterator)\w*: .*Model.fit",
            lambda: next(iter(tf.data.Dataset.range(3))),
        )
        keys = {"group_size": 1, "group_key": 1, "instance_key": 1, "ordering_token": []}
        fails(
            tf.errors.UnimplementedError,
            "CollectiveReduceV2: .*reduce them there",
            lambda: tf.raw_ops.CollectiveReduceV2(input=[1.0], merge_op="Add", final_op="Id", **keys),
        )
        fails(
            tf.errors.UnimplementedError,
            "TensorList.*TensorArray",
            lambda: tf.function(lambda x: tf.map_fn(tf.square, x))(tf.ones(3)),
        )
        fails(tf.errors.UnimplementedError, "StringLength: .*outside", lambda: tf.strings.length(["a"]))


def test_constants_in_functions_have_typed_forms():
    def constants():
        kinds = list(map(tf.as_dtype, DTYPES.split()))
        numbers = [np.array(number).astype(kind.as_numpy_dtype) for kind in kinds for number in (0, -3)]
        listed = [tf.compat.v1.constant([1, 2], kind, shape=(2, 2)) for kind in (tf.half, tf.complex64)]
        texts = [tf.constant("x" * 200, shape=(3,)), tf.constant(["a", ""])]
        return [tf.constant(number.item(), number.dtype, shape=(2, 3)) for number in numbers] + texts + listed

    function = tf.function(constants)
    with tf.device(OURS):
        found = function()
    for tensor, expected in zip(found, function(), strict=True):
        np.testing.assert_array_equal(tensor.numpy(), expected.numpy(), strict=True)


def test_a_whole_function_has_loops_branches_and_calls():
    @tf.function
    def collatz(n):
        return n // 2 if n % 2 == 0 else 3 * n + 1

    steps = variable_on(OURS, 0)

    @tf.function
    def highest(n):
        peak = n
        while n > 1:
            n = collatz(n)
            peak = tf.maximum(peak, n)
            steps.assign_add(1)
        return peak, tf.switch_case(steps % 3, [lambda: 10, lambda: 11, lambda: 12])

    with tf.device(OURS):
        peak, case = highest(tf.constant(27))
        same(steps, 111)
    same(peak, 9232)
    same(case, 10)


def test_a_tape_passes_through_a_function():
    x = on(OURS, [1.0, 2.0])
    with tf.device(OURS):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.function(lambda x: tf.reduce_sum(x * x * x))(x)
        same(tape.gradient(y, x), [3, 12])


def test_a_function_uses_tensors_and_variables_of_other_tasks():
    for runner, holder in [*PAIRS, (OURS, CLIENT)]:
        total, step = variable_on(holder, 1.0), on(holder, 2.0)

        @tf.function
        def add(step, times, total=total):
            for _ in tf.range(times):
                total.assign_add(step)
            return total * 10

        @tf.function
        def add_once(step, total=total):
            total.assign_add(step)
            return total * 10

        with tf.device(runner):
            same(add_once(step), 30)
            # A stock worker would split the loop across tasks.
            same(add_once(step) if runner == STOCK else add(step, tf.constant(1)), 50)
        same(total, 5)


def test_a_function_stages_where_it_says():
    @tf.function
    def produce(x):
        with tf.device(OTHER):
            tf.raw_ops.Stage(values=[x + 1], shared_name="pinned")
        return x

    with tf.device(OURS):
        same(produce(tf.constant(1)), 1)
    with tf.device(OTHER):
        same(tf.raw_ops.StageSize(dtypes=[tf.int32], shared_name="pinned"), 1)
        same(tf.raw_ops.Unstage(dtypes=[tf.int32], shared_name="pinned")[0], 2)


def test_components_pass_tensors_back_and_forth():
    for first, second in PAIRS:
        state = variable_on(first, 1.0)

        @tf.function
        def step(x, first=first, second=second, state=state):
            with tf.device(first):
                y = state * x
            with tf.device(second):
                z = tf.cond(y > 2, lambda: y + 1, lambda: y * 3)
            with tf.device(first):
                state.assign(z)
            return z + x

        assert [float(step(tf.constant(2.0))) for _ in range(3)] == [8, 15, 29]


def test_a_component_has_loops_within_loops_and_branches():
    def nested(x, count, total):
        for i in tf.range(count):
            if i % 2 == 0:
                for j in tf.range(i):
                    x = x * 0.5 + tf.cast(j, x.dtype)
            total.assign_add(i)
        return x + tf.cast(total, x.dtype)

    @tf.function
    def placed(*arguments):
        with tf.device(OURS):
            return nested(*arguments)

    here, there = tf.Variable(0), variable_on(OURS, 0)
    for count in 0, 7, 20:
        same(placed(on(OURS, 1.0), on(OURS, count), there), nested(tf.constant(1.0), tf.constant(count), here))
    # TensorFlow keeps the nodes that carry a value into a loop where that value is, and so splits this one.
    fails(tf.errors.UnimplementedError, "in a loop", lambda: placed(tf.constant(1.0), tf.constant(7), there))


def test_a_failure_in_a_function_is_its_callers():
    def checked(x):
        tf.debugging.Assert(x > 0, ["x is", x])
        return x

    @tf.function
    def spread(x):
        with tf.device(OURS):
            y = 6 // x
        with tf.device(OTHER):
            return y + 1

    with tf.device(OURS):
        fails(
            tf.errors.InvalidArgumentError,
            r"assertion failed: \[x is\] \[-1\]",
            lambda: tf.function(checked)(tf.constant(-1)),
        )
    fails(tf.errors.InvalidArgumentError, "zero", lambda: spread(tf.constant(0)))
    same(spread(tf.constant(2)), 4)


def test_threads_share_a_worker():
    def count(results, start):
        with tf.device(OURS):
            x = tf.constant(start)
            for _ in range(100):
                x += 1
        results.append(int(x))

    results = []
    threads = [threading.Thread(target=count, args=(results, start)) for start in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(results) == [100, 101, 102, 103]


def test_connecting_again_keeps_the_tensors():
    x = on(OURS, 1)
    context.async_wait()
    tf.config.experimental_connect_to_cluster(cluster)
    with tf.device(OURS):
        same(x + 1, 2)


server = tf.distribute.Server({"stock": ["localhost:0"]})
cluster = tf.train.ClusterSpec({"worker": workers.addresses, "stock": [server.target.removeprefix("grpc://")]})
tf.config.experimental_connect_to_cluster(cluster)
for line in sys.stdin:
    name, mode = line.split()
    faulthandler.dump_traceback_later(180, exit=True)  # One that hangs must not hold up the rest.
    try:
        tf.config.experimental.set_synchronous_execution(mode == "sync")
        globals()[name]()
        context.async_wait()
        print(json.dumps(""), flush=True)
    except BaseException:
        print(json.dumps(traceback.format_exc()), flush=True)
        context.async_clear_error()
    faulthandler.cancel_dump_traceback_later()
