"""Trains a two-layer network on the UCI digits data, with one layer on each of two workers.

`Network` is plain NumPy code. Given remote tensors, it runs on their workers: each op goes to its largest input, so
the only placement needed is where each layer's activations go. The data is by E. Alpaydin and C. Kaynak, as
scikit-learn ships it.
"""

import time

import numpy as np
from rich.progress import track
from sklearn.datasets import load_digits

import teletensor as tt

EPOCHS, BATCH, HIDDEN, CLASSES, RATE = 30, 100, 128, 10, 0.5


class Network:
    """`place(value, layer)` gives a value on that layer's device."""

    def __init__(self, place):
        random = np.random.default_rng(0)
        self.place = place
        self.w1 = place(random.normal(0, 64**-0.5, (64, HIDDEN)).astype("float32"), 0)
        self.b1 = place(np.zeros(HIDDEN, "float32"), 0)
        self.w2 = place(random.normal(0, HIDDEN**-0.5, (HIDDEN, CLASSES)).astype("float32"), 1)
        self.b2 = place(np.zeros(CLASSES, "float32"), 1)

    def forward(self, images):
        hidden = np.maximum(images @ self.w1 + self.b1, 0)
        received = self.place(hidden, 1)
        return hidden, received, received @ self.w2 + self.b2

    def step(self, images, targets):
        """One step of gradient descent on the cross-entropy. Gives the loss."""
        hidden, received, logits = self.forward(images)
        shifted = logits - logits.max(axis=1, keepdims=True)
        log_probabilities = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))

        d_logits = (np.exp(log_probabilities) - targets) / len(targets)
        d_hidden = self.place(d_logits @ self.w2.T, 0) * (hidden > 0)
        self.w2 -= RATE * (received.T @ d_logits)
        self.b2 -= RATE * d_logits.sum(axis=0)
        self.w1 -= RATE * (images.T @ d_hidden)
        self.b1 -= RATE * d_hidden.sum(axis=0)
        return -(targets * log_probabilities).sum() / len(targets)


def load():
    """Shuffled images and labels: 1,400 to train on, and the other 397 to test."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(images))
    images, labels = (images[order] / 16).astype("float32"), labels[order]
    return (images[:1400], labels[:1400]), (images[1400:], labels[1400:])


def train(network, images, labels, epochs):
    """Yields each epoch's mean loss, which is the only thing that it waits for."""
    targets = np.eye(CLASSES, dtype="float32")[labels]
    batches = [
        (network.place(images[start : start + BATCH], 0), network.place(targets[start : start + BATCH], 1))
        for start in range(0, len(images), BATCH)
    ]
    for _ in range(epochs):
        yield float(sum(network.step(*batch) for batch in batches)) / len(batches)


def accuracy(network, images, labels):
    logits = network.forward(network.place(images, 0))[-1]
    return (np.asarray(logits).argmax(axis=1) == labels).mean()


def main():
    training, test = load()
    # With this policy, any tensor that crossed between the workers without being placed would be an error.
    with tt.EagerSession(placement_policy=tt.DevicePlacementPolicy.EXPLICIT) as session:
        devices = session.devices[0], session.devices[-1]
        print(f"Layer 1 on {devices[0]}\nLayer 2 on {devices[1]}")
        network = Network(lambda value, layer: session.put(value, devices[layer]))

        start = time.perf_counter()
        for epoch, loss in enumerate(track(train(network, *training, EPOCHS), "Training", EPOCHS), 1):
            if epoch % 5 == 0:
                print(f"epoch {epoch:2}  loss {loss:.4f}")
        seconds = time.perf_counter() - start
        stats = session.stats()

        print(f"Test accuracy: {accuracy(network, *test):.1%}")
        print(f"Ops per second: {stats.ops / seconds:,.0f} ({stats.ops:,} ops, {stats.round_trips} round trips)")
        print(f"Worker to worker: {sum(worker.peer_bytes_sent for worker in stats.workers):,} bytes")


if __name__ == "__main__":
    main()
