"""Errors, guards and faults."""

import inspect
import re
from types import SimpleNamespace

import pytest
import torch

import teletensor as tt
from teletensor.client.pytorch import calls, operators
from teletensor.client.pytorch.inference import ASK
from teletensor.common.pytorch.schemas import schema_of
from teletensor.protos.pytorch_pb2 import PytorchCall
from tests.support.helpers import eventually, frozen, script
from tests.support.relay import Relay
from tests.support.worker_command import refusal


def failing(device="tele"):
    """The worker refuses it, for a value that the client has not seen. Unlike a bad index, that is safe on CUDA."""
    given = torch.ones(3, device=device)
    given.uniform_(0, 1)
    return given.uniform_(1, 0)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x @ x,
        lambda x: x + x.t(),
        lambda x: x[0].add_(x),
        lambda x: x.long().add_(x),
        lambda x: x.sum(5),
        lambda x: x.view(4),
        lambda x: torch.cat([x, x.t()]),
        lambda x: x.bool() - x.bool(),
        lambda x: torch.linalg.cholesky(-x @ x.t()),
        lambda x: torch.nn.functional.linear(x, x.t()),
        lambda x: torch.nn.functional.scaled_dot_product_attention(x, x.t(), x),
        lambda x: x.as_strided((7,), (1,)),
    ],
)
def test_a_wrong_call_raises_at_once_as_on_the_cpu(call, tele):
    with pytest.raises((RuntimeError, IndexError)) as local:
        call(torch.ones(2, 3))
    with pytest.raises(local.type):
        call(torch.ones(2, 3, device="tele"))
    tele.sync()


def test_tensors_on_two_devices_do_not_mix(tele):
    here = torch.ones(2, device="tele:0")
    for call in lambda: here + torch.ones(2), lambda: here + here.to("tele:1"), lambda: torch.ones(()).add_(here[0]):
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
            call()
    with pytest.raises(RuntimeError, match="There is no tele:2"):
        here.to("tele:2")


def test_a_failure_names_its_line_and_reaches_only_its_dependents(tele):
    bad, healthy, target = failing(), torch.ones(3, device="tele"), torch.zeros(2, 3, device="tele")
    line = inspect.getsourcelines(failing)[1] + 4
    target[0] += bad
    for dependent in bad, bad.exp().sum(), bad.to("tele:1") + 1, target[1]:
        with pytest.raises(RuntimeError, match=rf"aten::uniform_ \(op \d+, issued at .*test_failures.py:{line}\)"):
            dependent.cpu()
    assert (healthy + 1).tolist() == [2, 2, 2]
    target[1] = healthy
    with pytest.raises(RuntimeError, match="uniform_"):
        target.cpu()
    assert target.copy_(healthy).sum().item() == 6
    torch._foreach_zero_([healthy, target.add_(bad)])
    assert not target.any()


def test_a_failure_that_nothing_reads_is_raised_by_synchronize(tele):
    failing()
    with pytest.raises(tt.errors.OperatorError, match="uniform_"):
        torch.tele.synchronize()
    torch.tele.synchronize()


def test_a_synchronous_session_raises_at_the_call(workers):
    with tt.EagerSession(workers, asynchronous=False), pytest.raises(RuntimeError, match="uniform_"):
        failing()


@pytest.mark.parametrize(
    "name",
    [
        *("from_file", "_print", "set_.source_Storage", "resize_", "as_strided", "_unsafe_index.Tensor", "_backward"),
        *("_index_put_impl_", "_to_sparse", "_cufft_clear_plan_cache", "set_data", "_pin_memory", "record_stream"),
    ],
)
def test_a_worker_refuses_operators_that_do_more_than_compute(name, tele):
    with pytest.raises(tt.errors.PermissionDeniedError, match="only operators that compute"):
        _send(f"aten::{name}", schema_of(f"aten::{name}").text)


@pytest.mark.parametrize("name", ["aten::save", "aten::manual_seed", "prims::sin", "aten::__class__", "aten::sin.op"])
def test_a_worker_finds_only_the_dispatchers_aten_operators(name, tele):
    with pytest.raises(tt.errors.FailedPreconditionError, match="no such aten operator"):
        _send(name, "")


def test_another_schema_is_an_error_that_names_both_versions(tele):
    with pytest.raises(
        RuntimeError, match=rf"client has torch 9\.9, and the worker has torch {re.escape(torch.__version__)}"
    ):
        _send("aten::sin", "aten::sin(Tensor self, bool fast=False) -> Tensor")


