"""What is particular to the device: waits, several workers, generators, autocast, and the session's own tensors."""

import copy
import itertools
import pickle
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import teletensor as tt
from teletensor import array_api as xp
from teletensor.client.pytorch import fused
from teletensor.server.execution.pytorch.helpers import HELPERS
from teletensor.torch import attach, from_tensor, load, to_tensor
from tests.support.torch_comparing import ON_GPU, assert_same


def test_a_training_step_waits_for_nothing(tele):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(), nn.MaxPool2d(2), nn.Flatten(2)
    model = nn.Sequential(*layers, nn.TransformerEncoderLayer(4, 2, 8), nn.Flatten(), nn.Linear(32, 5)).to("tele")
    optimizer, waits = torch.optim.AdamW(model.parameters()), []
    for _ in range(3):
        F.cross_entropy(model(torch.randn(4, 3, 6, 6).to("tele")), torch.arange(4).to("tele")).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        waits.append(tele.stats().round_trips)
    assert waits == [0, 0, 0]


def test_views_are_no_ops_and_printing_downloads_only_the_edges(tele):
    tensor = torch.zeros(1000, 1000, device="tele")
    before = tele.stats().ops
    assert tensor.t()[1:].unsqueeze(0).expand(3, -1, -1).split(2)[1].shape == (1, 999, 1000)
    assert tele.stats().ops == before
    assert "..." in repr(tensor)
    assert tele.stats().bytes_received < 1000


def test_a_model_split_across_workers_trains_as_one_and_sends_nothing_through_the_client(tele):
    def train(first, second):
        torch.manual_seed(0)
        lower, upper = nn.Linear(8, 600).to(first), nn.Linear(600, 2).to(second)
        optimizer, given = torch.optim.SGD([*lower.parameters(), *upper.parameters()], 0.01), torch.randn(500, 8)
        given, before = given.to(first), tele.stats()
        for _ in range(3):
            optimizer.zero_grad()
            upper(lower(given).tanh().to(second)).square().mean().backward()
            optimizer.step()
        after = tele.stats()
        assert (after.bytes_sent, after.round_trips) == (before.bytes_sent, before.round_trips)
        return lower.weight, upper.weight

    assert_same(train("tele:0", "tele:1"), train("cpu", "cpu"), **ON_GPU)
    assert [worker.peer_bytes_sent for worker in tele.stats().workers] == [3 * 500 * 600 * 4] * 2


def test_a_copy_between_workers_takes_the_value_of_its_moment(tele):
    source, copies = torch.zeros(300_000, device="tele:0"), []
    for _ in range(5):
        copies.append(source.to("tele:1").add_(0.5))
        source += 1
        source.copy_(source.to("tele:1"))
    assert [copy.mean().item() for copy in copies] == [0.5, 1.5, 2.5, 3.5, 4.5]


def test_a_tensor_stays_in_its_session(tele, workers):
    old = torch.ones(2, device="tele")
    with tt.EagerSession(workers):
        new = torch.ones(2, device="tele")
        assert (old + 1).tolist() == new.copy_(old * 2).tolist() == [2, 2]
        with pytest.raises(RuntimeError, match="another session"):
            old + new
    with pytest.raises(tt.errors.Error, match="closed"):
        new + 1


def test_a_seed_gives_the_numbers_of_the_workers_own_device(tele, workers, exact):
    def draw(device, **options):
        return [torch.randn(20, device=device, **options), torch.randperm(9, device=device, **options)]

    torch.manual_seed(5)
    first = draw("tele:0")
    with tt.EagerSession(workers):
        assert_same(draw("tele:0"), [tensor.cpu() for tensor in first])
        other = [tensor.cpu() for tensor in draw("tele:0")]
    assert_same(draw("tele:0"), other)
    assert_same(draw("tele:1", generator=torch.Generator("tele:1").manual_seed(5)), [it.cpu() for it in first])
    if exact:
        assert_same(first, draw("cpu"))


def test_the_state_of_a_generator_can_be_saved(tele):
    state, generator = torch.tele.get_rng_state(), torch.Generator(device="tele")
    assert (state.device.type, state.dtype, generator.device.type) == ("cpu", torch.uint8, "tele")
    first = F.dropout(torch.ones(50, device="tele")).cpu()
    torch.tele.set_rng_state(state)
    with torch.random.fork_rng([0], device_type="tele"):
        torch.rand(3, device="tele")
    assert torch.equal(F.dropout(torch.ones(50, device="tele")).cpu(), first)
    torch.rand(3, device="tele", generator=generator)
    twins = generator, copy.deepcopy(generator)
    assert torch.equal(*(torch.rand(3, device="tele", generator=twin) for twin in twins[::-1]))
    assert isinstance(generator, torch.Generator)
    assert isinstance(torch.default_generator, torch.Generator)
    with pytest.raises(RuntimeError, match="Expected a 'tele' device type for generator"):
        torch.rand(3, device="tele", generator=torch.Generator())


