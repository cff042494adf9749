"""The ops named "teletensor::...": what a device needs besides operators. docs/protocol.md describes each."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from teletensor.common.errors import InvalidArgumentError
from teletensor.common.pytorch.values import bytes_in
from teletensor.server.devices.numpy.buffers import owners_of
from teletensor.server.devices.pytorch.arrays import TorchArray
from teletensor.server.execution.context import SessionContext
from teletensor.server.execution.pytorch.buffers import Buffer, Graph, RandomState, with_autograd
from teletensor.server.execution.pytorch.results import Report

T = TypeVar("T")


def export(tensor: torch.Tensor, as_bytes: bool, copy: bool) -> torch.Tensor:
    dense = tensor.resolve_conj().resolve_neg().to(memory_format=torch.contiguous_format, copy=copy).contiguous()
    if not as_bytes:
        return dense
    content = bytes_in(dense)
    if copy and content.is_cpu:
        content.numpy()  # Torch will now refuse to resize its memory, so a transfer can send that as it is.
    return content


def adopt(content: Any, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
    tensor = _checked(content, TorchArray).tensor
    can_take = content.is_exclusive and tensor.untyped_storage().resizable()
    tensor = tensor if can_take else tensor.clone(memory_format=torch.contiguous_format)
    return tensor.view(dtype).view(shape) if tensor.numel() else tensor.new_empty(shape, dtype=dtype)


def grow(context: SessionContext, buffer: Any, nbytes: int) -> None:
    old = _checked(buffer, Buffer).base
    if old.is_cpu:  # Refuses before it allocates. The op then counts the new memory.
        context.memory.claim(nbytes)
        context.memory.release(nbytes)
    content = old.new_empty(0, dtype=torch.uint8).set_(old.untyped_storage())
    if nbytes > len(content):
        buffer.base, buffer.layout = torch.nn.functional.pad(content, (0, nbytes - len(content))), None
        buffer.view = buffer.base


def unpack(report: Any) -> list[Buffer]:
    return _checked(report, Report).buffers


def gradients(graph: Any, cotangents: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
    pairs = zip(_checked(graph, Graph).results, cotangents, strict=True)
    results, given = zip(*[pair for pair in pairs if pair[1] is not None], strict=True)
    with with_autograd():
        return list(torch.autograd.grad(results, graph.leaves, given, retain_graph=True, allow_unused=True))


def seeded_generator(device: torch.device, seed: int) -> RandomState:
    return RandomState(torch.Generator(device).manual_seed(seed).get_state())


def restored_generator(device: torch.device, state: torch.Tensor) -> RandomState:
    return RandomState(torch.Generator(device).set_state(state.cpu()).get_state())


def copied_generator(generator: Any) -> RandomState:
    return RandomState(_checked(generator, RandomState).state)


def generator_state(generator: Any) -> torch.Tensor:
    return _checked(generator, RandomState).state.clone()


def describe(device: torch.device) -> list[Any]:
    if device.type != "cuda":
        return ["CPU", 0, 0, torch.__version__, ["multi_processor_count", torch.get_num_threads()]]
    gpu = torch.cuda.get_device_properties(device)
    others = [[name, getattr(gpu, name)] for name in dir(gpu) if not name.startswith("_")]
    return [gpu.name, gpu.major, gpu.minor, torch.__version__, *(it for it in others if type(it[1]) in (int, str))]


def memory(context: SessionContext, device: torch.device) -> list[int]:
    buffers = (value for value in context.held() if isinstance(value, Buffer) and value.base.device == device)
    own = sum(owner.nbytes for owner in owners_of(buffers).values())
    if device.type == "cuda":
        peaks = torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
        return [own, peaks[0], torch.cuda.memory_reserved(device), peaks[1], *torch.cuda.mem_get_info(device)]
    used, limit = context.memory.in_use(), context.memory.limit
    return [own, own, used, used, max(limit - used, 0), limit]


def reset_peaks(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def _checked(value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise InvalidArgumentError(f"its input is not a {kind.__name__}")
    return value


HELPERS: dict[str, Callable[..., Any]] = {
    f"teletensor::{function.__name__}": function
    for function in (
        adopt,
        export,
        unpack,
        gradients,
        seeded_generator,
        restored_generator,
        copied_generator,
        generator_state,
        describe,
        reset_peaks,
    )
}
HELPERS_WITH_CONTEXT: dict[str, Callable[..., Any]] = {"teletensor::grow": grow, "teletensor::memory": memory}
