import gc

import pytest
import torch

import teletensor as tt
import teletensor.torch
from tests.support.helpers import tensor_counts


@pytest.fixture(scope="session")
def workers(flag):
    with tt.LocalCluster(workers=2, devices=[flag], pytorch=True) as local:
        yield local


@pytest.fixture
def tele(workers):
    """A session whose devices are tele:0 and tele:1. It fails a test whose tensors outlive it."""
    with tt.EagerSession(workers) as session:
        yield session
        torch.manual_seed(0)  # Drops the generators.
        if any(tensor_counts(session)):
            gc.collect()
            assert not any(tensor_counts(session)), "leaked tensors"


@pytest.fixture
def exact(flag):
    """Whether the workers run the same kernels as this process."""
    return flag == "torch:cpu"
