"""Makes `tele` a device of this process's torch."""

import functools
from typing import Any

import torch
from torch.utils import backend_registration

from teletensor.client.collectives.backends import BACKENDS
from teletensor.client.pytorch import (
    autocast,
    cells,
    copies,
    fused,
    guard,
    interop,
    module,
    patches,
    scratch,
    sparse,
    views,
)
from teletensor.client.pytorch.collectives import TeleTensors
from teletensor.client.pytorch.devices import NAME
from teletensor.client.pytorch.operators import Operator
from teletensor.client.state.containers import CONVERTERS
from teletensor.common.errors import FailedPreconditionError
from teletensor.common.pytorch.schemas import Schema, schema_of

_DEVICE_KEY, _SPARSE_KEY = "PrivateUse1", "SparsePrivateUse1"
_AUTOGRAD_KEY, _AUTOCAST_KEY = "AutogradPrivateUse1", "AutocastPrivateUse1"
# Their generic kernels need no data, and so no worker.
_ANSWERED_HERE = frozenset(
    """
    _assert_tensor_metadata _has_same_storage_numel _new_zeros_with_same_feature_meta dense_dim is_coalesced
    is_same_size _fused_sdp_choice _pack_padded_sequence
    """.split()
)
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
_libraries: list[Any] = []  # A kernel is registered for as long as its library lives.


@functools.cache
def register() -> None:
    if (owner := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise FailedPreconditionError(
            f"Torch has room for one device from outside, and {owner!r} has taken it. Import only one of the two."
        )
    backend_registration._setup_privateuseone_for_python_backend(NAME, module)
    guard.mend()
    aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([aten, everything])
    _register_kernels(aten)
    # Torch asks this device for pinned memory from now on. Uploads need none.
    aten.impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")
    for name, kernel in sparse.KERNELS.items():
        aten.impl(name, functools.partial(scratch.building, kernel), _SPARSE_KEY)
    everything.fallback(torch.library.fallthrough_kernel, _AUTOCAST_KEY)
    for name, kernel in autocast.KERNELS.items():
        if name in fused.RECURRENT or _has_kernel(f"aten::{name}", "AutocastCUDA"):  # Versions differ.
            aten.impl(name, kernel, _AUTOCAST_KEY)
    patches.apply()
    CONVERTERS.append(interop.for_sharing)
    BACKENDS.append(TeleTensors())


def _register_kernels(aten: Any) -> None:
    kernels = views.KERNELS | copies.KERNELS | {"_efficientzerotensor": torch.ops.aten.zeros.default}
    kernels |= sparse.DENSE_KERNELS
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and _reaches_devices(name) and _is_sent(schema := schema_of(name)):
            kernels.setdefault(name.removeprefix("aten::"), Operator(schema).run)
    for whole in (*map(fused.Whole, fused.LAYERS), *map(fused.Fused, (fused.ATTENTION, *fused.RECURRENT))):
        name = whole.schema.name.removeprefix("aten::")
        kernels[name] = whole.run
        aten.impl(name, whole.run_with_autograd, _AUTOGRAD_KEY)
    composites = cells.KERNELS | scratch.KERNELS | {"_has_compatible_shallow_copy_type": views.can_share_identity}
    for name, kernel in composites.items():
        kernels[name] = kernel
        aten.impl(name, kernel, _AUTOGRAD_KEY)
    for name, kernel in kernels.items():
        aten.impl(name, kernel, _DEVICE_KEY)


def _reaches_devices(name: str) -> bool:
    """Torch takes the others apart before autograd."""
    return not _has_kernel(name, "CompositeImplicitAutograd") or _has_kernel(name, "CPU")


def _is_sent(schema: Schema) -> bool:
    # The likes of `zeros_like` may make their result on another device. Their generic kernels call plain factories.
    may_change_device = "device" in schema.positions and any("Tensor" in str(it.type) for it in schema.parameters)
    return schema.runs_on_workers and not may_change_device and schema.base_name not in _ANSWERED_HERE
