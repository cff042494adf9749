"""teletensor, through its public interface."""

import contextlib
import functools
import os
import secrets
import subprocess
import time
from types import SimpleNamespace

import numpy as np
import psutil

import teletensor as tt
from benchmarks import formulas, loops, models, network, servers
from benchmarks.player import cpu_seconds
from benchmarks.work import BULK_MAXIMUM, NODES, bulk, doubler, small
from teletensor.common.sizes import usable_cores
from tests.support.relay import Relay

SLOW_LINK_RATE = 60e6  # Bytes per second.


def on_loopback(cleanup):
    return Teletensor(cleanup, cleanup.enter_context(tt.LocalCluster(2)))


def on_grpc_only(cleanup):
    return Teletensor(cleanup, cleanup.enter_context(tt.LocalCluster(2, no_direct=True)))


def with_16_workers(cleanup):
    return Teletensor(cleanup, cleanup.enter_context(tt.LocalCluster(16)))


def on_every_core(cleanup):
    return Teletensor(cleanup, cleanup.enter_context(tt.LocalCluster(1, threads=usable_cores())))


def over_veth(cleanup):
    cluster = SimpleNamespace(addresses=[], token=secrets.token_urlsafe())
    options = {"env": os.environ | {"TELETENSOR_TOKEN": cluster.token}, "stderr": subprocess.DEVNULL}
    for host, prefix in network.make_hosts(cleanup, 2):
        cluster.addresses.append(f"{host}:7470")
        servers.python(cleanup, "-m", "teletensor", "worker", f"--listen={host}:7470", prefix=prefix, **options)
    return Teletensor(cleanup, cluster)


