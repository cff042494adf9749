import numpy as np
import pytest

from teletensor.errors import InvalidArgumentError
from tests.support.ops.harness import evaluate


def test_a_failed_assertion_shows_the_head_of_its_data():
    with pytest.raises(InvalidArgumentError, match=r"assertion failed: \[0 1 \.\.\.\] \[1\.5\]"):
        evaluate("Assert", False, [np.arange(6).reshape(2, 3), 1.5], summarize=2)


def test_a_placeholder_has_no_value():
    with pytest.raises(InvalidArgumentError, match="feed it"):
        evaluate("Placeholder", dtype="float32")
