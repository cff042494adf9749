"""PyTorch's own samples of its operators, on a worker and on the CPU. TELE_SAMPLES sets how many of each run."""

import itertools
import os

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.common_methods_invocations import op_db

from teletensor.common.pytorch.schemas import schema_of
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


def _strides_of(results):
    """Those of dimensions of size 1 mean nothing."""
    return [[step for step, size in zip(it.stride(), it.shape, strict=True) if size > 1] for it in tensors_of(results)]


def _operands_in_several_orders():
    plain = torch.ones(2, 3, 4, 5)
    last, backwards = plain.to(memory_format=torch.channels_last), torch.ones(5, 4, 3, 2).permute(3, 2, 1, 0)
    gapped, expanded = torch.ones(2, 4, 3, 10).transpose(1, 2)[..., ::2], torch.ones(5, 4).T.expand(2, 3, 4, 5)
    return [(last, plain), (plain, backwards), (gapped, last), (expanded, last), (backwards[:, :1, :, :1], last)]


def test_pointwise_operators_give_the_cpus_strides(tele):
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    schemas = [it for it in map(schema_of, names) if torch.Tag.pointwise in it.overload.tags and it.sources == [None]]
    schemas += map(schema_of, ["aten::floor_divide", "aten::masked_fill.Tensor", "aten::normal.Tensor_Tensor"])
    cases = [(pair, copied_to("tele:0", pair)) for pair in _operands_in_several_orders()]

    def call(schema, first, second):
        def argument(parameter):
            if str(parameter.type) not in ("Tensor", "Optional[Tensor]"):
                return {"bool": True, "float": 1.0}.get(str(parameter.type), 1)
            tensor = first if parameter.name == schema.parameters[0].name else second
            return tensor > 0 if parameter.name in ("mask", "condition") else tensor

        required = [it for it in schema.parameters if not it.has_default_value()]
        arguments = {it.name: argument(it) for it in required}
        return schema.overload(*(arguments | {"value": first.sum()} if "value" in arguments else arguments).values())

    compared, wrong = set(), set()
    for schema, (local, remote) in itertools.product(schemas, cases):
        try:
            expected = call(schema, *local)
        except (RuntimeError, TypeError):  # It takes other types.
            continue
        compared.add(schema.base_name)
        if _strides_of(call(schema, *remote)) != _strides_of(expected):
            wrong.add(schema.name)
    assert not wrong
    assert compared >= {"add", "masked_fill", "mvlgamma", "rrelu", "where", "xlogy"}


def test_batch_norm_and_attention_give_the_cpus_strides(tele):
    def run(image):
        statistics = [image.new_ones(3), image.new_ones(3)]
        results = [F.batch_norm(it, *statistics, training=on) for it in (image, image[..., 0]) for on in (True, False)]
        return _strides_of([results, F.scaled_dot_product_attention(image, image, image)])

    for image in torch.ones(2, 4, 5, 3).movedim(3, 1), torch.ones(2, 4, 3, 5).transpose(1, 2), torch.ones(5, 4, 3, 2).T:
        for needs_gradient in False, True:
            assert run(copied_to("tele:0", image.requires_grad_(needs_gradient))) == run(image)


@torch.no_grad()
def _out_of(op, device, sample, dtype):
    given, args, kwargs = copied_to(device, (sample.input, sample.args, sample.kwargs))
    torch.manual_seed(0)
    op.op(given, *args, **kwargs, out=(out := torch.empty(0, dtype=dtype, device=device)))
    return out
