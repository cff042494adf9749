"""`tt.recover` and `session.cancel()` for PyTorch's tensors."""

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
