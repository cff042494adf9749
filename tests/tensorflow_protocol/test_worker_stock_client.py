"""Runs the scenarios of `stock_client.py`. They have their own process, since joining a cluster is for good."""

import json
import re

import pytest

import teletensor as tt
from tests.support.helpers import ROOT, environment, process
from tests.support.ops import harness

pytestmark = pytest.mark.tensorflow

SOURCE = ROOT / "tests/support/tensorflow/stock_client.py"
SCENARIOS = re.findall(r"^def test_(\w+)", SOURCE.read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def client():
    # Or an asynchronous client deadlocks by itself after a function with inputs on other tasks, on stock workers too.
    variables = {"TF_ENABLE_ASYNC_WAIT_FOR_REMOTE_FUNCTION": "false", "TF_CPP_MIN_LOG_LEVEL": "2"}
    options = {"env": environment(**variables), "cwd": ROOT}
    with (
        tt.LocalCluster(2, devices=[harness.FLAG, "cpu"], tensorflow=True, memory_limit="512M") as local,
        process("-m", "tests.support.tensorflow.stock_client", *local.addresses, **options) as child,
    ):
        yield child


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_with_a_stock_client(client, mode, scenario):
    print(f"test_{scenario} {mode}", file=client.stdin, flush=True)
    if complaint := json.loads(client.stdout.readline() or '"The client has crashed."'):
        pytest.fail(complaint, pytrace=False)
