"""Collectives and data-parallel training, on our workers and on `torch.distributed` with gloo."""

import contextlib
import copy
import functools
import os
import tempfile
import time

import numpy as np

import teletensor as tt
from benchmarks import servers

LARGE, SMALL = [(16 << 20,)], [(32, 32), (32,)] * 100  # 64 MiB, and the weights and biases of a hundred layers.
BATCH, WIDTH, CLASSES, RATE = 4096, 512, 10, 0.5
GLOO_RANKS = 4


class OnWorkers:
    """Each `all_reduce` is awaited before the next is issued, as gloo's are."""

    def __init__(self, cleanup):
        self._cluster = functools.cache(lambda workers: cleanup.enter_context(self._start(workers)))

    def all_reduce(self, clock, count, workers, shapes=LARGE):
        with self._ready(workers, shapes) as (session, parts):
            with clock:
                _reduce(session, parts, count)
            return _extremes(parts)

    def all_reduce_small(self, clock, count, workers):
        return self.all_reduce(clock, count, workers, SMALL)

    def all_reduce_bytes(self, clock, count, workers, size=1 << 20):
        """The clock gets the most that a worker sends, as a share of the tensor."""
        with self._ready(workers, [(size,)]) as (session, parts):
            before = _bytes_sent(session)
            _reduce(session, parts, count)
            clock.seconds = float((_bytes_sent(session) - before).max()) / (4 * size)
            return _extremes(parts)

    def all_reduce_client(self, clock, count, workers):
        """The clock gets the client's processor time."""
        with self._ready(workers, [(1 << 18,)]) as (session, parts):
            start = time.process_time()
            _reduce(session, parts, count)
            clock.seconds = time.process_time() - start
            return _extremes(parts)

    @contextlib.contextmanager
    def _ready(self, workers, shapes):
        """A session for one turn, since its idle links between workers would take time from the other turns."""
        with tt.EagerSession(self._cluster(workers)) as session:
            parts = [[self._ones(shape, device) for shape in shapes] for device in session.devices]
            _reduce(session, parts.copy(), 2)
            yield session, parts

    def _start(self, workers):
        return tt.LocalCluster(workers, threads=1)

    def _ones(self, shape, device):
        return tt.array_api.ones(shape, dtype="float32", device=device)


class OnTele(OnWorkers):
    def data_parallel(self, clock, count, workers):
        """Gives the loss of each step."""
        import torch

        with tt.EagerSession(self._cluster(workers)) as session:
            devices, (model, inputs, labels) = [f"tele:{index}" for index in range(workers)], _problem()
            models = [copy.deepcopy(model).to(device) for device in devices]
            shards = zip(inputs.chunk(workers), labels.chunk(workers), devices, strict=True)
            shards = [(x.to(device), y.to(device)) for x, y, device in shards]
            optimizers = [torch.optim.SGD(model.parameters(), RATE) for model in models]

            def step():
                losses = [_loss_and_gradients(model, *shard) for model, shard in zip(models, shards, strict=True)]
                if workers > 1:
                    means = tt.all_reduce([[it.grad for it in model.parameters()] for model in models], "mean")
                    for model, gradients in zip(models, means, strict=True):
                        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                            parameter.grad = gradient
                for optimizer in optimizers:
                    optimizer.step()
                return losses

            steps = [step()]
            session.sync()
            with clock:
                steps += [step() for _ in range(count)]
                session.sync()
            return [np.mean([loss.item() for loss in losses]) for losses in steps]

    def _start(self, workers):
        import teletensor.torch  # noqa: F401

        return tt.LocalCluster(workers, ["torch:cpu"], pytorch=True, threads=1)

    def _ones(self, shape, device):
        return tt.torch.from_tensor(super()._ones(shape, device))


class Gloo:
    """This process is rank 0. It tells the others which method to run with it."""

    def __init__(self, cleanup, rank=0, store=None):
        import torch.distributed as dist

        store = store or f"file://{cleanup.enter_context(tempfile.TemporaryDirectory())}/store"
        for other in range(1, GLOO_RANKS) if rank == 0 else ():
            servers.call(cleanup, follow, other, store)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store, rank=rank, world_size=GLOO_RANKS)
        self.dist, self.rank = dist, rank
        self._groups = {count: dist.new_group(range(count)) for count in (1, 2, 4)}

    def all_reduce(self, clock, count, workers):
        return self.run_together(clock, "_reduce", workers, count, LARGE, False)

    def all_reduce_small(self, clock, count, workers, coalesced=False):
        return self.run_together(clock, "_reduce", workers, count, SMALL, coalesced)

    def data_parallel(self, clock, count, workers):
        return self.run_together(clock, "_train", workers, count)

    def run_together(self, clock, *order):
        self.dist.broadcast_object_list(orders := [order])
        method, workers, *arguments = orders[0]
        return getattr(self, method)(clock, self._groups[workers], *arguments) if self.rank < workers else None

    def _reduce(self, clock, group, count, shapes, coalesced):
        import torch

        tensors = list(map(torch.ones, shapes))
        self.dist.barrier(group)
        with clock:
            for _ in range(count):
                for work in [group.allreduce_coalesced(tensors)] if coalesced else list(map(group.allreduce, tensors)):
                    work.wait()
            self.dist.barrier(group)
        return [tensors[-1].min().item(), tensors[-1].max().item()]

    def _train(self, clock, group, count):
        import torch

        model, *data = _problem()
        model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
        shard = [tensor.chunk(group.size())[self.rank] for tensor in data]
        optimizer = torch.optim.SGD(model.parameters(), RATE)

        def step():
            loss = _loss_and_gradients(model, *shard)
            optimizer.step()
            return loss

        losses = [step()]
        with clock:
            losses += [step() for _ in range(count)]
        self.dist.all_reduce(total := torch.stack(losses), group=group)
        return (total / group.size()).tolist()


def follow(rank, store):
    gloo = Gloo(None, rank, store)
    with contextlib.suppress(RuntimeError):  # Rank 0 has gone.
        while True:
            gloo.run_together(contextlib.nullcontext())


@functools.cache
def local_losses(count):
    import torch

    model, *batch = _problem()
    optimizer, losses = torch.optim.SGD(model.parameters(), RATE), []
    for _ in range(1 + count):
        losses.append(_loss_and_gradients(model, *batch).item())
        optimizer.step()
    return losses


def _reduce(session, parts, count):
    for _ in range(count):
        parts[:] = tt.all_reduce(parts)
        session.sync()


def _extremes(parts):
    return [float(extreme()) for part in parts for extreme in (part[-1].min, part[-1].max)]


def _bytes_sent(session):
    return np.array([worker.peer_bytes_sent for worker in session.stats().workers])


def _problem():
    import torch
    from torch import nn

    torch.manual_seed(0)
    hidden = [layer for _ in range(3) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    inputs = torch.randn(BATCH, WIDTH)
    return nn.Sequential(*hidden, nn.Linear(WIDTH, CLASSES)), inputs, inputs[:, :CLASSES].argmax(1)


def _loss_and_gradients(model, inputs, labels):
    from torch.nn.functional import cross_entropy

    model.zero_grad()
    (loss := cross_entropy(model(inputs), labels)).backward()
    return loss.detach()
