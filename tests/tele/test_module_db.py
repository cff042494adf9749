"""PyTorch's own samples of its modules and optimizers, on a worker and on the CPU."""

import copy
import itertools

import pytest
import torch
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import optim_db

from tests.support.torch_comparing import ON_GPU, SAMPLES, assert_same, copied_to, gradients_of, sampled

pytestmark = pytest.mark.filterwarnings("ignore")


def _evaluate(module, device, sample):
    module = copy.deepcopy(module).to(device, torch.float32)
    args, kwargs = copied_to(device, (sample.args, sample.kwargs))
    if args and isinstance(packed := sample.args[0], torch.nn.utils.rnn.PackedSequence):
        args = (copied_to("cpu", packed).to(device), *args[1:])  # Its batch sizes stay on the CPU.
    torch.manual_seed(0)
    results = module(*args, **kwargs)
    return results, gradients_of(results, [args, kwargs, list(module.parameters())]), list(module.buffers())


@pytest.mark.parametrize("info", sampled(module_db, 12, lambda info: info.formatted_name))
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_a_module_agrees_with_the_cpu(info, training, tele, exact):
    torch.manual_seed(0)
    samples = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=True, training=training)
    for sample in itertools.islice(samples, 2 * SAMPLES):
        module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).train(training)
        if info.is_lazy:
            module(*sample.forward_input.args, **sample.forward_input.kwargs)
        expected = _evaluate(module, "cpu", sample.forward_input)
        is_random = not torch.equal(torch.get_rng_state(), torch.manual_seed(0).get_state())
        actual = _evaluate(module, "tele:0", sample.forward_input)
        if exact or not is_random:
            assert_same(actual, expected, **({"rtol": 1e-4, "atol": 1e-4} if exact else ON_GPU))


def _train(info, options, device):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 5, bias=False), torch.nn.Tanh(), torch.nn.Linear(5, 2, bias=False))
    inputs = torch.randn(8, 4)
    if info.only_supports_sparse_grads:
        model, inputs = torch.nn.Embedding(6, 3, sparse=True), torch.tensor([1, 4, 4, 0])
    optimizer = info.optim_cls(model.to(device).parameters(), **copy.deepcopy(options))

    def loss():
        optimizer.zero_grad()
        (value := (model(inputs.to(device)) - 1).square().mean()).backward()
        return value

    for _ in range(3):
        optimizer.step(loss)
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    optimizer.step(loss)
    return [parameter.detach() for parameter in model.parameters()]


@pytest.mark.parametrize("info", sampled(optim_db, 5, lambda info: info.name))
def test_an_optimizer_agrees_with_the_cpu(info, tele):
    ways = [{}, *({name: True} for name in info.supported_impls if name != "differentiable")]
    ways += [{"foreach": False}] * ("foreach" in info.supported_impls)
    tolerance = 0.02 if info.name == "Muon" else 1e-3  # It works in bfloat16.
    for given, way in itertools.product(info.optim_inputs_func(device="cpu"), ways):
        options = given.kwargs | way
        assert_same(_train(info, options, "tele:0"), _train(info, options, "cpu"), rtol=tolerance, atol=tolerance)
