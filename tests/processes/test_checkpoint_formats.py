"""Files as people have them: models' folders, shards, NumPy's archives, and parts and conversions of them."""

import io
import json
import tempfile
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy as stock

import teletensor as tt
from teletensor.common import dtypes
from tests.support.helpers import assert_same, eventually, failing

errors = tt.errors
CUBE = np.arange(60.0).reshape(3, 4, 5)
MODEL = {"embed": np.float32(CUBE), "ids": np.arange(510, 514), "head": np.float32([[1, 2], [3, 4]])}
INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="module")
def workers(root):
    with tt.LocalCluster(data_dir=root, memory_limit="64M") as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def session(workers):
    with tt.EagerSession(workers, placement_policy=tt.DevicePlacementPolicy.EXPLICIT) as session:
        yield session


@pytest.fixture
def folder(root):
    return Path(tempfile.mkdtemp(dir=root))


def assert_all_same(tensors, expected):
    assert list(tensors) == list(expected)
    for name, tensor in tensors.items():
        assert_same(tensor, expected[name])


def write_shards(folder, tensors=MODEL):
    """One shard for each tensor."""
    shards = {name: f"model-{number:05}-of-{len(tensors):05}.safetensors" for number, name in enumerate(tensors, 1)}
    for name, shard in shards.items():
        stock.save_file({name: tensors[name]}, folder / shard, {"format": "pt"})
    write_index(folder, shards)
    return shards


def write_index(folder, shards):
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": 288}, "weight_map": shards}))


def test_a_sharded_model_loads_by_its_folder_or_its_index(session, folder):
    write_shards(folder)
    (folder / "config.json").write_text("{}")
    stock.save_file({"other": CUBE}, folder / "consolidated.safetensors")
    for path in (folder, f"{folder.name}/", folder / INDEX):
        loaded = tt.load(path, {"ids": "/task:1"})
        assert_all_same(loaded, MODEL)
        assert [it.device for it in loaded.values()] == [session.devices[task] for task in (0, 1, 0)]
        assert tt.load_metadata(path) == {"format": "pt", "total_size": "288"}


def test_only_the_shards_of_the_chosen_tensors_need_be_there(folder):
    (folder / write_shards(folder)["ids"]).unlink()
    assert_all_same(tt.load(folder, names=["head", "embed"]), {name: MODEL[name] for name in ("head", "embed")})
    with pytest.raises(FileNotFoundError, match=rf"00002-of-00003.*No such file.*a shard in .*{INDEX}"):
        tt.load(folder)


@pytest.mark.slow
def test_a_model_may_have_more_shards_than_a_session_may_open(folder):
    write_shards(folder, tensors := {str(number): np.array([number]) for number in range(270)})
    assert [it.item() for it in tt.load(folder).values()] == list(range(len(tensors)))


def test_the_hubs_cache_loads_by_its_snapshot_or_the_models_folder(folder):
    snapshot = folder / "snapshots/0c1d"
    snapshot.mkdir(parents=True), (folder / "blobs").mkdir()
    write_shards(snapshot)
    for number, file in enumerate(list(snapshot.iterdir())):
        file.rename(folder / f"blobs/{number}")
        file.symlink_to(f"../../blobs/{number}")
    for path in (snapshot, snapshot / INDEX, folder):
        assert_all_same(tt.load(path), MODEL)
    (folder / "snapshots/00aa").mkdir()
    with pytest.raises(IsADirectoryError, match=r"one of its snapshots: \['00aa', '0c1d'\]"):
        tt.load(folder)
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text("0c1d\n")
    assert_all_same(tt.load(folder), MODEL)


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (["model.fp16.safetensors", "model.safetensors", "pytorch_model.bin"], 1),
        (["diffusion_pytorch_model.fp16.safetensors", "diffusion_pytorch_model.safetensors"], 1),
        (["._mine.safetensors", "mine.safetensors"], 1),
        (["model-00001-of-00001.safetensors"], 0),
        (["a.safetensors", "b.safetensors"], r"several sets of weights.*'a.safetensors', 'b.safetensors'"),
        (["model-00001-of-00002.safetensors"], "without their .*index.json"),
        (["pytorch_model.bin"], "Convert 'pytorch_model.bin'"),
        (["config.json"], r"no safetensors file or index. It has \['config.json'\]"),
    ],
)
def test_a_folder_gives_its_model_or_says_why_not(folder, files, chosen):
    for number, name in enumerate(files):
        stock.save_file({"number": np.array([number])}, folder / name)
    if isinstance(chosen, int):
        assert tt.load(folder)["number"].item() == chosen
    else:
        with pytest.raises(errors.FolderError, match=chosen):
            tt.load(folder)


