"""What concerns a whole process: imports, the first session, `torch.compile` and `teletensor run`."""

import subprocess
import textwrap

import pytest

from tests.support.docs import blocks_of, code_of
from tests.support.helpers import ROOT, environment, process, script

pytestmark = pytest.mark.slow

WRITTEN_FOR_CUDA = """
import sys
import torch
from torch import nn

assert torch.cuda.is_available() and torch.cuda.device_count() == 2
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)
torch.cuda.manual_seed_all(0)
torch.backends.cudnn.benchmark = True
model = nn.DataParallel(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))).cuda()
optimizer, scaler = torch.optim.AdamW(model.parameters(), 0.05, fused=True), torch.amp.GradScaler()
inputs = torch.randn(64, 4, device=device, generator=torch.Generator(device).manual_seed(1))
start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
start.record()
for step in range(40):
    with torch.autocast(device_type="cuda", dtype=torch.bfloat16):
        outputs = model(inputs.cpu())
        loss = nn.functional.mse_loss(outputs, inputs.sum(1, keepdim=True))
        assert outputs.dtype is torch.bfloat16 and torch.is_autocast_enabled()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
end.record()
torch.cuda.synchronize()
assert start.elapsed_time(end) > 0 and torch.cuda.max_memory_allocated() > 0 and loss.item() < 0.5
assert loss.is_cuda and loss.device == torch.device("cuda:0") and inputs.new_zeros(1, device=loss.device).is_cuda
torch.save(model.state_dict(), sys.argv[2])
assert b"cuda:0" in open(sys.argv[2], "rb").read()
assert torch.load(sys.argv[2], map_location="cuda:1")["module.0.bias"].device.index == 1
with torch.cuda.device(1):
    assert torch.ones(1).cuda().device.index == torch.cuda.FloatTensor([1]).to(1).device.index == 1
with torch.device("cuda"):
    assert nn.Linear(1, 1).weight.is_cuda and torch.ones(1, device="cpu").type(torch.cuda.LongTensor).is_cuda
    assert torch.get_default_device() == loss.device == torch.Generator(loss.device).device
assert torch.load(sys.argv[2], map_location=lambda storage, _: storage.cuda(1))["module.0.bias"].device.index == 1
torch.ones(1, pin_memory=True).cuda().record_stream(torch.cuda.current_stream())

@torch.jit.script
def padded(given):
    return torch.cat([given, torch.zeros(1, device=given.device)])

print(__name__, sys.argv[1], padded(torch.ones(1, device="cuda")).tolist())
raise ValueError("the script's own")
"""


def test_run_gives_a_script_the_workers_as_cuda(workers, tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(WRITTEN_FOR_CUDA))
    command = "-m", "teletensor", "run", "train.py", "--cluster", "model.pt"
    with process(*command, env=environment(workers), cwd=tmp_path, stderr=subprocess.PIPE) as child:
        output, complaints = child.communicate()
    assert output == "__main__ --cluster [1.0, 0.0]\n", complaints
    assert 'Traceback (most recent call last):\n  File "train.py"' in complaints
    assert complaints.endswith("ValueError: the script's own\n")
    assert child.returncode == 1


# Each case of the script prints its name and what it has found.
CASES_FOR_CUDA = """
import atexit, io, threading, warnings
import torch
from torch import nn

def show(name, *found):
    print(name, *found, sep=": ")

x, y = torch.ones(2, 2, device="cuda"), torch.ones(3, device="cuda:1")

with torch.autocast("cuda", torch.bfloat16):
    dtypes = [torch.get_autocast_gpu_dtype()]
    for change in (
        lambda: torch.set_autocast_enabled("cuda", False),
        lambda: torch.set_autocast_enabled(True),
        lambda: torch.set_autocast_dtype("cuda", dtype=torch.float16),
        lambda: torch.set_autocast_gpu_dtype(torch.bfloat16),
    ):
        change()
        dtypes.append((x @ x).dtype)
show("autocast", *dtypes, (x @ x).dtype)

def current():
    return torch.ones(1, device=torch.accelerator.current_accelerator()).device.index

with torch.cuda.device_of(y), torch.cuda.device_of(x.cpu()):
    indices = [current(), torch.accelerator.current_device_index()]
    with torch.accelerator.device_index(0):
        indices.append(current())
indices.append(current())
torch.accelerator.set_device_index(1)
show("current device", *indices, current(), torch.ones(1).cuda().device.index)
torch.cuda.set_device(0)

show("new", *(it.device for it in (y.new(), y.new(2), y.new_tensor([1]), y.new_tensor([1], device="cuda"))))

lazy = nn.LazyLinear(4).to("cuda:1"), nn.LazyLinear(4).cuda(1), nn.LazyLinear(4).to(torch.half).float().to(y)
show("lazy", *(f"{it(y).shape[0]} on {it.weight.device}" for it in lazy), nn.LazyBatchNorm1d().cuda()(x).device)

with torch.Stream(y.device) as stream:
    torch.Stream().wait_stream(torch.cuda.default_stream(y.device))
    (event := torch.Event(device=y.device, blocking=True)).record(stream)
    show("streams", stream.device.index, event.query(), torch.Stream(device="cuda").device.index)

with warnings.catch_warnings(record=True) as caught:
    torch.cuda.set_per_process_memory_fraction(0.5)
show("fraction", torch.cuda.get_per_process_memory_fraction(), *("no effect" in str(it.message) for it in caught))
show("memory", torch.cuda.memory_summary(1).splitlines()[0], torch.cuda.memory_cached() > 0)
show("processors", torch.cuda.get_device_properties(y.device).multi_processor_count > 0)

class Net(nn.Linear):
    pass

def save(name):
    torch.save(Net(2, 3).cuda(), file := io.BytesIO())
    show(name, torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x).shape[1])

atexit.register(save, "saved at exit")
threading.Thread(target=lambda: (threading.main_thread().join(), save("saved by a thread"))).start()
"""


