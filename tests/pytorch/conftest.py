import pytest

from tests.support.ops import harness


@pytest.fixture(scope="session")
def flag():
    """These tests are of torch's back end, so they take `--device` only if it names one of its devices."""
    return "torch:cpu" if harness.is_numpy() else harness.FLAG


@pytest.fixture
def device(flag):
    """In this process. A tensor that is made without naming its device is useless here, as it would be on a GPU."""
    import torch

    opened = harness.device_for(flag)
    torch.set_default_device("meta")
    yield opened
    torch.set_default_device(None)
