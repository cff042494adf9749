"""What would matter on a GPU and cannot be felt on a CPU: waits, pinned memory, precision, and CUDA's failures."""

import contextlib
import dataclasses
import threading
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from teletensor import errors
from teletensor.common import chunks
from teletensor.common.ops import OPS
from teletensor.server.devices.device import open_devices
from teletensor.server.sessions.launches import Launches
from tests.support.ops.calls import STRATEGIES
from tests.support.ops.harness import evaluate_on, fresh_state

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")

# Those that docs/gpu.md describes, family by family and then one by one.
WAITING_FAMILIES = ("Files", "Gather and scatter", "NumPy's indexing", "NumPy's linear algebra", "Random", "Segments")
WAITING_OPS = """ArrayBincount ArrayRepeat ArrayRequire ArrayUnique ArrayVariance Assert CheckNumerics ListDiff
MatrixDiagV3 MatrixInverse MatrixSetDiagV3 MatrixSolve MaxPoolGrad OneHot Qr SparseSoftmaxCrossEntropyWithLogits
StagePeek Unique Where""".split()  # noqa: SIM905
WAITING_ON_INTEGERS = ("ArrayBinary", "Div", "FloorDiv", "FloorMod", "Mod", "Pow", "RealDiv", "Reciprocal")
NEVER_WAITING = sorted(
    name
    for name, op in OPS.items()
    if name in STRATEGIES and op.family not in WAITING_FAMILIES and name not in WAITING_OPS
    if not name.startswith(("ResourceGather", "ResourceScatter"))
)
# Besides a download, these make the host wait for a value.
READING = {"_local_scalar_dense", "is_nonzero", "item", "masked_select", "nonzero", "repeat_interleave"}


@pytest.fixture
def no_leaks():
    """Kernels run in this process."""


class Watched(torch.utils._python_dispatch.TorchDispatchMode):
    """An accelerator that notes where its kernels wait."""

    def __init__(self, accelerator):
        super().__init__()
        self.accelerator, self.waits = accelerator, []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.waits += READING & {function.overloadpacket.__name__}
        return function(*arguments, **options or {})

    def adapt(self, *arguments):
        kernel, transfers = self.accelerator.adapt(*arguments), self.accelerator.xp.transfers

        def watched(*inputs):
            with self, mock.patch.object(transfers, "download", wraps=transfers.download) as download:
                result = kernel(*inputs)
            self.waits += ["download"] * download.call_count
            return result

        return watched


@pytest.mark.parametrize("name", NEVER_WAITING)
@settings(max_examples=4)
@given(data=st.data())
def test_an_op_is_launched_without_a_wait(device, name, data):
    call = data.draw(STRATEGIES[name])
    call.state, watched = call.state or fresh_state(name), Watched(device.accelerator)
    evaluate_on(dataclasses.replace(device, accelerator=watched), call, name)
    is_checked = name in WAITING_ON_INTEGERS and call.inputs[0].dtype.kind in "iu"
    assert not watched.waits or is_checked or call.state.session.host_ops


def test_small_values_from_the_host_are_read_without_the_device(device):
    xp, transfers = device.xp, device.xp.transfers
    x = xp.asarray(np.arange(10_000.0))
    with mock.patch.object(transfers, "download", side_effect=AssertionError):
        with mock.patch.object(transfers, "upload", side_effect=AssertionError):
            assert int(xp.operand(np.int64(7))) == 7
            assert not xp.all_in_range(xp.asarray([3, 10_000]), 10_000)
        picked = x[xp.asarray([3, -1])]
    assert picked.to_host().tolist() == [3, 9999]


def test_numpy_cannot_download_by_accident(device):
    with pytest.raises(TypeError, match="to_host"):
        np.asarray(device.xp.zeros(3))


@pytest.mark.parametrize("index", [5, -6, 2**40])
def test_a_bad_index_never_reaches_torch(device, index):
    x, indices = device.xp.zeros(5), device.xp.asarray([0, index], copy=True)
    for use in lambda: x[indices], lambda: x.__setitem__(indices, 1), lambda: device.xp.take(x, indices):
        with pytest.raises(IndexError, match="an index is out of bounds for an axis of size 5"):
            use()


def test_only_an_array_without_views_can_be_written_in_place(device):
    x = device.xp.zeros((4, 4))
    assert x.is_exclusive
    for make in lambda: x.mT, lambda: x[1:], lambda: x.reshape(-1), lambda: device.xp.real(x)[...]:
        view = make()
        assert view.owner is x.owner
        assert (x.is_exclusive, view.is_exclusive) == (False, False)
        del view
        assert x.is_exclusive
    assert not device.xp.zeros(4)[1:].is_exclusive
    assert not device.xp.asarray([1.0]).is_exclusive


