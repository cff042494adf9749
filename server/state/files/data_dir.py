"""The only folder in which a worker opens files, and the translation of system errors for clients."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from teletensor.common import errors

_KINDS: dict[int | None, type[errors.Error]] = {
    errno.ENOENT: errors.FileMissingError,
    errno.EISDIR: errors.FolderError,
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), errors.PermissionDeniedError),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), errors.DiskFullError),
}


class DataDir:
    """A path is resolved and checked first, and then opened one component at a time without following links. So even a
    link that is created in between cannot lead outside.
    """

    def __init__(self, root: Path | None = None) -> None:
        self._root = root and root.resolve()

    def __str__(self) -> str:
        return repr(str(self._root))

    @contextlib.contextmanager
    def explaining(self, verb: str, path: str) -> Iterator[None]:
        """Re-raises every failure in the block as a typed error that names the file."""
        try:
            yield
        except errors.Error as error:
            raise type(error)(f"cannot {verb} {path!r:.1000}: {error}") from None
        except OSError as error:
            kind = _KINDS.get(error.errno, errors.FileSystemError)
            raise kind(f"cannot {verb} {path!r:.1000} in the data folder {self}: {error.strerror or error}") from None

    def open_to_read(self, path: str) -> int:
        *folders, name = self._steps_to(path) or [os.curdir]
        folder = self._descend(folders, create=False)
        try:
            _require_regular(os.stat(name, dir_fd=folder, follow_symlinks=False))
            # Without O_NONBLOCK, a FIFO that has just taken the file's place would block the session for ever.
            return os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        finally:
            os.close(folder)

    def names_in(self, path: str) -> list[str] | None:
        """The sorted names in a folder, without hidden ones. None if `path` is not a folder."""
        steps = self._steps_to(path)
        if not os.path.isdir(self._absolute(path)):
            return None
        folder = self._descend(steps, create=False)
        try:
            return sorted(name for name in os.listdir(folder) if not name.startswith("."))
        finally:
            os.close(folder)

    def open_parent(self, path: str) -> tuple[int, str]:
        """Opens the folder of `path`, creating it if necessary. Returns its descriptor and the file's name in it."""
        self._steps_to(path)
        parent, name = os.path.split(path)
        if name in ("", os.curdir, os.pardir):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        with contextlib.suppress(FileNotFoundError):
            _require_regular(os.stat(self._absolute(path)))
        return self._descend(self._steps_to(parent), create=True), name

    def _absolute(self, path: str) -> str:
        if self._root is None:
            raise errors.FailedPreconditionError(
                "the worker has no data folder. Start it with --data-dir, or give LocalCluster a data_dir"
            )
        try:
            return os.path.realpath(self._root / os.path.expanduser(path))
        except ValueError as error:
            raise errors.InvalidArgumentError(f"it is not a valid path ({error})") from None

    def _steps_to(self, path: str) -> list[str]:
        target = Path(self._absolute(path))
        assert self._root is not None
        if not target.is_relative_to(self._root):
            raise errors.PermissionDeniedError(
                f"it leads outside the worker's data folder, {self}. Choose a folder that holds the file itself, and "
                "not only a link to it, with --data-dir or LocalCluster's data_dir"
            )
        return list(target.relative_to(self._root).parts)

    def _descend(self, names: list[str], create: bool) -> int:
        assert self._root is not None
        folder = os.open(self._root, os.O_RDONLY | os.O_DIRECTORY)
        for name in names:
            parent = folder
            try:
                if create:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(name, dir_fd=parent)
                        sync_folder(parent)
                folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            finally:
                os.close(parent)
        return folder


def sync_folder(folder: int) -> None:
    try:
        os.fsync(folder)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot do it.
            raise


def _require_regular(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if stat.S_ISLNK(status.st_mode):  # A resolved path can still be a link only if the links form a loop.
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
    if not stat.S_ISREG(status.st_mode):
        raise errors.InvalidArgumentError("it is a FIFO, a socket or a device, not a regular file")
