"""Workers that Ray places and restarts. Ray is imported only when the first such cluster is made."""

import importlib.util
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Self

from teletensor.client.clusters.local_cluster import check_cluster, token_for
from teletensor.client.support.deadline import Deadline
from teletensor.common.errors import FailedPreconditionError, InvalidArgumentError

_REFUSED_FLAGS = {
    **dict.fromkeys(("listen", "advertise"), "a worker takes a free port on its Ray node"),
    **dict.fromkeys(("num_cpus", "num_gpus"), "ask with `cpus_per_worker` and `gpus_per_worker`"),
}
_OUR_OPTIONS = {"num_cpus", "num_gpus", "name", "get_if_exists", "lifetime", "max_concurrency", "max_task_retries"}
_ACCELERATOR_SHARE = 0.001  # What Ray takes of a node's one unit of `accelerator_type`.


class RayCluster:
    """Has Ray run workers, guarded by a random token. They stop with `close()`, or when this process ends.

    Ray restarts a worker that dies, on any node with room, and sessions follow it. Ops and tensors do not pass through
    Ray. Unless `ray.init()` has been called, the first cluster calls it, and the last to close calls `ray.shutdown()`.

    Args:
        workers: How many processes.
        devices: The devices of each, as `teletensor worker --device` takes them. By default its GPUs, then "cpu".
        cpus_per_worker: The CPUs that Ray reserves for each worker. It may be a fraction.
        gpus_per_worker: The GPUs that Ray reserves for each worker. A worker sees only its own GPUs, from "cuda:0" on.
        ray_options: Other options of each worker's Ray actor, such as `resources`, `runtime_env` or `max_restarts`.
        wait_for_nodes: Whether to wait for more nodes, as from an autoscaler, if the present ones are too few or small.
        timeout: How many seconds to wait for the workers to run.
        flags: Other flags of `teletensor worker`, with `_` for `-`. Without `memory_limit`, the workers that fit on one
            node share the default limit of one worker.
    """

    def __init__(
        self,
        workers: int = 2,
        devices: Sequence[str] | None = None,
        *,
        cpus_per_worker: float = 1,
        gpus_per_worker: float = 0,
        ray_options: Mapping[str, Any] | None = None,
        wait_for_nodes: bool = False,
        timeout: float | None = 120,
        **flags: Any,
    ) -> None:
        deadline = Deadline(timeout)
        options = _actor_options(cpus_per_worker, gpus_per_worker, {} if ray_options is None else ray_options)
        needs = _needs(options)
        flags["device"] = devices = _devices(flags.get("device", devices), math.ceil(gpus_per_worker))
        check_cluster(workers, devices)
        if refused := _REFUSED_FLAGS.keys() & flags.keys():
            raise InvalidArgumentError(f"Leave out `{min(refused)}`: {_REFUSED_FLAGS[min(refused)]}.")
        self.token = token_for(flags)
        if importlib.util.find_spec("ray") is None:
            raise FailedPreconditionError("RayCluster needs Ray. Install it with `pip install ray`.")
        from teletensor.client.clusters.ray.actor import WorkerSpec
        from teletensor.client.clusters.ray.workers import RayWorkers

        self._workers = RayWorkers(WorkerSpec(workers, needs, flags, self.token), options, wait_for_nodes, deadline)

    @property
    def addresses(self) -> list[str]:
        """Where the workers were last seen. A restart changes one."""
        return [location.address for location in self._workers.locations]

    @property
    def pids(self) -> list[int]:
        """The workers' process ids, each on its own node."""
        return [location.pid for location in self._workers.locations]

    def wait(self, timeout: float | None = None) -> None:
        """Returns when every worker runs, as after a restart. Raises if one will not come back."""
        self._workers.wait(Deadline(timeout))

    def close(self) -> None:
        """Stops the workers, and gives their resources back to Ray. Safe to repeat."""
        self._workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<RayCluster of {len(self.pids)} workers{'' if self._workers.is_open else ', closed'}>"


def _actor_options(cpus: float, gpus: float, others: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(others, Mapping) or not isinstance(others.get("resources") or {}, Mapping):
        raise InvalidArgumentError(f"`ray_options` is a dict like {{'resources': {{'ssd': 1}}}}, not {others!r:.80}.")
    if refused := _OUR_OPTIONS & others.keys():
        raise InvalidArgumentError(
            f"Leave {min(refused)!r} out of `ray_options`: RayCluster decides it. "
            "Ask for CPUs and GPUs with `cpus_per_worker` and `gpus_per_worker`."
        )
    return {"num_cpus": cpus, "num_gpus": gpus, "max_restarts": -1, **others}


def _needs(options: Mapping[str, Any]) -> dict[str, float]:
    """What the options ask of a node, under the names by which Ray lists a node's resources."""
    needs = {"CPU": options["num_cpus"], "GPU": options["num_gpus"], "memory": options.get("memory") or 0}
    needs |= options.get("resources") or {}
    if kind := options.get("accelerator_type"):
        needs[f"accelerator_type:{kind}"] = _ACCELERATOR_SHARE
    for name, amount in needs.items():
        if isinstance(amount, bool) or not (isinstance(amount, numbers.Real) and 0 <= float(amount) < math.inf):
            raise InvalidArgumentError(f"A worker's amount of {name} is a number from zero up, not {amount!r:.80}.")
    return {name: amount for name, amount in needs.items() if amount}


def _devices(given: Sequence[str] | None, gpus: int) -> Sequence[str]:
    if given is None:
        return [*(f"cuda:{number}" for number in range(gpus)), "cpu"]
    if str(given).lower().count("cuda") > gpus:  # It could open a GPU that Ray has given to someone else.
        raise InvalidArgumentError(f"The devices {given!r:.80} have more GPUs than `gpus_per_worker` sets aside.")
    return given
