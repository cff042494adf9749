"""A worker under `--tensorflow`, called by hand: orders of arrival, ends of calls, and limits."""

import contextlib
import json
import queue
import time

import numpy as np
import psutil
import pytest

import teletensor as tt
from teletensor.common import tensorflow as protocol
from teletensor.common.addresses import parse_address
from teletensor.common.transport import open_channel
from teletensor.protos import tensorflow_pb2 as tf
from teletensor.server.sessions.registry import MAX_SESSIONS
from teletensor.server.tensorflow.callback_server import MAX_WAITING_CALLS
from teletensor.server.tensorflow.frames import MAX_DEPTH
from teletensor.server.tensorflow.queues import MAX_UNANSWERED
from teletensor.server.tensorflow.rendezvous import MAX_UNRECEIVED
from tests.support.helpers import describe, eventually, frozen, memory_used, status
from tests.support.ops import harness
from tests.support.tensorflow import raw_client as raw
from tests.support.tensorflow.raw_client import const, func, function, handle, node, op, put, refused, release, types

MIB = 1 << 20
INT64 = 9


@pytest.fixture(scope="module")
def local():
    with tt.LocalCluster(2, [harness.FLAG], tensorflow=True, memory_limit=64 * MIB, allow_peer="127.0.0.1") as cluster:
        yield cluster


@pytest.fixture
def create(local):
    """Makes contexts, and fails a test after which the workers still hold anything."""
    with contextlib.ExitStack() as stack:
        channels = [stack.enter_context(open_channel(parse_address(address))) for address in local.addresses]

        def create_context(task=0, **fields):
            context = raw.Context(channels[task], task, **{"addresses": local.addresses} | fields)
            stack.callback(context.close)
            return context

        yield create_context
    assert [describe(local, task).sessions for task in (0, 1)] == [0, 0]
    eventually(lambda: all(memory_used(local, task) < MIB for task in (0, 1)), "the memory was freed")


@pytest.fixture
def context(create):
    return create()


@pytest.fixture
def area(container):
    return {"dtypes": types(INT64), "container": container}


def is_idle(pid):
    before = sum(psutil.Process(pid).cpu_times()[:2])
    time.sleep(0.2)
    return sum(psutil.Process(pid).cpu_times()[:2]) - before < 0.015


def test_a_reply_has_one_shape_for_each_output(context):
    items = [put(9, np.ones((4, 3))), op(2, "Unpack", handle(9), num=4), op(5, "NoOp")]
    replies = context.enqueue(*items, op(3, "VarHandleOp", dtype={"type": 1}, shape={"shape": {}}))
    assert [list(map(raw.shape, reply.shape)) for reply in replies] == [[], [(3,)] * 4, [], [()]]


@pytest.mark.slow
def test_the_status_shows_a_context_and_what_it_waits_for(local, context, area):
    context.enqueue(put(1, np.ones(100)))
    stream = context.stream(op(2, "Unstage", **area))
    shown = {}

    def has_parked():
        shown.update(json.loads(status(None, "--json", "--timeout=60", local.addresses[0])[1])["workers"][0])
        return len(shown["parked_ops"]) == 2

    eventually(has_parked, "the op and its reply parked")
    assert [(it["protocol"], it["bytes"]) for it in shown["sessions"]] == [("tensorflow", 800)]
    assert [it["op_type"] for it in shown["parked_ops"]] == ["Unstage", "(a reply)"]
    assert shown["parked_ops"][0]["waits_for"].startswith("an element from staging area ''")
    stream.cancel()


def test_a_worker_takes_its_name_from_each_context(create):
    context = create()
    server = {"job_name": "ps", "task_index": 7}
    (named,) = context.call(protocol.CREATE_CONTEXT, context_id=5, server_def=server).device_attributes
    context.call(protocol.CLOSE_CONTEXT, context_id=5)
    assert (named.name, named.incarnation) == ("/job:ps/replica:0/task:7/device:CPU:0", context.devices[0].incarnation)
    with refused("INVALID_ARGUMENT", "two addresses"):
        context.call(protocol.CREATE_CONTEXT, server_def=server)


