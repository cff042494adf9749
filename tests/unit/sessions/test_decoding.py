"""Whatever a session is sent, the outcome is a result or a typed error, soon and with little memory."""

import contextlib
import copy
import importlib
import os
import resource
import struct
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from teletensor.common import dtypes, errors
from teletensor.common.device_names import parse_device_name
from teletensor.common.failure import Failure
from teletensor.common.packed import key_of
from teletensor.common.specs import spec_of
from teletensor.protos.operation_pb2 import Graph
from teletensor.protos.worker_pb2 import Item, SessionRequest
from teletensor.server.state.files.data_dir import DataDir
from tests.support import wire
from tests.support.bare_executor import Worker
from tests.support.fuzzing import UNTYPED, extremes, garble, generate, mutate, parsed, peak_memory, randoms
from tests.support.ops.calls import CALLABLE, STRATEGIES
from tests.support.ops.calls.files import FOLDER
from tests.support.ops.harness import Call, Resource, variable_of

MEMORY_LIMIT = 1 << 20
# A kernel may work in a wider dtype, and hold a few temporaries of its output's size.
MAX_ALLOCATED = 32 * MEMORY_LIMIT
MAX_SECONDS = 2
OP_ID = 100
DATA_DIR = DataDir(Path(FOLDER.name))


pytestmark = pytest.mark.filterwarnings("ignore:floating point number truncated")  # By SciPy, as it would locally.


@pytest.fixture(scope="module", autouse=True)
def capped_memory():
    """The cap turns a runaway allocation into a failed test, before it harms the machine."""
    importlib.import_module("scipy.special")  # Or the first kernel to need it would be charged for it.
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (2 << 30), before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


def new_worker(state=None):
    """Its peers are a mock, so that no address is dialled."""
    return Worker(MEMORY_LIMIT, state and state.session.resources, data_dir=DATA_DIR)


def check_outcome(worker, request):
    # The system measures, since NumPy tells tracemalloc even of allocations that the worker has refused.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    held, began = peak_memory(os.getpid()), time.thread_time()
    failures = worker.failures
    try:
        with np.errstate(all="ignore"):
            worker.send(request)
    except errors.Error as error:
        failures.append(Failure.of(error))
    seconds, allocated = time.thread_time() - began, peak_memory(os.getpid()) - held
    for failure in failures:
        assert errors.error_class(failure.code).code not in UNTYPED, (failure, request)
        assert "is out of memory" not in failure.message, (failure, request)
        assert failure.to_proto().message.isprintable()
    for value, spec in worker.executor.table.values():
        assert spec is None or spec.dtype == dtypes.RESOURCE or (value.dtype, value.shape) == (spec.dtype, spec.shape)
    assert allocated < MAX_ALLOCATED, request
    assert seconds < MAX_SECONDS, request
    worker.executor.clear()


def in_any_form(message, random):
    """A request that runs the op twice: as plain messages, as packed records, or in a graph."""
    again = copy.deepcopy(message)
    again.id = OP_ID + 1
    request = SessionRequest(sequence=1, reads=[key_of(OP_ID), -key_of(OP_ID + 1)])
    form = random.choice(["plain", "packed", "graph"])
    if form == "packed":
        with contextlib.suppress(struct.error):  # A handle that no key can stand for.
            request.packed = wire.record(1, message) + wire.record(1, again)
            request.items.add(prepare={"slot": 1, "operation": message})
    elif form == "graph":
        graph = Graph(operations=[message, again], kept=[key_of(OP_ID)])
        handles = [it.remote_handle for op in graph.operations for it in op.op_inputs if it.HasField("remote_handle")]
        feeds = [key_of(handle.op_id % OP_ID) for handle in handles]
        for number, handle in enumerate(handles):
            handle.op_id, handle.output_num = 0, number
        graph.feed_count = len(feeds)
        request.items.extend([Item(register_graph=graph), Item(run_graph={"feeds": feeds})])
    if not request.items:
        request.items.extend([Item(operation=message), Item(operation=again)])
    return request


def flat_inputs(call):
    return [item for each in call.inputs for item in (each if isinstance(each, list) else [each])]


def message_for(name, call):
    """Tensors travel inline, and resources are the handles 1, 2, ... by their position."""
    numbered = enumerate(flat_inputs(call), 1)
    operands = [number if isinstance(it, Resource) else np.asarray(it) for number, it in numbered]
    return wire.operation(OP_ID, name, *operands, **call.attrs)


def worker_for(call):
    worker = new_worker(call.state)
    spec = spec_of(dtypes.RESOURCE, (), str(next(iter(worker.context.devices))))
    for number, each in enumerate(flat_inputs(call), 1):
        if isinstance(each, Resource):
            worker.executor.put(number, (each.make(), spec))
    return worker


def check_spoilt_calls(name, call, random, count):
    valid = message_for(name, call)
    for _ in range(count):
        check_outcome(worker_for(call), in_any_form(mutate(valid, random), random))
    check_outcome(worker_for(call), mutate(in_any_form(valid, random), random))


def check_extreme_calls(name, call, random, count):
    messages = list(extremes(message_for(name, call)))
    for message in random.sample(messages, min(count, len(messages))):
        check_outcome(worker_for(call), SessionRequest(sequence=1, items=[Item(operation=message)]))


@given(name=st.sampled_from(CALLABLE), data=st.data(), random=randoms)
def test_bad_calls_of_some_ops(name, data, random):
    check_spoilt_calls(name, data.draw(STRATEGIES[name]), random, count=3)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLABLE)
@settings(max_examples=settings().max_examples // 5, phases=[Phase.generate])
@given(data=st.data(), random=randoms)
def test_bad_calls_of_every_op(name, data, random):
    call = data.draw(STRATEGIES[name])
    check_spoilt_calls(name, call, random, count=3)
    check_extreme_calls(name, call, random, count=6)


def outcome_of(name, *inputs, **attrs):
    worker = worker_for(call := Call(list(inputs), attrs))
    worker.send(SessionRequest(sequence=1, items=[Item(operation=message_for(name, call))]))
    return worker.value(OP_ID)


def test_an_empty_result_takes_no_time_however_long_its_other_axes():
    assert outcome_of("ArrayMatMul", np.empty((2**50, 0, 0), np.int32), np.int32([])).shape == (2**50, 0)


def test_a_shape_that_depends_on_data_and_overflows_is_an_invalid_argument():
    failure = outcome_of("ResourceGather", variable_of(np.ones((2, 8))), np.empty((2**58, 0), np.int64), dtype=float)
    assert failure.kind == "InvalidArgumentError"


def test_a_long_device_name_is_refused_before_it_can_be_cached():
    with pytest.raises(errors.InvalidArgumentError, match="at most 1024 characters"):
        parse_device_name("/cpu:0" + " " * 2000)


def test_the_request_that_gets_spoilt_is_valid():
    worker = new_worker()
    worker.send(wire.every_kind_of_item())
    assert (worker.failures, worker.answers[key_of(11)].tolist()) == ([], [-2, -4])


@pytest.mark.parametrize("count", [1, pytest.param(20, marks=pytest.mark.slow)])
@given(random=randoms)
def test_spoilt_garbled_and_made_up_requests(count, random):
    valid = wire.every_kind_of_item()
    for _ in range(count):
        garbled = parsed(SessionRequest, garble(valid.SerializeToString(deterministic=True), random))
        made_up = SessionRequest(items=[*valid.items[: random.randrange(len(valid.items))], generate(Item, random)])
        for request in filter(None, [mutate(valid, random), garbled, made_up, generate(SessionRequest, random)]):
            check_outcome(new_worker(), request)
