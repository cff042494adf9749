"""Known faults of PyTorch on CUDA, and how the back end avoids them. Mocks stand in for the GPU."""

import contextlib
import operator
import os
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import teletensor as tt
from teletensor.client.monitoring.status import Report, as_tables
from teletensor.common import dtypes
from teletensor.common.addresses import Address
from teletensor.server.devices.device import open_devices
from teletensor.server.memory.budget import total_memory
from teletensor.server.services.metrics import _WorkerCollector
from teletensor.server.services.status import status_of
from teletensor.server.sessions.registry import Sessions
from teletensor.server.sessions.settings import Settings
from teletensor.server.worker import Worker
from tests.support.helpers import eventually
from tests.support.ops.harness import Call, device_for, evaluate_on

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")

GIB = 1 << 30
HERE = Address("127.0.0.1", 0)


@pytest.fixture
def no_leaks():
    """Kernels run in this process."""


@contextlib.contextmanager
def mock_gpu(total=80 * GIB):
    """Its allocator holds 3 GiB, of which 1 is in use, and nothing else has taken any memory."""
    figures = {"mem_get_info": (total - 3 * GIB, total), "memory_reserved": 3 * GIB, "memory_allocated": GIB}
    answers = {"is_available": True, "device_count": 1, "get_device_name": "H100", "empty_cache": None} | figures
    with (
        mock.patch("torch.backends.cuda.is_built", return_value=True),
        mock.patch.multiple("torch.cuda", **{name: mock.Mock(return_value=it) for name, it in answers.items()}),
        mock.patch("torch.ones"),
        mock.patch("torch.linalg.inv_ex"),
        mock.patch.dict("teletensor.server.devices.pytorch.faults.BROKEN"),
    ):
        yield Settings(listen=HERE, devices=open_devices(["cuda:0"]), memory_limit=GIB)


def gauges(sessions, settings):
    return {it.name: it.value for kind in _WorkerCollector(sessions, settings.devices).collect() for it in kind.samples}


@pytest.mark.parametrize(("given", "expected"), [({}, "1"), ({"TORCH_DISABLE_NATIVE_JIT": "0"}, "0")])
def test_torch_compiles_no_kernels_unless_asked_to(given, expected):
    with mock.patch.dict(os.environ, given, clear=True):
        open_devices(["torch:cpu"])
        assert os.environ["TORCH_DISABLE_NATIVE_JIT"] == expected


def test_linear_algebra_is_loaded_before_any_session():
    with mock_gpu():
        torch.linalg.inv_ex.assert_called_once()
        assert torch.ones.call_args.kwargs["device"] == torch.device("cuda:0")


def test_a_tensor_may_be_as_large_as_a_gpu_that_is_larger_than_its_host():
    with mock_gpu(size := 4 * total_memory() + 8 * GIB) as settings:
        memory = Sessions(settings).memory
    memory.check_view(size)
    with pytest.raises(tt.errors.ResourceExhaustedError):
        memory.check_view(size + 1)


def test_status_and_metrics_show_the_cache_and_survive_a_broken_context():
    with mock_gpu() as settings:
        sessions = Sessions(settings)
        status = status_of(sessions, settings.devices, 1)
        assert "1.0 GiB of 80.0 GiB, and 2.0 GiB cached" in as_tables([Report("", HERE, status)])[2].rows[0]
        assert gauges(sessions, settings)["teletensor_device_memory_cached_bytes"] == 2 * GIB

        torch.cuda.mem_get_info.side_effect = error = torch.AcceleratorError("CUDA error: illegal memory access\nMore")
        with mock.patch("torch.cuda.synchronize", side_effect=error):
            (shown,) = status_of(sessions, settings.devices, 1).devices
            assert "teletensor_device_memory_used_bytes" not in gauges(sessions, settings)
        assert shown.breakage == settings.devices[0].breakage == "CUDA error: illegal memory access"


