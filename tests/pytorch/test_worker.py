"""Real workers that own devices of both back ends."""

import json
import re
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import teletensor as tt
from teletensor.common import dtypes
from tests.support.helpers import assert_same, environment, process, script, status

pytestmark = pytest.mark.torch
LARGE = (700, 900)  # Past what a message holds.


@pytest.fixture(scope="module")
def mixed_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="module")
def mixed_cluster(flag, mixed_folder):
    with tt.LocalCluster(2, [flag, "cpu", "torch:cpu"], data_dir=mixed_folder) as cluster:
        yield cluster


@pytest.fixture
def session(mixed_cluster):
    """Its first device is the one under test, and its second is NumPy's."""
    with tt.EagerSession(mixed_cluster) as session:
        yield session


def numbers(shape, dtype="float32"):
    return np.random.default_rng(0).integers(0, 100, shape).astype(dtype)


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_every_bit_survives_a_tour_of_all_devices(session, dtype):
    for shape in (), (0, 3), (5, 3), (1500, 900):
        bits = np.random.default_rng(0).integers(2 if dtype == dtypes.BOOL else 256, size=(*shape, dtype.itemsize))
        array = bits.astype("uint8").view(dtype).reshape(shape)
        x = session.put(array).T
        for at in 1, 2, 3, 4, 5, 0:
            x = x.to_device(session.devices[at])
        assert x.numpy().tobytes() == array.T.tobytes()
    assert not session.stats().host_ops


def test_large_views_download_in_chunks_too(flag):
    array = numbers((3000, 2000))
    with tt.LocalCluster(1, [flag], no_direct=True) as cluster, tt.EagerSession(cluster) as session:
        assert_same(session.put(array).T[::-1], array.T[::-1])


def test_an_op_takes_inputs_from_any_device(session):
    array = numbers(LARGE)
    inputs = [session.put(array, device) for device in session.devices]
    for device in session.devices[:3]:
        assert_same(session.execute("AddN", inputs, device=device)[0], 6 * array)
        shape = session.put(np.int32([450, 700])) * 2 - np.int32([0, 700])
        assert_same(session.execute("Reshape", inputs[0], shape, device=device)[0], array.reshape(900, 700))


