"""`load` and `save`, on workers whose folder this process can see."""

import errno
import io
import json
import os
import pickle
import re
import shutil
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy as stock

import teletensor as tt
from teletensor.common.ops.families.files import SAVED_DTYPES
from tests.support.helpers import assert_same, eventually, failing

errors = tt.errors
WEIGHTS = {"b": np.arange(6.0).reshape(2, 3), "a": np.int8([1, 2, 3]), "c": np.float32([7])}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="module")
def workers(root):
    with tt.LocalCluster(data_dir=root) as cluster:
        yield cluster


@pytest.fixture
def session(workers):
    with tt.EagerSession(workers, placement_policy=tt.DevicePlacementPolicy.EXPLICIT) as session:
        yield session


@pytest.fixture
def folder(root):
    return Path(tempfile.mkdtemp(dir=root))


@pytest.fixture
def file(folder):
    stock.save_file(WEIGHTS, folder / "w.safetensors")
    return folder / "w.safetensors"


def assert_all_same(tensors, expected):
    assert tensors.keys() == expected.keys()
    for name, tensor in tensors.items():
        assert_same(tensor, expected[name])


def npy(array, **options):
    np.lib.format.write_array(stream := io.BytesIO(), array, **options)
    return stream.getvalue()


def zipped():
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("data.pkl", pickle.dumps({}))
    return stream.getvalue()


def with_header(entries, content=b""):
    text = json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text + content


