"""Compares the registry with a file of TensorFlow's op signatures, given as the one argument."""

import json
import sys
from pathlib import Path

from teletensor.common import dtypes
from teletensor.common.ops import OPS
from teletensor.common.ops.attrs import REQUIRED

DATA_TYPES = {dtype.name for dtype in dtypes.ALL}


def describe_arg(arg):
    kind = "type_list_attr" if arg.is_list and not arg.number_attr else "type_attr"
    fields = {"name": arg.name, "type": arg.dtype is not None and dtypes.name_of(arg.dtype), kind: arg.type_attr}
    return {key: value for key, value in (fields | {"number_attr": arg.number_attr}).items() if value}


def attr_agrees(ours, theirs):
    default = theirs.get("default", REQUIRED)
    if default is not REQUIRED:
        default = ours.convert("", next(iter(default.values())) if isinstance(default, dict) else default)
    if ours.kind == "type":
        allows_the_same = {dtype.name for dtype in ours.allowed} & DATA_TYPES == {
            *theirs.get("allowed", DATA_TYPES)
        } & DATA_TYPES
    else:
        allows_the_same = "allowed" not in theirs or {*theirs["allowed"]} == {*ours.allowed}
    facts = (theirs["type"], theirs.get("minimum"), default)
    return allows_the_same and (ours.type_name, ours.minimum, ours.default) == facts


def agrees(op, theirs):
    return (
        list(map(describe_arg, op.inputs)) == theirs["inputs"]
        and list(map(describe_arg, op.outputs)) == theirs["outputs"]
        and op.attrs.keys() == {attr["name"] for attr in theirs["attrs"]}
        and all(attr_agrees(op.attrs[attr["name"]], attr) for attr in theirs["attrs"])
    )


signatures = json.loads(Path(sys.argv[1]).read_text())
wrong = [name for name, theirs in signatures.items() if name not in OPS or not agrees(OPS[name], theirs)]
print(f"{len(signatures) - len(wrong)} of {len(signatures)} signatures agree with TensorFlow", *wrong)
sys.exit(bool(wrong))
