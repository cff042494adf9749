"""A prefetching input pipeline: a producer process keeps a bounded staging area full on the trainer's device.

The producer normalizes raw batches on one worker and stages them on another. It waits whenever the area is full, so
however fast it is, at most `CAPACITY` batches are held. The trainer runs one graph per batch.
"""

import multiprocessing
import secrets

import numpy as np

import teletensor as tt

FEATURES, BATCH, BATCHES, CAPACITY, RATE = 16, 128, 200, 4, 0.1
TRUE_WEIGHTS = np.linspace(-1, 1, FEATURES, dtype="float32")
LOADER, TRAINER = "/job:worker/task:0", "/job:worker/task:1"


def open_area(container):
    dtypes = ["float32", "float32"]
    return tt.StagingArea(dtypes, capacity=CAPACITY, container=container, shared_name="batches", device=TRAINER)


def produce(addresses, token, container):
    with tt.EagerSession(addresses, token=token) as session:
        area, random = open_area(container), np.random.default_rng(0)
        try:
            for _ in range(BATCHES):
                raw = session.put(random.integers(0, 256, (BATCH, FEATURES), "uint8"), LOADER)
                inputs = (raw.astype("float32") - 127.5) / 74
                area.put([inputs, inputs @ TRUE_WEIGHTS])
        finally:
            area.close()  # Ends the trainer's loop, once it has had every batch.


def training_step(weights):
    graph = tt.Graph()
    inputs, targets = (graph.execute("Placeholder", dtype="float32")[0] for _ in range(2))
    error = inputs @ weights - targets
    update = graph.op_builder("ResourceApplyGradientDescent").add_input(weights).add_input(RATE / BATCH)
    return graph, (inputs, targets), (error * error).mean(), update.add_input(inputs.T @ error).build()


def main(cluster):
    container = f"example-{secrets.token_hex(4)}"
    spawn = multiprocessing.get_context("spawn")
    producer = spawn.Process(target=produce, args=(cluster.addresses, cluster.token, container))
    producer.start()
    with tt.EagerSession(cluster) as session:
        area = open_area(container)
        graph, placeholders, loss, update = training_step(tt.Variable(np.zeros(FEATURES, "float32"), device=TRAINER))
        losses = [
            session.run(graph, [loss], dict(zip(placeholders, batch, strict=True)), [update])[0] for batch in area
        ]
        producer.join()
        print(f"Batches: {len(losses)}")
        print(f"Loss: from {losses[0]:.4f} to {losses[-1]:.4f}")
        print(f"Bytes of tensors that the trainer's client sent: {session.stats().bytes_sent}")
        session.delete_resource(next(found for found in session.list_resources() if found.container == container))


if __name__ == "__main__":
    with tt.LocalCluster(workers=2) as local:
        main(local)