@pytest.fixture(scope="module")
def found_under_run(workers, tmp_path_factory):
    (path := tmp_path_factory.mktemp("run") / "cases.py").write_text(CASES_FOR_CUDA)
    with process("-m", "teletensor", "run", path, env=environment(workers), stderr=subprocess.PIPE) as child:
        output, complaints = child.communicate()
    assert child.returncode == 0, complaints
    return {name: found for name, *found in (line.split(": ") for line in output.splitlines())}


def test_run_keeps_the_script_as_main_after_its_last_line(found_under_run):
    assert found_under_run["saved at exit"] == found_under_run["saved by a thread"] == ["3"]


def test_run_translates_the_state_of_autocast(found_under_run):
    names = ["bfloat16", "float32", "bfloat16", "float16", "bfloat16", "float32"]
    assert found_under_run["autocast"] == [f"torch.{name}" for name in names]


def test_run_has_one_current_device_however_it_is_set(found_under_run):
    assert found_under_run["current device"] == list("110011")


def test_run_makes_new_tensors_on_their_methods_device(found_under_run):
    assert found_under_run["new"] == ["cuda:1"] * 3 + ["cuda:0"]


def test_run_moves_lazy_modules(found_under_run):
    assert found_under_run["lazy"] == ["4 on cuda:1"] * 3 + ["cuda:0"]


def test_run_gives_torchs_streams_and_events_for_cuda(found_under_run):
    assert found_under_run["streams"] == ["1", "True", "0"]


def test_run_answers_for_a_devices_memory_and_properties(found_under_run):
    assert found_under_run["fraction"] == ["1.0", "True"]
    assert found_under_run["memory"] == ["Memory of device 1", "True"]
    assert found_under_run["processors"] == ["True"]


def test_the_first_use_opens_a_session_and_compile_falls_back_with_one_warning(workers):
    code = """
        import sys, warnings
        assert "torch" not in sys.modules
        import torch, teletensor.torch
        torch.manual_seed(0)
        early = torch.compile(torch.nn.Tanh())
        assert torch.tele.is_available() and not torch.tele.is_initialized()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            given = torch.zeros(2, device="tele")
            print(torch.compile(lambda x: x + 1)(early(given)), sum("torch.compile" in str(it) for it in caught))
    """
    with script(code, workers) as child:
        assert child.communicate()[0] == "tensor([1., 1.], device='tele:0') 1\n"


@pytest.mark.unsampled
def test_a_program_that_does_not_use_the_device_still_compiles():
    code = """
        import torch, teletensor.torch

        @torch.compile(backend="aot_eager")
        def step(x, count):
            count.add_(1)
            x = x * 1
            torch._dynamo.graph_break()  # Compiled code then asks for the accelerator's stream.
            return x * x.new_tensor([2.0, 3.0]) + count

        step(x := torch.ones(2, requires_grad=True), count := torch.zeros(())).sum().backward()
        print(x.grad.tolist(), count.item())
    """
    with script(code) as child:
        assert child.communicate()[0] == "[2.0, 3.0] 1.0\n"


def test_a_taken_slot_is_named_at_import():
    code = """
        import torch
        torch.utils.rename_privateuse1_backend("npu")
        import teletensor.torch
    """
    with script(code, stderr=subprocess.PIPE) as child:
        assert "'npu' has taken it" in child.communicate()[1]


@pytest.mark.unsampled
def test_the_digits_example_learns_on_a_cluster_of_its_own():
    with process("-m", "teletensor", "run", ROOT / "examples/torch_digits.py") as child:
        assert float(child.communicate()[0].split()[-1].rstrip("%")) > 88


def test_the_examples_in_the_docs_run(workers):
    with process("-c", blocks_of("README.md")[0] + code_of("docs/pytorch.md"), env=environment(workers)) as child:
        gradient, loss = map(float, child.communicate()[0].split())
    assert gradient == 64
    assert loss < 0.01


@pytest.mark.unsampled
def test_the_clients_memory_stays_flat_over_a_thousand_steps(workers):
    code = """
        import psutil, torch, teletensor.torch
        model = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).to("tele")
        optimizer, sizes = torch.optim.AdamW(model.parameters()), []
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1100)
        for step in range(1101):
            loss = model(torch.randn(4, 8, 16).to("tele")).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            if step % 10 == 0:
                loss.item()
                sizes.append(psutil.Process().memory_info().rss)
        print(sizes[-1] - sizes[10])
    """
    with script(code, workers) as child:
        assert int(child.communicate()[0]) < 2 << 20


def test_ctrl_c_and_errors_in_hooks_are_raised_and_the_exit_is_clean():
    code = """
        import random, signal, torch, teletensor.torch
        model, given = torch.nn.Linear(4, 4).to("tele"), torch.ones(2, 4, device="tele")
        (result := model(given)).register_hook(lambda _: 1 / 0)
        try:
            result.sum().backward()
        except ZeroDivisionError:
            print("raised")
        model(given).relu().sum().backward()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        for _ in range(200):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0001, 0.003))
                while True:
                    model(given).relu().sum().backward()
            except KeyboardInterrupt:
                pass
        print(model.bias.grad.isfinite().all().item())
        unread = given * 2
    """
    with script(code, stderr=subprocess.STDOUT) as child:
        assert child.communicate()[0] == "raised\nTrue\n"
