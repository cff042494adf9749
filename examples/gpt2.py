"""Generates text with distilgpt2, whose layers are split across workers.

`Model` is array API code, and runs on NumPy arrays too. Each worker reads its own layers from the file, so the weights
never pass through this process. Per token, one vector goes from worker to worker, and one integer comes back.
The model is by Hugging Face, distilled from OpenAI's GPT-2.
"""

import argparse
import itertools
import math
import re
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import teletensor as tt

NAME, LAYERS, HEADS, WIDTH, CONTEXT = "distilbert/distilgpt2", 6, 12, 768, 1024


class Model:
    def __init__(self, weights):
        self.weights = {name.removeprefix("transformer."): value for name, value in weights.items()}
        self.embedding = self.weights["wte.weight"]
        self.xp = self.embedding.__array_namespace__()

    def generate(self, prompt, count):
        """Yields the likeliest next token, `count` times. Each is read only once the work on the next is issued."""
        for token, _ in itertools.pairwise(itertools.chain(self.predict(prompt, count), [None])):
            yield int(token)

    def predict(self, prompt, count):
        xp, length = self.xp, padded(len(prompt) + count)
        devices = [self.weights[f"h.{layer}.ln_1.weight"].device for layer in range(LAYERS)]
        caches = [xp.zeros((2, HEADS, length, WIDTH // HEADS), dtype=xp.float32, device=device) for device in devices]
        # Added to the scores, so that a token sees no later one.
        masks = {at: xp.triu(xp.full((length, length), -xp.inf, dtype=xp.float32, device=at), k=1) for at in devices}
        tokens, start = xp.asarray(prompt, device=self.embedding.device), 0
        for _ in range(count):
            x = self.embedding[tokens] + self.weights["wpe.weight"][start : start + len(tokens)]
            end = start + len(tokens)
            seen = {device: mask[start:end, : padded(end)] for device, mask in masks.items()}
            for layer, (cache, device) in enumerate(zip(caches, devices, strict=True)):
                x = self.block(x.to_device(device), f"h.{layer}", cache, start, seen[device])
            last = self.normalize(x[-1].to_device(self.embedding.device), "ln_f")
            token = xp.argmax(self.embedding @ last)
            tokens, start = token[None], end
            yield token

    def block(self, x, name, cache, start, mask):
        x = x + self.attend(self.normalize(x, f"{name}.ln_1"), f"{name}.attn", cache, start, mask)
        h = self.linear(self.normalize(x, f"{name}.ln_2"), f"{name}.mlp.c_fc")
        h = 0.5 * h * (1 + self.xp.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h * h * h)))
        return x + self.linear(h, f"{name}.mlp.c_proj")

    def attend(self, x, name, cache, start, mask):
        projected = self.linear(x, f"{name}.c_attn").reshape(len(x), 3, HEADS, -1).transpose(1, 2, 0, 3)
        cache[:, :, start : start + len(x)] = projected[1:]
        keys, values = cache[:, :, : mask.shape[1]]
        scores = projected[0] @ keys.mT / math.sqrt(WIDTH // HEADS) + mask
        attention = self.xp.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed = attention / attention.sum(axis=-1, keepdims=True) @ values
        return self.linear(mixed.transpose(1, 0, 2).reshape(len(x), WIDTH), f"{name}.c_proj")

    def linear(self, x, name):
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def normalize(self, x, name):
        centred = x - x.mean(axis=-1, keepdims=True)
        deviation = self.xp.sqrt((centred * centred).mean(axis=-1, keepdims=True) + 1e-5)
        return centred / deviation * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]


def padded(length):
    """Attention grows in steps, since an op is cheapest on shapes that it has seen before."""
    return math.ceil(length / 64) * 64


def download():
    """Gives the weights' file, and the folder of the cache that holds it."""
    path = Path(hf_hub_download(NAME, "model.safetensors"))
    return path, path.parents[2]


def load(path, devices):
    """Gives each device an equal run of layers, and the first one the embeddings too."""

    def place(name):
        layer = re.search(r"\bh\.(\d+)\.", name)
        return devices[int(layer[1]) * len(devices) // LAYERS if layer else 0]

    return Model(tt.load(path, device=place))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--workers", type=int, default=2, choices=range(1, LAYERS + 1))
    parser.add_argument("--device", default="cpu", help="what each worker computes on, such as cuda:0")
    arguments = parser.parse_args()
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    tokens = tokenizer.encode(arguments.prompt).ids
    if not tokens or not 0 <= arguments.tokens <= CONTEXT - len(tokens):
        parser.error(f"give a prompt, and at most {CONTEXT} tokens in all")

    path, folder = download()
    cluster = tt.LocalCluster(arguments.workers, [arguments.device], data_dir=folder)
    with cluster, tt.EagerSession(cluster) as session:
        print(arguments.prompt, end="")
        text = DecodeStream(skip_special_tokens=False)
        for token in load(path, session.devices).generate(tokens, arguments.tokens):
            print(text.step(tokenizer, token) or "", end="", flush=True)
        stats = session.stats()
    between = sum(worker.peer_bytes_sent for worker in stats.workers)
    print(f"\n\nBytes sent: {stats.bytes_sent:,}. Received: {stats.bytes_received:,}. Worker to worker: {between:,}.")


if __name__ == "__main__":
    main()
