"""Trains with dropout and Adam on two workers, and ends with the same loss if one of them is killed on the way.

A checkpoint has all that later steps depend on: the weights, Adam's moments, the epoch and the generator's state.
The same session goes on from the last checkpoint once the worker is back. Both workers have to see its folder.
"""

import contextlib
import json
import os
import signal
import tempfile
import threading
import time

import numpy as np

import teletensor as tt
import teletensor.array_api as xp

EPOCHS, BATCHES, BATCH, FEATURES, HIDDEN = 6, 12, 32, 8, 64
KEEP, RATE, DECAYS = 0.9, 0.01, (0.9, 0.999)
SHAPES = {"hidden": (FEATURES, HIDDEN), "output": (HIDDEN, 1)}
DEVICES = {"hidden": "/task:0", "output": "/task:1"}


def dropout(x, rng):
    return x * (rng.random(x.shape, x.dtype, device=x.device) < KEEP) / KEEP


def squared_error(weights, inputs, targets, rng):
    hidden = np.tanh(dropout(inputs, rng) @ weights["hidden"]).to_device(weights["output"].device)
    return ((dropout(hidden, rng) @ weights["output"] - targets) ** 2).mean()


@tt.function
def step(state, inputs, targets, rate, rng):
    weights = {layer: state[f"{layer}.weight"] for layer in SHAPES}
    loss, gradients = tt.value_and_grad(squared_error)(weights, inputs, targets, rng)
    for layer, gradient in gradients.items():
        mean, square = state[f"{layer}.mean"], state[f"{layer}.square"]
        mean += (1 - DECAYS[0]) * (gradient - mean)
        square += (1 - DECAYS[1]) * (gradient**2 - square)
        weights[layer] -= rate * mean / (np.sqrt(square) + 1e-8)
    return loss


def rate_at(count):
    """With Adam's correction for moments that start at zero."""
    return np.float32(RATE * (1 - DECAYS[1] ** count) ** 0.5 / (1 - DECAYS[0] ** count))


def save(path, state, epoch, rng):
    tt.save(state, path, metadata={"epoch": str(epoch), "rng": json.dumps(rng.bit_generator.state)})


def begin(path):
    rng, state = xp.random.default_rng(0), {}
    for layer, shape in SHAPES.items():
        weight = rng.normal(0, shape[0] ** -0.5, shape, dtype="float32", device=DEVICES[layer])
        state[layer] = {"weight": weight, "mean": xp.zeros_like(weight), "square": xp.zeros_like(weight)}
    save(path, state, 0, rng)


def resume(session, path, before_step):
    """Trains from the checkpoint to the end, and returns the last loss."""
    state, metadata = tt.load(path, lambda name: DEVICES[name.partition(".")[0]]), tt.load_metadata(path)
    rng = xp.random.default_rng()
    rng.bit_generator.state = json.loads(metadata["rng"])
    data = np.random.default_rng(0).normal(size=(BATCHES * BATCH, FEATURES)).astype("float32")
    inputs = session.put(data, DEVICES["hidden"])
    targets = session.put(np.sin(data[:, :1]) + data[:, 1:2], DEVICES["output"])
    for epoch in range(int(metadata["epoch"]), EPOCHS):
        save(path, state, epoch, rng)
        for count in range(epoch * BATCHES + 1, (epoch + 1) * BATCHES + 1):
            before_step(count)
            batch = rng.choice(len(data), BATCH, replace=False)
            loss = step(state, inputs[batch], targets[batch], rate_at(count), rng)
    return float(loss)


def train(session, path, before_step=lambda count: None):
    begin(path)
    while True:
        try:
            return resume(session, path, before_step)
        except tt.errors.UnavailableError as error:
            print(f"Trying again after: {error}")
        with contextlib.suppress(tt.errors.UnavailableError):
            session.sync()  # Otherwise the rest of the abandoned steps would raise when the session closes.
        time.sleep(0.5)


def train_disturbed(session, cluster, victim, at_step):
    """Kills a worker at that step. A timer starts it again, as systemd or Kubernetes would."""
    restart = threading.Timer(0.5, cluster.restart, [victim])

    def before_step(count):
        if count == at_step and restart.ident is None:
            os.kill(cluster.pids[victim], signal.SIGKILL)
            restart.start()

    loss = train(session, "disturbed.safetensors", before_step)
    restart.join()
    return loss


def main(victim=0):
    with (
        tempfile.TemporaryDirectory() as folder,
        tt.LocalCluster(workers=2, data_dir=folder) as cluster,
        tt.EagerSession(cluster) as session,
    ):
        print(f"Loss, undisturbed: {train(session, 'undisturbed.safetensors')!r}")
        print(f"Loss, with worker {victim} killed: {train_disturbed(session, cluster, victim, at_step=42)!r}")


if __name__ == "__main__":
    main()
