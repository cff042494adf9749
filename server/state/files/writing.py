"""Writes a safetensors file as a draft beside its target, and renames it once it is complete and on disk.

A writer holds a lock on its draft for as long as it lives. So a draft that can be locked was left by a killed worker,
and the next save in that folder deletes it.
"""

import contextlib
import fcntl
import os
import re
import secrets
import weakref
from collections.abc import Iterator, Mapping

from teletensor.common import chunks
from teletensor.common.errors import FailedPreconditionError, InvalidArgumentError
from teletensor.common.ops.registry import Array
from teletensor.common.specs import TensorSpec
from teletensor.server.state.files.data_dir import DataDir, sync_folder
from teletensor.server.state.files.headers import lay_out

_DRAFT_NAME = re.compile(r"\.teletensor-[0-9a-f]{16}\.tmp")


class Writer:
    """The draft is deleted at the first failure, or when the writer is dropped."""

    nbytes = 0

    def __init__(self, data_dir: DataDir, path: str, specs: Mapping[str, TensorSpec]) -> None:
        self._data_dir = data_dir
        self._path = path
        self._missing = dict(specs)
        with data_dir.explaining("save", path), contextlib.ExitStack() as cleanup:
            header, self._starts = lay_out(specs)
            self._folder, self._name = data_dir.open_parent(path)
            cleanup.callback(os.close, self._folder)
            _delete_abandoned_drafts(self._folder)
            self._file, self._draft = cleanup.enter_context(_new_draft(self._folder))
            with contextlib.suppress(OSError):  # There may be no old file, or no permissions on this file system.
                os.fchmod(self._file, os.stat(self._name, dir_fd=self._folder).st_mode & 0o777)
            _write_all(self._file, memoryview(header), 0)
            self._close = weakref.finalize(self, cleanup.pop_all().close)

    def write(self, name: str, array: Array) -> None:
        with self._step():
            spec = self._missing.pop(name, None)
            if spec is None or (spec.dtype, spec.shape) != (array.dtype, array.shape):
                raise InvalidArgumentError(f"it awaits no {array.dtype}{list(array.shape)} tensor named {name!r:.200}")
            position = self._starts[name]
            for piece in chunks.pieces(array, spec.dtype):
                _write_all(self._file, piece, position)
                position += len(piece)

    def commit(self) -> None:
        with self._step():
            if self._missing:
                raise FailedPreconditionError(f"the tensor {next(iter(self._missing))!r:.200} has not been written")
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
