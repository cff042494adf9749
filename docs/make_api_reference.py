"""Writes api.md from the public names' signatures and docstrings. Run it with `make docs`."""

import dataclasses
import enum
import inspect
import re
from pathlib import Path

import teletensor as tt
from teletensor.client.ndarray.table import FUNCTIONS, dispatched_functions

INTRODUCTION = """\
# API reference

<!-- Generated from the docstrings by `make docs`. -->

The names of `import teletensor as tt`. [Arrays](arrays.md) covers `tt.array_api` and the NumPy methods of tensors, and
the [op reference](ops.md) what `execute` runs.
"""
MADE_BY_USERS = {"EagerSession", "Graph", "LocalCluster", "RayCluster", "StagingArea", "Tls", "Variable"}
# Members by which the package's own modules use these classes. They may change in any release.
INTERNAL = {
    *(
        "as_input",
        "control",
        "evaluator",
        "is_current",
        "known_shape",
        "link",
        "node",
        "of_handle",
        "parsed_name",
        "rearranged",
        "ref",
    ),
    *("resource", "resource_tensor", "settled_as_scalar", "types"),
}


class Literal(str):
    __repr__ = str.__str__


def signature(function):
    """Without annotations, which print differently from one Python to the next."""
    parameters = [
        it.replace(
            annotation=it.empty, default=Literal(it.default.name) if isinstance(it.default, enum.Enum) else it.default
        )
        for it in inspect.signature(function).parameters.values()
        if it.name != "self"
    ]
    return str(inspect.Signature(parameters))


def prose(thing, indent=""):
    """Google-style sections become lists."""
    text = re.sub(r"\n {8}", " ", inspect.getdoc(thing) or "")
    text = re.sub(r"^(Args|Attributes|Raises):\n", lambda it: "Raises:\n\n" * (it[1] == "Raises"), text, flags=re.M)
    text = re.sub(r"^ {4}(\w+): ", r"- `\1`: ", text, flags=re.M)
    return re.sub(r"\n(?=.)", f"\n{indent}", text)


def class_lines(name, cls):
    if name in MADE_BY_USERS:
        yield f"`{name}{signature(cls)}`\n"
    if not cls.__doc__.startswith(f"{name}("):
        yield f"{prose(cls)}\n"
    ours = [base for base in cls.__mro__ if base is cls or base.__name__ in (*tt.__all__, "TensorBase")]
    keys = [key for base in ours for key in vars(base)] + [key for key in ("dtype", "shape") if hasattr(cls, key)]
    members = {key: getattr(cls, key) for key in keys if not is_private(key, getattr(cls, key, None))}
    fields = [it.name for it in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    plain = [key for key, it in members.items() if not inspect.isfunction(it) and not has_own_doc(it)]
    if plain := list(dict.fromkeys(fields + plain)):
        yield f"It has {', '.join(f'`{key}`' for key in plain)}.\n"
    for key, member in members.items():
        if key not in plain:
            call = signature(member) if inspect.isfunction(member) else ""
            yield f"- `{key}{call}`: {prose(member, '  ')}".removesuffix(": ")


def is_private(key, member):
    """A private function under a public name only refuses."""
    return key.startswith("_") or key in INTERNAL or getattr(member, "__name__", "").startswith("_")


def has_own_doc(member):
    return isinstance(member, property) and member.__doc__


def error_lines():
    yield "## errors\n\nEach is a `tt.errors.Error`, whose `code` is a `grpc.StatusCode`.\n"
    yield "| Error | `code` | Is also |\n|---|---|---|"
    for error in (getattr(tt.errors, name) for name in tt.errors.__all__ if name != "Error"):
        bases = ", ".join(f"`{base.__name__}`" for base in error.__bases__ if base is not tt.errors.Error)
        yield f"| `{error.__name__}` | `{error.code.name}` | {bases} |"


def download_lines():
    functions = dispatched_functions()
    missing = sorted(name for function, name in functions.items() if function not in FUNCTIONS)
    yield "\n## NumPy's functions that download\n"
    yield f"Of the {len(functions)} functions that it dispatches, {len(functions) - len(missing)} run on workers."
    yield f"The rest download their tensors: {', '.join(f'`{name}`' for name in missing)}."


def lines():
    yield INTRODUCTION
    public = {name: getattr(tt, name) for name in tt.__all__ if not inspect.ismodule(getattr(tt, name))}
    yield ", ".join(f"[{name}](#{name.lower()})" for name in [*public, "errors"]) + "\n"
    for name, thing in public.items():
        yield f"## {name}\n"
        if thing is tt.RemoteTensorHandle:
            yield "The message in [tensor.proto](../protos/tensor.proto) that names a tensor on its worker."
        elif inspect.isclass(thing):
            yield from class_lines(name, thing)
        else:
            yield f"`{name}{signature(thing)}`\n\n{prose(thing)}"
        yield ""
    yield from error_lines()
    yield from download_lines()


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(re.sub("\n{3,}", "\n\n", "\n".join(lines())) + "\n", "utf-8")
