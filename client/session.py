"""`EagerSession`: the entry point of the client."""

import logging
import numbers
import os
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self

import numpy as np

from teletensor.client.clusters.cluster_spec import are_tensorflow, cluster_from_environment, current_address, tasks_of
from teletensor.client.clusters.local_cluster import LocalCluster
from teletensor.client.dispatch.dispatcher import Dispatcher, naming
from teletensor.client.dispatch.handles import Device
from teletensor.client.dispatch.notebooks import session_html
from teletensor.client.dispatch.op_builder import ExecutionEnvironment, Operation, OpRequest
from teletensor.client.dispatch.placer import DeviceLike, Placer, Scope
from teletensor.client.graphs.graph import Graph
from teletensor.client.graphs.graph_runner import forget_graphs, runner_of
from teletensor.client.monitoring.profile import Profile
from teletensor.client.monitoring.resources import NamedResource, deletion_of, forget_container_size, resources_on
from teletensor.client.monitoring.stats import SessionStats, worker_stats
from teletensor.client.ndarray.einops_backend import register_with_einops
from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.support.deadline import Deadline
from teletensor.client.support.waits import waiting
from teletensor.client.tensor.eager import Eager
from teletensor.client.tensor.implicit import DownloadPolicy, ImplicitDownloads
from teletensor.client.tensor.interpreter import refuse_in_trace
from teletensor.client.tensor.open_sessions import AFTER_CLOSE, OPEN_SESSIONS, OpenSession, claim_grpc
from teletensor.client.tensor.scalars import scalar_if
from teletensor.client.tensor.storage import Storage
from teletensor.client.transport.connection import Connection
from teletensor.client.transport.grpc_transport import GrpcTransport
from teletensor.client.transport.stream import Transport
from teletensor.common.addresses import Address
from teletensor.common.dialing import Dialer
from teletensor.common.errors import Error, InvalidArgumentError, InvalidTypeError, UnimplementedError
from teletensor.common.ops import find_op
from teletensor.common.ops.binding import convert_attrs
from teletensor.common.ops.registry import Op
from teletensor.common.placement import DevicePlacementPolicy
from teletensor.common.tls import Tls, channel_credentials
from teletensor.common.transport import clean_token, credentials

log = logging.getLogger("teletensor")

# Attrs of these types are immutable, and equal ones of one type are equally valid. So they can key a cache as they are.
_PLAIN_ATTRS = (str, bytes, int, float, type, np.dtype, type(None))
_PLAIN_ITEMS = frozenset({str, int})  # Within a tuple the cache sees no types, so it would take 1.0 or True for 1.
_opening = threading.RLock()