def test_a_handle_is_found_by_its_device_and_not_its_op_device(context):
    context.enqueue(put(1, 5))
    assert context.compute("Neg", handle(1, device=raw.device(0), op_device=raw.device(1))) == -5


def test_unknown_handles_and_functions_may_be_dropped(context):
    context.enqueue(release(7))
    assert len(context.enqueue(release(-1, -1), tf.QueueItem(remove_function={"function_name": "f"}))) == 2


def test_a_failure_ends_its_stream_after_earlier_answers(context):
    stream = context.stream(put(1, 0), op(2, "FloorDiv", 1, handle(1)), put(3, 3))
    next(stream)
    with refused("INVALID_ARGUMENT", "FloorDiv"):
        next(stream)
    assert context.read(1) == 0
    with refused("INVALID_ARGUMENT", "FloorDiv"):
        context.read(2)
    with refused("INVALID_ARGUMENT", "no tensor"):
        context.read(3)


def test_a_stream_that_is_closed_still_answers(context, area):
    stream = context.stream(op(1, "Unstage", **area), op(2, "Neg", handle(1)))
    stream.close()
    context.enqueue(op(3, "Stage", 4, **area))
    assert len(list(stream)) == 2
    assert context.read(2) == -4


def test_a_read_may_come_before_or_after_its_send(context):
    early = context.receive("early")
    context.enqueue(op(1, "_Send", 1, **context.edge("early")), op(2, "_Send", 2, **context.edge("late")))
    assert [raw.array(read.result().tensor) for read in (early, context.receive("late"))] == [1, 2]


def test_a_read_whose_send_was_lost_with_a_stream_gets_that_error(context):
    with refused("INVALID_ARGUMENT"):
        next(context.stream(op(1, "FloorDiv", 1, 0), op(2, "_Send", handle(1), **context.edge("lost"))))
    with refused("INVALID_ARGUMENT", "FloorDiv"):
        context.receive("lost").result()


def test_a_read_of_another_incarnation_is_aborted(context):
    context.devices[0].incarnation ^= 1
    with refused("ABORTED", "incarnation"):
        context.receive("x").result()


@pytest.mark.parametrize("is_in_function", [False, True])
def test_a_cancelled_unstage_takes_no_element(context, area, is_in_function):
    mark = area | {"shared_name": "mark"}
    nodes = [node("m", "Stage", "x", **mark), node("u", "Unstage", "^m", **area)]
    context.enqueue(function("take", ["x"], nodes, ["u:values:0"]))
    items = [op(1, "take", 0)] if is_in_function else [op(1, "Unstage", **area), op(2, "Stage", 0, **mark)]
    stream = context.stream(*items)
    context.compute("Unstage", **mark)
    stream.cancel()
    context.call(protocol.WAIT_QUEUE_DONE)
    context.enqueue(op(3, "Stage", 7, **area))
    assert context.compute("Unstage", **area) == 7


def test_a_function_keeps_its_place_among_the_ops_on_a_variable(context, area):
    scalar = {"dtype": {"type": INT64}}
    double = [node("r", "ReadVariableOp", "v", **scalar), node("a", "AssignAddVariableOp", "v", "r:value:0")]
    stream = context.stream(
        function("double", ["v"], double, [], effects=["a"]),
        op(1, "VarHandleOp", shape={"shape": {}}, container=area["container"], **scalar),
        op(2, "Unstage", **area),
        op(3, "AssignVariableOp", handle(1), handle(2)),
        op(4, "double", handle(1)),
        op(5, "AssignAddVariableOp", handle(1), 1),
        op(-1, "ReadVariableOp", handle(1), **scalar),
    )
    stream.close()
    assert [len(next(stream).queue_response) for _ in range(2)] == [1, 1]
    context.enqueue(op(6, "Stage", 10, **area))
    assert raw.array(list(stream)[-1].queue_response[0].tensor[0]) == 21


