"""`tt.recover` and `session.cancel()` for PyTorch's tensors."""

import copy

import pytest
import torch

import teletensor as tt


def failed(*shape, device="tele"):
    return torch.empty(shape, device=device).uniform_(1, 0)


def values(tensors):
    return [tensor.tolist() for tensor in tensors]


@pytest.mark.parametrize("foreach", [False, True])
def test_parameters_and_optimizer_state_outlive_a_lost_gradient(tele, foreach):
    model = torch.nn.Linear(3, 2).to("tele")
    optimizer = torch.optim.Adam(model.parameters(), foreach=foreach)

    def step(x):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()

    step(torch.ones(4, 3, device="tele"))
    means = [state["exp_avg"] for state in optimizer.state.values()]
    before = values([*model.parameters(), *means])
    lost = failed(4, 3, device="tele:1").to("tele:0")
    for _ in range(2):
        step(lost)
    with pytest.raises(RuntimeError, match=r"uniform_.*tt\.recover"):
        model.weight.cpu()
    assert list(map(id, tt.recover(model.parameters()))) == list(map(id, model.parameters()))
    assert len(tt.recover([model, optimizer.state_dict(), torch.ones(1)])) == 4
    assert values([*model.parameters(), *means]) == before
    step(torch.ones(4, 3, device="tele"))
    assert values(model.parameters()) != before[:2]


def gradient(loss):
    w = torch.ones(3, 3, device="tele", requires_grad=True)
    loss(w).sum().backward()
    return w.grad


RESULTS = {
    "moved": lambda bad: bad.t().to("tele:1"),
    "deepcopy": copy.deepcopy,
    "empty": lambda bad: torch.empty_like(bad).copy_(bad),
    "resized": lambda bad: torch.add(bad, 1, out=bad.new_empty(0)),
    "circular": lambda bad: torch.nn.functional.pad(bad, (1, 1), "circular"),
    "one_hot": lambda bad: torch.nn.functional.one_hot(bad[0].long(), 3).view(torch.float64),
    "index_put": lambda bad: torch.zeros_like(bad).index_put((torch.arange(3),), bad),
    "pad_sequence": lambda bad: torch.nn.utils.rnn.pad_sequence([torch.ones_like(bad), bad[1:]]),
    "linear": lambda bad: torch.nn.functional.linear(
        torch.ones_like(bad).expand(2, 3, 3), torch.ones_like(bad, requires_grad=True), bad[0]
    ).detach(),
    "to_dense": lambda bad: torch.sparse_coo_tensor([[0, 1, 2]], bad, (3, 3), check_invariants=False).to_dense(),
    "gradient of indices": lambda bad: gradient(lambda w: w[[0, 1]] * bad[:2]),
    "gradient of a transpose": lambda bad: gradient(lambda w: w.t() * bad.t().contiguous()),
    "partial gradient": lambda bad: gradient(lambda w: w * bad + w * 3),
    "partial gradient, reversed": lambda bad: gradient(lambda w: w * 3 + w * bad),
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_that_never_had_a_value_stays_failed(tele, name):
    bad = torch.ones(3, 3, device="tele").add_(failed(3))
    never = RESULTS[name](bad)
    assert tt.recover(never) == tt.recover(never.add_(1)) == []
    with pytest.raises(RuntimeError, match="uniform_"):
        never.cpu()
    result = RESULTS[name](*tt.recover(bad))
    expected = result.tolist()
    result += failed(1, device=result.device)
    with pytest.raises(RuntimeError, match="uniform_"):
        result.cpu()
    assert values(tt.recover(result)) == [expected]


def test_a_gradient_goes_back_to_before_the_backward_pass_that_failed(tele):
    w = torch.ones(2, device="tele", requires_grad=True)
    (w * 2).sum().backward()
    y = (w * 3).mul_(failed(2))
    y.sum().backward()
    with pytest.raises(RuntimeError, match="uniform_"):
        w.grad.cpu()
    assert values(tt.recover([y, y[0], w.grad])) == [[2, 2]]


def test_a_half_overwritten_tensor_never_comes_back(tele, exact):
    if not exact:
        pytest.skip("a bad index breaks a CUDA context")
    torn, spoilt = torch.zeros(3, device="tele"), torch.zeros(3, device="tele")
    torn[torch.tensor([0, 7], device="tele")] = torch.ones(2, device="tele")
    spoilt[1:] += torn[1:]
    for _ in range(2):
        with pytest.raises(tt.errors.DataLossError, match=r"shape \(3,\) on tele:0, which may be half overwritten"):
            tt.recover([torn, spoilt])
        with pytest.raises(IndexError):
            torn.cpu()
    assert spoilt.tolist() == [0, 0, 0]
    torn.fill_(2).add_(failed(3))
    with pytest.raises(RuntimeError, match="uniform_"):
        torn.cpu()
    assert values(tt.recover(torn)) == [[2, 2, 2]]


def test_cancelled_operators_are_undone_and_generators_go_on(tele):
    weights, m = torch.ones(3, device="tele"), torch.eye(1200, device="tele")
    torch.tele.synchronize()
    for _ in range(4000):  # Minutes of work, so that no stall of this process lets the worker finish.
        product = m @ m
    torch.manual_seed(1)
    weights[1:].mul_(torch.rand(2, device="tele:1").to("tele:0")).add_(torch.rand(2, device="tele"))
    tele.cancel()
    torch.tele.synchronize()
    with pytest.raises(tt.errors.CancelledError):
        product.cpu()
    assert values(tt.recover({"weights": weights, "m": m})) == [[1, 1, 1]]
    assert torch.rand(2, device="tele").isfinite().all()