def test_ops_on_the_host_are_counted_by_type_and_session(session, mixed_cluster):
    x = session.put(np.int32([[1, 2], [3, 4]]))
    for _ in range(3):
        assert_same(session.execute("MatMul", x, x)[0], np.int32([[7, 10], [15, 22]]))
    assert_same(session.put(np.uint32([2**32 - 1]), session.devices[3]) // 2, np.uint32([2**31 - 1]))
    session.execute("MatMul", x, x, device=session.devices[1])
    np.tanh(x * 0.5).sum()
    stats = session.stats()
    assert [worker.host_ops for worker in stats.workers] == [{"MatMul": 3}, {"ArrayBinary": 1}]
    assert stats.host_ops == {"MatMul": 3, "ArrayBinary": 1}
    with tt.EagerSession(mixed_cluster) as other:
        assert not other.stats().host_ops


def test_training_stays_on_the_device(session):
    @tt.function
    def step(weights, images, labels):
        def loss_of(weights):
            features = session.execute("Conv2D", images, weights[0], strides=[1, 2, 2, 1], padding="SAME")[0]
            pooled = session.execute("MaxPool", features, ksize=[1, 2, 2, 1], strides=[1, 2, 2, 1], padding="VALID")[0]
            logits = np.maximum(pooled, 0).reshape(16, -1) @ weights[1]
            return session.execute("SparseSoftmaxCrossEntropyWithLogits", logits, labels)[0].mean()

        loss, gradients = tt.value_and_grad(loss_of)(weights)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight -= 0.1 * gradient
        return loss

    def losses(device):
        random = np.random.default_rng(0)
        shapes = (3, 3, 2, 4), (16, 3), (16, 8, 8, 2)
        with session.device(device):
            *weights, images = (session.put(random.normal(0, 0.5, shape).astype("float32")) for shape in shapes)
            return [float(step(weights, images, session.put(np.arange(16) % 3))) for _ in range(10)]

    found, expected = map(losses, session.devices[:2])
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert found[-1] < found[0]
    assert not session.stats().host_ops


@pytest.mark.parametrize("shape", [(3, 4), LARGE])
def test_a_write_changes_no_earlier_value(session, shape):
    array = numbers(shape)
    x = session.put(array)
    kept = [session.execute("Identity", x, device=device)[0] for device in session.devices[:3]]
    kept.append(session.execute("Transpose", x, [1, 0])[0].T)
    expected = array.copy()
    for target in x, expected:
        target[0] = -1
        target[::-2, ::-1][1:] += np.arange(shape[1], dtype="float32")
        target[::-1][[0, 2, 0], 1] = np.float32([5, 6, 7])
        target[target > 50] = 0
    assert_same(x, expected)
    for earlier in kept:
        assert_same(earlier, array)


@pytest.mark.parametrize("dtype", ["float32", "uint32", ml_dtypes.bfloat16])
def test_an_update_changes_no_earlier_read(session, dtype):
    one = np.ones((), dtype)
    variable, twin = tt.Variable(one, device=session.devices[0]), tt.Variable(one, device=session.devices[0])
    reads = []
    for _ in range(3):
        variable.assign_add(one)
        variable.assign_add(one)
        reads.append(variable.read_value())
    assert [float(read) for read in (*reads, twin.read_value())] == [3, 5, 7, 1]


def test_the_last_of_many_writes_to_one_place_wins(session):
    x, indices = session.put(np.zeros(3)), session.put(np.arange(100_000)) % 3
    x[indices] = np.arange(100_000.0)
    assert x.numpy().tolist() == [99_999, 99_997, 99_998]


def test_a_bad_index_fails_its_op_alone(session):
    x = session.put(numbers(5))
    indices = session.put(np.int64([1, 3])) * 2  # Only the device knows them.
    with pytest.raises(IndexError, match="index 6 is out of bounds"):
        x[indices].numpy()
    with pytest.raises(IndexError, match="index 6 is out of bounds"):
        x[indices] = 0
    with pytest.raises(tt.errors.InvalidArgumentError, match=r"indices\[1\] = 6 is not in \[0, 5\)"):
        session.execute("GatherV2", x, indices, 0)[0].numpy()
    assert_same(x + 0, numbers(5))


def test_a_session_carries_on_after_running_out_of_memory(session):
    x = session.put(numbers(LARGE))
    # No rule can refuse it beforehand, since its size depends on data.
    (vast,) = session.execute("SegmentSum", x[:1], np.int64([2**45]))
    with pytest.raises(tt.errors.ResourceExhaustedError, match="which is too large"):
        (vast + 1).numpy()
    assert_same(x + 1, numbers(LARGE) + 1)


def test_the_memory_limit_holds_for_torch_on_the_cpu():
    with tt.LocalCluster(1, ["torch:cpu"], memory_limit="64M") as cluster, tt.EagerSession(cluster) as session:
        x = session.put(np.zeros(20 << 20, "uint8"))
        kept = [x + 1, x + 2]
        with pytest.raises(tt.errors.ResourceExhaustedError, match="--memory-limit"):
            (x + 3).numpy()
        assert x.reshape(2, -1).T[0, 0] == 0
        kept.pop()
        assert (x + 3)[0] == 3
        with pytest.raises(tt.errors.ResourceExhaustedError, match="--memory-limit"):
            session.execute("Fill", [1 << 30], np.int8(1))[0].numpy()
        memory = Path(f"/proc/{cluster.pids[0]}/status").read_text()
        assert int(re.search(r"VmHWM:\s+(\d+) kB", memory)[1]) < 1 << 20, "it was made before it was refused"


def test_a_buffer_counts_once_however_many_views_it_has(session):
    x = session.put(numbers(LARGE)) + 1
    views = [session.execute("Transpose", x, [1, 0])[0], session.execute("Slice", x, [1, 1], [2, 2])[0]]
    del x
    assert session.stats().workers[0].bytes == numbers(LARGE).nbytes
    views.clear()
    assert session.stats().workers[0].bytes == 0


def test_staging_areas_and_files_hold_tensors_of_the_device(session):
    array, area = numbers(LARGE), tt.StagingArea(["float32"], device=session.devices[0])
    area.put([session.put(array, session.devices[1])])
    (x,) = area.get()
    tt.save({"x": x.T, "scalar": x[0, 0]}, "saved.safetensors")
    loaded = tt.load("saved.safetensors", device=session.devices[0])
    assert_same(loaded["x"] + loaded["scalar"], array.T + array[0, 0])


def test_large_parts_and_conversions_reach_the_device_in_blocks(session, mixed_folder):
    array, device = np.arange(900_000.0).reshape(3, 600, 500) % 60_000, session.devices[0]
    tt.save({"x": session.put(array, device)}, "saved.npz")
    for index, dtype in [(None, None), (np.s_[::-1, None, 1:, ::-2], "float32"), (..., "uint16"), (1, "complex128")]:
        loaded = tt.load("saved.npz", device, index=index, dtype=dtype)["x"]
        assert_same(loaded, array[... if index is None else index].astype(dtype))
    np.save(mixed_folder / "columns.npy", array.T)
    assert_same(tt.load("columns.npy", device), array.T)


def test_status_and_profile_show_what_is_on_the_device(session, mixed_cluster):
    with session.profile() as profile:
        x = session.put(numbers(LARGE)) + 1
        tt.Variable(x[:2] * 2, shared_name="shown", device=session.devices[0])
        assert_same(x.to_device(session.devices[3]), numbers(LARGE) + 1)
    assert [total.calls for total in profile.ops if total.device == str(session.devices[3])] == [1]
    session.stats()
    worker = json.loads(status(mixed_cluster, "--json", "--timeout=60")[1])["workers"][0]
    assert "through torch" in worker["devices"][0]["description"]
    assert (worker["largest_tensors"][0]["shape"], worker["largest_tensors"][0]["bytes"]) == ([700, 900], x.nbytes)
    assert [(it["dtype"], it["shape"], it["bytes"]) for it in worker["variables"]] == [("float32", [2, 900], 7200)]


def test_a_seed_gives_the_same_values_on_every_device(session):
    first, second = (
        session.execute("StatelessRandomNormal", [5], np.int64([1, 2]), device=device)[0]
        for device in session.devices[:2]
    )
    assert_same(first, second.numpy())
    assert session.stats().host_ops == {"StatelessRandomNormal": 1}


def test_a_gpu_goes_by_its_names():
    """The worker's device is `torch:cpu` under a GPU's name."""
    code = """
        import dataclasses
        from teletensor.common.addresses import Address
        from teletensor.common.device_names import parse_device_name
        from teletensor.server.devices.device import open_devices
        from teletensor.server.sessions.settings import Settings
        from teletensor.server.worker import Worker

        cpu, other = open_devices(["cpu", "torch:cpu"])
        devices = [cpu, dataclasses.replace(other, name=parse_device_name("GPU:1"))]
        worker = Worker(Settings(listen=Address("127.0.0.1", 0), devices=devices, memory_limit=1 << 30))
        with tt.EagerSession([str(worker.address)]) as session:
            x = session.put(np.ones(2), "cuda:1") + tt.Variable(np.ones(2), device="/gpu:1", shared_name="v")
            print(x.device, session.list_resources()[0].device == str(x.device), x.to_device("cpu").numpy())
        worker.stop()
    """
    with script(code) as child:
        assert child.communicate()[0] == "/job:worker/replica:0/task:0/device:GPU:1 True [2. 2.]\n"


def test_a_worker_does_not_start_without_its_gpu():
    arguments = "-m", "teletensor", "worker", "--listen", "127.0.0.1:0", "--device", "cuda:0"
    with process(*arguments, env=environment(CUDA_VISIBLE_DEVICES=""), stderr=subprocess.PIPE) as child:
        complaint = child.communicate()[1]
    assert child.returncode == 1
    assert complaint.startswith("Error: Cannot use cuda:0: torch ")
    assert "Traceback" not in complaint


def test_numpys_devices_do_not_import_torch():
    code = """
        import sys, teletensor.server.command, teletensor.server.devices.device
        teletensor.server.devices.device.open_devices(["cpu"])
        print("torch" in sys.modules)
    """
    with script(code) as child:
        assert child.communicate()[0] == "False\n"
