"""Writes a file as a draft beside its target, and renames it once it is complete and on disk.

A writer holds a lock on its draft for as long as it lives. So a draft that can be locked was left by a killed worker,
and the next save in that folder deletes it.
"""

import contextlib
import fcntl
import os
import re
import secrets
import weakref
from collections.abc import Iterable, Iterator, Mapping

from teletensor.common import chunks
from teletensor.common.errors import FailedPreconditionError, InvalidArgumentError
from teletensor.common.ops.registry import Array
from teletensor.common.specs import TensorSpec
from teletensor.server.state.files import headers
from teletensor.server.state.files.archives import ArchiveEncoder
from teletensor.server.state.files.data_dir import DataDir, sync_folder

_DRAFT_NAME = re.compile(r"\.teletensor-[0-9a-f]{16}\.tmp")


class Writer:
    """The draft is deleted at the first failure, or when the writer is dropped."""

    nbytes = 0

    def __init__(
        self, data_dir: DataDir, path: str, specs: Mapping[str, TensorSpec], format: str, metadata: Mapping[str, str]
    ) -> None:
        self._data_dir = data_dir
        self._path = path
        self._missing = dict(specs)
        with data_dir.explaining("save", path), contextlib.ExitStack() as cleanup:
            self._encoder = _encoder_for(specs, format, metadata)
            self._folder, self._name = data_dir.open_parent(path)
            cleanup.callback(os.close, self._folder)
            _delete_abandoned_drafts(self._folder)
            self._file, self._draft = cleanup.enter_context(_new_draft(self._folder))
            with contextlib.suppress(OSError):  # There may be no old file, or no permissions on this file system.
                os.fchmod(self._file, os.stat(self._name, dir_fd=self._folder).st_mode & 0o777)
            cleanup.enter_context(self._encoder.writing_to(self._file))
            self._close = weakref.finalize(self, cleanup.pop_all().close)

    def write(self, name: str, array: Array) -> None:
        with self._step():
            spec = self._missing.pop(name, None)
            if spec is None or (spec.dtype, spec.shape) != (array.dtype, array.shape):
                raise InvalidArgumentError(f"it awaits no {array.dtype}{list(array.shape)} tensor named {name!r:.200}")
            self._encoder.write(name, spec, chunks.pieces(array, spec.dtype))

    def commit(self) -> None:
        with self._step():
            if self._missing:
                raise FailedPreconditionError(f"the tensor {next(iter(self._missing))!r:.200} has not been written")
            self._encoder.finish()
            os.fsync(self._file)
            os.replace(self._draft, self._name, src_dir_fd=self._folder, dst_dir_fd=self._folder)
            sync_folder(self._folder)
            self._close()

    @contextlib.contextmanager
    def _step(self) -> Iterator[None]:
        with self._data_dir.explaining("save", self._path):
            if not self._close.alive:
                raise FailedPreconditionError("this writer has committed or failed")
            try:
                yield
            except BaseException:
                self._close()
                raise


class _FlatEncoder:
    """For a file that is one header, and then each tensor at a position that is known beforehand."""

    def __init__(self, header: bytes, starts: Mapping[str, int]) -> None:
        self._header, self._starts = header, starts

    @contextlib.contextmanager
    def writing_to(self, file: int) -> Iterator[None]:
        self._file = file
        _write_all(file, memoryview(self._header), 0)
        yield

    def write(self, name: str, spec: TensorSpec, pieces: Iterable[memoryview]) -> None:
        position = self._starts[name]
        for piece in pieces:
            _write_all(self._file, piece, position)
            position += len(piece)

    def finish(self) -> None:
        pass


def _encoder_for(
    specs: Mapping[str, TensorSpec], format: str, metadata: Mapping[str, str]
) -> _FlatEncoder | ArchiveEncoder:
    if format == "npz":
        return ArchiveEncoder(specs)
    if format == "npy":
        ((name, spec),) = specs.items()
        return _FlatEncoder(header := headers.npy_header(spec), {name: len(header)})
    return _FlatEncoder(*headers.lay_out(specs, metadata))


@contextlib.contextmanager
def _new_draft(folder: int) -> Iterator[tuple[int, str]]:
    while True:
        name = f".teletensor-{secrets.token_hex(8)}.tmp"
        file = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder)
        try:
            with contextlib.suppress(OSError):  # Where there are no locks, nobody deletes drafts either.
                fcntl.flock(file, fcntl.LOCK_EX)
            if os.access(name, os.F_OK, dir_fd=folder):  # Until it was locked, it looked abandoned to another save.
                yield file, name
                return
        finally:
            with contextlib.suppress(OSError):
                os.unlink(name, dir_fd=folder)
            os.close(file)


def _delete_abandoned_drafts(folder: int) -> None:
    for name in filter(_DRAFT_NAME.fullmatch, os.listdir(folder)):
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            # A shared lock needs no right to write, which the draft of a read-only file does not give.
            file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            cleanup.callback(os.close, file)
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            os.unlink(name, dir_fd=folder)


def _write_all(file: int, data: memoryview, position: int) -> None:
    while data:
        count = os.pwrite(file, data, position)
        data, position = data[count:], position + count
