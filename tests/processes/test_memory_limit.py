"""One budget for a whole worker. The tests share two small workers, and each leaves them empty."""

import ctypes
import re
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import teletensor as tt
from teletensor import array_api as xp
from teletensor.common.sizes import parse_size, show_size, total_memory
from teletensor.errors import InvalidArgumentError, ResourceExhaustedError
from tests.support.helpers import script

MIB = 1 << 20
LIMIT = 64 * MIB


@pytest.fixture(scope="module")
def small_cluster(tmp_path_factory, request):
    flags = {"data_dir": tmp_path_factory.mktemp("data"), "no_direct": bool(getattr(request, "param", None))}
    with tt.LocalCluster(workers=2, memory_limit="64M", **flags) as cluster:
        yield cluster


@pytest.fixture
def session(small_cluster):
    with tt.EagerSession(small_cluster) as session:
        yield session


def ones(mib):
    tensor = xp.ones(int(mib * MIB) // 8)
    tensor[0].item()
    return tensor


def refused(match=None):
    return pytest.raises(ResourceExhaustedError, match=match)


def fill_up():
    """Leaves less than 4 KiB."""
    held = []
    for size in (16 * MIB >> shift for shift in range(13)):
        while True:
            try:
                held.append(ones(size / MIB))
            except ResourceExhaustedError:
                break
    return held


@pytest.mark.parametrize(
    "text", ["4G", "4g", "4GB", "4GiB", "4Gi", " 4 gb ", "4096M", "4.0g", "4294967296", "4_294_967_296 bytes"]
)
def test_all_spellings_of_a_size_mean_the_same(text):
    assert parse_size(text) == 4 << 30


def test_fractions_and_shares():
    assert [parse_size(text) for text in ("1.5g", ".5K", "8e9", "50 %")] == [3 << 29, 512, 8e9, total_memory() // 2]


@pytest.mark.parametrize("text", ["", "G", "-1G", "0", "0.1", "4X", "4 G B", "1,5G", "101%", "nan", "1e99", "_1"])
def test_what_is_no_size_gets_a_message(text):
    with pytest.raises(InvalidArgumentError, match="like 4G"):
        parse_size(text)


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": LIMIT}),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": LIMIT}),
        ("3:cpu:/\n2:memory:/docker/1f", {"memory/memory.limit_in_bytes": LIMIT}),
        ("2:memory:/a", {"memory/a/memory.limit_in_bytes": LIMIT, "memory/memory.limit_in_bytes": 2**63 - 4096}),
    ],
)
def test_a_container_has_the_memory_of_its_control_group(tmp_path, groups, files):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{it}": files[it] for it in files}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert total_memory(tmp_path) == LIMIT