class EagerSession(ExecutionEnvironment):
    """Runs ops on workers as they are issued. Any number of threads may share one session.

    Args:
        cluster: An object with `.addresses`, such as a `LocalCluster`; a list of `host:port` (the job `worker`); or a
            dict of such lists by job. None means `TELETENSOR_CLUSTER`, else `TF_CONFIG`, else a `LocalCluster` that
            lives as long as the session. The address of a stock TensorFlow server is `tensorflow://host:port`. An
            object is asked again for the address of a worker that does not answer.
        placement_policy: What happens to an input that is on another device than its op.
        asynchronous: If false, every op waits for its worker and raises at its call.
        token: The workers' token. By default the cluster's own, else `TELETENSOR_TOKEN`.
        tls: The certificates with which to encrypt connections. True trusts the public authorities.
        connect_timeout: How many seconds to wait for workers that are not up yet.
        min_workers: How many of the listed workers have to answer. By default, all. The others join when they come up,
            and their devices are then added at the end of `devices`.
        implicit_downloads: What happens when NumPy or another library turns a tensor into an array: "warn" once they
            add up to 8 MiB, "error" or "allow". Single numbers, `numpy()`, `tolist()` and printing do not count.
    """

    def __init__(
        self,
        cluster: Any = None,
        *,
        placement_policy: DevicePlacementPolicy = DevicePlacementPolicy.SILENT,
        asynchronous: bool = True,
        token: str | None = None,
        tls: Tls | bool | None = None,
        connect_timeout: float | None = 30,
        min_workers: int | None = None,
        implicit_downloads: DownloadPolicy = "warn",
    ) -> None:
        if not isinstance(tls, Tls | bool | None):
            raise InvalidTypeError(f"`tls` is a tt.Tls, True or None, not a {type(tls).__name__}.")
        tls = Tls() if tls is True else tls
        if not isinstance(placement_policy, DevicePlacementPolicy):
            choices = ", ".join(map(str, DevicePlacementPolicy))
            raise InvalidArgumentError(f"{placement_policy!r} is not a placement policy. Use one of: {choices}.")
        downloads = ImplicitDownloads(implicit_downloads)
        claim_grpc()
        cluster = cluster_from_environment() if cluster is None else cluster
        self._own_cluster = LocalCluster() if cluster is None else None
        self._cluster = cluster = self._own_cluster or cluster  # Workers stop when nothing refers to their cluster.
        try:
            tasks = tasks_of(cluster)
            if (token or tls) and are_tensorflow(tasks):
                raise UnimplementedError(
                    "A TensorFlow server takes neither `token` nor `tls`. Reach it through a tunnel, or use a worker."
                )
            token = token or getattr(cluster, "token", None) or os.environ.get("TELETENSOR_TOKEN")
            token = clean_token(token) if token else None
            metadata = credentials(token)
            dialer = Dialer(metadata, channel_credentials(tls), tls.server_name) if tls else Dialer(metadata)
            locate = partial(current_address, cluster)
            transports, needed = _transports(tasks, dialer), _needed(tasks, min_workers)
            self._connection = Connection(tasks, locate, placement_policy, transports, connect_timeout, needed)
        except BaseException:
            self._close_own_cluster()
            raise
        self._placer = Placer(self, self._connection)
        self._dispatcher = Dispatcher(self._connection, self._placer, placement_policy, asynchronous)
        self._closing = threading.RLock()
        self._evaluator = Eager(self._dispatcher, Tensor, downloads)
        register_with_einops()
        OPEN_SESSIONS[self] = OpenSession(self._evaluator, self._close, self._disown)

    @property
    def devices(self) -> list[Device]:
        return list(self._placer.devices)

    def device(self, device: DeviceLike | None) -> AbstractContextManager[Device | None]:
        """A scope in which this thread's or task's ops run on `device`.

        A partial name is completed from the enclosing scope, and means the first device that matches. None lifts all
        enclosing scopes.
        """
        return Scope(self._placer, device)

    def put(self, value: Any, device: DeviceLike | None = None) -> Tensor:
        """Uploads `value` as it is now, with the dtype that NumPy gives it."""
        return self._evaluator.put(value, device)

    def execute(self, op_type: str, /, *inputs: Any, device: DeviceLike | None = None, **attrs: Any) -> list[Tensor]:
        """Runs one op and returns its outputs, flat. An input that is a list of tensors is a Python list."""
        op = find_op(op_type)
        return _as_arrays(self._evaluator.run(op, inputs, _cacheable(op, attrs), device))

    def run(
        self, graph: Graph, fetches: Any, feeds: Mapping[Any, Any] | None = None, targets: Any = ()
    ) -> list[Tensor]:
        """Issues what `fetches` and `targets` need of a graph, and returns a tensor per fetch without waiting.

        Args:
            fetches: Outputs of the graph, or their names such as "sum:0".
            feeds: Values for placeholders, or for any other outputs, by output or name.
            targets: Operations, or their names, to run for their effects.
        """
        self._connection.check()
        if not isinstance(graph, Graph):
            raise InvalidArgumentError(f"run() takes a Graph first, not {graph!r:.80}.")
        refuse_in_trace("run a graph", "Call the code that builds the graph instead")
        run = runner_of(self._evaluator).prepare(graph, fetches, {} if feeds is None else feeds, targets)
        handles = run.send()
        run.finish()
        return [self._evaluator.tensor(Storage.of(handle)) for handle in handles]

    def list_resources(self, timeout: float | None = None) -> list[NamedResource]:
        """The named variables and staging areas on the workers, whichever session made them."""
        deadline = Deadline(timeout)
        self._connection.check()
        self._connection.settle(deadline)
        listed = (resources_on(link, self._placer, deadline) or () for link in self._connection.links)
        return [resource for pairs in listed for _, resource in pairs]

    def delete_resource(self, resource: NamedResource) -> None:
        """Deletes an item of `list_resources()` for every session, and waits until it is gone."""
        if not isinstance(resource, NamedResource):
            raise InvalidArgumentError(f"delete_resource() takes an item of list_resources(), not {resource!r:.80}.")
        for done in forget_container_size(resource, self._placer):
            self._dispatcher.wait(done)
        self._dispatcher.wait(_control_of(deletion_of(resource, self)).handle)

    def sync(self, timeout: float | None = None) -> None:
        """Waits for everything issued so far, then raises any failure that no read has reported."""
        self._connection.check()
        self._dispatcher.count_round_trip()
        with waiting(self._connection.issuer.waits, "sync"):
            self._connection.finish(Deadline(timeout))
        self._connection.check()
        if error := self._connection.failures.take_unreported():
            raise error

    def cancel(self) -> None:
        """Drops the ops that have not started, whichever thread issued them, and returns without waiting.

        Their results raise `CancelledError`, and `tt.recover` undoes their writes. A kernel that is running finishes.
        """
        self._connection.check()
        refuse_in_trace("cancel a session's ops", "Call cancel() outside")
        self._connection.cancel()

    def stats(self, timeout: float | None = None) -> SessionStats:
        """Counts traffic and memory, once the work and releases issued so far have taken effect."""
        deadline = Deadline(timeout)
        self._connection.check()
        # The first wait lets copies finish, which frees their sources; the second delivers those releases.
        with waiting(self._connection.issuer.waits, "stats"):
            self._connection.settle(deadline)
            self._connection.settle(deadline)
        links = self._connection.links
        return SessionStats(
            ops=sum(link.ops for link in links),
            round_trips=self._dispatcher.round_trips,
            bytes_sent=sum(link.bytes_sent for link in links),
            bytes_received=self._dispatcher.bytes_received,
            workers=tuple(worker_stats(link, deadline) for link in links),
        )

    def profile(self, path: str | os.PathLike[str] | None = None) -> Profile:
        """A `with` block that records the ops, transfers and waits of all threads, and writes their trace to `path`.

        It waits for the work issued so far at its start and at its end.
        """
        return Profile(self._connection, path)

    def close(self) -> None:
        """Finishes what can run, frees everything, and raises any failure that nothing has reported. Safe to repeat."""
        _raise_unless(sys.exception(), self._close(finish_work=True))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # After Ctrl-C, exit without waiting for the queued ops.
        _raise_unless(error, self._close(finish_work=not isinstance(error, KeyboardInterrupt)))

    def __repr__(self) -> str:
        state = ", closed" if self._connection.ended else ""
        return f"<EagerSession on {', '.join(str(link.address) for link in self._connection.links)}{state}>"

    def _repr_html_(self) -> str:
        return session_html(self.devices, self._dispatcher.policy.name, self._connection.ended is not None)

    def _build(self, request: OpRequest) -> Operation:
        evaluator, op, controls = self._evaluator, request.op, list(map(_control_of, request.controls))
        call, operands = evaluator.checked(op, request.inputs, _cacheable(op, request.attrs), len(controls), True)
        device = None if request.device is None else self._placer.requested(request.device)
        outputs, done = evaluator.interpret(call, evaluator.inputs_of(operands), device, controls)
        tensors = _as_arrays(list(map(evaluator.tensor, outputs)))
        return Operation(request.name or op.name, op.name, tensors, done and done.read())

    def _close(self, finish_work: bool) -> Error | None:
        with self._closing:
            OPEN_SESSIONS.pop(self, None)
            forget_graphs(self._evaluator)
            for forget in AFTER_CLOSE:
                forget()
            try:
                return self._connection.close(finish_work)
            finally:
                self._close_own_cluster()

    def _disown(self) -> None:
        self._connection.disown()
        self._closing = threading.RLock()

    def _close_own_cluster(self) -> None:
        if self._own_cluster is not None:
            self._own_cluster.close()


