"""Writes ops.md from the op registry. Run it with `make docs`."""

import itertools
from pathlib import Path

from teletensor.common import dtypes
from teletensor.common.ops import OPS
from teletensor.common.ops.attrs import REQUIRED, show
from teletensor.common.ops.gradients import Unknown

INTRODUCTION = """\
# Op reference

<!-- Generated from the op registry by `make docs`. -->

Run an op with `session.execute("Name", *inputs, **attrs)`, or build it with `op_builder("Name")`. Ops have
TensorFlow's names, signatures and results, and do not promote dtypes. [Differences from TensorFlow](tensorflow.md)
lists the exceptions, and the ops that are our own.

In a signature, `N * T` is a list of `N` tensors of dtype `T`, and so is an argument whose attr is a list of dtypes.
The value of a `const` input decides the output's shape, which is known at once if that value came from the client.
Attrs that the inputs imply need not be set. An op on floats has a gradient unless its entry says otherwise.
"""
GROUPS = {
    "any dtype": dtypes.ALL,
    "numbers": dtypes.NUMBERS,
    "integers": dtypes.INTEGERS,
    "signed integers": dtypes.SIGNED,
    "floats": dtypes.FLOATS,
    "complex": dtypes.COMPLEX,
}


def dtype_choices(allowed):
    rest, names = list(allowed), []
    for name, group in GROUPS.items():
        if set(group) <= set(rest):
            names.append(name)
            rest = [dtype for dtype in rest if dtype not in group]
    return ", ".join([*names, *map(show, rest)])


def attr_line(name, attr):
    if attr.kind == "type":
        kind = ("list of " if attr.is_list else "") + dtype_choices(attr.allowed)
    else:
        kind = (
            ", ".join(f"`{value}`" if value else "empty" for value in attr.allowed) if attr.allowed else attr.type_name
        )
    bound = "" if attr.minimum is None else f"; {'length ' if attr.is_list else ''}at least {attr.minimum}"
    return f"- `{name}`: {kind}{bound}" + ("" if attr.default is REQUIRED else f"; default `{show(attr.default)}`")


def gradient_notes(op):
    """Yields a sentence for each missing gradient of an op that floats can pass through."""
    if not op.maps_inexact:
        return
    if op.grad is None:
        yield "It has no gradient."
        return
    for arg in op.inputs:
        functions = op.attrs["function"].allowed if "function" in op.attrs else [None]
        partials = {function: op.partials({"function": function, "T": dtypes.FLOAT64}) for function in functions}
        lacking = [name for name, by in partials.items() if by is None or isinstance(by.get(arg.name), Unknown)]
        if lacking:
            which = f" for {', '.join(f'`{name}`' for name in lacking)}" if "function" in op.attrs else ""
            yield f"It has no gradient with respect to `{arg.name}`{which}."


def lines():
    ops = sorted(OPS.values(), key=lambda op: (op.family, op.name))
    families = {family: list(members) for family, members in itertools.groupby(ops, lambda op: op.family)}
    yield INTRODUCTION
    yield "| Family | Ops |\n|---|---|"
    for family, members in families.items():
        yield f"| {family} | {', '.join(f'[{op.name}](#{op.name.lower()})' for op in members)} |"
    for family, members in families.items():
        yield f"\n## {family}"
        for op in members:
            text = " ".join([op.summary, *gradient_notes(op)])
            yield f"\n### {op.name}\n\n`{op.signature}`\n\n{text}" + ("\n" if op.attrs else "")
            yield from itertools.starmap(attr_line, op.attrs.items())


if __name__ == "__main__":
    Path(__file__).with_name("ops.md").write_text("\n".join(lines()) + "\n", "utf-8")
