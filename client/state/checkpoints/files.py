"""Finds a checkpoint's files on the workers, and makes sure that they all see the same ones."""

import json
import os
import posixpath
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

from teletensor.client.arrays.calls import call_all
from teletensor.client.dispatch.handles import Device
from teletensor.client.ndarray.tensor import Tensor
from teletensor.common import errors

FilePath: TypeAlias = str | os.PathLike[str]

OUT_OF_REACH = (errors.FileMissingError, errors.FailedPreconditionError, errors.PermissionDeniedError)
_KEPT_OPEN = 16  # On each device. A session may have few files open, so further shards are opened twice.
_EQUAL_COPIES = "Each worker reads its own tensors, so give them one folder or equal copies, or load and use to_device."


class OpenFile(NamedTuple):
    """`contents` is as `ArrayFileOpen` describes it."""

    reader: Tensor
    contents: dict[str, Any]

    @property
    def fingerprint(self) -> list[Any]:
        return [self.contents[key] for key in ("format", "tensors", "sample")]


class Checkpoint:
    """One file of tensors, or an index and its shards.

    Attributes:
        home: The first of the given devices whose worker has `path`.
        names: Of all tensors. That of an .npy file's one tensor is empty.
    """

    def __init__(self, path: str, devices: Sequence[Device]) -> None:
        first = _open_on_any(path, devices)
        self.path, self.home, self.format = path, first.reader.device, first.contents["format"]
        self._contents = first.contents
        self.names: Collection[str] = first.contents["shards" if self.format == "index" else "tensors"].keys()
        self._kept = {self.home: {path: first}}
        self._first_seen = {path: (self.home, first.fingerprint)}

    def file_of(self, name: str) -> str:
        if self.format != "index":
            return self.path
        return posixpath.join(posixpath.dirname(self._contents["path"]) or ".", self._contents["shards"][name])

    def open(self, path: str, device: Device) -> OpenFile:
        kept = self._kept.setdefault(device, {})
        if path in kept:
            return kept[path]
        try:
            file = _open(path, device)
        except OUT_OF_REACH as error:
            role = "" if path == self.path else f" It is a shard in {self._contents['path']!r}."
            remedy = "" if device is self.home else f" {_EQUAL_COPIES}"
            raise type(error)(f"{error}{role}{remedy}") from None
        other, fingerprint = self._first_seen.setdefault(path, (device, file.fingerprint))
        if file.fingerprint != fingerprint:
            raise errors.FailedPreconditionError(
                f"{path!r} differs between {other} and {device}, or has just been replaced. {_EQUAL_COPIES}"
            )
        if len(kept) < _KEPT_OPEN:
            kept[path] = file
        return file

    def metadata(self) -> dict[str, str]:
        require_current(self.home, "read metadata")
        own: dict[str, str] = self._contents["metadata"]
        if self.format != "index" or not self.names:
            return own
        return {**self.open(min(map(self.file_of, self.names)), self.home).contents["metadata"], **own}


def as_text(path: FilePath) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise errors.InvalidTypeError(f"A path is a string or a Path, not {path!r:.80}.")
    return os.fsdecode(path)


def require_current(device: Device, action: str) -> None:
    if not device.is_current:
        raise errors.UnimplementedError(f"{device} cannot {action}. That takes a teletensor worker of this release.")


def _open(path: str, device: Device) -> OpenFile:
    is_current = device.is_current
    attrs: dict[str, Any] = {"version": 2} if is_current else {}
    try:
        reader, index = call_all("ArrayFileOpen", device=device, path=path, **attrs)
        return OpenFile(reader, json.loads(index.numpy().tobytes()))
    except errors.InvalidArgumentError as error:
        if is_current:
            raise
        raise type(error)(f"{error} That worker is of an older release, without folders, indexes or .npz.") from None


def _open_on_any(path: str, devices: Sequence[Device]) -> OpenFile:
    refusals = []
    for device in devices:
        try:
            return _open(path, device)
        except (*OUT_OF_REACH, errors.UnavailableError) as error:
            refusals.append(type(error)(*error.args))  # Its traceback would keep all loaded tensors in a cycle.
    # The error of a worker that has no data folder is the least useful.
    raise min(refusals, key=lambda error: isinstance(error, errors.FailedPreconditionError))