def test_the_cache_is_emptied_when_a_session_that_used_the_device_ends():
    with mock_gpu() as settings:
        settings.devices[0].accelerator.empty_cache()
        torch.cuda.empty_cache.assert_called_once()
    (device,) = open_devices(["torch:cpu"])
    worker = Worker(Settings(listen=HERE, devices=[device], memory_limit=GIB))
    try:
        with mock.patch.object(device.accelerator, "empty_cache") as empty_cache:
            with tt.EagerSession([str(worker.address)]) as session:
                assert session.put(1) + 1 == 2
                empty_cache.assert_not_called()
            eventually(lambda: empty_cache.call_count == 1, "the cache was emptied")
    finally:
        worker.stop()


def test_every_session_hears_why_a_worker_with_a_broken_device_stops():
    worker = Worker(Settings(listen=HERE, devices=open_devices(["torch:cpu"]), memory_limit=GIB))
    with tt.EagerSession([str(worker.address)]) as session:
        with mock.patch.dict("teletensor.server.devices.pytorch.faults.BROKEN", {torch.device("cpu"): "a bad access"}):
            worker.stop()
        with pytest.raises(tt.errors.UnavailableError, match=r"because CPU:0 is broken \(a bad access\)"):
            session.sync()


@pytest.mark.parametrize("function", ["irfft", "hfft"])
@pytest.mark.parametrize(("n", "ignored"), [(0, [0, 4]), (6, [0, 3]), (7, [0]), (12, [0])])
def test_imaginary_parts_that_numpy_ignores_never_reach_the_fft(device, function, n, ignored):
    x = np.arange(1, 11).reshape(5, 2) * (1 + 1j)
    call = Call([x], {"function": function, "n": n, "axis": 0, "Tout": dtypes.FLOAT64})
    with mock.patch(f"torch.fft.{function}", wraps=getattr(torch.fft, function)) as transform:
        (result,) = evaluate_on(device, call, "ArrayFft")
    assert (transform.call_args.args[0].imag == 0).all(1).nonzero().ravel().tolist() == ignored
    assert_allclose(result, getattr(np.fft, function)(x, n or None, 0), atol=1e-12)


@pytest.mark.parametrize(
    ("dtype", "count", "sorts"), [("int64", 6, False), ("float64", 1000, False), ("float64", 6, True)]
)
def test_counts_and_crowded_sums_do_not_sort_their_indices(device, dtype, count, sorts):
    ids, data = np.arange(count) % 3, np.arange(count).astype(dtype)
    put = mock.Mock(wraps=torch.Tensor.index_put_)
    with mock.patch.object(torch.Tensor, "index_put_", lambda *given, **options: put(*given, **options)):
        (sums,) = evaluate_on(device, Call([data, ids, np.int64(3)]), "UnsortedSegmentSum")
        (bins,) = evaluate_on(device, Call([ids, data, np.int64(3)]), "ArrayBincount")
    assert put.called == sorts
    assert_array_equal([sums, bins], [np.bincount(ids, data)] * 2)


@pytest.mark.parametrize("dtype", dtypes.HALVES, ids=str)
@pytest.mark.parametrize("batch", [2, 0])
def test_a_16_bit_convolution_stays_in_16_bits_on_a_gpu(device, dtype, batch):
    with mock_gpu() as settings:
        native = settings.devices[0].xp.native_halves
    random, window = np.random.default_rng(0), {"strides": [1, 1, 1, 1], "padding": "SAME"}
    x, weights, dy = (
        random.integers(-1, 2, it).astype(dtype) for it in [(batch, 4, 4, 2), (3, 3, 2, 2), (batch, 4, 4, 2)]
    )
    for name, inputs, function in (
        ("Conv2D", [x, weights], "functional.conv2d"),
        ("Conv2DBackpropInput", [np.int32(x.shape), weights, dy], "grad.conv2d_input"),
        ("Conv2DBackpropFilter", [x, np.int32(weights.shape), dy], "grad.conv2d_weight"),
    ):
        with (
            mock.patch.object(device.xp, "native_halves", native),
            mock.patch(f"torch.nn.{function}", wraps=operator.attrgetter(function)(torch.nn)) as library,
        ):
            (result,) = evaluate_on(device, Call(inputs, window), name)
        widths = {it.itemsize for call in library.call_args_list for it in call.args if torch.is_tensor(it)}
        assert widths == ({2} if batch else set())
        assert_array_equal(result, *evaluate_on(device_for("cpu"), Call(inputs, window), name))
