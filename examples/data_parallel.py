"""Data-parallel training: each worker has a copy of the network and a share of the data.

`tt.all_reduce` adds up the gradients from worker to worker, so the copies stay the same to the last bit, and the losses
are those of one worker with all the data.
"""

import numpy as np

import teletensor as tt

POINTS, HIDDEN, STEPS, RATE = 1000, 32, 100, 0.5


def rings():
    """Points in a plane, and whether each lies in the outer of two rings."""
    random = np.random.default_rng(0)
    is_outer, angles = random.integers(2, size=POINTS), random.uniform(0, 2 * np.pi, POINTS)
    radii = 1 + is_outer + random.normal(0, 0.15, POINTS)
    return np.stack([radii * np.cos(angles), radii * np.sin(angles)], axis=1), is_outer


def initial_weights():
    random = np.random.default_rng(1)
    return {"w1": random.normal(size=(2, HIDDEN)), "b1": random.normal(size=HIDDEN), "w2": np.zeros(HIDDEN)}


def share_of_loss(weights, points, labels):
    """Divided by the number of all points, so that the shares add up to the mean even if their sizes differ."""
    logits = np.tanh(points @ weights["w1"] + weights["b1"]) @ weights["w2"]
    return (np.logaddexp(0, logits) - labels * logits).sum() / POINTS


@tt.function
def step(replicas, shards):
    parts = [tt.value_and_grad(share_of_loss)(weights, *shard) for weights, shard in zip(replicas, shards, strict=True)]
    totals = tt.all_reduce(parts)
    for weights, (_, gradients) in zip(replicas, totals, strict=True):
        for name in weights:
            weights[name] -= RATE * gradients[name]
    return totals[0][0]


def train(session, devices):
    """Gives each device's weights, and the loss before each step."""
    pieces = zip(devices, *(np.array_split(array, len(devices)) for array in rings()), strict=True)
    shards = [(session.put(points, device), session.put(labels, device)) for device, points, labels in pieces]
    replicas = tt.broadcast(initial_weights(), devices)
    return replicas, np.stack([step(replicas, shards) for _ in range(STEPS)]).numpy()


def main(cluster=None):
    with tt.EagerSession(cluster) as session:
        replicas, losses = train(session, session.devices)
        _, alone = train(session, session.devices[:1])
        print(f"Loss on {len(replicas)} devices: from {losses[0]:.4f} to {losses[-1]:.4f}")
        print(f"The losses are those of one device: {np.allclose(losses, alone)}")
        bits = {b"".join(x.numpy().tobytes() for x in weights.values()) for weights in replicas}
        print(f"All copies have the same bits: {len(bits) == 1}")


if __name__ == "__main__":
    main()
