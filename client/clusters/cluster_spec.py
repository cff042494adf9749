"""Parses the forms in which users say which workers a session should use."""

import contextlib
import json
import logging
import os
import re
import string
from collections.abc import Iterable, Mapping
from typing import Any

from teletensor.common.addresses import Address, parse_address
from teletensor.common.device_names import JOB_NAME, DeviceName
from teletensor.common.errors import InvalidArgumentError, UnimplementedError

log = logging.getLogger("teletensor")

_TENSORFLOW = "tensorflow://"
# `docker --env-file` keeps a value's quotes, and `$(cat file)` keeps a byte order mark.
_WRAPPING = string.whitespace + "\"'\ufeff"
_LISTED_ADDRESS = re.compile(r"""[^\s,;"']+""")
_JSON = re.compile(r"\{|\[(?![0-9a-f:.]+\])", re.IGNORECASE)  # A bracket may also open an IPv6 address.
_TASK_INDEX = re.compile(r"[0-9]{1,9}")


class TensorFlowAddress(Address):
    """The address of a stock TensorFlow server."""

    __slots__ = ()

    def __str__(self) -> str:
        return f"{_TENSORFLOW}{self.host}:{self.port}"


def cluster_from_environment() -> Any:
    """`TELETENSOR_CLUSTER`, else the cluster in `TF_CONFIG`, else None. The result can be passed to `tasks_of`."""
    for variable, read in ("TELETENSOR_CLUSTER", _read_cluster), ("TF_CONFIG", _read_tf_config):
        text = os.environ.get(variable, "").strip(_WRAPPING)
        try:
            if text and (cluster := read(text)) is not None:
                tasks_of(cluster)
                return cluster
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"In {variable}: {error}") from None
    return None


def tasks_of(cluster: Any) -> dict[str, Address]:
    """Maps task names to addresses. Jobs keep the order given."""
    given = getattr(cluster, "addresses", cluster)
    tasks: dict[str, Address] = {}
    for job, addresses in (given if isinstance(given, Mapping) else {"worker": given}).items():
        if not isinstance(job, str) or not JOB_NAME.fullmatch(job):
            raise InvalidArgumentError(f"{job!r} is not a job's name: a letter, then letters, digits, '_', '-' or '.'.")
        for index, text in _numbered(job, addresses):
            address = _address(text)
            if address.port == 0:
                raise InvalidArgumentError(f"No worker can be at {address}. Give the port that it logged at its start.")
            if address in tasks.values():
                raise InvalidArgumentError(f"{address} is in the cluster twice. List each worker once.")
            tasks[DeviceName(job=job, task=index).task_name] = address
    if not tasks:
        raise InvalidArgumentError("The cluster has no workers. List their addresses, or give none for local ones.")
    if len(set(map(type, tasks.values()))) > 1:
        raise UnimplementedError("A session cannot mix workers and TensorFlow servers. Open one for each kind.")
    return tasks


def current_address(cluster: Any, task: str) -> Address | None:
    """A task's current address, if `cluster` has `.addresses`. A plain list or dict is never read again."""
    if hasattr(cluster, "addresses"):
        with contextlib.suppress(InvalidArgumentError):  # One worker may have taken the port of another that is down.
            return tasks_of(cluster).get(task)
    return None


def are_tensorflow(tasks: Mapping[str, Address]) -> bool:
    return any(isinstance(address, TensorFlowAddress) for address in tasks.values())


def _address(text: Any) -> Address:
    if isinstance(text, str) and text.strip().lower().startswith(_TENSORFLOW):
        return TensorFlowAddress(*parse_address(text.strip()[len(_TENSORFLOW) :]))
    return parse_address(text)


def _numbered(job: str, addresses: Any) -> Iterable[tuple[int, Any]]:
    """One job's addresses with their task indices. As in TensorFlow, a dict may leave some indices out."""
    if isinstance(addresses, Mapping):
        by_index = {int(key): text for key, text in addresses.items() if _TASK_INDEX.fullmatch(str(key))}
        if len(by_index) < len(addresses):
            raise InvalidArgumentError(f"The job {job!r} needs distinct task indices, not {list(addresses)!r:.80}.")
        return sorted(by_index.items())
    if isinstance(addresses, str):
        return enumerate(_LISTED_ADDRESS.findall(addresses))
    if isinstance(addresses, Iterable):
        return enumerate(addresses)
    raise InvalidArgumentError(
        f"A cluster is a cluster object, a list of 'host:port', or a dict of such lists by job, not {addresses!r:.80}."
    )


def _read_cluster(text: str) -> Any:
    return _load_json(text) if _JSON.match(text) else text


def _read_tf_config(text: str) -> Any:
    config = _load_json(text)
    if not isinstance(config, dict):
        raise InvalidArgumentError('It must be a JSON object, like {"cluster": {"worker": ["host:7470"]}}.')
    if config and "cluster" not in config:  # Not an error, since launchers write this for a job on one machine.
        log.warning('TF_CONFIG has no "cluster", only %.80r, so it is ignored.', list(config))
    return config.get("cluster") or None


def _load_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(
            f"{text!r:.80} is not valid JSON ({error}). Write it as json.dumps() does, with plain double quotes and no "
            "trailing commas. In a shell, put it all in single quotes."
        ) from None
