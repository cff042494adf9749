"""PyTorch's own samples of its operators, on a worker and on the CPU. TELE_SAMPLES sets how many of each run."""

import itertools
import os

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

from tests.support.torch_comparing import ON_GPU, SAMPLES, assert_same, copied_to, gradients_of, sampled, tensors_of

pytestmark = pytest.mark.filterwarnings("ignore")

DTYPE = getattr(torch, os.environ.get("TELE_DTYPE", "float32"))
UNINITIALIZED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
# docs/pytorch.md explains these.
UNSUPPORTED = dict.fromkeys(["sparse.sampled_addmm", "sparse.mm.reduce"], "it takes a compressed sparse tensor")


def _dtype_for(op):
    if op.name.startswith("jiterator"):  # They compile CUDA source, and do not run on the CPU.
        return None
    supported = op.supported_dtypes("cpu")
    return next((it for it in (DTYPE, torch.float32, torch.int64, torch.complex64) if it in supported), None)


def _evaluate(function, device, sample, with_gradients):
    given = copied_to(device, (sample.input, sample.args, sample.kwargs))
    if function is torch.tensor_split:  # Its indices must be on the CPU, for CUDA too.
        given = given[0], sample.args, given[2]
    torch.manual_seed(0)
    results = function(given[0], *given[1], **given[2])
    return results, gradients_of(results, given) if with_gradients else [], tensors_of(given)


@pytest.mark.parametrize("op", sampled([op for op in op_db if _dtype_for(op)], 16, lambda op: op.full_name))
def test_an_operator_agrees_with_the_cpu(op, tele, exact):
    if op.full_name in UNSUPPORTED:
        pytest.skip(UNSUPPORTED[op.full_name])
    dtype = _dtype_for(op)
    has_gradients = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    has_gradients &= dtype.is_floating_point or dtype.is_complex
    tolerances = {"rtol": 1e-4, "atol": 1e-4} if exact else ON_GPU
    tolerances = {"rtol": 0.05, "atol": 0.05} if dtype in (torch.float16, torch.bfloat16) else tolerances
    torch.manual_seed(0)
    for sample in itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=has_gradients), SAMPLES):
        expected = _evaluate(op.op, "cpu", sample, has_gradients)
        actual = _evaluate(op.op, "tele:0", sample, has_gradients)
        is_random = not exact and not torch.equal(torch.get_rng_state(), torch.manual_seed(0).get_state())
        if op.name in UNINITIALIZED or is_random:
            assert [(it.shape, it.dtype) for it in tensors_of(actual)] == [
                (it.shape, it.dtype) for it in tensors_of(expected)
            ]
            continue
        assert_same(actual, expected, **tolerances)
        if op.supports_out and isinstance(result := expected[0], torch.Tensor):
            try:
                out = _out_of(op, "cpu", sample, result.dtype)
            except RuntimeError:  # A few of torch's kernels refuse an `out` that they would have to resize.
                continue
            assert_same(_out_of(op, "tele:0", sample, result.dtype), out, **tolerances)


@torch.no_grad()
def _out_of(op, device, sample, dtype):
    given, args, kwargs = copied_to(device, (sample.input, sample.args, sample.kwargs))
    torch.manual_seed(0)
    op.op(given, *args, **kwargs, out=(out := torch.empty(0, dtype=dtype, device=device)))
    return out
