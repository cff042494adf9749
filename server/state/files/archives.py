"""NumPy's .npz files, which are zip archives of .npy files.

Every size in an archive is a claim. The claims are checked against each other and the file's size before any array is
allocated, and nothing is unpacked beyond what its header declares.
"""

import contextlib
import io
import os
import struct
import threading
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator

from teletensor.common import chunks
from teletensor.common.errors import DataLossError, Error, InvalidArgumentError, ResourceExhaustedError
from teletensor.common.specs import TensorSpec
from teletensor.server.state.files import headers
from teletensor.server.state.files.headers import Stored
from teletensor.server.state.files.parts import Source

MAX_DIRECTORY_BYTES = 16 << 20  # `zipfile` takes about ten times as much memory for the entries.
_ENTRY_BYTES = 78  # The most that a directory entry of ours takes besides its array's name.
_MAX_NAME_BYTES = 0xFFFF - len(".npy")
_MAX_DEFLATE_RATIO = 1032  # Two bits are the least that can stand for the longest match, of 258 bytes.
_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the two fields between it and the data.
_END_RECORD = struct.Struct("<4s6xH10x")  # A signature, and the number of members.
_IS_ENCRYPTED = 1
_MAX_VERIFIED = 4096

# The members whose checksums were right, oldest first. Without this, each part that Dask loads would read them whole.
_verified: dict[tuple[int, ...], None] = {}
_verified_lock = threading.Lock()


class Archive:
    """The positions in `arrays` count from the start of each array's own member."""

    def __init__(self, file: int) -> None:
        self._file = file
        self._members: dict[str, tuple[zipfile.ZipInfo, int]] = {}
        self.arrays: dict[str, Stored] = {}
        try:
            with _typed("its directory"):
                self._zip = zipfile.ZipFile(_BoundedFile(file, closefd=False))
        except DataLossError:
            raise DataLossError("it is truncated or damaged: the directory at its end cannot be read") from None
        members = self._zip.infolist()
        if any(member.filename.endswith("data.pkl") for member in members):
            raise InvalidArgumentError("it is a zip archive with a pickle, as PyTorch saves. Convert it to safetensors")
        self._check_count(len(members))
        starts = self._data_starts(members)
        for member in members:
            if not member.filename.startswith("__MACOSX/") and (stored := self._header(member)):
                name = member.filename.removesuffix(".npy")
                self.arrays[name], self._members[name] = stored, (member, starts[member])
        if members and not self.arrays:
            raise InvalidArgumentError("it is a zip archive with no .npy files in it")

    def checksums(self) -> bytes:
        return b"".join(member.CRC.to_bytes(4) for member, _ in self._members.values())

    @contextlib.contextmanager
    def source(self, name: str) -> Iterator[Source]:
        """It raises if the member's checksum is wrong. To know that, the first read of a part reads all the rest."""
        member, start = self._members[name]
        status = os.fstat(self._file)
        key = (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns, start, member.CRC)
        must_verify = key not in _verified
        with _typed(f"its member {member.filename!r:.200}"):
            if member.compress_type == zipfile.ZIP_STORED:  # `zipfile` would read all that a part skips.
                stored = _StoredMember(self._file, member, start, self.arrays[name].start, must_verify)
                yield stored.fill
                stored.pass_over(member.file_size)
            else:
                with self._zip.open(member) as stream:
                    yield lambda buffer, position: _unpack(stream, buffer, position)  # type: ignore[arg-type]
                    if must_verify:
                        _unpack(stream, memoryview(bytearray()), member.file_size)  # type: ignore[arg-type]
        with _verified_lock:
            _verified[key] = None
            if len(_verified) > _MAX_VERIFIED:
                del _verified[next(iter(_verified))]

    def _check_count(self, found: int) -> None:
        """One wrong length in the directory makes `zipfile` pass over all later members without a word."""
        position = os.fstat(self._file).st_size - len(self._zip.comment) - _END_RECORD.size
        signature, count = _END_RECORD.unpack(os.pread(self._file, _END_RECORD.size, position))
        if signature == headers.EMPTY_ZIP and count not in (found, 0xFFFF):
            raise DataLossError(f"it is damaged: its directory has {found:,} of {count:,} members")
        if not found and os.pread(self._file, len(headers.EMPTY_ZIP), 0) != headers.EMPTY_ZIP:
            raise DataLossError("it is damaged: it begins with a member, but its directory has none")

    def _data_starts(self, members: list[zipfile.ZipInfo]) -> dict[zipfile.ZipInfo, int]:
        starts = {}
        in_order = sorted(members, key=lambda member: member.header_offset)
        limits = [*(member.header_offset for member in in_order), self._zip.start_dir][1:]
        for member, limit in zip(in_order, limits, strict=True):
            with _typed(f"its member {member.filename!r:.200}"):
                start = member.header_offset + _LOCAL_HEADER.size
                if member.header_offset >= 0 and start <= min(limit, self._zip.start_dir):
                    start += sum(_LOCAL_HEADER.unpack(os.pread(self._file, _LOCAL_HEADER.size, member.header_offset)))
                if member.header_offset < 0 or start + member.compress_size > min(limit, self._zip.start_dir):
                    raise DataLossError("it overlaps another or lies outside the archive, as in a zip bomb")
                starts[member] = start
        return starts

    def _header(self, member: zipfile.ZipInfo) -> Stored | None:
        """None for a member that is not an array, such as a folder or a note."""
        with _typed(f"its member {member.filename!r:.200}"):
            _check_packing(member)
            with self._zip.open(member) as stream:
                head = stream.read(headers.NPY_PREFIX_BYTES)
                if not (member.filename.endswith(".npy") or head.startswith(headers.NPY_MAGIC)):
                    return None
                head += stream.read(headers.rest_of_npy_header(head))
            stored = headers.read_npy(head, member.file_size)
            if stored.end != member.file_size:  # Otherwise its checksum would never be reached.
                raise DataLossError(f"it has {member.file_size:,} bytes, but its header accounts for {stored.end:,}")
            return stored


