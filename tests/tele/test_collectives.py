"""Collectives on `tele` tensors, against the same sums on the local CPU."""

import copy

import pytest
import torch

import teletensor as tt

DEVICES = ["tele:0", "tele:1"]
SHAPES = [(3, 2), (5,), (2, 1, 2)]


def each_column(function):
    return lambda parts: list(zip(*map(function, zip(*parts, strict=True)), strict=True))


@pytest.mark.parametrize(
    ("collective", "locally"),
    [
        (tt.all_reduce, each_column(lambda xs: [xs[0] + xs[1]] * 2)),
        (lambda it: tt.all_reduce(it, "mean"), each_column(lambda xs: [(xs[0] + xs[1]) / 2] * 2)),
        (lambda it: tt.all_reduce(it, "prod"), each_column(lambda xs: [xs[0] * xs[1]] * 2)),
        (lambda it: tt.all_reduce(it, "min"), each_column(lambda xs: [torch.minimum(*xs)] * 2)),
        (lambda it: tt.all_gather(it, -1), each_column(lambda xs: [torch.cat(xs, -1)] * 2)),
        (tt.reduce_scatter, each_column(lambda xs: (xs[0] + xs[1]).tensor_split(2))),
        (lambda it: tt.broadcast(it[1], DEVICES), each_column(lambda xs: [xs[1]] * 2)),
    ],
    ids=["sum", "mean", "prod", "min", "all_gather", "reduce_scatter", "broadcast"],
)
def test_values_and_two_orders_of_gradients_are_those_of_the_cpu(tele, collective, locally):
    def run(function, devices):
        torch.manual_seed(0)
        parts = [[torch.randn(shape).double().to(device).requires_grad_() for shape in SHAPES] for device in devices]
        results, leaves = function(parts), parts[0] + parts[1]
        assert [{str(x.device) for x in part} for part in results] == [{device} for device in devices]
        loss = sum((x**3).sum().to(devices[0]) * (1 + index) for index, part in enumerate(results) for x in part)
        slopes = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
        sum(it.square().sum().to(devices[0]) for it in slopes).backward()
        curvatures = [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]
        return [x.detach().cpu() for x in (*results[0], *results[1], *slopes, *curvatures)]

    torch.testing.assert_close(run(collective, DEVICES), run(locally, ["cpu", "cpu"]))


@pytest.mark.parametrize("count", [1, 2], ids=["alone", "packed"])
def test_results_keep_their_parts_order_of_dimensions(tele, count):
    image = torch.arange(48.0).view(2, 4, 3, 2)
    parts = [[image.to(DEVICES[0], memory_format=torch.channels_last)] * count, [image.to(DEVICES[1])] * count]
    formats = torch.channels_last, torch.contiguous_format
    for results, values, memory_formats in [
        (tt.all_reduce(parts), [image * 2] * 2, formats),
        (tt.all_reduce(parts[::-1]), [image * 2] * 2, formats[::-1]),
        (tt.all_gather(parts, 1), [torch.cat([image, image], 1)] * 2, formats),
        (tt.reduce_scatter(parts, 1), (image * 2).chunk(2, 1), formats),
        (tt.broadcast(parts[0], DEVICES), [image] * 2, formats[:1] * 2),
        (tt.broadcast([x.cpu() for x in parts[0]], DEVICES), [image] * 2, formats[:1] * 2),
    ]:
        for part, value, memory_format in zip(results, values, memory_formats, strict=True):
            torch.testing.assert_close(part[-1].cpu(), value)
            assert part[-1].stride() == value.clone(memory_format=memory_format).stride()


def test_a_fused_optimizer_takes_the_mean_of_channels_last_gradients(tele):
    slope = torch.arange(8.0).view(1, 2, 2, 2)
    weights = [torch.zeros(1, 2, 2, 2).to(it, memory_format=torch.channels_last).requires_grad_() for it in DEVICES]
    for weight in weights:
        (weight * slope.to(weight.device)).sum().backward()
    for weight, mean in zip(weights, tt.all_reduce([weight.grad for weight in weights], "mean"), strict=True):
        weight.grad = mean
    torch.optim.SGD(weights, lr=1, fused=True).step()
    assert [weight.tolist() for weight in weights] == [(-slope).tolist()] * 2


