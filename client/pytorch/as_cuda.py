"""Makes "cuda" mean `tele` in this process, for `teletensor run`.

Functions that take a device are replaced. A torch function mode would need no list of them, but it would slow every
call and reach only one thread. The program sees a CUDA device, while torch and teletensor see the real one.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _device
from torch.utils._pytree import tree_map_only

from teletensor.client.pytorch import module, streams
from teletensor.client.pytorch.devices import NAME
from teletensor.client.pytorch.generators import TeleGenerator
from teletensor.client.pytorch.patches import Generator, replacing
from teletensor.client.support import callsite

_FACTORIES = """
    arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_permuted empty_strided eye full
    full_like hamming_window hann_window kaiser_window linspace logspace normal ones ones_like rand rand_like randint
    randint_like randn randn_like randperm range scalar_tensor sparse_coo_tensor tensor tril_indices triu_indices zeros
    zeros_like
""".split()
_METHODS = "new new_empty new_empty_strided new_full new_ones new_tensor new_zeros".split()
_LEGACY_TYPES = "Bool Byte BFloat16 Char Double Float Half Int Long Short".split()
_INSIDERS = ("torch", "teletensor")


def apply() -> None:
    _device._device_constructors()  # It keeps the originals, which are what `set_default_device` is asked about.
    _translate_devices()
    _translate_autocast()
    _show_cuda()
    _translate_files()
    _run_data_parallel_on_one_device()


def _translated(device: Any) -> Any:
    if type(device) is int:
        return torch.device(NAME, device)
    if isinstance(device, torch.device | str) and str(device).partition(":")[0] == "cuda":
        index = torch.device(device).index
        return torch.device(NAME, module.current_device() if index is None else index)
    return device


def _translated_type(name: Any) -> Any:
    return NAME if name == "cuda" else name


def _with_translated_device(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("pin_memory", None)
    if "device" in kwargs:
        kwargs["device"] = _translated(kwargs["device"])
    return original(*args, **kwargs)


def _translate_devices() -> None:
    for owner, names in (torch, _FACTORIES), (torch.Tensor, _METHODS), (torch.fft, ["fftfreq", "rfftfreq"]):
        for name in names:
            replacing(owner, name)(_with_translated_device)

    @replacing(torch.Tensor, "to")
    def to(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return _with_translated_device(original, tensor, *map(_translated, args[:1]), *args[1:], **kwargs)

    @replacing(torch.Tensor, "cuda")
    def cuda(_: Any, tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
        return tensor.to("cuda" if device is None else device, non_blocking=non_blocking, **kwargs)

    @replacing(torch.Tensor, "type")
    def convert(original: Any, tensor: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dtype, str) and dtype.startswith(("torch.cuda.", f"torch.{NAME}.")):
            dtype = getattr(torch.cuda, dtype.rpartition(".")[2])
        if isinstance(dtype, _LegacyType):
            return tensor.to(tensor.device if tensor.is_tele else "cuda", dtype.dtype)
        return original(tensor).replace(NAME, "cuda") if dtype is None else original(tensor, dtype, *args, **kwargs)

    @replacing(_device.DeviceContext, "__init__")
    def use_by_default(original: Any, context: Any, device: Any) -> None:
        original(context, _translated(device))

    def construct(original: Any, cls: type, *args: Any, **kwargs: Any) -> Any:
        return _with_translated_device(original, cls, *(map(_translated, args) if len(args) == 1 else args), **kwargs)

    for kind in Generator, streams.Stream, streams.Event:
        replacing(kind, "__new__")(construct)

    @replacing(torch.UntypedStorage, "cuda")
    def move(_: Any, storage: torch.UntypedStorage, device: Any = None, non_blocking: bool = False) -> Any:
        return storage.to(device=_translated("cuda" if device is None else device))

    @replacing(torch.jit, "load")
    def load(original: Any, file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        return original(file, _translated(map_location), *args, **kwargs)

    @replacing(torch, "set_default_tensor_type")
    def use_type_by_default(original: Any, kind: Any) -> None:
        kind = getattr(torch.cuda, kind.rpartition(".")[2]) if str(kind).startswith("torch.cuda.") else kind
        original(kind.on_cpu if isinstance(kind, _LegacyType) else kind)
        torch.set_default_device("cuda" if isinstance(kind, _LegacyType) else None)

    @replacing(torch.random, "fork_rng")
    def fork_rng(original: Any, *args: Any, device_type: str | None = None, **kwargs: Any) -> Any:
        return original(*args, device_type=_translated_type(device_type or "cuda"), **kwargs)


def _translate_autocast() -> None:
    @replacing(torch.autocast, "__init__")
    def autocast(original: Any, context: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        original(context, _translated_type(device_type), *args, **kwargs)

    @replacing(torch.amp.GradScaler, "__init__")
    def scaler(original: Any, scaler: Any, device: Any = "cuda", *args: Any, **kwargs: Any) -> None:
        original(scaler, _translated_type(str(device).partition(":")[0]), *args, **kwargs)

    def query(original: Any, device_type: str = "cuda") -> Any:
        return original(_translated_type(device_type))

    def change(original: Any, *args: Any, **kwargs: Any) -> None:
        given = [*args, *(kwargs.pop(name) for name in ("device_type", "enabled", "dtype") if name in kwargs)]
        device_type, *rest = given if len(given) > 1 else ["cuda", *given]
        original(_translated_type(device_type), *rest, **kwargs)

    def decorate(original: Any, *args: Any, device_type: str, **kwargs: Any) -> Any:
        return original(*args, device_type=_translated_type(device_type), **kwargs)

    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        replacing(torch, name)(query)
    for name in ("set_autocast_enabled", "set_autocast_dtype"):
        replacing(torch, name)(change)
    replacing(torch, "get_autocast_gpu_dtype")(lambda _: torch.get_autocast_dtype(NAME))
    replacing(torch, "set_autocast_gpu_dtype")(lambda _, dtype: torch.set_autocast_dtype(NAME, dtype))
    for name in ("custom_fwd", "custom_bwd"):
        replacing(torch.amp, name)(decorate)


class _LegacyType(type):
    """Such as `torch.cuda.FloatTensor`."""

    on_cpu: Any
    dtype: torch.dtype

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        tensor = args[0] if args and isinstance(args[0], torch.Tensor) else cls.on_cpu(*args)
        return tensor.to(kwargs.get("device", "cuda"), cls.dtype)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch.Tensor) and instance.is_tele and instance.dtype is cls.dtype


def _as_cuda(device: torch.device) -> torch.device:
    return torch.device("cuda", device.index) if device.type == NAME else device


def _is_called_by_program() -> bool:
    return str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0] not in _INSIDERS


def _for_programs(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def chosen(*args: Any, **kwargs: Any) -> Any:
        return (replacement if _is_called_by_program() else original)(*args, **kwargs)

    return chosen


def _show_cuda() -> None:
    real_device, is_really_cuda = torch._C.TensorBase.device.__get__, torch._C.TensorBase.is_cuda.__get__

    def device(tensor: torch.Tensor) -> torch.device:
        real = real_device(tensor)
        return _as_cuda(real) if real.type == NAME and _is_called_by_program() else real

    def is_cuda(tensor: torch.Tensor) -> bool:
        return bool(is_really_cuda(tensor) or (real_device(tensor).type == NAME and _is_called_by_program()))

    torch.Tensor.device, torch.Tensor.is_cuda = property(device), property(is_cuda)
    replacements = {name: getattr(module, name) for name in module.__all__}
    replacements |= {"is_current_stream_capturing": lambda: False, "ipc_collect": module.empty_cache}
    replacements |= {f"reset_max_memory_{kind}": module.reset_peak_memory_stats for kind in ("allocated", "cached")}
    replacements |= {"memory_cached": module.memory_reserved, "max_memory_cached": module.max_memory_reserved}
    for name in ("mark", "range_push", "range_pop"):  # They annotate a profile of this process's GPU.
        setattr(torch.cuda.nvtx, name, lambda *_: None)
    default_device, generator_device = torch.get_default_device, vars(TeleGenerator)["device"].fget
    torch.get_default_device = _for_programs(default_device, lambda: _as_cuda(default_device()))
    accelerator = torch.accelerator.current_accelerator  # Unlike "tele", "cuda" follows the current device.
    torch.accelerator.current_accelerator = _for_programs(accelerator, lambda *_, **__: _as_cuda(accelerator()))
    TeleGenerator.device = property(_for_programs(generator_device, lambda it: _as_cuda(generator_device(it))))  # type: ignore[method-assign, assignment]
    for name, replacement in replacements.items():
        is_class = isinstance(getattr(torch.cuda, name), type)
        for owner in (owner for owner in (torch.cuda, torch.cuda.memory, torch.cuda.random) if hasattr(owner, name)):
            setattr(owner, name, replacement if is_class else _for_programs(getattr(owner, name), replacement))
    for name in (f"{kind}Tensor" for kind in _LEGACY_TYPES):
        on_cpu = getattr(torch, name)
        setattr(torch.cuda, name, _LegacyType(name, (), {"on_cpu": on_cpu, "dtype": on_cpu.dtype}))


def _translate_files() -> None:
    """Checkpoints name CUDA devices, so that they also load where the script runs without teletensor."""

    def location_of(storage: torch.UntypedStorage) -> str | None:
        return f"cuda:{storage.device.index}" if storage.device.type == NAME else None

    def restore(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | None:
        return storage.to(device=_translated(location)) if location.startswith("cuda") else None

    torch.serialization.register_package(1, location_of, restore)


def _run_data_parallel_on_one_device() -> None:
    @replacing(torch.nn.DataParallel, "__init__")
    def wrap(
        _: Any, parallel: Any, module: Any, device_ids: Any = None, output_device: Any = None, dim: int = 0
    ) -> None:
        torch.nn.Module.__init__(parallel)
        parallel.device_ids, parallel.dim = list(device_ids or [0])[:1], dim
        parallel.module = module.cuda(parallel.device_ids[0])
        callsite.warn(UserWarning("Under `teletensor run`, DataParallel uses only its first device."))

    @replacing(torch.nn.DataParallel, "forward")
    def forward(_: Any, parallel: Any, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, lambda it: it.cuda(parallel.device_ids[0]), (args, kwargs))
        return parallel.module(*args, **kwargs)