@pytest.mark.slow
def test_local_workers_divide_the_default():
    share = show_size(total_memory() * 2 // 5)
    with tt.LocalCluster(workers=2) as cluster, tt.EagerSession(cluster), refused(f"left of {share}"):
        xp.zeros(total_memory() // 2, dtype="uint8")[0].item()
    with pytest.raises(InvalidArgumentError, match=r"--memory-limit.*'lots' is not an amount"):
        tt.LocalCluster(workers=1, memory_limit="lots")


def test_an_op_past_the_limit_fails_alone_and_the_session_recovers(session):
    first, second = ones(24), ones(16)
    with refused(r"AddV2 .*task:0.* needs 24.0 MiB, but the worker has 2\d.\d MiB left of 64.0 MiB. Drop tensors"):
        (first + 1)[0].item()
    assert (second + 1)[0].item() == 2
    del second
    assert (first + 1)[0].item() == 2


@pytest.mark.slow
def test_sessions_share_the_budget_and_give_it_back(small_cluster, session):
    with tt.EagerSession(small_cluster) as other:
        held = other.put(np.ones(5 * MIB))
        with refused():
            session.put(np.ones(5 * MIB))
        assert held[0].item() == 1
    assert session.put(np.ones(5 * MIB))[0].item() == 1


@pytest.mark.slow
def test_sessions_that_race_never_share_the_last_room(small_cluster):
    sessions = [tt.EagerSession(small_cluster, asynchronous=False) for _ in range(4)]
    barrier, held = threading.Barrier(4), []

    def take(session):
        barrier.wait()
        for _ in range(4):
            try:
                held.extend(session.execute("Fill", [10 * MIB], np.uint8(1)))
            except ResourceExhaustedError:
                return

    threads = [threading.Thread(target=take, args=(session,)) for session in sessions]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    for session in sessions:
        session.close()
    assert len(held) == 6


def staged(session, value):
    area = tt.StagingArea(["float64"])
    area.put([value])
    return area


def loaded(session, value):
    tt.save({"x": value}, "x.safetensors")
    del value
    session.sync()
    return lambda: tt.load("x.safetensors")


def from_a_peer(session, value):
    there = value.to_device(session.devices[1])
    return lambda: there.to_device(session.devices[0])


def in_a_graph(session, value):
    graph = tt.Graph()
    total = graph.execute("Sum", graph.execute("Const", value=value.numpy(), dtype="float64")[0], 0)[0]
    return lambda: (graph, session.run(graph, [total])[0].item())


HOLDERS = {
    "a variable": lambda session, value: tt.Variable(value),
    "a staged element": staged,
    "a view of a dropped base": lambda session, value: session.execute("Slice", value, [0], [2])[0],
    "a peer's tensor": from_a_peer,
    "a loaded file": loaded,
    "a graph's constant": in_a_graph,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_whatever_holds_memory_counts(session, holder):
    held = HOLDERS[holder](session, ones(20))
    session.sync()
    held = held() if callable(held) else held
    session.sync()
    with refused(r"has 4\d.\d MiB left"):
        ones(50)
    del held
    ones(50)


def test_views_and_shared_buffers_count_once(session):
    x = ones(40)
    variable = tt.Variable(x)
    views = [session.execute("Identity", x)[0], session.execute("Slice", x, [1], [9])[0], variable.read_value()]
    views += session.execute("BroadcastTo", x, [10, x.size])
    session.sync()
    assert session.stats().workers[0].bytes == 40 * MIB
    del x, variable, views[2:], views[0]
    assert session.stats().workers[0].bytes == 40 * MIB


def test_what_allocates_nothing_works_on_a_full_worker(session):
    x, variable, area = ones(8), tt.Variable(ones(8)), tt.StagingArea(["float64"])
    medium = ones(1 / 16)
    held = fill_up()
    for tensor in (x, medium):
        for op, *inputs in ("Identity",), ("Reshape", [2, -1]), ("BroadcastTo", [3, tensor.size]), ("ExpandDims", 0):
            assert session.execute(op, tensor, *inputs)[0].numpy().min() == 1
        area.put([tensor])
        assert area.get()[0].sum().item() == tensor.size
        tensor[3] = 5
        assert tensor[2:5].tolist() == [1, 5, 1]
    variable.assign_add(x)
    before = variable.read_value()
    assert before[3].item() == 6
    variable.assign_add(x)  # Now it needs a copy, since `before` must not change.
    with refused("AssignAddVariableOp.* needs 8.0 MiB"):
        session.sync()
    del held
    variable.assign_add(x)
    assert (before[3].item(), variable.read_value()[3].item()) == (6, 11)
    del x, medium, tensor
    with refused(r"has 4\d.\d MiB left"):
        ones(50)


@pytest.mark.parametrize(
    ("how", "size"),
    [
        *((how, 20_000) for how in ("op", "put", "staged")),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("op", 1), ("put", 1), ("staged", 500)]),
    ],
)
def test_small_tensors_add_up_to_the_limit(session, how, size):
    ballast, x, area = ones(56), session.put(np.ones(size)), tt.StagingArea(["float64"])
    make = {"op": lambda: x + x, "put": lambda: session.put(np.ones(size)), "staged": lambda: area.put([-x])}[how]
    count = 16 * MIB // (8 * size + 512)
    held = []

    def flood():
        held.extend(make() for _ in range(count))
        session.sync()

    with refused("left of 64.0 MiB"):
        flood()
    assert 56 * MIB < session.stats().workers[0].bytes <= LIMIT
    held.clear()
    area.clear()
    for _ in range(count):  # As many again, of which none stays.
        result = x + x
    assert result[0].item() == 2
    del ballast


def wide(*shape, dtype="float64"):
    return xp.broadcast_to(xp.ones((), dtype=dtype), shape)


def execute(*arguments, **attrs):
    return xp.ones(()).device.session.execute(*arguments, **attrs)[0]


N = 1 << 13  # A square of this side is 512 MiB.
GREEDY = {
    "mask": lambda: wide(N, N)[wide(N, N, dtype="bool")],
    "repeat": lambda: xp.repeat(xp.ones(2), xp.asarray([N * N, 1])),
    "bincount": lambda: np.bincount(xp.asarray([N * N])),
    "segments": lambda: execute("SegmentSum", np.ones(1), np.int32([N * N])),
    "stitch": lambda: execute("DynamicStitch", [np.int32([N * N])], [np.ones(1)]),
    "where": lambda: execute("Where", wide(N, N, dtype="bool")),
    "range": lambda: execute("Range", 0.0, xp.asarray(2.0 * N * N, dtype="float32") + 0, 1.0),
    "random": lambda: xp.random.normal(size=(N, N)),
    "reshape": lambda: xp.broadcast_to(xp.arange(N), (N, N)).reshape(-1),
    "sort": lambda: xp.sort(wide(N, N)),
    "median": lambda: np.median(wide(N, N)),
    "unique": lambda: xp.unique_values(wide(N, N)),
    "variance": lambda: xp.var(wide(N, N, dtype="complex64")),
    "matmul": lambda: wide(4, N) @ wide(N, N),
    "half matmul": lambda: wide(4, N, dtype="float16") @ wide(N, N, dtype="float16"),
    "einsum": lambda: execute("Einsum", [wide(N, N), wide(N, N)], equation="ij,ji->"),
    "determinant": lambda: xp.linalg.det(wide(N, N)),
    "svd": lambda: xp.linalg.svdvals(wide(N, N)),
    "padded fft": lambda: xp.fft.fft(xp.ones(2), n=N * N),
    "prime fft": lambda: xp.fft.fft(xp.ones(2), n=2_000_003),
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
@pytest.mark.parametrize(
    "work", [pytest.param(it, marks=[] if it in ("repeat", "sort", "matmul") else pytest.mark.slow) for it in GREEDY]
)
def test_a_kernel_that_needs_more_than_its_inputs_show_is_stopped_before_it_allocates(small_cluster, session, work):
    worker = Path(f"/proc/{small_cluster.pids[0]}")

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", (worker / "status").read_text())[1]) << 10

    (worker / "clear_refs").write_text("5")  # Starts the peak afresh.
    before = peak()
    with refused("left of 64.0 MiB"):
        GREEDY[work]().numpy()
    assert peak() - before < LIMIT


@pytest.mark.slow
def test_a_view_larger_than_the_limit_can_be_reduced_and_downloaded(session):
    view = execute("BroadcastTo", np.uint8(1), [80, MIB])
    assert xp.max(view).item() == 1
    assert xp.var(wide(N, N)).item() == 0  # Its deviations are never stored.
    assert view.numpy().all()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere temporaries count one by one")
@pytest.mark.slow
def test_temporaries_count_while_they_are_alive_and_no_longer(session):
    images, filters = xp.ones((16, 64, 64, 16), dtype="float32"), xp.ones((7, 7, 16, 2), dtype="float32")
    # In blocks, it copies about 170 MiB of windows.
    assert execute("Conv2D", images, filters, strides=[1] * 4, padding="VALID")[0, 0, 0, 0].item() == 7 * 7 * 16
    del images
    halves = xp.ones(7 * MIB, dtype="float16")
    with refused():  # 14 MiB, its 28 in float32, and as much again for the result before it is rounded.
        execute("Softmax", halves).numpy()


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="only a recent glibc counts its heap")
def test_temporaries_count_even_if_they_take_the_place_of_freed_tensors():
    code = """
        from teletensor.server.memory import budget, meter, process
        process.prepare_to_be_shared(memory_limit=64 << 20)
        last = [np.empty(6 << 20, "int8") for _ in range(20)][-1]
        memory, alive = budget.Memory(64 << 20), []
        try:
            kernel = lambda: alive.extend(np.empty(6 << 20, "int8") for _ in range(19))
            meter.Meter(memory, memory.allowance()).run(kernel, (), meter.Demand())
        except tt.errors.ResourceExhaustedError:
            print(len(alive))
    """
    with script(code) as child:
        assert child.stdout.read() == "10\n"


def test_a_row_is_subtracted_in_place_on_a_full_worker(session):
    x, row = xp.ones((MIB, 4)), session.put(np.arange(4.0))
    _held = fill_up()
    x -= row
    assert x[-1].tolist() == [1, 0, -1, -2]


def test_a_graph_counts_its_intermediates_only_while_it_needs_them(session):
    @tt.function
    def chain(x, keep):
        kept = []
        for _ in range(8):
            x = x[::-1] + 1  # Without the view, the ops would be fused and have no intermediates at all.
            kept += [x] * keep
        return sum(kept, x)[0]

    assert chain(ones(12), False).item() == 9
    with refused():
        chain(ones(12), True).item()
    session.stats()


def test_a_large_update_needs_no_second_buffer():
    with tt.LocalCluster(1, memory_limit="64M") as cluster, tt.EagerSession(cluster):
        x = tt.array_api.ones(5 << 20)
        x *= 2
        x[::2] += x[1]
        assert (x[0].item(), x[1].item()) == (4, 2)


# Last, and with None for the running workers, so that they are replaced only once.
@pytest.mark.parametrize("small_cluster", [None, True], ids=["direct", "chunks"], indirect=True)
def test_an_upload_finds_the_room_of_a_tensor_that_was_just_dropped(session):
    value = np.ones(5 * MIB)
    for _ in range(2):
        held = session.put(value)
        busy = xp.max(wide(4096, 4096))  # The release queues behind this.
        del held
    assert busy.item() == 1