def test_a_waiting_node_holds_up_no_other(create):
    first = create()
    second = create(1, context_id=first.id)
    there, back = first.edge("there", raw.device(1)), second.edge("back", raw.device(0))
    ask = [node("r", "_Recv", **back), node("s", "_Send", "x", **there)]
    reply = [node("s", "_Send", "n:y:0", **back), node("n", "Neg", "r:tensor:0"), node("r", "_Recv", **there)]
    first.enqueue(function("ask", ["x"], ask, ["r:tensor:0"]))
    second.enqueue(function("reply", [], reply, []))
    calls = first.component(op(1, "ask", [3, 4]), 8, output_num=[5]), second.component(op(1, "reply"), 8)
    assert [list(map(raw.shape, call.result().shape)) for call in calls] == [[(2,)], []]
    assert first.read(1, 5) == [-3, -4]


def test_a_failed_component_fails_its_readers_and_ends_its_waits(context, area):
    nodes = [
        node("wait", "Unstage", **area),
        node("d", "FloorDiv", "x", "x"),
        node("s", "_Send", "d:z:0", **context.edge("a")),
    ]
    context.enqueue(function("f", ["x"], nodes, ["wait:values:0"]))
    early = context.receive("a", step_id=9)
    for call in context.component(op(1, "f", 0), 9), early:
        with refused("INVALID_ARGUMENT", "FloorDiv"):
            call.result()
    with refused("INVALID_ARGUMENT", "FloorDiv"):
        context.receive("late", step_id=9).result()
    context.call(protocol.WAIT_QUEUE_DONE)


def test_a_name_has_one_body(context):
    first, second = (function("f", [], [const("c", value)], ["c:output:0"]) for value in (1, 2))
    context.enqueue(first, first)
    with refused("INVALID_ARGUMENT", "another function"):
        context.enqueue(second)
    assert context.compute("f") == 1
    context.enqueue(tf.QueueItem(remove_function={"function_name": "f"}))
    context.enqueue(second)
    assert context.compute("f") == 2


def test_a_call_may_come_after_its_functions_removal_but_not_long_after(context):
    def register_and_remove(name, value):
        body = function(name, [], [const("c", value)], ["c:output:0"])
        context.enqueue(body, tf.QueueItem(remove_function={"function_name": name}))

    register_and_remove("f", 1)
    assert context.compute("f") == 1
    for number in range(5):
        register_and_remove(f"g{number}", np.zeros(MIB, np.int8))
    with refused("NOT_FOUND"):
        context.component(op(1, "f"), 10).result()


def test_a_long_loop_ends_with_its_result(context):
    context.enqueue(*raw.loop_functions(5000))
    assert context.compute("count", 0) == 5000


@pytest.mark.parametrize(
    ("name", "ending"),
    [("count", "cancel"), ("count", "close"), ("count", "expire"), ("tree60", "cancel"), ("tree60", "close")],
)
def test_an_endless_function_ends_with_its_call_or_context(local, create, area, name, ending):
    bystander, context = create(), create(keep_alive_secs=5 * (ending == "expire"))
    trees = [function("tree0", ["x"], [], ["x"])] + [
        function(f"tree{n + 1}", ["x"], [node("a", f"tree{n}", "x"), node("b", f"tree{n}", "a:out0:0")], ["b:out0:0"])
        for n in range(60)
    ]
    nodes = [node("mark", "Stage", "x", **area), node("call", name, "x", "^mark")]
    context.enqueue(*raw.loop_functions(2**62), *trees, function("f", ["x"], nodes, ["call:out0:0"]))
    stream = context.stream(op(1, "f", 0))
    assert bystander.compute("Unstage", **area) == 0
    assert bystander.compute("Neg", 1) == -1
    if ending == "cancel":
        stream.cancel()
        assert context.compute("Neg", 1) == -1
    else:
        if ending == "close":
            context.call(protocol.CLOSE_CONTEXT)
        with refused("ABORTED", "context"):
            next(stream)
    eventually(lambda: is_idle(local.pids[0]), "the worker stopped")


