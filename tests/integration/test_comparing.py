"""`compare` holds hundreds of expressions to NumPy, so it must notice a fault where NumPy itself refuses."""

import pytest

import teletensor as tt
from tests.support.comparing import compare


def where_numpy_refuses(on_tensors):
    return f"m.sum(axis=9) if xp is np else {on_tensors}"


@pytest.mark.parametrize("on_tensors", ["m + 1", "m.sum(axis=9)", "[m, m[i + 9]]", "m[i + 9] is None"])
def test_tensors_may_give_a_result_or_refuse_at_the_call_or_on_the_worker(session, on_tensors):
    assert not compare(session, where_numpy_refuses(on_tensors), "float32")


def test_a_crash_on_the_client_is_noticed(session):
    with pytest.raises(AttributeError):
        compare(session, where_numpy_refuses("m.no_such_attribute"), "float32")


def test_an_internal_error_at_the_read_is_noticed(session, monkeypatch):
    def fail(_):
        raise tt.errors.InternalError("unexpected KeyError")

    monkeypatch.setattr(tt.Tensor, "numpy", fail)
    with pytest.raises(tt.errors.InternalError):
        compare(session, where_numpy_refuses("m + 1"), "float32")
