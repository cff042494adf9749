"""Real programs of a stock TensorFlow client give on our worker what they give in the client itself."""

import contextlib
import functools
import re

import numpy as np
import pytest

import teletensor as tt
from tests.support.tensorflow import census
from tests.support.tensorflow.census import CLIENT, WORKER
from tests.support.tensorflow.remote_calls import process_after

pytestmark = pytest.mark.tensorflow

WORKLOADS = [census.tape_mlp, census.keras_dense, census.conv_net, census.transformer]
FORMS = ["eager", "function", "component"]


@pytest.fixture(scope="module")
def worker():
    with tt.LocalCluster(workers=1, tensorflow=True) as cluster:
        yield cluster.addresses[0]


@pytest.fixture(scope="module")
def clients(worker):
    """By whether they use oneDNN, which changes the ops of component functions. Each remembers its answers."""
    with contextlib.ExitStack() as stack:
        calls = [stack.enter_context(process_after(census.start, worker, onednn)) for onednn in (False, True)]
        yield list(map(functools.cache, calls))


def assert_trains_as_locally(clients, workload, form, dropout, onednn):
    expected, devices = clients[False](census.train, workload, "eager", CLIENT, dropout)
    assert devices == {CLIENT}
    assert len(set(expected)) == census.STEPS
    losses, devices = clients[onednn](census.train, workload, form, WORKER, dropout)
    assert devices == {WORKER}
    assert losses == pytest.approx(expected, rel=1e-4)
    return losses


@pytest.mark.parametrize(("form", "onednn"), [*((form, False) for form in FORMS), ("component", True)])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_training_gives_the_local_losses(clients, workload, form, onednn):
    assert_trains_as_locally(clients, workload, form, 0.0, onednn)


@pytest.mark.parametrize("form", ["function", "component"])
def test_rarer_layers_and_initializers(clients, form):
    assert_trains_as_locally(clients, census.other_layers, form, 0.0, onednn=True)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("workload", [census.conv_net, census.transformer])
def test_dropout_drops_the_same_units(clients, workload, form):
    without, _ = clients[False](census.train, workload, "eager", CLIENT, 0.0)
    assert assert_trains_as_locally(clients, workload, form, 0.3, onednn=True) != pytest.approx(without, rel=1e-3)


@pytest.mark.parametrize(
    ("onednn", "fusions"),
    [
        (False, "_FusedConv2D _FusedMatMul _UnaryOpsComposition"),
        (
            True,
            "_MklEinsum _MklFusedBatchMatMulV2 _MklFusedMish _MklLayerNorm _MklNativeFusedConv2D _MklNativeFusedMatMul "
            "_MklNativeFusedDepthwiseConv2dNative _MklNativePadWithConv2D _MklNativePadWithFusedConv2D "
            "_MklSoftmax _MklSwish",
        ),
    ],
    ids=["plain", "oneDNN"],
)
def test_what_the_optimiser_fuses_gives_the_local_results(clients, onednn, fusions):
    expected, _ = clients[False](census.infer, "eager", CLIENT)
    results, op_types = clients[onednn](census.infer, "component", WORKER)
    assert op_types >= set(fusions.split())
    for number, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-5, err_msg=f"result {number}")


@pytest.mark.parametrize("program", [census.iterate, census.fit])
def test_tf_data_is_refused_with_the_way_round_and_the_client_goes_on(clients, program):
    error, message, later_result = clients[False](census.error_of, program)
    assert (error, later_result) == ("UnimplementedError", 6)
    assert re.match(r"\w*(Dataset|Iterator)\w*: ", message)  # The client sends several before it hears of the first.
    assert "call Model.fit outside" in message


def test_fit_outside_the_scope_trains_a_model_that_is_on_the_worker(clients):
    expected, _ = clients[False](census.fit, CLIENT)
    assert clients[False](census.fit, WORKER) == (pytest.approx(expected, rel=1e-5), WORKER)


def test_a_dataset_of_the_client_feeds_the_worker(clients):
    assert clients[False](census.sum_the_clients_dataset) == (15, WORKER)
