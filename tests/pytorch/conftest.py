import pytest

from tests.support.ops import harness


@pytest.fixture(scope="session")
def flag():
    """The device to test: `--device` if it is one of torch's, and otherwise torch:cpu."""
    return "torch:cpu" if harness.is_numpy() else harness.FLAG


@pytest.fixture
def device(flag):
    """Opens the device in this process. The default device is "meta", so a kernel that omits `device=` fails."""
    import torch

    opened = harness.device_for(flag)
    torch.set_default_device("meta")
    yield opened
    torch.set_default_device(None)
