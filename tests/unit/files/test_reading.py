"""The worker's reader on its own: parts in many blocks, how much it reads, and archives that lie."""

import io
import os
import struct
import zipfile

import numpy as np
import pytest

from teletensor.common import errors
from teletensor.server.state.files import archives, parts
from teletensor.server.state.files.data_dir import DataDir
from teletensor.server.state.files.reading import Reader

ARRAY = np.arange(3000.0)
CENTRAL_ENTRY = b"PK\1\2"


@pytest.fixture
def opened(tmp_path):
    def open_content(content):
        (tmp_path / "file").write_bytes(content)
        return Reader(DataDir(tmp_path), "file")

    return open_content


def read_all(reader):
    listed = reader.contents()["tensors"].items()
    return {name: reader.read(name, np.dtype(dtype), shape) for name, (dtype, shape) in listed}


def saved(save, *arrays, **named):
    save(stream := io.BytesIO(), *arrays, **named)
    return stream.getvalue()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stream.getvalue()


def header_of(count):
    return saved(np.lib.format.write_array_header_1_0, {"descr": "u1", "fortran_order": False, "shape": (count,)})


def with_field(archive, offset, value, code="<I"):
    """Changes the last member's entry in the directory."""
    changed = bytearray(archive)
    struct.pack_into(code, changed, archive.rindex(CENTRAL_ENTRY) + offset, value)
    return bytes(changed)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_any_part_in_any_blocks_is_what_numpy_takes(opened, monkeypatch, save):
    random = np.random.default_rng(0)

    def some_slice(size):
        bounds = (None if random.random() < 0.7 else int(random.integers(size)) for _ in range(2))
        return slice(*bounds, int(random.choice([1, 1, 1, -1, 2, -3, 99])))

    for _ in range(100):
        monkeypatch.setattr(parts, "CHUNK_BYTES", random.choice([16, 200, 5000]))
        monkeypatch.setattr(parts, "_PAGE_BYTES", random.choice([1, 20, 4096]))
        shape = tuple(random.integers(1, 8, random.integers(5)).tolist())
        stored = random.choice(["u1", "<i2", ">i4", ">f8", "?"])
        array = random.integers(0, 200, shape).astype(stored, order=random.choice(["C", "F"]))
        index, dtype = tuple(map(some_slice, shape)), np.dtype(random.choice(["u1", "f4", "f8", "c8"]))
        expected = array[(*index, ...)].astype(dtype).squeeze()[None]
        part = tuple(range(size)[taken] for size, taken in zip(shape, index, strict=True))
        reader = opened(saved(save, array))
        actual = reader.read("" if save is np.save else "arr_0", dtype, expected.shape, part)
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("save", [np.save, np.savez])
@pytest.mark.parametrize("order", "CF")
def test_only_the_part_is_read(opened, monkeypatch, save, order):
    reader, counts, preadv = opened(saved(save, np.zeros((700, 700), order=order))), [], os.preadv
    read_all(reader)  # An archive's checksum takes one whole read.
    monkeypatch.setattr(os, "preadv", lambda *arguments: counts.append(preadv(*arguments)) or counts[-1])
    for part in [(range(5, 15), range(700)), (range(700), range(5, 15)), (range(699, 0, -600), range(0, 700, 600))]:
        counts.clear()
        result = reader.read("" if save is np.save else "arr_0", np.dtype(float), tuple(map(len, part)), part)
        assert sum(counts) == result.nbytes


@pytest.mark.parametrize("part", [(range(1, 3001),), (range(-1, 2999),), (range(2**80),), (range(3000), range(1))])
def test_a_part_must_lie_within_its_tensor(opened, part):
    with pytest.raises(errors.InvalidArgumentError, match="has no tensor 'a' that gives"):
        opened(saved(np.savez, a=ARRAY, b=ARRAY)).read("a", ARRAY.dtype, ARRAY.shape, part)


TWO = zipped({"a.npy": header_of(9) + bytes(9), "b.npy": header_of(9) + bytes(9)})
SHORT = header_of(50_000) + ARRAY.tobytes()
LIES = {
    "header accounts for": zipped({"a.npy": header_of(1) + bytes(100_000)}),
    "needs at least 17,592": zipped({"a.npy": header_of(2**44)}),
    "claims 2,147,483,776 bytes": with_field(zipped({"a.npy": header_of(2**31)}), 24, 2**31 + 128),
    "fewer bytes than it claims": with_field(zipped({"a.npy": SHORT}), 24, 50_128),
    "overlaps another": with_field(TWO, 42, 0),
    "lies outside": with_field(TWO, 20, 2**30),
    "encrypted": with_field(TWO, 8, 1, "<H"),
    "another method": zipped({"a.npy": header_of(0)}, zipfile.ZIP_BZIP2),
    "header is damaged": zipped({"a.npy": b"\x93NUMPY\2\0\xff\xff\xff\xff" + bytes(100_000)}),
    "no .npy files": zipped({"notes.txt": "Notes"}),
    "directory has none": TWO[:-18] + bytes(18),
    "truncated or damaged": TWO[:-5],
}


@pytest.mark.parametrize("cause", LIES)
def test_an_archive_that_lies_is_refused(opened, cause):
    with pytest.raises((errors.DataLossError, errors.InvalidArgumentError), match=f"cannot load 'file': .*{cause}"):
        read_all(opened(LIES[cause]))


def test_an_archive_has_a_limit_on_its_members(opened, monkeypatch):
    monkeypatch.setattr(archives, "MAX_DIRECTORY_BYTES", 5000)
    members = dict.fromkeys(map(str, range(200)), header_of(0))
    for use in (lambda: opened(zipped(members)), lambda: archives.ArchiveEncoder(members)):
        with pytest.raises(errors.ResourceExhaustedError, match="list of members takes more than"):
            use()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_flipped_bit_in_an_archive_is_noticed_or_harmless(opened, save):
    arrays = {"a": ARRAY, "b": ARRAY[:3]}
    whole = saved(save, **arrays)
    for position in [*range(190), len(whole) // 2, *range(whole.index(CENTRAL_ENTRY), len(whole))]:
        content = bytearray(whole)
        content[position] ^= 0x80 >> position % 2
        try:
            loaded = read_all(opened(content))
        except (errors.DataLossError, errors.InvalidArgumentError) as error:
            message = str(error)
        else:
            np.testing.assert_equal(loaded, arrays)
            continue
        assert message.startswith("cannot load 'file'")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("part", [range(10), range(14_000, 16_000), range(29_990, 30_000), range(0, 30_000, 5000)])
def test_a_part_of_a_damaged_member_is_refused(opened, save, part):
    content = bytearray(saved(save, np.random.default_rng(0).random(30_000)))
    content[len(content) // 2] ^= 1
    reader = opened(content)
    for _ in range(2):
        with pytest.raises(errors.DataLossError, match=r"damaged|truncated"):
            reader.read("arr_0", np.dtype("f8"), (len(part),), (part,))


def test_a_member_is_verified_once_for_all_of_its_parts(tmp_path, monkeypatch):
    np.savez(tmp_path / "file.npz", np.arange(30_000.0))
    sizes, read_into = [], archives.headers.read_into
    monkeypatch.setattr(archives.headers, "read_into", lambda *args: sizes.append(len(args[1])) or read_into(*args))
    for start in range(0, 30_000, 3000):
        part = range(start, start + 3000)
        assert Reader(DataDir(tmp_path), "file.npz").read("arr_0", np.dtype("f8"), (3000,), (part,))[0] == start
    assert 240_000 < sum(sizes) < 2 * 240_000