class ArchiveEncoder:
    """Writes members uncompressed, as `np.savez` does."""

    def __init__(self, names: Collection[str]) -> None:
        for name in names:
            if "\0" in name or len(name.encode()) > _MAX_NAME_BYTES:
                raise InvalidArgumentError(f"a zip archive cannot have a member named {name!r:.200}")
        if sum(_ENTRY_BYTES + len(name.encode()) for name in names) > MAX_DIRECTORY_BYTES:
            raise _too_many()

    @contextlib.contextmanager
    def writing_to(self, file: int) -> Iterator[None]:
        self._stream = open(file, "wb", closefd=False)  # noqa: SIM115
        self._zip = zipfile.ZipFile(self._stream, "w")
        try:
            yield
        finally:  # Left to their finalizers, the two would write to whichever file has the descriptor by then.
            with contextlib.suppress(OSError, ValueError):
                self.finish()

    def write(self, name: str, spec: TensorSpec, pieces: Iterable[memoryview]) -> None:
        with self._zip.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
            member.write(headers.npy_header(spec))
            member.writelines(pieces)

    def finish(self) -> None:
        with self._stream:
            self._zip.close()


class _BoundedFile(io.FileIO):
    """`zipfile` reads the directory in one call, whatever size the archive claims for it."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > MAX_DIRECTORY_BYTES:
            raise _too_many()
        return super().read(size)


class _StoredMember:
    def __init__(self, file: int, member: zipfile.ZipInfo, start: int, header_bytes: int, sums_gaps: bool) -> None:
        self._file, self._member, self._start, self._sums_gaps = file, member, start, sums_gaps
        self._summed = header_bytes
        self._checksum = zlib.crc32(os.pread(file, header_bytes, start))

    def fill(self, buffer: memoryview, position: int) -> None:
        self.pass_over(position)
        self._read(buffer, position)

    def pass_over(self, end: int) -> None:
        """Adds to the checksum the bytes up to `end` that were not asked for."""
        while self._sums_gaps and (gap := end - self._summed) > 0:
            self._read(memoryview(bytearray(min(gap, chunks.CHUNK_BYTES))), self._summed)

    def _read(self, buffer: memoryview, position: int) -> None:
        headers.read_into(self._file, buffer, self._start + position)
        if position == self._summed:
            self._summed += len(buffer)
            self._checksum = zlib.crc32(buffer, self._checksum)
            if self._summed == self._member.file_size and self._checksum != self._member.CRC:
                raise DataLossError("it is damaged (its CRC-32 is wrong)")


def _unpack(stream: io.BufferedIOBase, buffer: memoryview, position: int) -> None:
    while (gap := position - stream.tell()) and stream.read(min(gap, chunks.CHUNK_BYTES)):
        pass  # `seek` would unpack 16 MiB at a time, and go on for the whole gap even if the data has ended.
    if stream.tell() < position or stream.readinto(buffer) < len(buffer):
        raise DataLossError("it is truncated: it unpacks to fewer bytes than it claims")


def _check_packing(member: zipfile.ZipInfo) -> None:
    if member.flag_bits & _IS_ENCRYPTED:
        raise InvalidArgumentError("it is encrypted")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # `zipfile` unpacks others unbounded.
        raise InvalidArgumentError("it is compressed by another method than NumPy's. Use np.savez_compressed")
    ratio = _MAX_DEFLATE_RATIO if member.compress_type == zipfile.ZIP_DEFLATED else 1
    if member.file_size > member.compress_size * ratio:
        raise DataLossError(f"it claims {member.file_size:,} bytes, which its {member.compress_size:,} cannot hold")


def _too_many() -> Error:
    return ResourceExhaustedError(
        f"the list of members takes more than {MAX_DIRECTORY_BYTES >> 20} MiB, which is the limit. Use several files"
    )


@contextlib.contextmanager
def _typed(what: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"in {what}, {error}") from None
    except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, ValueError, NotImplementedError) as error:
        raise DataLossError(f"{what} is damaged ({error!s:.300})") from None