def current_session(own_cluster: Callable[[], LocalCluster] = LocalCluster) -> EagerSession:
    """The newest open session. With none, this opens one as `EagerSession()` does, to last until the process exits."""
    if not OPEN_SESSIONS:
        with _opening:
            if not OPEN_SESSIONS:
                claim_grpc()  # A forked child fails here, before it starts a cluster.
                EagerSession(cluster_from_environment() or own_cluster())
    session = list(OPEN_SESSIONS)[-1]
    assert isinstance(session, EagerSession)
    return session


def _needed(tasks: Mapping[str, Address], min_workers: Any) -> int:
    if min_workers is None:
        return len(tasks)
    if (
        isinstance(min_workers, bool)
        or not isinstance(min_workers, numbers.Integral)
        or not 0 < int(min_workers) <= len(tasks)
    ):
        raise InvalidArgumentError(f"`min_workers` is None, or from 1 to the {len(tasks)} listed, not {min_workers!r}.")
    if int(min_workers) < len(tasks) and are_tensorflow(tasks):
        raise UnimplementedError("A session on TensorFlow servers needs all of them. Leave out `min_workers`.")
    return int(min_workers)


def _transports(tasks: Mapping[str, Address], dialer: Dialer) -> Callable[[Address], Transport]:
    if not are_tensorflow(tasks):
        return partial(GrpcTransport, dialer)
    from teletensor.client.tensorflow.transport import transports_for  # Other sessions do not pay for loading it.

    return transports_for(tasks)


def _cacheable(op: Op, attrs: Mapping[str, Any]) -> Mapping[str, Any]:
    cacheable = dict(attrs)
    for name, value in () if op.name == "Const" else attrs.items():
        if type(value) in (list, tuple) and _PLAIN_ITEMS.issuperset(map(type, value)):
            cacheable[name] = tuple(value)
        elif not isinstance(value, _PLAIN_ATTRS):
            with naming(op.name):
                return convert_attrs(op, attrs)
    return cacheable


def _as_arrays(outputs: list[Tensor]) -> list[Tensor]:
    """Ops that are asked for by name follow TensorFlow, which has no scalars."""
    return [scalar_if(False, output) for output in outputs]


def _control_of(given: Any) -> Storage:
    done = given.snapshot() if isinstance(given, Tensor) else given.control if isinstance(given, Operation) else None
    if not isinstance(done, Storage):
        raise InvalidArgumentError(f"A control input is an operation or tensor of this session, not {given!r:.80}.")
    return done


def _raise_unless(in_flight: BaseException | None, failure: Error | None) -> None:
    """Raises a failure, or only logs it if another exception is propagating. A clean exit does not count as one."""
    if failure is None:
        return
    if in_flight is None or (isinstance(in_flight, SystemExit) and not in_flight.code):
        raise failure
    log.error("Closing the session brought a failure to light: %s", failure)