def test_a_context_expires_unless_it_is_kept_alive(local, create):
    kept, idle = create(keep_alive_secs=5), create(keep_alive_secs=5)
    read = idle.receive("never")
    eventually(lambda: kept.call(protocol.KEEP_ALIVE) and describe(local, 0).sessions == 1, "the context expired")
    for call in read, idle.begin(protocol.KEEP_ALIVE):
        with refused("ABORTED", "expired"):
            call.result()
    assert kept.compute("Neg", 1) == -1


def test_the_end_of_a_context_frees_all_that_it_holds(create):
    first, second = create(), create()
    fill = op(1, "Range", 0, 5 * MIB, 1)
    first.enqueue(fill)
    first.enqueue(function("f", ["x"], [node("s", "_Send", "x", **first.edge("x"))], []))
    first.component(op(2, "f", handle(1)), 4).result()
    with refused("RESOURCE_EXHAUSTED"):
        second.enqueue(fill)
    first.close()
    eventually(lambda: not second.begin(protocol.ENQUEUE, queue=[fill]).exception(), "the memory was freed")


def test_views_follow_one_another(context):
    with refused("INVALID_ARGUMENT"):
        context.call(protocol.UPDATE_CONTEXT, context_view_id=2)
    context.call(protocol.UPDATE_CONTEXT, context_view_id=1)
    context.call(protocol.CLOSE_CONTEXT, context_view_id=0)
    assert context.call(protocol.KEEP_ALIVE).context_view_id == 1


def test_named_resources_are_shared_unless_a_context_is_isolated(create, area):
    create().enqueue(op(1, "Stage", 1, **area))
    assert create(clear_existing_contexts=True).compute("StageSize", **area) == 1
    assert create(config={"isolate_session_state": True}).compute("StageSize", **area) == 0


@pytest.mark.slow
def test_contexts_count_as_sessions(local, create):
    with tt.EagerSession(local.addresses[:1]):
        contexts = [create() for _ in range(MAX_SESSIONS - 1)]
        with refused("RESOURCE_EXHAUSTED", "sessions"):
            create()
        with pytest.raises(tt.errors.ResourceExhaustedError):
            tt.EagerSession(local.addresses[:1])
        contexts[0].close()
        create()


