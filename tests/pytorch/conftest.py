import pytest

from tests.support.ops import harness


@pytest.fixture
def device(flag):
    """Opens the device in this process. The default device is "meta", so a kernel that omits `device=` fails."""
    import torch

    opened = harness.device_for(flag)
    torch.set_default_device("meta")
    yield opened
    torch.set_default_device(None)
