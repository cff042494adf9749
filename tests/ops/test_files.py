"""The file ops. tests/processes/test_checkpoints.py has what users see of them."""

from pathlib import Path

import numpy as np
import pytest

from teletensor.common import errors
from tests.support.ops.calls.files import FOLDER, new_writer, state_with_files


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
