"""Valid calls of the file ops."""

import atexit
import dataclasses
import tempfile
from pathlib import Path

from hypothesis import strategies as st
from safetensors.numpy import save_file

from teletensor.common.ops.families.files import SAVED_DTYPES
from teletensor.server.state.files.data_dir import DataDir
from tests.support.ops.calls.registry import calls_of
from tests.support.ops.harness import Call, Resource, arrays, evaluate, fresh_state, shapes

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
        "ArrayFileOpen": Call([], {"path": "old", "version": draw(st.integers(1, 2))}, state),
        "ArrayFileRead": Call([Resource(lambda: state.open_file("old"))], declared(tensors)),
        "ArrayFileCreate": Call([], {"path": "new", **declared(tensors)}, state),
        "ArrayFileWrite": Call([Resource(lambda: new_writer(tensors)), list(tensors.values())], {"names": names}),
        "ArrayFileCommit": Call([Resource(lambda: new_writer(tensors, names))]),
    }[op.name]