def _send(name, schema):
    keys, numbers, tensor = [], [], torch.ones(2, device="tele")
    descriptions = operators.describe([tensor], [True], keys, numbers)
    plan = calls.new_plan(name, PytorchCall(schema=schema, torch_version="9.9"), descriptions, 1, ASK, object())
    calls.read_report(plan.device, *plan.device.issue(plan.template, keys, numbers, 1))


def test_new_memory_shows_nothing_of_old_tensors(tele):
    for _ in range(20):
        torch.full((5000,), 7.0, device="tele")
        assert not torch.empty(5000, device="tele").any()
        assert not torch.zeros(1, device="tele").resize_(5000).any()


def test_the_device_is_off_without_the_flag(flag):
    with tt.LocalCluster(1, [flag]) as cluster, tt.EagerSession(cluster):
        with pytest.raises(tt.errors.FailedPreconditionError, match="teletensor worker --pytorch"):
            torch.ones(1, device="tele")
        # The worker refuses too, whatever a client believes.
        opened = (session := tt.EagerSession(cluster)).devices[0].link.stream.opened
        opened.pytorch_devices.append(session.devices[0].name)
        with frozen(cluster.pids[0]):  # Once it has refused, an op would reopen the session and learn the truth.
            torch.ones(1, device="tele")
        with pytest.raises(tt.errors.Error, match="Start it with --pytorch"):
            session.close()
    assert "Add --device cuda:0 or torch:cpu" in refusal("--pytorch")


def test_the_memory_limit_holds_and_the_session_goes_on():
    with tt.LocalCluster(1, ["torch:cpu"], pytorch=True, memory_limit="64M") as cluster, tt.EagerSession(cluster):
        for size in 1 << 22, 1 << 16:
            kept = [torch.ones(size, device="tele") for _ in range((100 << 20) // (4 * size))]
            with pytest.raises(torch.OutOfMemoryError, match="--memory-limit"):
                torch.tele.synchronize()
            del kept
        with pytest.raises(torch.OutOfMemoryError, match="--memory-limit"):
            torch.ones(1, device="tele").resize_(1 << 25).sum().item()
        assert sum(torch.ones(1 << 22, device="tele").mean() for _ in range(20)).item() == 20


def test_training_resumes_through_dropped_connections(workers):
    with Relay(workers.addresses[0]) as relay, tt.EagerSession([relay.address], token=workers.token):
        count = torch.zeros(100, device="tele")
        for step in range(300):
            count[step % 2 :: 2] += 1
            if step % 100 == 50:
                relay.cut()
                assert count.sum().item() == 50 * (step + 1)
        assert count.tolist() == [150] * 100


@pytest.mark.slow
def test_a_worker_whose_context_is_broken_says_so_and_exits():
    """The mock makes a kernel fail as a failed assertion on CUDA does, and every wait for the device after it."""
    code = """
        import time, torch
        from teletensor.__main__ import main
        from teletensor.server.execution.pytorch.helpers import HELPERS
        from teletensor.server.worker import Worker
        def stop_after_the_answer(worker, stop=Worker.stop):
            while worker._sessions.all(): time.sleep(0.01)
            stop(worker)
        Worker.stop = stop_after_the_answer
        def fail(*_): raise torch.AcceleratorError("CUDA error: device-side assert triggered")
        HELPERS["teletensor::describe"] = torch.cpu.synchronize = fail
        main(["worker", "--supervised", "--pytorch", "--device", "torch:cpu", "--listen", "127.0.0.1:0"])
    """
    with script(code) as worker:
        session = tt.EagerSession([worker.stdout.readline().split()[1]])
        with pytest.raises(tt.errors.InternalError, match=r"device-side assert.*the worker exits"), session:
            torch.tele.get_device_name()
        assert worker.wait() == 1


def test_dropout_goes_on_from_a_saved_state_after_its_worker_was_lost(workers):
    def mask():
        return torch.nn.functional.dropout(torch.ones(100, device="tele")).tolist()

    with Relay(workers.addresses[0]) as relay:
        cluster = SimpleNamespace(addresses=[relay.address], token=workers.token)
        session = tt.EagerSession(cluster)
        torch.manual_seed(0)
        first, state, second = mask(), torch.tele.get_rng_state(), mask()
    with session:
        eventually(lambda: session.devices[0].link.stream.failure, "the worker was lost")
        with pytest.raises(tt.errors.UnavailableError):
            session.sync()
        cluster.addresses = workers.addresses[:1]
        eventually(lambda: session.stats().workers[0].reachable, "the worker was back")
        with pytest.warns(RuntimeWarning, match="went with its worker"):
            assert mask() not in (first, second)
        torch.tele.set_rng_state(state)
        assert mask() == second