def entry(dtype, shape, start, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def test_every_dtype_goes_both_ways_with_the_stock_library(session, folder):
    arrays = {
        f"{dtype} é\n{shape}": np.random.default_rng(0).uniform(0, 9, shape).round().astype(dtype)
        for dtype in SAVED_DTYPES
        for shape in [(), (0, 2), (3,), (2, 3)]
    }
    stock.save_file({name: np.asarray(it) for name, it in arrays.items()}, folder / "theirs", {"format": "np"})
    loaded = tt.load(folder / "theirs")
    assert_all_same(loaded, arrays)
    tt.save({name: loaded[name] for name in arrays}, folder / "ours")
    assert list(tt.load(folder / "ours")) == list(arrays)
    assert_all_same(loaded, stock.load_file(folder / "ours"))


def test_views_and_variables_on_several_workers_bypass_the_client(session, folder):
    first, second = session.devices
    array = np.arange(600_000.0).reshape(600, 1000)
    x, small = session.put(array, second), tt.Variable(array[0], device=first)
    before = session.stats()
    views = {
        "T": x.T,
        "back": x[::-2, 1::3],
        "one": x[3, 4],
        "wide": np.broadcast_to(x[:1], (5, 1000)),
        "variable": small,
    }
    assert tt.save(views, folder / "w") is second
    loaded = tt.load(folder / "w", first)
    after = session.stats()
    assert after.bytes_sent + after.bytes_received - before.bytes_sent - before.bytes_received < 1000
    expected = [array.T, array[::-2, 1::3], array[3, 4], array[[0] * 5], array[0]]
    assert_all_same(loaded, dict(zip(views, expected, strict=True)))
    assert tt.save(views, folder / "w", "/task:0") is first
    assert_all_same(loaded, stock.load_file(folder / "w"))


@pytest.mark.parametrize("count", [0, 2500])
def test_no_tensors_and_very_many(session, folder, count):
    tt.save(dict.fromkeys(map(str, range(count)), session.put(3)), folder / "w")
    assert len(tt.load(folder / "w")) == len(stock.load_file(folder / "w")) == count


@pytest.mark.parametrize(
    ("device", "tasks"),
    [
        (None, "000"),
        ("/task:1", "111"),
        ({"a": "/task:1"}, "100"),
        ({"a": "/task:0", "b": "/task:1", "c": "/task:1", "of another file": "/task:0"}, "011"),
        (lambda name: "/task:1" if name == "b" else None, "010"),
    ],
)
def test_each_tensor_is_read_where_it_belongs(session, file, device, tasks):
    loaded = tt.load(file, device)
    assert [loaded[name].device for name in "abc"] == [session.devices[int(task)] for task in tasks]
    assert_all_same(loaded, WEIGHTS)
    workers = session.stats().workers
    assert [(it.tensors, it.peer_bytes_received) for it in workers] == [(tasks.count(task), 0) for task in "01"]


def test_names_select_and_slips_are_caught(session, file):
    with session.device("/task:1") as device:
        assert {name: it.device for name, it in tt.load(file, names=["c", "a"]).items()} == dict.fromkeys("ca", device)
    with pytest.raises(errors.NotFoundError, match=r"w.safetensors' has no tensor 'bb'.*\['b'\]"):
        tt.load(file, names="bb")
    for names in (3, [["a"]]):
        with pytest.raises(errors.NotFoundError, match="has no tensor"):
            tt.load(file, names=names)
    with pytest.raises(errors.NotFoundError, match="leaves out 'c', and has 'cc'"):
        tt.load(file, dict.fromkeys(["a", "b", "cc"], "/task:1"))


def test_a_dtype_that_tensors_lack_can_be_passed_over(session, folder):
    entries = {"tiny": entry("F8_E4M3", [2], 0, 2), "mask": entry("BOOL", [2], 2, 4)}
    (folder / "w").write_bytes(with_header(entries, b"\1\1\0\7"))
    with pytest.raises(errors.UnimplementedError, match=r"'tiny' in .* is F8_E4M3"):
        tt.load(folder / "w")
    assert tt.load(folder / "w", names=["mask"])["mask"].numpy().tobytes() == b"\0\1"


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_an_npy_file_gives_one_tensor(session, folder, version):
    cube = np.arange(24).reshape(2, 3, 4)
    for array in (cube, cube.T, cube.T.astype(">f4"), (cube * 1j).astype(">c16"), cube[:0], np.array(True)):
        (folder / "x.npy").write_bytes(npy(array, version=version))
        tensor = tt.load(folder / "x.npy", {"x": "/task:1"})
        assert tensor.device is session.devices[1]
        assert_same(tensor, array.astype(array.dtype.newbyteorder("=")))


def test_tensors_outlast_their_file_and_writes_stay_out_of_it(session, file):
    loaded = tt.load(file)
    loaded["b"] += 1
    assert_same(tt.load(file)["b"], WEIGHTS["b"])
    file.write_bytes(bytes(file.stat().st_size))
    assert_all_same(loaded, WEIGHTS | {"b": WEIGHTS["b"] + 1})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (zipped(), "zip archive"),
        (pickle.dumps(WEIGHTS), "a pickle"),
        (b"<!DOCTYPE html><title>404</title>", "HTML"),
        (b"1,2,3\n4,5,6\n", "neither"),
        (b"\xff" * 8 + b"{}", "neither"),
        (b"\2" + bytes(7) + b"{]", "damaged"),
        (with_header({"a": entry("F32", [2**40], 0, 4)}, bytes(4)), "damaged"),
        (with_header({"a": entry("U8", [2], 0, 2), "b": entry("U8", [2], 1, 3)}, bytes(3)), "damaged"),
        (with_header({"a": ["U8", [1], [0, 1]]}, bytes(1)), "damaged"),
        (with_header({"a": entry("U8", [1] * 40, 0, 1)}, bytes(1)), "at most 32 dimensions"),
        (npy(np.array([{}])), "pickled objects"),
        (npy(np.array(["text"])), "not a dtype"),
        (npy(np.ones(22)).replace(b"(22,)", b"(-2,)"), "damaged"),
        (npy(np.ones(2)).replace(b"}", b"("), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file_is_named_for_what_it_is(session, folder, content, cause):
    (folder / "model.bin").write_bytes(content)
    with pytest.raises(errors.InvalidArgumentError, match=f"model.bin'.*{cause}"):
        tt.load(folder / "model.bin")


@pytest.mark.parametrize("whole", [stock.save(WEIGHTS), npy(np.ones(9))], ids=["safetensors", "npy"])
def test_a_truncated_file_is_named_wherever_it_ends(session, folder, whole):
    for size in [0, *range(7, len(whole), 9), len(whole) - 1]:
        (folder / "cut").write_bytes(whole[:size])
        with pytest.raises(errors.DataLossError, match="cut': it is truncated"):
            tt.load(folder / "cut")


def test_a_header_that_promises_terabytes_allocates_nothing(session, folder):
    np.lib.format.write_array_header_1_0(
        head := io.BytesIO(), {"descr": "u1", "fortran_order": False, "shape": (2**44,)}
    )
    for content in (head.getvalue(), with_header({"a": entry("U8", [2**44], 0, 2**44)})):
        (folder / "w").write_bytes(content)
        with pytest.raises(errors.DataLossError, match="truncated"):
            tt.load(folder / "w")


def test_what_is_no_file_raises_what_python_would(session, folder, file):
    os.mkfifo(folder / "pipe")
    (folder / "empty").mkdir()
    (folder / "loop").symlink_to("loop")
    with pytest.raises(FileNotFoundError, match=r"absent'.*No such file") as caught:
        tt.load(folder / "absent")
    assert isinstance(caught.value, errors.NotFoundError)
    assert caught.value.errno == errno.ENOENT
    for use in (tt.load, lambda path: tt.save(WEIGHTS, path)):
        for path, kind, cause in [
            (folder / "empty", IsADirectoryError, "Is a directory"),
            ("", IsADirectoryError, "Is a directory"),
            (folder / "pipe", ValueError, "FIFO"),
            (folder / "loop", OSError, "symbolic links"),
            (file / "x", OSError, "Not a directory"),
            ("x" * 300, OSError, "too long"),
            ("a\0b", ValueError, "not a valid path"),
            (None, TypeError, "string or a Path"),
        ]:
            with pytest.raises(kind, match=cause) as caught:
                use(path)
            assert isinstance(caught.value, errors.Error)


def test_paths_work_as_people_type_them(session, root):
    for path in ["x", "./x", Path("new folder/deeper/é.safetensors"), root / "y", "new folder/../z", "n" * 255]:
        tt.save(WEIGHTS, path)
        assert_all_same(tt.load(path), stock.load_file(root / path))


def test_paths_that_lead_outside_are_refused(session, root, folder):
    outside = root.with_name(f"{root.name}-sibling")
    outside.mkdir()
    (outside / "secret").write_bytes(secret := stock.save(WEIGHTS))
    for name, target in {"file": outside / "secret", "folder": outside, "dangling": outside / "new"}.items():
        (folder / name).symlink_to(target)
    relative = f"../{outside.name}/secret"
    for path in [relative, outside / "secret", folder / "file", folder / "folder/sub/new", folder / "dangling"]:
        for use in (tt.load, lambda path: tt.save({}, path)):
            with pytest.raises(errors.PermissionDeniedError, match=f"{re.escape(str(path))}': it leads outside"):
                use(path)
    assert [path.read_bytes() for path in outside.iterdir()] == [secret]


def test_a_hugging_face_cache_loads_and_a_save_spares_its_blob(session, folder, file):
    blob, link = folder / "blobs/0a1b", folder / "snapshots/rev/model.safetensors"
    blob.parent.mkdir(), link.parent.mkdir(parents=True)
    shutil.copy(file, blob)
    link.symlink_to("../../blobs/0a1b")
    loaded = tt.load(link)
    tt.save({"new": np.ones(1)}, link)
    assert list(tt.load(link)) == ["new"]
    assert_all_same(loaded, stock.load_file(blob))


def test_a_save_keeps_the_files_permissions(session, file):
    file.chmod(0o640)
    tt.save(WEIGHTS, file)
    assert file.stat().st_mode & 0o777 == 0o640


def test_a_refused_save_leaves_the_old_file_and_no_draft(session, folder, file):
    old, x = file.read_bytes(), session.put(1.0)
    for tensors, cause in [
        (x, "takes a dict"),
        ({1: x}, "name is a string"),
        ({"layer": {"w": x}, "layer.w": x}, "Two tensors are named 'layer.w'"),
        ({"z": x * 1j}, "'z' is complex128"),
        ({"note": "text"}, "Cannot save 'note'"),
        ({"__metadata__": x}, "reserves"),
        ({"\udc80": x}, "UTF-8"),
        ({"fine": x, "failed": failing(session)}, "FloorDiv"),
    ]:
        with pytest.raises(errors.InvalidArgumentError, match=cause):
            tt.save(tensors, file)
    with pytest.raises(errors.InvalidArgumentError, match="can hold one tensor"):
        tt.save({"x": x}, folder / "x.npy")
    eventually(lambda: list(folder.iterdir()) == [file], "the draft was deleted")
    assert file.read_bytes() == old


@pytest.mark.slow
def test_workers_with_folders_of_their_own(tmp_path, monkeypatch):
    (tmp_path / "1").mkdir(), (tmp_path / "2").mkdir()
    monkeypatch.chdir(tmp_path / "1")
    monkeypatch.setattr("secrets.token_urlsafe", lambda _: "one token for all")
    with (
        tt.LocalCluster(1, data_dir=None) as without,
        tt.LocalCluster(1) as one,
        tt.LocalCluster(1, data_dir="../2") as two,
        tt.EagerSession(without.addresses + one.addresses + two.addresses, token=one.token) as session,
    ):
        for use in (lambda: tt.load("w", "/task:0"), lambda: tt.save(WEIGHTS, "w")):
            with pytest.raises(errors.FailedPreconditionError, match=r"'w'.*--data-dir"):
                use()
        with pytest.raises(FileNotFoundError):
            tt.load("w")
        tt.save(WEIGHTS, "w", "/task:2")
        assert tt.load("w")["a"].device is session.devices[2]
        assert [worker.tensors for worker in session.stats().workers] == [0, 0, 0]
        with pytest.raises(FileNotFoundError, match=r"task:1.*'w'.*equal copies"):
            tt.load("w", {"a": "/task:1"})
        tt.save(WEIGHTS | {"c": np.float32([8])}, "w", "/task:1")
        with pytest.raises(errors.FailedPreconditionError, match=r"'w' differs between .*task:1.* and .*task:2"):
            tt.load("w", {"a": "/task:2"})
        shutil.copy("../2/w", "w")
        assert_all_same(tt.load("w", {"a": "/task:2"}), WEIGHTS)


@pytest.mark.slow
def test_a_missing_data_folder_is_refused_at_the_start(tmp_path):
    with pytest.raises(errors.InvalidArgumentError, match=r"--data-dir.*absent"):
        tt.LocalCluster(1, data_dir=tmp_path / "absent")
