"""Parameter-server training: two client processes update the same variables, without coordinating.

The weights live on the job `ps` under shared names. Each trainer computes gradients on a worker of its own, which takes
the weights straight from the parameter server and hands the gradient straight back.
"""

import multiprocessing
import secrets
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import teletensor as tt
import teletensor.array_api as xp

FEATURES, STEPS, RATE = 20, 300, 0.02
TRUE_WEIGHTS = np.linspace(-1, 1, FEATURES, dtype="float32")


def train(jobs, token, container, index):
    with tt.EagerSession(jobs, token=token) as session, session.device(f"/job:trainer/task:{index}"):
        weights, steps = tt.attach(container).values()
        shard = np.random.default_rng(index).normal(size=(256, FEATURES)).astype("float32")
        inputs, targets = session.put(shard), session.put(shard @ TRUE_WEIGHTS)
        for _ in range(STEPS):
            gradient = inputs.T @ (inputs @ weights - targets) * (2 / len(shard))
            weights.assign_sub(RATE * gradient)
            steps.assign_add(1)


def main(cluster):
    jobs = {"ps": cluster.addresses[:1], "trainer": cluster.addresses[1:3]}
    container = f"example-{secrets.token_hex(4)}"
    with tt.EagerSession(jobs, token=cluster.token) as session, session.device("/job:ps"):
        tt.share({"weights": xp.zeros(FEATURES, dtype="float32"), "steps": 0}, container)

    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for trainer in [pool.submit(train, jobs, cluster.token, container, index) for index in range(2)]:
            trainer.result()

    # The other sessions have ended, and the named variables are still there.
    with tt.EagerSession(jobs, token=cluster.token) as session:
        weights, steps = tt.attach(container).values()
        print(f"Steps: {int(steps)}")
        print(f"Largest error in a weight: {np.abs(weights.numpy() - TRUE_WEIGHTS).max():.6f}")
        for resource in session.list_resources():
            if resource.container == container:
                session.delete_resource(resource)


if __name__ == "__main__":
    with tt.LocalCluster(workers=3) as local:
        main(local)
