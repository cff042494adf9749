"""What an `aten` operator's schema says of its arguments, and which operators a worker runs."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from teletensor.common.errors import NotFoundError

OBSERVER = "_fused_moving_avg_obs_fq_helper"  # It resizes its statistics, if they are empty.

_SEQUENCES = (list, tuple)
_NAME = re.compile(r"aten::(\w+)(?:\.(\w+))?", re.ASCII)

# They reach files, the terminal, storages, autograd or the process's caches, skip checks, or are for torch's tests.
_FORBIDDEN = re.compile(
    r"from_file|_print|set|set_|set_data|record_stream|_?pin_memory|is_pinned|_backward|requires_grad_|retain_grad"
    r"|_?resize\w*|_copy_from\w*|_unsafe_\w+|unsafe_\w+|_index_put_impl_?|_cufft_\w+|_test_\w+|_foobar|_make_dep_token"
    r"|\w*(sparse|nested|mkldnn|(?<!fake_)quantize|fbgemm)\w*"
)
_PLAIN_TYPES = re.compile(
    r"(Optional\[|List\[)*(Tensor|number|int|SymInt|float|complex|bool|str|Device|Generator)]*", re.ASCII
)


class Schema:
    """Make one with `schema_of`.

    Attributes:
        text: The whole schema, in a form that does not depend on which sizes may be symbolic.
        written: The positions of the parameters that the operator writes to.
        outs: Those of them that it may also resize.
        sources: For each return value, the position of the parameter that it is, or None if it is new.
        is_view: The operator only makes or changes a layout of the same memory.
    """

    def __init__(self, overload: Any) -> None:
        schema = overload._schema
        self.overload = overload
        self.name: str = overload.name()
        self.base_name: str = schema.name.removeprefix("aten::")
        self.text = str(schema).replace("SymInt", "int")
        self.parameters: list[Any] = schema.arguments
        self.returns: list[Any] = schema.returns
        self.positions = {parameter.name: position for position, parameter in enumerate(self.parameters)}
        aliases = {at: given.alias_info for at, given in enumerate(self.parameters) if given.alias_info}
        self.written = [at for at, alias in aliases.items() if alias.is_write]
        self.outs = [at for at in self.written if self.parameters[at].is_out or self.base_name == OBSERVER]
        self.sources = [_source_of(returned.alias_info, aliases) for returned in self.returns]
        self.is_view = len(self.written) < len(aliases) or torch.Tag.inplace_view in overload.tags
        self.is_random = torch.Tag.nondeterministic_seeded in overload.tags or "generator" in self.positions

    @property
    def runs_on_workers(self) -> bool:
        types = [str(given.type) for given in (*self.parameters, *self.returns)]
        is_plain = all(map(_PLAIN_TYPES.fullmatch, types)) and any("Tensor" in name for name in types)
        return is_plain and not self.is_view and not _FORBIDDEN.fullmatch(self.base_name)

    def argument(self, position: int, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if position < len(args):
            return args[position]
        parameter = self.parameters[position]
        return kwargs.get(parameter.name, parameter.default_value)

    def tensors_at(self, positions: Sequence[int], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        return tensors_in([self.argument(position, args, kwargs) for position in positions])

    def new_results(self, returned: Any) -> list[Any]:
        """Of what the operator has returned, the values that are not its arguments."""
        values = (returned,) if len(self.sources) == 1 else returned or ()
        return [value for value, source in zip(values, self.sources, strict=True) if source is None]


@functools.cache
def schema_of(name: str) -> Schema:
    """Finds only the dispatcher's operators. TorchScript has others under `aten`, which save files or set flags."""
    if not (match := _NAME.fullmatch(name)) or not torch._C._dispatch_has_kernel(name):
        raise NotFoundError(f"torch {torch.__version__} has no aten operator {name!r:.100}")
    return Schema(getattr(getattr(torch.ops.aten, match[1]), match[2] or "default"))


def tensors_in(value: Any) -> list[Any]:
    tensors = []
    for item in value if isinstance(value, _SEQUENCES) else (value,):
        if isinstance(item, torch.Tensor):
            tensors.append(item)
        elif isinstance(item, _SEQUENCES):
            tensors += tensors_in(item)
    return tensors


def _source_of(alias: Any, aliases: Mapping[int, Any]) -> int | None:
    return next((at for at, other in aliases.items() if alias and other.before_set == alias.before_set), None)