@pytest.mark.parametrize("size", [MIB // 2, 8 * MIB])
@pytest.mark.parametrize("holder", ["handles", "rendezvous", "function"])
@pytest.mark.slow
def test_the_memory_limit_holds(context, holder, size):
    count, value = 80 * MIB // size, np.ones(size, np.int8)
    nodes = [node(f"n{n}", "Neg", "x") for n in range(count)]
    context.enqueue(put(1, value), function("f", ["x"], nodes, [f"n{n}:y:0" for n in range(count)]))
    sends = [[op(2, "Neg", handle(1)), op(3, "_Send", handle(2), **context.edge(f"{n}"))] for n in range(count)]
    items = {
        "handles": [put(2 + n, value) for n in range(count)],
        "rendezvous": [item for pair in sends for item in pair],
        "function": [op(2, "f", handle(1))],
    }
    with refused("RESOURCE_EXHAUSTED", "memory-limit"):
        list(context.stream(*items[holder]))


def test_what_passes_through_functions_and_peers_is_freed_at_once(create):
    first = create()
    second = create(1, context_id=first.id)
    edge = first.edge("x", raw.device(1))
    first.enqueue(put(1, np.ones(20 * MIB, np.int8)))
    nodes = [node("r", "_Recv", **edge), node("n", "Neg", "r:tensor:0")]
    second.enqueue(function("f", [], nodes, ["n:y:0"]))
    for _ in range(5):
        call = second.begin(protocol.ENQUEUE, queue=[op(2, "f")])
        first.enqueue(op(2, "Neg", handle(1)), op(3, "_Send", handle(2), **edge), release(2))
        assert raw.shape(call.result().queue_response[0].shape[0]) == (20 * MIB,)
        second.enqueue(release(2))


def test_a_short_constant_cannot_fill_the_worker(context):
    for dtype in raw.FLOAT, raw.STRING:
        vast = {"dtype": dtype, "tensor_shape": {"dim": [{"size": 1 << 40}]}}
        with refused("RESOURCE_EXHAUSTED"):
            context.enqueue(op(1, "Const", value={"tensor": vast}))


def test_functions_are_bounded(context):
    def register(number):
        item = function(f"f{number}", [], [], [])
        item.register_function.function_def.signature.output_arg.extend([tf.OpDef.ArgDef()] * 250_000)
        context.enqueue(item)

    register(0), register(1)
    with refused("RESOURCE_EXHAUSTED", "their limit"):
        register(2)
    context.enqueue(tf.QueueItem(remove_function={"function_name": "f0"}))
    register(2)


def test_nesting_is_bounded(context):
    call = {"f": func("again"), "Tout": types(INT64)}
    context.enqueue(function("again", ["x"], [node("c", "PartitionedCall", "x", **call)], ["c:output:0"]))
    with refused("RESOURCE_EXHAUSTED", f"{MAX_DEPTH} nested"):
        context.compute("again", 1)


def test_tensors_that_nobody_receives_are_bounded(context):
    nodes = [node(f"s{n}", "_Send", "x", **context.edge(f"{n}")) for n in range(1024)]
    context.enqueue(function("f", ["x"], nodes, []))
    for step in range(1, MAX_UNRECEIVED // 1024 + 1):
        context.component(op(1, "f", 1), 100 + step).result()
    with refused("RESOURCE_EXHAUSTED", "not received"):
        context.component(op(1, "f", 1), 100).result()
    context.enqueue(tf.QueueItem(cleanup_function={"step_id": 101}))
    context.component(op(1, "f", 1), 101).result()


@pytest.mark.slow
def test_calls_that_wait_are_bounded(context):
    reads = [context.receive(f"{n}") for n in range(MAX_WAITING_CALLS + 1)]
    ended = queue.SimpleQueue()
    for read in reads:
        read.add_done_callback(ended.put)
    with refused("RESOURCE_EXHAUSTED", "wait"):
        ended.get().result()
    context.call(protocol.CLOSE_CONTEXT)
    assert sum(read.code().name == "ABORTED" for read in reads) == MAX_WAITING_CALLS


def test_what_is_unanswered_is_bounded(context, area):
    with refused("RESOURCE_EXHAUSTED", "unanswered"):
        context.enqueue(op(1, "Unstage", **area), *[release(2)] * (MAX_UNANSWERED - 1))


def test_only_allowed_peers_are_dialled(local, create):
    holder = create(1)
    holder.enqueue(put(1, 6))
    theirs = handle(1, device=raw.device(1), dtype=INT64)
    unlisted = [address.replace("127.0.0.1", "localhost") for address in local.addresses]
    with refused("PERMISSION_DENIED", "--allow-peer"):
        create(context_id=holder.id, addresses=unlisted).compute("Neg", theirs)
    assert create(context_id=holder.id).compute("Neg", theirs) == -6


@pytest.mark.slow
def test_a_frozen_peer_is_given_up(local, create):
    holder = create(1)
    context, theirs = create(context_id=holder.id), handle(1, device=raw.device(1), dtype=INT64)
    holder.enqueue(put(1, 6))
    assert context.compute("Neg", theirs) == -6
    with frozen(local.pids[1]), refused("UNAVAILABLE", "frozen"):
        context.compute("Neg", theirs)
    assert context.compute("Neg", theirs) == -6