@pytest.mark.parametrize("piece", [8, 24, 200, 1 << 20])
def test_any_part_of_any_view_downloads_in_bounded_pieces(device, monkeypatch, piece):
    monkeypatch.setattr("teletensor.server.devices.pytorch.transfers.PIECE_BYTES", piece)
    array = np.arange(210).reshape(5, 6, 7)
    x = device.xp.asarray(array, copy=True)
    for view, expected in (
        (x, array),
        (x.mT, array.mT),
        (x[1:, ::2, 3], array[1:, ::2, 3]),
        (x[1, 2, 3], array[1, 2, 3]),
    ):
        size = expected.nbytes
        for begin, end in (0, size), (size // 24 * 8, size - size // 40 * 8), (size, size):
            pieces = list(map(bytes, view.pieces(begin, end)))
            assert b"".join(pieces) == expected.tobytes()[begin:end]
            assert max(map(len, pieces), default=0) <= piece


def test_a_vast_view_is_not_laid_out_to_download_a_part(device):
    vast = device.xp.broadcast_to(device.xp.ones(2, dtype="int8"), (2**20, 2**30, 2))
    assert bytes(next(chunks.pieces(vast, vast.dtype, 2**45))) == b"\1" * chunks.CHUNK_BYTES


def test_an_upload_waits_before_it_queues_more_pinned_memory(device, monkeypatch):
    monkeypatch.setattr("teletensor.server.devices.pytorch.transfers.MAX_QUEUED_BYTES", 2 << 20)
    transfers, array = device.xp.transfers, np.arange(7 << 17)[::-1]
    transfers.synchronize()
    with mock.patch.object(transfers, "synchronize", wraps=transfers.synchronize) as synchronize:
        uploaded = device.xp.asarray(array)
    assert synchronize.call_count == 3
    np.testing.assert_array_equal(uploaded.to_host(), array)


def test_ops_finish_only_once_their_kernels_have():
    reports, has_run = [], threading.Event()
    gpu = mock.Mock(synchronize=has_run.wait, is_idle=has_run.is_set)
    launches = Launches(used := set(), lambda *progress: reports.append(progress), pytest.fail)
    launches.progress(1, 1)
    used.add(gpu)
    launches.progress(2, 2)
    launches.progress(4, 3)
    assert reports == [(1, 1), (2, 1), (4, 1)]
    has_run.set()
    launches.close()
    assert reports[-1] == (4, 3)
    launches.progress(5, 5)  # With no thread left to wait on.
    assert reports[-1] == (5, 5)


def test_a_broken_gpu_is_reported_and_finishes_nothing():
    reports, faults, error = [], [], errors.InternalError("an illegal memory access was encountered")
    gpu = mock.Mock(synchronize=mock.Mock(side_effect=error), is_idle=lambda: False)
    launches = Launches({gpu}, lambda *progress: reports.append(progress), faults.append)
    launches.progress(1, 1)
    launches.close()
    assert (reports, faults) == ([(1, 0)], [error])


@pytest.mark.parametrize(
    ("raised", "kind", "message"),
    [
        (
            torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has"),
            errors.ResourceExhaustedError,
            "no memory left for another 2.00 GiB",
        ),
        (torch.AcceleratorError("CUDA error: out of memory"), errors.ResourceExhaustedError, "no memory left"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when"), errors.ResourceExhaustedError, "no memory left"),
        (torch.AcceleratorError("CUDA error: unspecified launch failure\nMore"), errors.InternalError, "restart"),
    ],
)
def test_cudas_failures_are_typed(device, raised, kind, message):
    x = device.xp.ones((2, 2))
    with mock.patch("torch.matmul", side_effect=raised), pytest.raises(kind, match=message):
        x @ x


def test_an_allocation_that_fails_says_how_large_it_was(device):
    with pytest.raises(errors.ResourceExhaustedError, match=r"has no memory left for another \d+"):
        device.xp.empty(2**45)


def test_a_dtype_that_a_kernel_of_torch_lacks_computes_on_the_host(device):
    x, device.xp.host_use.used_host = device.xp.ones((2, 2)), False
    with mock.patch("torch.matmul", side_effect=NotImplementedError("\"addmm_cuda\" not implemented for 'Double'")):
        assert (x @ x).to_host().tolist() == [[2, 2], [2, 2]]
    assert device.xp.host_use.used_host


@contextlib.contextmanager
def gpus(count):
    """As many as that are found, and none is used."""
    with (
        mock.patch("torch.backends.cuda.is_built", return_value=True),
        mock.patch.multiple("torch.cuda", is_available=lambda: count > 0, device_count=lambda: count),
        mock.patch("torch.cuda.get_device_name", return_value="NVIDIA H100"),
        mock.patch("torch.ones"),
        mock.patch("torch.linalg.inv_ex"),
    ):
        yield


def test_gpus_keep_their_numbers_and_cpus_are_counted():
    with gpus(3):
        devices = open_devices(["cuda:2", "cpu", "CUDA", "torch:cpu"])
    assert [device.name.local_name for device in devices] == ["GPU:2", "CPU:0", "GPU:0", "CPU:1"]
    assert devices[0].description == f"NVIDIA H100 through torch {torch.__version__}"
    assert devices[0].xp.device == torch.device("cuda:2")


@pytest.mark.parametrize(("count", "message"), [(0, "torch finds no GPU"), (2, "torch finds cuda:0, cuda:1")])
def test_a_missing_gpu_is_named(count, message):
    with gpus(count), pytest.raises(errors.FailedPreconditionError, match=f"Cannot use cuda:2: {message}"):
        open_devices(["cuda:2"])


def test_float32_is_float32_unless_tf32_is_asked_for():
    for tf32, precision in (True, "tf32"), (False, "ieee"):
        with gpus(1):
            open_devices(["cuda:0"], tf32=tf32)
        assert torch.backends.cuda.matmul.fp32_precision == torch.backends.cudnn.conv.fp32_precision == precision
