"""The file ops. tests/processes/test_checkpoints.py has what users see of them."""

import atexit
import dataclasses
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st
from safetensors.numpy import save_file

from teletensor.common import errors
from teletensor.common.ops.families.files import SAVED_DTYPES
from teletensor.server.state.files.data_dir import DataDir
from tests.support.ops.harness import Call, Resource, arrays, calls_of, evaluate, fresh_state, shapes

FOLDER = tempfile.TemporaryDirectory()
atexit.register(FOLDER.cleanup)


def state_with_files():
    state = fresh_state()
    return dataclasses.replace(state, session=dataclasses.replace(state.session, data_dir=DataDir(Path(FOLDER.name))))


def declared(tensors):
    values = tensors.values()
    return {"names": list(tensors), "dtypes": [it.dtype for it in values], "shapes": [it.shape for it in values]}


def new_writer(tensors, written=()):
    (writer,) = evaluate("ArrayFileCreate", state=state_with_files(), path="new", **declared(tensors))
    for name in written:
        writer.write(name, tensors[name])
    return writer


@calls_of("ArrayFileOpen", "ArrayFileRead", "ArrayFileCreate", "ArrayFileWrite", "ArrayFileCommit")
def file_calls(draw, op):
    names = draw(st.lists(st.sampled_from("abc"), min_size=1, unique=True))
    tensors = {name: draw(arrays(draw(st.sampled_from(SAVED_DTYPES)), draw(shapes()))) for name in names}
    save_file(tensors, Path(FOLDER.name, "old"))
    state = state_with_files()
    return {
        "ArrayFileOpen": Call([], {"path": "old"}, state),
        "ArrayFileRead": Call([Resource(lambda: state.open_file("old"))], declared(tensors)),
        "ArrayFileCreate": Call([], {"path": "new", **declared(tensors)}, state),
        "ArrayFileWrite": Call([Resource(lambda: new_writer(tensors)), list(tensors.values())], {"names": names}),
        "ArrayFileCommit": Call([Resource(lambda: new_writer(tensors, names))]),
    }[op.name]


def test_a_file_with_a_gap_is_not_committed():
    writer = new_writer({"a": np.ones(2), "b": np.ones(2)}, written="a")
    with pytest.raises(errors.FailedPreconditionError, match="'b' has not been written"):
        writer.commit()
    with pytest.raises(errors.FailedPreconditionError, match="has committed or failed"):
        writer.write("b", np.ones(2))


def test_a_reader_keeps_to_a_replaced_file_and_notices_a_rewritten_one():
    path, state = Path(FOLDER.name, "new"), state_with_files()
    new_writer({"a": np.zeros(2)}, written="a").commit()
    before = state.open_file("new")
    new_writer({"a": np.ones(2)}, written="a").commit()
    assert before.read("a", np.dtype(float), (2,)).tolist() == [0, 0]
    after = state.open_file("new")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(errors.DataLossError, match="'new': it was changed"):
        after.read("a", np.dtype(float), (2,))
