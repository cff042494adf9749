import socket

import pytest

import teletensor as tt
from tests.support.tensorflow.stock_servers import starting


def pytest_runtest_setup(item):
    if item.get_closest_marker("tensorflow") and [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("TensorFlow listens on every interface: use `make test-tensorflow`, which has loopback only")


@pytest.fixture(scope="session")
def start_stock():
    with starting() as start:
        yield start


@pytest.fixture(scope="session")
def stock(start_stock):
    """The addresses of two stock servers, with two devices each."""
    return [start_stock().address for _ in range(2)]


@pytest.fixture
def on_stock(stock):
    """A session on the stock servers. Closing it fails the test if an op's failure was never raised."""
    with tt.EagerSession(stock) as session:
        yield session
