"""PyTorch programs on a device: the local CPU, `tele` or rgpu. Each process has room for one such device."""

import contextlib
import functools
import os
import subprocess
import time

import psutil

from benchmarks import servers
from tests.support.relay import Relay

PROMPT = [464, 3139, 286, 4881, 318]
MODELS = {"distilgpt2": "distilbert/distilgpt2", "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct"}


def on_the_cpu(cleanup):
    return Programs("cpu")


def on_tele(cleanup):
    import teletensor as tt
    import teletensor.torch

    cluster = cleanup.enter_context(tt.LocalCluster(1, ["torch:cpu"], pytorch=True))
    cleanup.enter_context(tt.EagerSession(cluster))

    @functools.cache
    def on_grpc_only():
        """The direct connection would bypass the relay."""
        return cleanup.enter_context(tt.LocalCluster(1, ["torch:cpu"], pytorch=True, no_direct=True))

    @contextlib.contextmanager
    def delayed(seconds):
        with Relay(on_grpc_only().addresses[0]) as relay, tt.EagerSession([relay.address], token=on_grpc_only().token):
            relay.delay = seconds
            yield

    return Programs("tele", delayed)


def on_tele_apart(cleanup):
    """The client and the worker each keep to a core, as they would on two machines."""
    programs, client = on_tele(cleanup), psutil.Process()
    for process, core in zip([client, *client.children()], client.cpu_affinity(), strict=False):
        for thread in process.threads():
            os.sched_setaffinity(thread.id, {core})
    return programs


def on_rgpu(cleanup):
    (address,) = servers.free_addresses(1)
    options = "--device", "cpu", "--port", address.partition(":")[2]
    server = servers.python(cleanup, "-m", "rgpu.server", *options, stderr=subprocess.PIPE)
    while b"serving" not in (line := server.stderr.readline()):
        assert line, "rgpu's server did not start"
    os.environ["RGPU_OPSERVER"] = address
    import rgpu  # noqa: F401

    return Programs("rgpu")


def fetch_models():
    """`make bench` calls this before it leaves the network."""
    from huggingface_hub import snapshot_download

    for name in MODELS.values():
        snapshot_download(name, allow_patterns=["*config.json", "model.safetensors"])


class Programs:
    def __init__(self, device, delayed=None):
        import torch

        self.torch, self.device, self.delayed = torch, device, delayed
        self._model = functools.cache(self._load)

    def torch_chain(self, clock, count):
        x, one = self._ready(0.0), self._ready(1.0)
        with clock:
            for _ in range(count):
                x = x + one
            return x.cpu().numpy()

    def torch_item(self, clock, count):
        x, one = self._ready(0.0)[0], self._ready(1.0)[0]
        with clock:
            for _ in range(count):
                x = x + one
                value = x.item()
        return value

    def torch_generate(self, clock, count, model, client_only=False):
        """Gives the first tokens. `tele` forgets its plans first, so that every length is new to it."""
        torch, loaded = self.torch, self._model(model)
        options = {"do_sample": False, "pad_token_id": 0}
        if self.device == "tele":
            from teletensor.client.pytorch.calls import PLANS

            PLANS.clear()
        prompt, start = torch.tensor([PROMPT]).to(self.device), time.process_time()
        with clock:
            tokens = loaded.generate(prompt, min_new_tokens=count, max_new_tokens=count, **options).cpu()
        if client_only:
            clock.seconds = time.process_time() - start
        return tokens[0, len(PROMPT) :][:4].tolist()

    def torch_step(self, clock, count, read_every=1, delay=None):
        """Gives the loss of the tenth step."""
        with contextlib.nullcontext() if delay is None else self.delayed(delay):
            step = self._trainer()
            tenth = [step() for _ in range(10)][-1].item()
            with clock:
                for number in range(1, count + 1):
                    loss = step()
                    if number % read_every == 0:
                        loss.item()
        return tenth

    def _trainer(self):
        torch, nn = self.torch, self.torch.nn
        torch.manual_seed(0)
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True), 2)
        model = nn.Sequential(nn.Embedding(1000, 128), encoder, nn.Linear(128, 1000)).to(self.device)
        optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randint(1000, (8, 64))

        def step():
            tokens = batch.to(self.device)
            loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step

    def _load(self, model):
        os.environ["USE_HUB_KERNELS"] = "NO"  # As on `tele`, so that all run the same kernels.
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        options = {"dtype": self.torch.float32, "local_files_only": True}
        return transformers.AutoModelForCausalLM.from_pretrained(MODELS[model], **options).to(self.device)

    def _ready(self, value):
        (tensor := self.torch.full((16,), value).to(self.device)).cpu()
        return tensor
