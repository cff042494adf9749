import importlib.util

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


def pytest_ignore_collect(collection_path, config):
    """The tests of `tele` register the device when they are imported, so runs that deselect them must not."""
    selection = config.getoption("markexpr")
    is_unwanted = selection and ("torch" not in selection or "not torch" in selection)
    if collection_path.name == "tele" and (is_unwanted or importlib.util.find_spec("torch") is None):
        return True
    return None