def test_a_generator_belongs_to_no_worker_or_session(tele, workers):
    def draw(generator, device="tele:0"):
        return torch.rand(3, device=device, generator=generator).tolist()

    steady, wandering = (torch.Generator("tele").manual_seed(7) for _ in range(2))
    expected = [draw(steady) for _ in range(3)]
    with tt.EagerSession(workers):
        assert [draw(wandering), draw(wandering, "tele:1")] == expected[:2]
        saved, state, unsaved = pickle.dumps(wandering), wandering.get_state(), wandering.clone_state()
        assert draw(unsaved, "tele:1") == expected[2]
    ops = tele.stats().ops
    twins = pickle.loads(saved), copy.copy(wandering), torch.Generator("tele").set_state(state), wandering
    assert tele.stats().ops == ops
    assert [(twin.initial_seed(), draw(twin)) for twin in twins] == [(7, expected[2])] * 4
    with pytest.warns(RuntimeWarning, match="goes on from a new seed"):
        assert draw(unsaved) not in expected
    with pytest.raises(TypeError, match="ByteTensor"):
        steady.set_state(torch.ones(9))


def test_a_state_dict_is_shared_and_attached_with_no_download(tele, workers, container):
    def new_model():
        return torch.nn.Sequential(torch.nn.Linear(4, 3).to("tele:0"), torch.nn.BatchNorm1d(3).bfloat16().to("tele:1"))

    model, other = new_model(), new_model()
    expected, before = {name: it.cpu() for name, it in model.state_dict().items()}, tele.stats()
    tt.share(model.state_dict(keep_vars=True), container)
    model[0].reset_parameters()
    other.load_state_dict(attach(container))
    after = tele.stats()
    assert (after.bytes_sent, after.bytes_received) == (before.bytes_sent, before.bytes_received)
    assert not any(worker.peer_bytes_sent for worker in after.workers)
    assert after.round_trips - before.round_trips == 2 * 2
    torch.testing.assert_close({name: it.cpu() for name, it in other.state_dict().items()}, expected, rtol=0, atol=0)
    for resource in tele.list_resources():
        tele.delete_resource(resource)


def test_autocast_has_a_policy_for_the_operators_that_cudas_has():
    def having(key):
        names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
        names = [name for name in names if "name" not in name.lower()]  # Older versions have named tensors.
        return {name[6:] for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, key)}

    cuda_only = {name for name in having("AutocastCUDA") if "cudnn" in name or "flash" in name}
    assert having("AutocastCUDA") - cuda_only == having("AutocastPrivateUse1") - set(fused.RECURRENT)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_picks_cudas_dtypes_and_a_scaler_skips_bad_steps(dtype, tele):
    layer, given = nn.Linear(4, 4).to("tele"), torch.randn(3, 4, device="tele")
    optimizer, scaler = torch.optim.SGD(layer.parameters(), 0.1), torch.amp.GradScaler("tele", init_scale=4.0)
    for poison in (1.0, torch.inf):
        before = layer.weight.detach().cpu()
        with torch.autocast("tele", dtype):
            low = layer(given)
            wide = low.softmax(-1), low.sum(), F.layer_norm(low, [4]), torch.addcmul(low, low, given), low.norm()
            assert {it.dtype for it in (low, low.relu(), low.atan2(low), low.sum(dtype=dtype))} == {dtype}
            assert {it.dtype for it in wide} == {torch.float32}
            assert (given.double() @ given.double().T).dtype is torch.float64
            with pytest.raises(RuntimeError, match="unsafe to autocast"):
                F.binary_cross_entropy(wide[0], wide[0])
        optimizer.zero_grad()
        scaler.scale(wide[1] * poison).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(layer.weight.cpu(), before) == (poison == torch.inf)
    assert scaler.get_scale() == 2.0


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_data_loader_forks_workers_and_pins_beside_a_session(tele):
    total = torch.zeros((), device="tele")
    for (batch,) in DataLoader(TensorDataset(torch.arange(40.0)), 4, shuffle=True, num_workers=2, pin_memory=True):
        total += batch.to("tele", non_blocking=True).sum()
    assert total.item() == 780


def test_tensors_pass_between_the_two_interfaces_on_the_worker(tele):
    own = xp.reshape(xp.arange(6, dtype=xp.float32, device=tele.devices[1]), (2, 3))
    theirs = from_tensor(own.T).mul_(2)
    back = to_tensor(theirs.t().bfloat16())
    theirs.zero_()
    assert (theirs.device, back.device) == (torch.device("tele:1"), tele.devices[1])
    assert tele.stats().bytes_received == 0
    assert back.dtype == ml_dtypes.bfloat16
    assert (back.numpy().tolist(), own.numpy().max()) == ([[0, 2, 4], [6, 8, 10]], 5)


def test_bfloat16_crosses_by_put_and_dlpack(tele):
    local = torch.randn(3, 5).bfloat16().t()
    for tensor in tele.put(local), xp.asarray(local), xp.from_dlpack(local):
        assert tensor.dtype == ml_dtypes.bfloat16
        assert np.array_equal(tensor.numpy().astype(np.float32), local.float().numpy())
        assert torch.equal(torch.from_dlpack(tensor), local)