def test_a_shard_cannot_lead_outside(root, folder):
    stock.save_file(MODEL, secret := root.with_name(f"{root.name}-secret"))
    (folder / "link").symlink_to(secret)
    for shard in (f"../../{secret.name}", str(secret), "link"):
        write_index(folder, {"ids": shard})
        for use in (tt.load, tt.load_metadata):
            with pytest.raises(errors.PermissionDeniedError, match=f"leads outside.*a shard in .*{INDEX}"):
                use(folder)


@pytest.mark.parametrize(
    ("text", "kind", "cause"),
    [
        ("", ValueError, "JSON is damaged"),
        ('{"weight_map": {"a": "w",\n}}', ValueError, "JSON is damaged.*line [12]"),
        ("[" * 100_000, ValueError, "JSON is damaged"),
        ('{"weight_map": {"a": "v", "a": "w"}}', ValueError, "'a' has two values"),
        ('{"hidden_size": 768}', ValueError, "not an index of shards"),
        ('{"weight_map": {"a": 1}}', ValueError, "has 1 for 'a'"),
        ("version https://git-lfs.github.com/spec/v1", ValueError, "Git LFS pointer"),
        ('{"weight_map": {"a": "w"}}', LookupError, "puts 'a' in .*/w', which lacks it"),
        ('{"weight_map": {"a": "."}}', LookupError, "which lacks it"),
        (f'{{"weight_map": {{"a": "{INDEX}"}}}}', LookupError, "which lacks it"),
    ],
    ids=range(10),
)
def test_a_bad_index_is_named(folder, text, kind, cause):
    stock.save_file(MODEL, folder / "w")
    (folder / INDEX).write_text(text)
    with pytest.raises(kind, match=cause) as caught:
        tt.load(folder)
    assert isinstance(caught.value, errors.Error)


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_an_npz_file_gives_what_numpy_does(folder, savez):
    arrays = {"F": np.asfortranarray(CUBE), "big": (CUBE * 1j).T.astype(">c16"), "a/é.npy": CUBE[:0], "flag": True}
    savez(folder / "x.npz", CUBE, np.int8(3), **arrays)
    with np.load(folder / "x.npz") as theirs:
        expected = {name: theirs[name].astype(theirs[name].dtype.newbyteorder("=")) for name in theirs}
    assert {"arr_0", "arr_1"} < expected.keys()
    assert_all_same(tt.load(folder / "x.npz", "/task:1"), expected)
    assert_same(tt.load(folder / "x.npz", names="big", index=np.s_[::-2, 1])["big"], expected["big"][::-2, 1])
    assert tt.load_metadata(folder / "x.npz") == {}


def test_what_else_an_archive_holds_can_be_passed_over(folder):
    np.savez(file := folder / "x.npz", x=CUBE, labels=["cat"], config=np.array({}))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("README", "Notes"), archive.writestr("__MACOSX/._x.npy", "Finder's"), archive.mkdir("more")
    with pytest.raises(errors.UnimplementedError, match=r"'labels' in .* is <U3.*`names`"):
        tt.load(file)
    with pytest.raises(errors.InvalidArgumentError, match=r"'config'.*pickled objects"):
        tt.load(file, names="config")
    with pytest.raises(errors.NotFoundError, match="Among its 3"):
        tt.load(file, names="README")
    assert_same(tt.load(file, names="x")["x"], CUBE)


