"""Pieces of PyTorch programs, each of which must give on a worker what it gives on the CPU."""

import copy
import io
import itertools
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

from tests.support.torch_comparing import ON_GPU, assert_same, gradients_of

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


@pytest.mark.filterwarnings("ignore:.*(torch.jit|Sparse invariant|nested tensors|performance drop)")
@pytest.mark.parametrize("run", PROGRAMS, ids=lambda run: run.__name__)
def test_a_program_gives_the_same_answers(run, tele, exact):
    torch.manual_seed(0)
    expected = run("cpu")
    torch.manual_seed(0)
    assert_same(run("tele:1"), expected, **{"rtol": 1e-5, "atol": 1e-5} if exact else ON_GPU)


def randn(*shape, device, **options):
    return torch.randn(shape, **options).to(device)


@program
def writes_reach_every_view(device):
    base = torch.arange(24.0, device=device)
    rows, bits = base.view(4, 6), base.view(torch.int32)
    rows.t()[1::2].mul_(-1)
    rows.diagonal().zero_()
    rows[:, 2] += rows[:, 3]
    bits[5] = 0
    rows.unfold(1, 2, 2)[1, 1] = torch.tensor([7.0, 8.0])
    return base, rows, bits


@program
def shapes_change_in_place(device):
    tensor = torch.arange(6.0, device=device)
    head = tensor[:2]
    tensor.resize_(3, 4)[2:] = 1
    tensor[1, 2:] = 5
    head += 10
    tensor.t_().unsqueeze_(0).squeeze_()
    other = torch.empty(0, device=device).set_(tensor)
    other[0, 0] = -1
    return tensor, head, other, tensor.stride(), other.is_set_to(tensor)


@program
def outs_are_resized_and_shared(device):
    given, whole = randn(3, 4, device=device), torch.zeros(4, 6, device=device)
    values, indices, found = (torch.empty(0, device=device, dtype=it) for it in (None, torch.long, torch.long))
    torch.max(given, 1, out=(values, indices))
    torch.nonzero(given > 0, out=found)
    torch.mul(given.t(), 2, out=whole[:, ::2])
    return values, indices, found, whole


@program
def shapes_depend_on_data(device):
    given = torch.tensor([3, 1, 3, 0, 2], device=device)
    return given[given > 1], given.unique(return_counts=True), given.bincount(), given.repeat_interleave(given)


@program
def indices_and_scalars_may_be_on_the_cpu(device):
    given, mask = randn(4, 3, device=device), torch.tensor([True, False, True, False])
    given[mask, 1:] = torch.tensor(2.0)
    given[torch.tensor([1])] *= torch.tensor(0.5, dtype=torch.float64)
    return given, given[mask], given[[3, 0], [1, 2]], torch.tensor(3) * given


@program
def equal_numbers_of_other_types_stay_apart(device):
    ones = torch.ones(2, dtype=torch.bool, device=device)
    zeros = [(ones * zero).signbit() for zero in (0.0, -0.0)]
    zeros += [(ones / 0).nan_to_num(posinf=zero).signbit() for zero in (0.0, -0.0)]
    ranges = [torch.arange(end, device=device) for end in (3, 3.0, 4)]
    return [ones * one for one in (True, 1, 1.0, 1j, 2**62)], zeros, ranges


@program
def conjugates_and_negations_are_lazy(device):
    given = randn(3, 3, device=device, dtype=torch.complex64)
    given.conj().imag.mul_(2)
    return given.conj(), given.mH @ given, given.conj().imag, torch.view_as_real(given).sum().item(), given.sum().item()


@program
def every_dtype_travels(device):
    dtypes = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.uint16, torch.bool, torch.int8, torch.complex128
    return [torch.arange(6).view(2, 3).t().to(dtype).to(device).cpu().to(torch.complex64) for dtype in dtypes]


@program
def memory_formats_are_kept(device):
    images = torch.randn(2, 3, 5, 5).to(device, memory_format=torch.channels_last)
    result = nn.Conv2d(3, 4, 3).to(device, memory_format=torch.channels_last)(images).relu()
    return result, result.stride(), images.stride(), images.cpu().stride(), (images + 1).stride()


@program
def a_masked_fill_is_contiguous(device):
    given = torch.arange(6.0, device=device).view(2, 3).t()
    result = given.masked_fill(given > 3, 0)
    result.reshape(-1)[0] = 99
    return result, result.view(-1)


@program
def the_default_dtype_and_device_apply(device):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device(device):
            large = torch.arange(1, 4) + 2**25
            promoted = large == 2.0**25 + 1, torch._foreach_div([large], 3)
            return promoted, torch.arange(4) / 3, torch.arange(3).sin(), torch.linspace(0, 1, 7), torch.ones(2) + 1e-12
    finally:
        torch.set_default_dtype(torch.float32)


@program
def gradients_of_any_order(device):
    given = randn(3, device=device).requires_grad_()
    found = [(given.sin() * given).sum()]
    for _ in range(3):
        found.append(torch.autograd.grad(found[-1].sum(), given, create_graph=True)[0])
    return found