def test_writes_before_and_after_the_call_stay_on_their_side_of_it(tele):
    for size in 4, 1 << 19:
        parts = [[torch.ones(size, device=device), torch.ones(2, 2, device=device).T] for device in DEVICES]
        results = [*tt.all_reduce(parts), *tt.reduce_scatter(parts), *tt.reduce_scatter(parts[:1])]
        results += [*tt.all_gather(parts), *tt.broadcast(parts[0], DEVICES), *tt.all_reduce(parts[:1])]
        for x in parts[0] + parts[1]:
            x.zero_()
        for part in results:
            part[0].add_(10)
        found = [(x.min().item(), x.max().item(), y.max().item()) for x, y in results]
        assert found == [(12, 12, 2)] * 4 + [(11, 11, 1)] * 6


def test_dtypes_and_the_need_for_gradients_are_kept(tele):
    def part(device):
        weight = torch.ones(2, device=device, requires_grad=True)
        half = torch.full((3,), 6e4, dtype=torch.float16, device=device)
        return {"weight": weight, "bias": weight * 2, "count": torch.ones((), device=device), "half": half, "no": None}

    for result in tt.all_reduce(map(part, DEVICES), "mean"):
        assert [x.requires_grad for x in result.values() if x is not None] == [True, True, False, False]
        assert (result["half"].dtype, result["half"].tolist()) == (torch.float16, [6e4] * 3)
        assert (result["count"].shape, result["bias"].mul_(2).tolist(), result["no"]) == ((), [4, 4], None)


def test_data_parallel_training_has_the_losses_of_one_device(tele):
    torch.manual_seed(0)
    local = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    models = [local, *(copy.deepcopy(local).to(device) for device in DEVICES)]
    x, y = torch.randn(32, 8), torch.randn(32, 1)
    batches = [(x, y), *((a.to(it), b.to(it)) for a, b, it in zip(x.chunk(2), y.chunk(2), DEVICES, strict=True))]
    optimizer = torch.optim.SGD([p for model in models for p in model.parameters()], lr=0.1)
    for _ in range(4):
        losses = [torch.nn.functional.mse_loss(model(a), b) for model, (a, b) in zip(models, batches, strict=True)]
        for loss in losses:
            loss.backward()
        means = tt.all_reduce([[p.grad for p in model.parameters()] for model in models[1:]], "mean")
        for model, gradients in zip(models[1:], means, strict=True):
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = gradient
        optimizer.step()
        optimizer.zero_grad()
        assert tt.all_reduce(losses[1:], "mean")[1].item() == pytest.approx(losses[0].item(), rel=1e-5)
    for first, second in zip(models[1].parameters(), models[2].parameters(), strict=True):
        assert torch.equal(first.cpu(), second.cpu())


def test_a_state_dict_on_the_client_is_broadcast(tele):
    state = torch.nn.BatchNorm1d(3).state_dict()
    for index, result in zip([1, 0], tt.broadcast(state, [1, torch.device("tele:0")]), strict=True):
        assert {x.device.index for x in result.values()} == {index}
        torch.testing.assert_close(result, state, check_device=False)


def test_mistakes_raise_at_the_call(tele):
    x, y = (torch.ones(2, device=device) for device in DEVICES)
    for message, function, *arguments in [
        (r"parts\[1\] has shape \(1,\), but parts\[0\] has \(2,\)", tt.all_reduce, [x, y[:1]]),
        (r"parts\[1\] is torch.float64", tt.all_gather, [x, y.double()]),
        (r"parts\[1\] is a torch.Tensor", tt.all_reduce, [x, y.cpu()]),
        (r"parts\[1\] is a teletensor.Tensor", tt.all_reduce, [x, tele.put([1.0, 1.0], "/task:1")]),
        ("take dense tensors", tt.broadcast, [x, torch.eye(2).to_sparse()], DEVICES),
        ("devices such as 'tele:0'", tt.broadcast, x, ["cpu"]),
        ("devices such as 'tele:0'", tt.broadcast, x, ["/task:1"]),
    ]:
        with pytest.raises(tt.errors.Error, match=message):
            function(*arguments)
