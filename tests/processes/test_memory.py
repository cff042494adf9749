"""Memory as the operating system sees it. Each scenario has fresh processes, so that their peaks are its own."""

import sys

import pytest

from tests.support.peak_memory import growth

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")

MIB = 1 << 20


def test_a_gigabyte_of_zeros_takes_no_memory_until_it_is_written():
    work = """
        x = tt.array_api.zeros(1 << 27)
        y = tt.array_api.empty_like(x)
        x[5] = 1
        assert x[4:6].tolist() == [0, 1]
    """
    assert max(growth("tt.array_api.zeros(1)", work, workers=1)) < 32


@pytest.mark.slow
@pytest.mark.unsampled
def test_a_million_ops_leave_memory_flat():
    warm_up = """
        x = session.put(np.zeros(16))
        os.kill(cluster.pids[0], signal.SIGSTOP)  # So that the peak before includes a full window.
        for step in range(100_000):
            x = x + step
            if step == 30_000:
                os.kill(cluster.pids[0], signal.SIGCONT)
    """
    work = """
        for step in range(1_000_000):
            x = x + step
        assert x.numpy()[0] == sum(range(100_000)) + sum(range(1_000_000))
    """
    assert max(growth(warm_up, work)) < 10


@pytest.mark.slow
def test_uploads_to_a_slow_worker_are_held_back():
    work = """
        value, weights = np.ones((512, 512), "float32"), session.put(np.ones((512, 512), "float32"))
        for _ in range(400):
            session.put(value) @ weights
    """
    assert max(growth("", work, workers=1, threads=1)) < 100


@pytest.mark.slow
def test_a_chain_of_large_ops_frees_as_it_goes():
    work = """
        x = session.execute("Fill", [1 << 20], 0.0)[0]
        for _ in range(300):
            x = x + 1
    """
    assert max(growth("", work, workers=1)) < 40


@pytest.mark.slow
def test_a_graph_frees_its_intermediates_as_it_goes(monkeypatch):
    # Otherwise malloc keeps freed blocks of this size for each thread, which looks like tensors that stayed.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(2 * MIB))
    work = """
        graph = tt.Graph()
        x = graph.execute("Fill", [1 << 20], 0.0)[0]
        for step in range(100):
            with graph.device(session.devices[step // 4 % 2]):
                x = x + 1
        assert float(session.run(graph, [x[0]])[0]) == 100
    """
    # Each worker makes 400 MiB, of which 96 MiB cross to the other.
    assert max(growth("", work)) < 48


@pytest.mark.slow
def test_a_producer_that_outruns_its_consumer_holds_bounded_memory():
    work = """
        import threading
        area = tt.StagingArea(["float64"], capacity=2)
        consumer = threading.Thread(target=lambda: [float(np.sin(value).sum()) for (value,) in area])
        consumer.start()
        for number in range(150):
            area.put(session.execute("Fill", [1 << 18], float(number)))
        area.close()
        consumer.join()
    """
    assert max(growth("", work, workers=1)) < 40


@pytest.mark.parametrize(
    "size", [256 * MIB, *(pytest.param((size << 30) + 1, marks=pytest.mark.huge, id=f"{size}GiB") for size in (2, 4))]
)
@pytest.mark.slow
def test_a_transfer_needs_the_tensor_and_a_few_chunks(size, no_direct):
    work = f"""
        value = np.arange({size // 8 + 1}, dtype="int64").view("uint8")[:{size}]
        checksum = zlib.crc32(value)
        there = session.put(value, first)
        del value
        there = there.to_device(second)
        session.stats()
        assert zlib.crc32(there.numpy()) == checksum
    """
    for rise in growth("session.put(np.ones(1 << 20)).to_device(second).numpy()", work, no_direct=no_direct):
        assert size / MIB - 40 < rise < size / MIB + 40


@pytest.mark.slow
@pytest.mark.unsampled
def test_strides_and_byte_order_cost_a_transfer_no_copy(no_direct):
    warm_up = """
        session.put(np.ones(1 << 20)).to_device(second).numpy()
        value = np.arange(1 << 24, dtype=">i8").reshape(1 << 12, -1).T
    """
    work = "assert session.put(value, first)[::-1].to_device(second)[-1, 1].item() == 1 << 12"
    client, *workers = growth(warm_up, work, no_direct=no_direct)
    assert client < 40
    assert max(workers) < 128 + 40


def test_small_writes_never_copy_a_large_tensor():
    warm_up = """
        x = tt.array_api.ones((8192, 8192), dtype="float32")
        x[0, 0] = 1
        row, block = x[5], x.T[:4000]
        step = tt.function(lambda x, value: x.__setitem__((9, slice(3)), x[8, :3] + value))
        store = tt.function(lambda position: x.__setitem__(position + 10, x[position + 9] * 2))
    """
    work = """
        for i in range(20):
            block.max()
            row += 1
            x[0] = x[5]
            x[1, :4], x[[2, 3], i], x[session.put(4), 1] = session.put(np.ones(4), second), 2, 3
            moved, variable = x[:, i].to_device(second), tt.Variable(x[6])
            x.reshape(-1)[-1] += 1
            step(x, np.float32(i))
            store(np.int64(i))
        assert [x[0, 0].item(), x[-1, -1].item(), x[9, 2].item()] == [21, 21, 20]
    """
    assert max(growth(warm_up, work)) < 20


@pytest.mark.slow
def test_a_gradient_through_many_writes_keeps_only_what_is_written():
    work = """
        def recurrence(weight):
            states = tt.array_api.ones((1000, 2000))
            for step in range(999):
                states[step + 1] = states[step] * weight
            return states[-1].sum()
        assert tt.grad(recurrence)(1.0).item() == 999 * 2000
    """
    assert max(growth("", work, workers=1)) < 80  # The states are 15 MiB.