def test_more_than_the_worker_can_hold_is_refused_before_any_is_read(session, folder):
    np.lib.format.write_array(member := io.BytesIO(), np.zeros(3 << 20, "uint8"))
    with zipfile.ZipFile(folder / "bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in "abc":
            archive.writestr(f"{name}.npy", member.getvalue())
    with pytest.raises(errors.ResourceExhaustedError, match=r"bomb.npz' needs 72.* which can hold 64"):
        tt.load(folder / "bomb.npz", dtype=float)
    assert tt.load(folder / "bomb.npz", dtype=float, index=np.s_[-2:])["c"].tolist() == [0, 0]


def test_an_index_takes_what_numpys_would(folder):
    np.save(folder / "x.npy", CUBE), np.save(folder / "scalar.npy", 3)
    at = np.s_
    for index in (1, np.int8(-1), (), ..., at[1, 2, 3], at[..., ::-2], at[None, 1:, ..., None, 0], at[5:], at[:, None]):
        assert_same(tt.load(folder / "x.npy", index=index), CUBE[index])
    assert_same(tt.load(folder / "scalar.npy", index=(None,)), np.array([3]))
    for index, kind in [(3, IndexError), (at[0, 0, 0, 0], IndexError), ([0, 1], TypeError), (True, TypeError)]:
        with pytest.raises(kind, match="Cannot load 'x' from"):
            tt.load(folder / "x.npy", index=index)


def test_index_and_dtype_may_depend_on_the_name(folder):
    write_shards(folder)
    loaded = tt.load(folder, index=lambda name: None if name == "ids" else np.s_[:, 1:], dtype={"ids": "float32"})
    assert_all_same(
        loaded, {"embed": MODEL["embed"][:, 1:], "ids": np.float32(MODEL["ids"]), "head": MODEL["head"][:, 1:]}
    )
    with pytest.raises(errors.NotFoundError, match="`index` leaves out 'embed', and has 'embde'"):
        tt.load(folder, index={"embde": 0})


def test_one_dtype_spares_a_models_integers_but_not_numpys(folder):
    tt.save(MODEL, folder / "w"), tt.save(MODEL, folder / "w.npz")
    halves = {name: array.astype(ml_dtypes.bfloat16) for name, array in MODEL.items()}
    assert_all_same(tt.load(folder / "w", dtype=ml_dtypes.bfloat16), halves | {"ids": MODEL["ids"]})
    assert_all_same(tt.load(folder / "w.npz", dtype="bfloat16"), halves)
    assert_all_same(tt.load(folder / "w", dtype=np.int16), {name: np.int16(it) for name, it in MODEL.items()})
    tt.save(CUBE * 1j, folder / "z.npy")
    for dtype, cause in [(float, "lose its imaginary part"), ("float33", "not a supported dtype")]:
        with pytest.raises(TypeError, match=cause):
            tt.load(folder / "z.npy", dtype=dtype)


@pytest.mark.parametrize(("code", "dtype"), [("F8_E4M3", ml_dtypes.float8_e4m3fn), ("F8_E5M2", ml_dtypes.float8_e5m2)])
def test_8_bit_floats_load_by_conversion(folder, code, dtype):
    header = json.dumps({"w": {"dtype": code, "shape": [3], "data_offsets": [0, 3]}}).encode()
    (folder / "w").write_bytes(len(header).to_bytes(8, "little") + header + np.array([-1.5, 0, 96], dtype).tobytes())
    for wanted in dtypes.FLOATS:
        assert_same(tt.load(folder / "w", dtype=wanted)["w"], np.array([-1.5, 0, 96], wanted))


def test_numpy_reads_what_is_saved_for_it(session, folder):
    arrays = {dtype.name: CUBE.astype(dtype).T for dtype in dtypes.ALL if dtype != dtypes.BFLOAT16}
    arrays |= {"é": np.array(2j), "__metadata__": CUBE[:0]}
    tensors = {name: session.put(array.T, "/task:1").T for name, array in arrays.items()}
    tt.save(tensors, folder / "all.NPZ", "/task:0")
    with np.load(folder / "all.NPZ") as theirs:
        assert_all_same(tensors, dict(theirs))
    assert_all_same(tt.load(folder / "all.NPZ"), arrays)
    for value, expected in [(tensors["complex128"], arrays["complex128"]), (tt.Variable(CUBE), CUBE), ([1], [1])]:
        tt.save(value, folder / "one.npy")
        np.save(theirs := io.BytesIO(), np.ascontiguousarray(expected))
        assert (folder / "one.npy").read_bytes() == theirs.getvalue()
    tt.save({}, folder / "none.npz")
    assert tt.load(folder / "none.npz") == {}


def test_nested_keys_are_joined_with_dots(folder):
    tt.save({"net": {"layers": [{"w": CUBE}, {"w": -CUBE}], "sizes": [3, 4]}, "step": 7}, folder / "w")
    expected = {"net.layers.0.w": CUBE, "net.layers.1.w": -CUBE, "net.sizes": np.array([3, 4]), "step": np.array(7)}
    assert_all_same(tt.load(folder / "w"), expected)


def test_metadata_goes_both_ways_with_the_stock_library(folder):
    metadata = {"format": "pt", "": "é\n\0😀", "long": "é" * 50_000}
    tt.save(MODEL, folder / "ours", metadata=metadata)
    stock.save_file(MODEL, folder / "theirs", metadata)
    with safetensors.safe_open(folder / "ours", "numpy") as file:
        assert file.metadata() == tt.load_metadata(folder / "theirs") == metadata
    assert_all_same(tt.load(folder / "ours"), MODEL)
    tt.save(MODEL, folder / "ours")
    assert tt.load_metadata(folder / "ours") == {}


def test_a_worker_of_the_first_release_is_asked_only_for_what_it_has(session, folder, monkeypatch):
    monkeypatch.setattr(session.devices[0].link, "takes_views", False)
    tt.save({"net": MODEL}, file := folder / "model.safetensors")
    assert len(tt.load(file, {"net.ids": "/task:1"}, dtype="float32", index=...)) == len(MODEL)
    with pytest.raises(errors.FolderError, match="older release"):
        tt.load(folder)
    for use in (
        lambda: tt.load(file, dtype="float16"),
        lambda: tt.load(file, index=0),
        lambda: tt.load_metadata(file),
        lambda: tt.save(MODEL, file, metadata={"format": "pt"}),
        lambda: tt.save(CUBE, folder / "x.npy"),
    ):
        with pytest.raises(errors.UnimplementedError, match="worker of this release"):
            use()


def test_a_refused_save_leaves_the_old_archive(session, folder):
    tt.save(MODEL, file := folder / "w.npz")
    old, endless = file.read_bytes(), {}
    endless["again"] = endless
    for tensors, path, metadata, cause in [
        ({"half": CUBE.astype(ml_dtypes.bfloat16)}, file, None, "'half' is bfloat16, which the npz format lacks"),
        ({"a\0b": CUBE}, file, None, "cannot have a member named"),
        ({"first": np.ones(1 << 21), "failed": failing(session)}, file, None, "FloorDiv"),
        (endless, file, None, "holds itself"),
        (CUBE, file, None, "One tensor goes to an .npy"),
        ("x.npy", CUBE, None, "and then a path"),
        (MODEL, file, {"step": "1"}, "no place for `metadata`"),
        (MODEL, folder / "w", {"step": 1}, "only strings.*'step': 1"),
        (MODEL, folder / "w", {"step": "\udc80"}, "valid UTF-8"),
        (MODEL, folder / "w", "text", "a dict of strings"),
    ]:
        with pytest.raises(errors.InvalidArgumentError, match=cause):
            tt.save(tensors, path, metadata=metadata)
    eventually(lambda: list(folder.iterdir()) == [file], "the draft was deleted")
    assert file.read_bytes() == old
