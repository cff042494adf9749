"""Every kind of attr, alone and in a list, from what a user passes to what a worker gets."""

import numpy as np
import pytest

from teletensor.common.codec import decode_attr, encode_attr
from teletensor.common.ops.attrs import Attr
from teletensor.errors import InvalidArgumentError
from teletensor.protos.operation_pb2 import AttrValue

KINDS = [
    ("string", "naïve", "naïve", 1),
    ("string", b"\xff\x00", "\udcff\x00", None),
    ("int", np.int8(-3), -3, 1.0),
    ("float", 2, 2.0, "2"),
    ("bool", np.True_, True, 1),
    ("type", ">f4", np.dtype("float32"), "U3"),
    ("shape", [2, -1, None], (2, None, None), [-2]),
    ("shape", None, None, 3),
    ("shape", [], (), "2"),
    ("tensor", np.eye(2, dtype=">i2").T, np.eye(2, dtype="int16"), "text"),
]


@pytest.mark.parametrize(("kind", "given", "canonical", "wrong"), KINDS)
def test_attrs_cross_the_wire_unchanged(kind, given, canonical, wrong):
    listed = Attr(kind, is_list=True)
    for attr, value, expected in (
        (Attr(kind), given, canonical),
        (listed, [given] * 2, (canonical,) * 2),
        (listed, [], ()),
    ):
        message = AttrValue.FromString(encode_attr(attr, attr.convert("a", value)).SerializeToString())
        np.testing.assert_equal(attr.convert("a", decode_attr("a", attr, message)), expected)
    with pytest.raises(InvalidArgumentError, match="attr 'a'"):
        Attr(kind).convert("a", wrong)
