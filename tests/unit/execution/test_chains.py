"""Large ops give the same results in chains, in blocks and on several threads as their plain kernels do."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from teletensor.common.dtypes import FLOAT32
from teletensor.common.layout import Layout, indexed, row_major
from teletensor.common.ops import OPS
from teletensor.common.packed import key_of
from teletensor.common.recovery import RECOVER, Recovery
from teletensor.protos.operation_pb2 import Graph
from teletensor.protos.worker_pb2 import Item, SessionRequest
from teletensor.server.devices.numpy import NUMPY, formulas
from teletensor.server.devices.numpy.formulas import Formula
from teletensor.server.devices.numpy.threads import POOL
from teletensor.server.execution import blockwise, prepared
from teletensor.server.execution.chain import Chain
from teletensor.server.execution.profiling import Recorder
from tests.support.bare_executor import Worker
from tests.support.wire import operation, put

MIB = 1 << 20
SHAPES = [(270_001,), (520, 517), (66, 64, 65), (3, 90_001), (33_000, 9)]


@pytest.fixture(autouse=True)
def three_threads_and_low_thresholds(monkeypatch):
    """Smaller arrays make the tests quicker."""
    monkeypatch.setattr(blockwise, "_CUT_BYTES", MIB // 2)
    monkeypatch.setattr(formulas, "_SHARED_BYTES", 0)
    for module in (blockwise, formulas):
        monkeypatch.setattr(module, "REDUCED_BLOCK", 1 << 16)
    POOL.resize(3)
    yield
    POOL.resize(1)


class Program:
    """A session's items. An input is an op's id, an array, or an id and a layout."""

    def __init__(self):
        self.items, self.last = [], 0

    def put(self, array):
        self.last += 1
        self.items.append(put(self.last, array))
        return self.op("ArrayCopy", self.last, release=[self.last])  # A put's array belongs to its message.

    def op(self, name, *inputs, release=(), updates=False, **attrs):
        self.last += 1
        message = operation(self.last, name, *(it[0] if type(it) is tuple else it for it in inputs), **attrs)
        message.updates_input = message.consumes_input = updates
        for given, it in zip(message.op_inputs, inputs, strict=True):
            if type(it) is tuple:
                given.view.offset = it[1].offset
                given.view.shape[:], given.view.strides[:] = it[1].shape, it[1].strides
        self.items.append(Item(operation=message))
        self.release(*release)
        return self.last

    def release(self, *ids):
        self.items += [Item(release={"op_id": op_id}) for op_id in ids]

    def send(self, worker=None, cuts=()):
        """Sends what is new, as one batch unless it is cut."""
        worker = worker or Worker()
        for start, end in zip((0, *cuts), (*cuts, None), strict=True):
            worker.send(SessionRequest(sequence=worker.frontiers[0] + 1, items=self.items[start:end]))
        return worker

    def flush(self, worker):
        self.send(worker)
        self.items = []


def view(shape, index):
    return Layout(*indexed(shape, row_major(shape).strides, 0, index))


def contents(worker):
    return {key: value for key, (value, _) in worker.executor.table.items()}


def assert_same_bits(found, expected):
    """Which NaN comes out of two depends on where NumPy's vector loop ends."""
    assert found.keys() == expected.keys()
    for key, value in found.items():
        want = expected[key]
        if not isinstance(want, np.ndarray):
            assert value == want
            continue
        assert (value.dtype, value.shape) == (want.dtype, want.shape)
        if value.tobytes() != want.tobytes():
            assert np.where(value != value, 0, value).tobytes() == np.where(want != want, 0, want).tobytes(), key
            assert np.array_equal(value != value, want != want)