@program
def function_transforms(device):
    layer, given = nn.Linear(3, 2).to(device), randn(4, 3, device=device)
    hessian = torch.func.hessian(lambda row: layer(row).tanh().sum())
    return torch.vmap(hessian)(given), torch.func.jvp(layer, (given,), (given,))


@program
def attention_and_its_gradients(device):
    query, key = (randn(2, 5, heads, 8, device=device).transpose(1, 2).requires_grad_() for heads in (4, 2))
    bias = randn(5, 5, device=device).requires_grad_()
    results = [
        F.scaled_dot_product_attention(query, key, key, is_causal=True, enable_gqa=True),
        F.scaled_dot_product_attention(query, query, query, attn_mask=bias, scale=0.5),
        F.scaled_dot_product_attention(query, key[:1, :1], key[:1, :1, :, :3]),
    ]
    return results, gradients_of(results, [query, key, bias])


@program
def recurrent_layers_of_packed_sequences(device):
    given, found = randn(3, 5, 4, device=device).requires_grad_(), []
    for layer in nn.LSTM(4, 6, 2, bidirectional=True, proj_size=3), nn.GRU(4, 3), nn.RNN(4, 3, nonlinearity="relu"):
        packed = pack_padded_sequence(given, torch.tensor([2, 5, 3]), batch_first=True, enforce_sorted=False)
        output, state = layer.to(device)(packed)
        results = pad_packed_sequence(output)[0], state
        found += [results, gradients_of(results, [given, *layer.parameters()])]
    return found


@program
def a_penalty_on_the_gradient_of_a_recurrent_layer(device):
    layer, given = nn.GRU(3, 4).to(device), randn(5, 2, 3, device=device).requires_grad_()
    (gradient,) = torch.autograd.grad(layer(given)[0].sum(), given, create_graph=True)
    return gradients_of(gradient.square(), list(layer.parameters()))


@program
def results_of_fused_layers_may_be_written_to(device):
    given, found = randn(5, 2, 4, device=device).requires_grad_(), []
    for layer in nn.RNN(4, 3).to(device), nn.GRU(4, 3, batch_first=True).to(device):
        results = [it.mul_(3).relu_() for it in layer(given)]
        found += [results, gradients_of(results, [given, *layer.parameters()])]
    result = F.scaled_dot_product_attention(given, given, given).add_(given)
    return found, result, gradients_of(result, given)


@program
def saved_tensors_may_move_to_the_cpu(device):
    query = randn(1, 2, 5, 8, device=device).requires_grad_()
    with torch.autograd.graph.save_on_cpu():
        result = F.scaled_dot_product_attention(query, query, query)
    return gradients_of(result, query)


@program
def moving_a_module_keeps_its_parameters(device):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5), nn.BatchNorm1d(5))
    model[1].weight = model[0].weight
    optimizer, tokens = torch.optim.Adam(model.parameters(), 0.1, eps=1e-3), torch.tensor([1, 2, 4])
    kept = model(tokens)
    model.to(device)
    F.cross_entropy(model(tokens.to(device)), tokens.to(device)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    with torch.no_grad():
        inferred = model.train()(tokens.to(device)), model.eval()(tokens.to(device))
    return kept, inferred, model[1].weight is model[0].weight, list(model.cpu().state_dict().values())


@program
def an_observer_resizes_its_statistics(device):
    quantization = torch.ao.quantization
    options = {"qscheme": torch.per_channel_affine, "ch_axis": 0}
    observer = quantization.FusedMovingAvgObsFakeQuantize(quantization.MovingAveragePerChannelMinMaxObserver, **options)
    return [observer.to(device)(randn(4, 3, device=device)) for _ in range(2)], observer.scale


@program
def new_tensors_are_on_the_same_device(device):
    given = torch.ones(3, device=device)
    made = [given.new(), given.new(2).zero_(), given.new([1, 2]), given.new(given), given.new(given.untyped_storage())]
    made += [given.new_tensor([1.0]), given.new_tensor([2], dtype=torch.int8, device=None), given.to_sparse().new()]
    others = given.untyped_storage().new(), torch.distributions.Laplace(given, given).sample()
    assert {it.device for it in (*made, *others)} == {given.device}
    return made[:-1], given.new_tensor([3], device="cpu").is_cpu


@program
def lazy_modules(device):
    return nn.LazyLinear(2).to(device)(torch.ones(3, 4, device=device)).shape


@program
def sparse_gradients(device):
    found = []
    for make in torch.optim.Adagrad, lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9):
        table = nn.Embedding(6, 3, sparse=True).to(device)
        optimizer = make(table.parameters())
        for tokens in [1, 4, 4], [0, 4]:
            table(torch.tensor(tokens, device=device)).square().sum().backward()
            optimizer.step()
        found += [table.weight, table.weight.grad.to_dense()]
    return found