def test_a_worker_loads_a_state_dict(flag, tmp_path):
    state = nn.BatchNorm1d(300).bfloat16().state_dict()
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    with tt.LocalCluster(1, [flag], pytorch=True, data_dir=tmp_path) as cluster, tt.EagerSession(cluster) as session:
        loaded = load("model.safetensors", "tele:0")
        assert session.stats().bytes_sent + session.stats().bytes_received < 600  # The header.
        assert_same([loaded[name] for name in state], list(state.values()))
        for dtype in (torch.float64, lambda _: torch.float64, {"weight": torch.float64}):
            assert_same(load(".", names="weight", dtype=dtype, index=slice(9))["weight"], state["weight"][:9].double())
        tt.save(np.arange(20_000, dtype="uint16"), "x.npy")
        assert_same(load("x.npy"), torch.arange(20_000).to(torch.uint16))


def test_memory_figures_and_profiles_show_operators(tele):
    with tele.profile() as profile:
        kept = torch.ones(1 << 20, device="tele").exp()[:3]
        for _ in range(3):
            kept.sin()
    assert {"aten::exp": 1, "aten::sin": 3}.items() <= {total.op_type: total.calls for total in profile.ops}.items()
    assert torch.tele.memory_allocated() == tele.stats().workers[0].bytes == kept.untyped_storage().nbytes() == 4 << 20
    assert torch.tele.memory_allocated("tele:1") == 0
    free, total = torch.tele.mem_get_info()
    assert 0 < free < total == torch.tele.get_device_properties(0).total_memory
    assert torch.tele.device_count() == 2
    assert torch.tele.memory_summary().splitlines()[1].split() == ["allocated", "4.0", "MiB"]


def test_a_gpus_properties_are_passed_on(monkeypatch):
    gpu = SimpleNamespace(name="G", major=9, minor=0, warp_size=32, memory_bus_width=5120, uuid=object(), novel=1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    answers = {"describe": HELPERS["teletensor::describe"](torch.device("cuda:0")), "memory": [7] * 6}
    monkeypatch.setattr(torch.tele, "device_at", lambda index: None)
    monkeypatch.setattr(torch.tele, "ask_helper", lambda name, device: answers[name])
    found = torch.tele.get_device_properties()
    assert (found.name, found.major, found.total_memory) == ("G", 9, 7)
    assert (found.warp_size, found.memory_bus_width, found.clock_rate) == (32, 5120, 0)


def test_an_upload_is_a_copy_of_its_own(tele):
    for local in torch.zeros(()), torch.zeros(3), torch.zeros(1 << 19), torch.zeros(0, 2):
        first, second = local.to("tele"), local.to("tele")
        third = first.to("tele:1")
        first += 1
        assert not any(tensor.any() for tensor in (local, second, third, local.to("tele")))


def test_no_two_storages_share_an_address(tele):
    tensors = [torch.zeros(size, device="tele") for size in (128, 64, 1, 1000, 3)]
    spans = sorted((tensor.data_ptr(), tensor[-1:].data_ptr()) for tensor in tensors)
    assert all(last < first for (_, last), (first, _) in itertools.pairwise(spans))


def test_common_draws_and_gradients_wait_for_nothing(tele):
    given = torch.rand(5, device="tele", requires_grad=True)
    beta = torch.distributions.Beta(given + 1, given + 2, validate_args=False)
    (beta.rsample().amax() + given.masked_fill(given > 0.5, torch.tensor(2.0)).sum()).backward()
    assert tele.stats().round_trips == 0


def test_torchs_streams_and_events_are_those_of_the_device(tele):
    stream, start, end = torch.Stream("tele:1"), torch.Event(enable_timing=True), torch.Event(1, enable_timing=True)
    assert stream.device == torch.device("tele:1")
    torch.accelerator.current_stream().wait_stream(stream)
    torch.accelerator.current_stream().wait_event(start)
    stream.wait_stream(torch.tele.current_stream())
    stream.record_event(start)
    end.record()
    assert start.elapsed_time(end) >= 0
    for waiting in stream, end:
        torch.ones(2, device="tele:1")[torch.tensor([5])]
        with pytest.raises(IndexError):
            waiting.synchronize()
    local = torch.Stream("cpu")
    assert local.device.type == "cpu"
    assert [isinstance(it, torch.Stream) for it in (stream, local, end)] == [True, True, False]
    assert [isinstance(it, torch.Event) for it in (end, torch.Event("cpu"), stream)] == [True, True, False]


def test_histc_counts_integers_as_on_cuda(tele):
    given = torch.tensor([0, 1, 1, 3, 4, 7], dtype=torch.int32, device="tele")
    found = given.histc(4, 0, 3), given.long().histc(2), torch.histc(given, 2, 0, 4, out=given.new_empty(0))
    assert [it.tolist() for it in found] == [[1, 2, 0, 1], [4, 2], [3, 2]]
    assert [it.dtype for it in found] == [torch.int32, torch.int64, torch.int32]