def plainly(program, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(prepared, "plan_blocks", lambda *_: None)
        return program.send()


def random_program(seed):
    """Returns it with the ids of its sums, whose order of addition is not the plain kernel's."""
    random = np.random.default_rng(seed)
    pick = lambda options: options[random.integers(len(options))]  # noqa: E731
    shape, dtype = SHAPES[seed % len(SHAPES)], np.dtype(pick(["float32", "float64", "int64"]))
    is_float, style = dtype.kind == "f", pick(["whole", "shifted", "shifted", "transposed", "mixed"])
    outer = tuple(size + 2 * (size > 9) for size in (shape[::-1] if style == "transposed" else shape))
    program, sums = Program(), []
    fresh = lambda shape: program.put((random.random(shape, "float32") * 20 - 10).astype(dtype))  # noqa: E731
    bases, values = [fresh(outer), fresh(outer)], [fresh(shape)] if style in ("whole", "mixed") else []
    small = [fresh(shape[-1:]), fresh((*shape[:-1], 1))] if style != "shifted" else []

    def window():
        sizes = shape[::-1] if style == "transposed" else shape
        starts = [int(random.integers(big - size + 1)) for big, size in zip(outer, sizes, strict=True)]
        layout = view(outer, tuple(slice(at, at + size) for at, size in zip(starts, sizes, strict=True)))
        if style == "mixed" and random.random() < 0.3:
            return Layout(*indexed(*layout, np.s_[..., ::-1]))
        return layout.permuted(range(len(shape))[::-1]) if style == "transposed" else layout

    def large():
        return pick(values) if values and (style == "whole" or random.random() < 0.6) else (pick(bases), window())

    def any_input():
        return pick([large, large, large, lambda: pick([dtype.type(2), dtype.type(-3), *small])])()

    for _ in range(14):
        kind, first, second = random.random(), large(), any_input()
        if kind < 0.4:
            made = program.op(pick(["AddV2", "Sub", "Mul", "Maximum", "RealDiv" if is_float else "Mul"]), first, second)
        elif kind < 0.55:
            floats = ["Tanh", "Erf", "Tan", "Sigmoid", "Expm1"] * is_float
            made = program.op(pick(["Neg", "Square", "Relu", "Round", "ArrayCopy", *floats]), first)
        elif kind < 0.62:
            mask = program.op("Less", first, second)
            made = program.op("SelectV2", mask, large(), any_input(), release=[mask])
        elif kind < 0.68:
            narrow = program.op("Cast", first, DstT=pick(["float16", "int32"]))
            made = program.op("Cast", narrow, DstT=dtype, release=[narrow])
        elif kind < 0.72:
            made = program.op("Pow" if is_float else "FloorDiv", first, dtype.type(pick([3, 2, 0])))
        elif kind < 0.82 and values:
            target = values.pop(random.integers(len(values)))
            made = program.op(pick(["Sub", "ArrayAssign"]), target, second, updates=True)
        elif kind < 0.92:
            at = random.integers(2)
            bases[at] = program.op(pick(["AddV2", "ArrayAssign"]), (bases[at], window()), second, updates=True)
            if random.random() < 0.2:
                program.op("Identity", bases[at])  # It shares the memory, so the next write has to copy.
            made = None
        else:
            axes = random.permutation(len(shape))[: random.integers(len(shape)) + 1].astype("int32")
            name, made = pick(["Sum", "Mean", "Max", "Min"]), None
            total = program.op(name, first, axes, keep_dims=bool(random.integers(2)))
            sums += [key_of(total)] * (is_float and name in ("Sum", "Mean"))
        for given in (first, second):
            if type(given) is int and given in values and random.random() < 0.7:
                values.remove(given)
                program.release(given)
        values += [made] * (made is not None)
    return program, sums


@pytest.mark.parametrize("seed", range(25))
def test_a_random_program_gives_the_same_bits_however_it_is_run(seed, monkeypatch):
    program, sums = random_program(seed)
    plain, fused = plainly(program, monkeypatch), program.send()
    assert fused.failures == plain.failures
    POOL.resize(1)
    cuts = sorted(np.random.default_rng(seed).permutation(len(program.items))[: len(program.items) // 3].tolist())
    found, expected = contents(fused), contents(plain)
    assert_same_bits(contents(program.send(cuts=cuts)), found)
    for key in sums:
        if isinstance(want := expected.pop(key), np.ndarray) and np.isfinite(want).all():
            np.testing.assert_allclose(found[key], want, rtol=1e-2, atol=1e-3 * max(np.abs(want).max(), 1))
        del found[key]
    assert_same_bits(found, expected)


def maps_floats(op):
    is_simple = op.is_elementwise and op.is_simple and op.attrs.keys() <= {"T", "alpha"}
    return is_simple and all(arg.type_attr and FLOAT32 in op.attrs["T"].allowed for arg in op.inputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(name for name, op in OPS.items() if maps_floats(op)))
def test_no_kernel_depends_on_where_the_blocks_end(name, monkeypatch):
    op, random = OPS[name], np.random.default_rng(0)
    x = random.standard_normal((2, 262_200), "float32") * 3
    x[0, -6:], x[1, ::7] = [np.inf, -np.inf, np.nan, 1e30, -0.0, 0], 0
    program = Program()
    inputs = [program.put(x[0]), program.put(x[1])]
    program.op(name, *(inputs * 2)[: len(op.inputs)])
    assert_same_bits(contents(worker := program.send()), contents(plainly(program, monkeypatch)))
    assert not worker.failures


def peak_of(program, worker):
    tracemalloc.start()
    try:
        program.flush(worker)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture
def large():
    """A program, its worker, and two tensors of 16 MiB that hold 2 and 3."""
    program, worker = Program(), Worker(memory_limit=40 * MIB)
    tensors = [program.op("Fill", np.int32([2048, 1024]), np.float64(value)) for value in (2, 3)]
    program.flush(worker)
    return program, worker, *tensors


def polynomial(program, x, y):
    square, product = program.op("Mul", x, x), program.op("Mul", x, y)
    return program.op("AddV2", square, product, release=[square, product])


def test_a_reduction_at_the_end_needs_no_room_for_the_chain(large):
    program, worker, x, y = large
    terms = polynomial(program, x, y)
    total = program.op("Sum", terms, np.int32([0, 1]), release=[terms])
    assert peak_of(program, worker) < 12 * MIB
    assert worker.value(total) == 10 * 2048 * 1024


def test_a_write_at_the_end_needs_none_either(large):
    program, worker, x, y = large
    inner = view((2048, 1024), np.s_[1:-1, 1:-1])
    terms = polynomial(program, (x, inner), (y, inner))
    written = program.op("Sub", (y, inner), terms, updates=True, release=[terms])
    assert peak_of(program, worker) < 4 * MIB
    assert np.array_equal(worker.value(written), np.pad(np.full((2046, 1022), -7), 1, constant_values=3))


def test_the_result_takes_the_buffer_of_an_input_that_is_released(large):
    program, worker, x, y = large
    address, result = worker.value(y).ctypes.data, polynomial(program, x, y)
    program.release(y)
    program.flush(worker)
    assert worker.value(result).ctypes.data == address
    assert (worker.value(result) == 10).all()
    assert (worker.value(x) == 2).all()


def test_a_graph_fuses_its_views_and_its_write(large):
    program, worker, x, y = large
    shape, strides, _ = view((2048, 1024), np.s_[1:])
    layout, offset = {"shape": shape, "strides": strides}, np.int64(1024)
    operations = [
        operation(1, "ArrayView", {"output_num": 0}, offset, **layout),
        operation(2, "Square", 1),
        operation(3, "ArrayView", {"output_num": 1}, offset, **layout),
        operation(4, "Mul", 2, 3),
        operation(5, "ArrayWrite", {"output_num": 1}, offset, 4, **layout),
    ]
    program.items = [
        Item(register_graph=Graph(operations=operations, feed_count=2, kept=[key_of(5)])),
        Item(run_graph={"base_op_id": 10, "feeds": [key_of(x), key_of(y)], "consumed": [key_of(y)]}),
    ]
    assert peak_of(program, worker) < 4 * MIB
    assert np.array_equal(worker.value(15)[:, 0], [3] + [12] * 2047)


def test_the_op_that_passes_the_memory_limit_is_named_and_the_rest_runs(large):
    program, worker, x, y = large
    doubled = program.op("AddV2", y, y, updates=True)
    refused = program.op("Neg", x)
    follower = program.op("Mul", refused, doubled, release=[refused])
    program.flush(worker)
    (failure,) = worker.failures
    assert (failure.op_id, failure.op_type) == (refused, "Neg")
    assert failure == worker.value(follower)
    assert failure.kind == "ResourceExhaustedError"
    assert (worker.value(doubled) == 6).all()


def test_a_kernel_that_fails_on_its_last_block_is_named_and_has_overwritten_nothing():
    program, ones = Program(), np.ones(300_000, "int64")
    x, divisor = program.put(ones), program.put(np.append(ones[1:], 0))
    program.flush(worker := Worker())
    doubled = program.op("AddV2", x, x, updates=True)
    quotient = program.op("FloorDiv", doubled, divisor)
    follower = program.op("Neg", quotient, release=[quotient])
    program.flush(worker)
    (failure,) = worker.failures
    assert (failure.op_id, failure.op_type, failure.kind) == (quotient, "FloorDiv", "InvalidArgumentError")
    assert failure == worker.value(follower)
    assert (worker.value(doubled) == 2).all()


@pytest.mark.parametrize("write", ["whole", "view", "ArrayWrite", "unchained"])
def test_an_input_that_was_partly_overwritten_is_never_used_again(large, monkeypatch, write):
    def run_and_fail(formula, arrays, alone=False, run=Formula.run):
        run(formula, arrays, alone)
        raise MemoryError

    program, worker, _, y = large
    monkeypatch.setattr(Formula, "run", run_and_fail)
    if write == "unchained":
        monkeypatch.setattr(Chain, "offer", lambda *_: None)
    size, one = worker.value(y).size, np.ones((), worker.value(y).dtype)
    if write == "ArrayWrite":
        written = program.op("ArrayWrite", y, np.array(0), one, shape=[size - 1], strides=[1])
        program.items[-1].operation.consumes_input = True
    else:
        written = program.op("AddV2", (y, view((size,), np.s_[1:])) if write == "view" else y, one, updates=True)
    recovered = program.op("Identity", last := program.op("AddV2", written, one, updates=True))
    program.items[-1].operation.name = RECOVER
    program.flush(worker)
    (failure,) = worker.failures
    assert worker.value(last).cause == worker.value(recovered).cause == replace(failure, spoils=True)
    assert worker.executor.table[key_of(recovered, 1)][0] == Recovery.HALF_WRITTEN


def test_a_profile_has_a_span_for_each_op_of_a_chain(large):
    program, worker, x, y = large
    worker.executor.recorder = recorder = Recorder(worker.context.memory)
    result = polynomial(program, x, y)
    program.release(y)
    program.flush(worker)
    spans = [span for part in recorder.parts() for span in part.spans]
    assert [(span.op_id, span.op_type) for span in spans] == [(3, "Mul"), (4, "Mul"), (result, "AddV2")]
    assert all(span.reached <= span.start < span.end for span in spans)
    assert [span.end for span in spans[:-1]] == [span.start for span in spans[1:]]
    assert not worker.failures


def test_a_read_is_answered_before_the_ops_after_it_have_run(large):
    program, worker, _, y = large
    doubled, seen = program.op("AddV2", y, y, updates=True), []
    steps = [*map(worker.decoder.step, program.items), lambda: seen.extend(worker.answers)]
    worker.executor.run_batch(2, steps, b"", [key_of(doubled)])
    assert seen == [key_of(doubled)]


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "complex64"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((600_000,), [0]), ((4, 150_000), [0]), ((4, 150_000), [-1]), ((60_000, 10), [0]), ((3, 400, 501), [0, 2])],
)
def test_a_sum_is_right_along_any_axes(shape, axes, dtype):
    x, program = (np.random.default_rng(0).random(shape) * (99 if dtype == "int32" else 0.1)).astype(dtype), Program()
    total = program.op("Sum", program.put(x), np.int32(axes))
    expected = x.sum(tuple(axes), np.result_type(x, "float64")).astype(dtype)
    np.testing.assert_allclose(program.send().value(total), expected, 1e-3 if dtype == "float16" else 2e-5, strict=True)


@pytest.mark.parametrize(("shape", "row"), [((200_003, 3), (3,)), ((40_001, 4, 5), (1, 4, 5)), ((40_001, 4, 5), (5,))])
def test_a_short_row_broadcasts_down_blocks_of_uneven_lengths(shape, row):
    random, program = np.random.default_rng(0), Program()
    x, shift, scale = random.random(shape), random.random(row), random.random(row).astype("float32")
    shifted = program.op("Sub", program.put(x), program.put(shift))
    factor = program.op("Cast", program.put(scale), DstT="float64")
    result = program.op("RealDiv", shifted, factor, release=[shifted])
    np.testing.assert_array_equal(program.send().value(result), (x - shift) / scale, strict=True)


@pytest.mark.parametrize("axes", [[0], [0, 1]])
def test_a_variance_stores_no_deviations(axes):
    x, program = np.random.default_rng(0).random((2048, 1024)) + 1e3, Program()
    tensor = program.put(x)
    program.flush(worker := Worker())
    variance = program.op("ArrayVariance", tensor, np.int32(axes), np.float64(1), Tout="float64")
    assert peak_of(program, worker) < 8 * MIB
    np.testing.assert_allclose(worker.value(variance), x.var(tuple(axes), ddof=1), 1e-9, strict=True)


@pytest.mark.parametrize("name", ["argmax", "argmin"])
@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
def test_a_search_in_parts_finds_the_first_extreme(name, special):
    x = np.zeros((1600, 1000))
    x[[700, 701, 1599], 5] = special
    for array, axis, keepdims in [(x, None, False), (x, None, True), (x.ravel(), 0, False)]:
        found, expected = (getattr(xp, name)(array, axis=axis, keepdims=keepdims) for xp in (NUMPY, np))
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "expected"),
    [
        ("ArraySort", [], {"axis": 0}, lambda x: np.sort(x, 0)),
        ("ArraySort", [], {"axis": -1, "descending": True}, lambda x: np.sort(x)[..., ::-1]),
        ("ArrayArgSort", [], {"axis": 1}, lambda x: np.argsort(x, 1, stable=True)),
        ("ArrayFft", [], {"function": "rfft", "axis": 1, "Tout": "complex128"}, lambda x: np.fft.rfft(x, axis=1)),
        ("ArrayFft", [], {"function": "fft", "n": 32, "Tout": "complex128"}, lambda x: np.fft.fft(x, 32)),
        ("ArrayMedian", [], {}, lambda x: np.median(x, -1)),
        ("ArgMax", [np.int32(1)], {}, lambda x: x.argmax(1)),
        ("Cumsum", [np.int32(-1)], {}, lambda x: x.cumsum(-1)),
        ("ArrayVariance", [np.int32([1, 2]), np.float64(0)], {"Tout": "float64"}, lambda x: x.var((1, 2))),
        ("Softmax", [], {}, lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True)),
    ],
)
def test_an_op_on_lines_is_cut_between_them(name, inputs, attrs, expected, monkeypatch):
    x, program, counts = np.random.default_rng(0).random((90, 64, 48)), Program(), []
    result = program.op(name, program.put(x), *inputs, **attrs)
    monkeypatch.setattr(POOL, "run", lambda *given, run=POOL.run: counts.append(given[1]) or run(*given))
    found = program.send().value(result)
    assert counts[1:] == [2]  # The first is that of the copy.
    np.testing.assert_allclose(found, expected(x), 1e-12, 1e-12, strict=True)
    POOL.resize(1)
    assert program.send().value(result).tobytes() == found.tobytes()