@program
def sparse_gradients_of_bags(device):
    tokens, offsets, found = torch.tensor([1, 4, 4, 0, 2], device=device), torch.tensor([0, 3, 3], device=device), []
    for mode, padding, scales in ("mean", None, None), ("sum", None, randn(5, device=device)), ("mean", 0, None):
        table = nn.EmbeddingBag(6, 3, mode=mode, sparse=True, padding_idx=padding).to(device)
        table(tokens, offsets, scales).square().sum().backward()
        torch.optim.SparseAdam(table.parameters(), 0.1).step()
        found += [table.weight, table.weight.grad.is_sparse, table.weight.grad.to_dense()]
    return found


@program
def copies_and_files_keep_shared_memory(device):
    base = torch.arange(6.0, device=device)
    torch.save([base, base[2:]], file := io.BytesIO())
    pairs = [torch.load(io.BytesIO(file.getvalue()), map_location=place) for place in (None, "cpu", device)]
    pairs.append(copy.deepcopy([base, base[2:]]))
    for whole, _ in pairs:
        whole.neg_()
    return pairs, base, pickle.loads(pickle.dumps(base)), pairs[0][0].device == base.device


@program
def printing(device):
    tensors = torch.randn(3), torch.randn(40, 3, 50), torch.arange(2000), torch.randn(2, dtype=torch.complex64)
    texts = [str(tensor.to(device)).replace(f"device='{device}'", "") for tensor in (*tensors, torch.tensor(True))]
    return ["".join(text.replace(",", "").split()) for text in texts], f"{torch.tensor(0.5).to(device):.2f}"


@program
def inference_mode_and_torchscript(device):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval().to(device)
    given = randn(2, 3, 8, device=device)
    scripted = torch.jit.script(model)
    with torch.inference_mode():
        padding = torch.tensor([[False, False, True], [False, False, False]], device=device)
        return model(given), model(given, src_key_padding_mask=padding), scripted(given)


@program
def threads_train_side_by_side(device):
    def descend(start):
        weight = torch.full((4,), float(start), device=device, requires_grad=True)
        for _ in range(30):
            weight.square().sum().backward()
            with torch.no_grad():
                weight -= 0.01 * weight.grad
        return weight

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(descend, range(4)))


@pytest.mark.parametrize("seed", range(10))
def test_random_programs_of_views_and_writes(seed, tele):
    def run(device):
        rng, tensors = random.Random(seed), [torch.arange(24.0).view(2, 3, 4).to(device)]
        for _ in range(60):
            given, axis = rng.choice(tensors), rng.randrange(3)
            match rng.randrange(6):
                case 0:
                    tensors.append(given.transpose(axis, rng.randrange(3)))
                case 1:
                    start = rng.randrange(given.shape[axis])
                    tensors.append(given.narrow(axis, start, given.shape[axis] - start))
                case 2:
                    tensors.append(torch.cat([given, -given], axis).flip(axis))
                case 3:
                    given.add_(given.sum(axis, keepdim=True).sin(), alpha=rng.random())
                case 4:
                    given.copy_(given.to("tele:1" if device != "cpu" else "cpu").cos())
                case 5:
                    tensors.append(given * rng.random() - given.amax(axis, keepdim=True))
        return tensors

    assert_same(run("tele:0"), run("cpu"), rtol=1e-3, atol=1e-3)


def test_offloading_and_checkpointing_repeat_the_random_draws(tele):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.3, batch_first=True).to("tele:1")
    given, found = torch.randn(2, 5, 16, device="tele:1", requires_grad=True), []
    torch.manual_seed(1)
    with torch.autograd.graph.save_on_cpu():
        found.append(torch.autograd.grad(layer(given).pow(3).sum(), [given, layer.linear1.weight]))
    found[0] = [gradient.cpu() for gradient in found[0]]
    for wrap in (None, True, False):
        torch.manual_seed(1)
        before = tele.stats().round_trips
        result = layer(given) if wrap is None else checkpoint(layer, given, use_reentrant=wrap)
        result.pow(3).sum().backward()
        assert tele.stats().round_trips == before
        found.append([given.grad.cpu(), layer.linear1.weight.grad.cpu()])
        given.grad = layer.linear1.weight.grad = None
    for first, second in itertools.pairwise(found):
        assert_same(first, second, rtol=1e-4, atol=1e-4)


def test_a_write_to_a_saved_tensor_is_noticed(tele):
    for write in torch.Tensor.neg_, lambda tensor: torch._foreach_mul_([tensor], 2):
        query = torch.randn(1, 1, 2, 8, device="tele", requires_grad=True)
        result = F.scaled_dot_product_attention(query, query, query)
        with torch.no_grad():
            write(query)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


def test_a_fused_layer_runs_again_only_after_a_write_and_with_the_same_dropout(tele):
    layer, given = nn.RNN(4, 4, 2, dropout=0.5).to("tele"), torch.randn(5, 2, 4, device="tele", requires_grad=True)
    gradients, runs = [], []
    for triple in torch.Tensor.mul, torch.Tensor.mul_:
        torch.manual_seed(0)
        with tele.profile() as profile:
            gradients.append(torch.autograd.grad(triple(layer(given)[0], 3).sum(), given)[0].cpu())
        runs += [total.calls for total in profile.ops if total.op_type == "aten::rnn_tanh.input"]
    assert runs == [1, 2]
    assert_same(*gradients)
