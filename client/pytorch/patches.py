"""Changes to torch's Python code, where it has no hook for a device that is written in Python."""

import contextlib
import functools
import os
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import _tensor_str
from torch.jit import _builtins

from teletensor.client.pytorch import module, streams
from teletensor.client.pytorch.devices import NAME, ON_FIRST_USE, defaulting_to, devices_in_use
from teletensor.client.pytorch.generators import TeleGenerator
from teletensor.client.pytorch.mirrors import is_tele
from teletensor.client.pytorch.scratch import building
from teletensor.client.support import callsite
from teletensor.common.errors import UnimplementedError


def apply() -> None:
    _allocate_storages()
    _make_new_tensors_on_the_same_device()
    _run_backward_on_the_calling_thread()
    _answer_for_the_accelerator()
    _ignore_streams()
    _print_from_a_download()
    _encode_padded_batches_densely()
    _fall_back_from_compile()
    torch.Generator = Generator
    # Transformers would swap in native kernels from its hub, which need the tensors' memory in this process.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")


def replacing(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a function by the decorated one, which gets the original as its first argument."""

    def replace(function: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        # TorchScript compiles the original's source with the replacement's globals, and knows built-ins by identity.
        replacement = FunctionType(call.__code__, getattr(original, "__globals__", globals()), closure=call.__closure__)
        setattr(owner, name, functools.update_wrapper(replacement, original))
        if scripted := _builtins._find_builtin(original):
            _builtins._register_builtin(replacement, scripted)
        # A lazy module's parameters know by identity which methods they allow.
        if original in (allowed := torch.nn.parameter.UninitializedTensorMixin._allowed_methods):
            allowed.append(replacement)

    return replace


class _AnyGenerator(type(torch._C.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch._C.Generator) if cls is Generator else super().__instancecheck__(instance)


class Generator(torch._C.Generator, metaclass=_AnyGenerator):  # type: ignore[misc]
    """Torch makes a device's generators through a C++ interface."""

    def __new__(cls, device: Any = "cpu") -> Any:
        if (device := torch.device(device)).type == NAME:
            return TeleGenerator(device)
        return torch._C.Generator.__new__(torch._C.Generator if cls is Generator else cls, device)


def _allocate_storages() -> None:
    """`deepcopy` and `torch.load` make bare storages, for which torch would want an allocator."""

    @replacing(torch.UntypedStorage, "__new__")
    def new(original: Any, cls: type, *args: Any, **kwargs: Any) -> Any:
        if (device := kwargs.get("device")) is None or torch.device(device).type != NAME:
            return original(cls, *args, **kwargs)
        content = args[0] if args else 0
        make = torch.empty if isinstance(content, int) else torch.tensor
        return make(content, dtype=torch.uint8, device=device).untyped_storage()

    @replacing(torch.UntypedStorage, "new")
    def new_beside(original: Any, storage: Any) -> Any:
        return torch.UntypedStorage(device=storage.device) if storage.device.type == NAME else original(storage)

    # `pickle` uses these two, which would go by the storage's address.
    @replacing(torch.UntypedStorage, "_write_file")
    def write(original: Any, storage: Any, *args: Any) -> Any:
        return original(storage.cpu() if storage.device.type == NAME else storage, *args)

    @replacing(torch.UntypedStorage, "_set_from_file")
    def read(original: Any, storage: Any, *args: Any) -> Any:
        if storage.device.type != NAME:
            return original(storage, *args)
        return storage.copy_(original(torch.UntypedStorage(storage.nbytes()), *args))


def _make_new_tensors_on_the_same_device() -> None:
    """These methods leave the index to the device guard, which for a device in Python knows only index 0."""

    @replacing(torch.Tensor, "new_tensor")
    def new_tensor(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if is_tele(tensor) and kwargs.get("device") is None:
            kwargs["device"] = tensor.device
        return original(tensor, *args, **kwargs)

    @replacing(torch.Tensor, "new")
    def new(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not is_tele(tensor) or kwargs.get("device") is not None:
            return original(tensor, *args, **kwargs)
        # The forms that share memory take no device, and the one without arguments ignores it.
        if not any(torch.is_tensor(it) or torch.is_storage(it) for it in (*args, *kwargs.values())):
            kwargs["device"] = tensor.device
        return defaulting_to(tensor.device, original, tensor, *args, **kwargs)


def _encode_padded_batches_densely() -> None:
    """In inference, `TransformerEncoder` skips padding by nested tensors, and gives zeros for it."""

    class WantsNestedTensorError(UnimplementedError):
        pass

    @replacing(torch, "_nested_tensor_from_mask_left_aligned")
    def is_left_aligned(original: Any, batch: torch.Tensor, is_kept: torch.Tensor) -> Any:
        return bool((is_kept[:, :-1] >= is_kept[:, 1:]).all()) if is_tele(batch) else original(batch, is_kept)

    @replacing(torch, "_nested_tensor_from_mask")
    def nest(original: Any, batch: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if is_tele(batch):
            raise WantsNestedTensorError(f"The {NAME} device has no nested tensors.")
        return original(batch, *args, **kwargs)

    @replacing(torch.nn.TransformerEncoder, "forward")
    def encode(original: Any, encoder: Any, src: Any, mask: Any = None, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(WantsNestedTensorError):
            return original(encoder, src, mask, *args, **kwargs)
        padding = args[0] if args else kwargs["src_key_padding_mask"]
        for layer in encoder.layers:
            src = layer(src, src_key_padding_mask=padding)
        src = src.masked_fill(padding.bool().unsqueeze(-1), 0)
        return src if encoder.norm is None else encoder.norm(src)


def _ignore_streams() -> None:
    """`torch.accelerator.current_stream` stays, since code that is compiled for the CPU calls it."""
    torch.Stream, torch.Event = streams.Stream, streams.Event

    @replacing(torch.Tensor, "record_stream")
    def record(original: Any, tensor: torch.Tensor, stream: Any) -> None:
        if not isinstance(stream, module.Stream):
            original(tensor, stream)


def _answer_for_the_accelerator() -> None:
    """`torch.accelerator` now means this device, and would ask its allocator, streams and guard in C++."""
    names = "empty_cache max_memory_allocated max_memory_reserved memory_allocated memory_reserved synchronize"
    answers = {name: getattr(module, name) for name in (*names.split(), "reset_peak_memory_stats", "memory_stats")}
    for name, answer in (answers | {"get_memory_info": module.mem_get_info}).items():
        for owner in (torch.accelerator, torch.accelerator.memory):
            setattr(owner, name, answer)
    torch.accelerator.current_device_index = torch.accelerator.current_device_idx = module.current_device
    torch.accelerator.set_device_index = torch.accelerator.set_device_idx = module.set_device
    torch.accelerator.device_index = module.device


def _run_backward_on_the_calling_thread() -> None:
    """The engine has a thread for one such device only. This way, errors also name the line of `backward()`."""
    engine = torch.autograd.Variable._execution_engine

    class Engine:
        def __getattr__(self, name: str) -> Any:
            return getattr(engine, name)

        def run_backward(self, *args: Any, **kwargs: Any) -> Any:
            is_threaded = torch._C._is_multithreading_enabled() and not devices_in_use()
            with torch.autograd.set_multithreading_enabled(is_threaded):
                return building(engine.run_backward, *args, **kwargs)

    torch.autograd.Variable._execution_engine = Engine()


def _print_from_a_download() -> None:
    """Torch would read each element by itself. Only what is shown is downloaded."""

    @replacing(_tensor_str._Formatter, "__init__")
    def measure(original: Any, formatter: Any, shown: torch.Tensor) -> None:
        original(formatter, shown.cpu() if is_tele(shown) else shown)

    @replacing(_tensor_str, "_tensor_str_with_formatter")
    def write(original: Any, tensor: torch.Tensor, indent: int, summarize: bool, *formatters: Any) -> Any:
        if is_tele(tensor):
            edge = _tensor_str.PRINT_OPTS.edgeitems
            for axis, size in enumerate(tensor.shape if summarize else ()):
                if size > 2 * edge:  # One more than is shown, for the dots to stand for.
                    tensor = torch.cat([tensor.narrow(axis, 0, edge + 1), tensor.narrow(axis, size - edge, edge)], axis)
            tensor = tensor.cpu()
        return original(tensor, indent, summarize, *formatters)


def _fall_back_from_compile() -> None:
    """Compiled code would need memory here. So a program that both compiles and uses the device runs eagerly."""

    @functools.cache
    def fall_back() -> None:
        torch.compiler.set_stance("force_eager")
        callsite.warn(
            UserWarning(f"torch.compile has no back end for the {NAME} device, so this program runs eagerly.")
        )

    @replacing(torch, "compile")
    def compile(original: Any, *args: Any, **kwargs: Any) -> Any:
        if devices_in_use():
            fall_back()
        elif fall_back not in ON_FIRST_USE:
            ON_FIRST_USE.append(fall_back)
        return original(*args, **kwargs)