class Teletensor:
    def __init__(self, cleanup, cluster):
        self.cleanup, self.cluster = cleanup, cluster
        self.session = cleanup.enter_context(tt.EagerSession(cluster))

    def chain(self, clock, count):
        x, one = self._ready(small(0)), self._ready(small(1))
        with clock:
            for _ in range(count):
                x = x + one
            return x.numpy()

    def op_cost(self, clock, count, loop):
        """The clock gets the processor time of both sides."""
        arrays, sides = list(map(self._ready, loops.inputs())), [psutil.Process(), psutil.Process(self.cluster.pids[0])]
        before = sum(map(cpu_seconds, sides))
        result = loops.run(loop, count, arrays)
        clock.seconds = sum(map(cpu_seconds, sides)) - before
        return result

    def slice_loop(self, clock, count, loop):
        arrays = list(map(self._ready, loops.inputs()))
        with clock:
            return loops.run(loop, count, arrays)

    def long_chain(self, clock, count, length):
        return [self.chain(clock, length) for _ in range(count // length)]

    def add_and_read(self, clock, count):
        x, one = self._ready(small(0)), self._ready(small(1))
        with clock:
            for _ in range(count):
                x = x + one
                value = x.numpy()
        return value

    def bounce(self, clock, count):
        devices = self.session.devices
        x, ones = self._ready(small(0), 1), [self._ready(small(1), index) for index in range(2)]
        with clock:
            for hop in range(count):
                with self.session.device(devices[hop % 2]):
                    x = x + ones[hop % 2]
            return x.numpy()

    def upload(self, clock, size):
        value = bulk(size)
        self.session.sync()
        with clock:
            return self.session.put(value).max().item()

    def download(self, clock, size):
        tensor = self._bulk(size)
        with clock:
            array = tensor.numpy()
            return array.max()

    def worker_to_worker(self, clock, size):
        tensor = self._bulk(size)
        with clock:
            return tensor.to_device(self.session.devices[1]).max().item()

    def stage(self, clock, count):
        one, area = self._ready(small(1)), {"dtypes": ["float32"], "shared_name": "area"}
        with clock:
            for _ in range(count):
                self.session.execute("Stage", [one], **area)
                (element,) = self.session.execute("Unstage", **area)
            return element.numpy()

    def update(self, clock, count):
        variable, one = tt.Variable(small(0)), self._ready(small(1))
        with clock:
            for _ in range(count):
                variable.assign_add(one)
            return variable.numpy()

    def graph(self, clock, count):
        """Each run's result is read before the next, so the time includes a round trip per run."""
        graph, one = tt.Graph(), self._ready(small(1))
        start = end = graph.execute("Placeholder", dtype="float32", shape=[16])[0]
        for _ in range(NODES):
            end = end + one
        x = self._ready(small(0))
        self.session.run(graph, [end], {start: x})[0].numpy()
        with clock:
            for _ in range(count // NODES):
                (x,) = self.session.run(graph, [end], {start: x})
                value = x.numpy()
        return value

    def start_up(self, clock, _):
        code = """
            import teletensor as tt

            with tt.LocalCluster(workers=2) as cluster, tt.EagerSession(cluster) as session:
                print(float(session.put(1.0, session.devices[0]).to_device(session.devices[1]) + 1))
        """
        return servers.first_number(clock, code)

    def matmul(self, clock, count):
        x = matrix = self._ready(doubler())
        with clock:
            for _ in range(count):
                x = x @ matrix
            return x[-1, -1].item()

    def formula(self, clock, _, formula):
        arrays = list(map(self._ready, formulas.inputs(formulas.ELEMENTS)))
        with clock:
            result = formulas.evaluate(formula, *arrays)
            return result[-1].item()

    def two_workers(self, clock, count, workers):
        chains = matrices = [self._ready(doubler(), index % workers) for index in range(2)]
        with clock:
            for _ in range(count // 2):
                chains = [x @ matrix for x, matrix in zip(chains, matrices, strict=True)]
            return [corner.item() for corner in [x[-1, -1] for x in chains]]

    def overlap(self, clock, _, products, floats):
        x = matrix = self._ready(doubler())
        value = bulk(floats) if floats else np.float32([0])
        with clock:
            for _ in range(products):
                x = x @ matrix
            uploaded = self.session.put(value)
            return [end.item() for end in (x[-1, -1], uploaded[-1])]

    def overlap_on_slow_link(self, clock, _, products, floats):
        """On loopback a transfer is itself computation, and competes for the cores. Here it is mostly waiting."""
        with self._through_relay() as (relayed, relay):
            relay.rate = SLOW_LINK_RATE
            return relayed.overlap(clock, _, products, floats)

    def delay(self, clock, _, ops, delay):
        with self._through_relay() as (relayed, relay):
            relay.delay = delay
            return relayed.chain(clock, ops)

    def live_tensors(self, clock, count, length):
        return [self._kept_chain(clock, length) for _ in range(count // length)]

    def _kept_chain(self, clock, count):
        x, one, kept = self._ready(small(0)), self._ready(small(1)), []
        with clock:
            for _ in range(count):
                x = x + one
                kept.append(x)
            value = x.numpy()
        assert self.session.stats().workers[0].tensors >= count
        kept.clear()
        self.session.sync()
        return value

    def many_workers(self, clock, count):
        indices = range(len(self.session.devices))
        chains, ones = ([self._ready(small(value), index) for index in indices] for value in (0, 1))
        with clock:
            for _ in range(count // len(indices)):
                for index in indices:
                    chains[index] = chains[index] + ones[index]
            return sum(x.numpy() for x in chains)

    def idle(self, clock, seconds):
        """The clock gets a worker's processor time. Both hold a tensor, and one has fetched it from the other."""
        tensor = self._ready(small(1)).to_device(self.session.devices[1])
        self.session.sync()
        workers = [psutil.Process(pid) for pid in self.cluster.pids]
        before = sum(map(cpu_seconds, workers))
        time.sleep(seconds)
        clock.seconds = (sum(map(cpu_seconds, workers)) - before) / len(workers)
        return tensor.numpy()

    def gpt2(self, clock, count):
        return models.generate(clock, self._gpt2, count)

    def mixture(self, clock, _):
        return models.fit_mixture(clock, self.session.put(models.digits()[0]))

    def training(self, clock, count):
        step = tt.function(models.descent(tt.value_and_grad(lambda *arguments: models.forward(*arguments)[0])))
        return models.train(clock, step, list(map(self.session.put, models.network())), count)

    @functools.cached_property
    def _gpt2(self):
        """On workers of its own, which may read the file."""
        weights = models.weights_file()
        cluster = self.cleanup.enter_context(tt.LocalCluster(2, data_dir=weights.parents[2]))
        return models.gpt2().load(weights, self.cleanup.enter_context(tt.EagerSession(cluster)).devices)

    def _ready(self, value, index=0):
        tensor = self.session.put(value, self.session.devices[index])
        self.session.sync()
        return tensor

    def _bulk(self, size):
        tensor = self.session.execute("Fill", [size], np.float32(0))[0] + 1
        tensor[-1] = BULK_MAXIMUM
        self.session.sync()
        return tensor

    @contextlib.contextmanager
    def _through_relay(self):
        """A new session with the first worker, which must be on gRPC only, or the relay would be bypassed."""
        with Relay(self.cluster.addresses[0]) as relay, contextlib.ExitStack() as cleanup:
            yield Teletensor(cleanup, SimpleNamespace(addresses=[relay.address], token=self.cluster.token)), relay
