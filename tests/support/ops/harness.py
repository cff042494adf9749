"""Runs an op's shape rule and kernel in this process, and checks that they agree."""

import functools
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
from hypothesis import strategies as st

from teletensor.common import dtypes, errors
from teletensor.common.device_arrays import DeviceArray, to_host
from teletensor.common.device_names import DeviceName
from teletensor.common.ops import find_op
from teletensor.common.ops.binding import bind, convert_attrs
from teletensor.common.ops.state import VariableCell
from teletensor.common.placement import DevicePlacementPolicy
from teletensor.common.specs import spec_of
from teletensor.server.devices.device import open_devices
from teletensor.server.execution.context import OpState, SessionContext
from teletensor.server.memory.budget import Memory
from teletensor.server.state.resources import Resources


@dataclass
class Call:
    """An array per input (a list of them for a list argument), and attrs."""

    inputs: list
    attrs: dict = field(default_factory=dict)
    state: object = None
    as_views: bool = False  # On a torch device, passes the inputs as strided, offset and transposed views.


FLAG = "cpu"  # The `--device` of this run.


def shapes(min_rank=0, max_rank=4, min_size=0, max_size=4):
    return st.lists(st.integers(min_size, max_size), min_size=min_rank, max_size=max_rank).map(tuple)


def allowed(op, attr="T"):
    """A strategy for the dtypes (or strings) that an attr allows."""
    return st.sampled_from([value for value in op.attrs[attr].allowed if value is not dtypes.RESOURCE])


def arrays(dtype, shape, low=-4, high=4):
    """A strategy for arrays with values in [low, high]. One drawn seed fills the array, which keeps tests quick."""
    dtype = np.dtype(dtype)

    def fill(seed):
        random = np.random.default_rng(seed)
        if dtype == dtypes.BOOL:
            return np.asarray(random.random(shape) < 0.5)
        if dtype in dtypes.INTEGERS:
            return random.integers(max(low, 0) if dtype.kind == "u" else low, high, shape, dtype, endpoint=True)
        values = random.uniform(low, high, shape)
        return np.asarray(values + 1j * random.uniform(low, high, shape) if dtype.kind == "c" else values, dtype)

    return st.integers(0, 2**16).map(fill)


def is_numpy():
    """Whether the device under test computes with NumPy, so that results can match NumPy's bit for bit."""
    return FLAG == "cpu"


@functools.cache
def device_for(flag):
    (device,) = open_devices([flag])
    return device


def fresh_state(op_type=""):
    """The state that a kernel gets in a new session on a new worker."""
    context = SessionContext(DeviceName(), {}, DevicePlacementPolicy.SILENT, Memory(2**40), Resources(), print)
    return OpState(context, device_for(FLAG), op_type)


class Resource:
    """A resource input. `make()` is called for each evaluation, so that none sees another's updates."""

    dtype, shape = dtypes.RESOURCE, ()

    def __init__(self, make):
        self.make = make


def cell_of(value):
    cell = VariableCell("the variable", set())
    if value is not None:
        cell.assign(np.array(value))
    return cell


def variable_of(value):
    return Resource(lambda: cell_of(value))


def evaluate(name, *inputs, state=None, **attrs):
    """Runs the op, checks its outputs against its shape rule, and returns them as a flat list."""
    return evaluate_on(device_for(FLAG), Call(list(inputs), attrs, state), name)


def evaluate_on(device, call, name):
    """Like `evaluate`, on any device. Inputs, outputs and the values of variables are host arrays."""
    op, inputs, attrs, state = find_op(name), call.inputs, call.attrs, call.state or fresh_state(name)
    groups = [
        list(map(_frozen, given if arg.is_list else [given])) for arg, given in zip(op.inputs, inputs, strict=True)
    ]
    bound = bind(op, [[array.dtype for array in group] for group in groups], convert_attrs(op, attrs))
    flat = [array for group in groups for array in group]
    specs = [spec_of(array.dtype, array.shape, "") for array in flat]
    inferred = bound.infer(specs, {position: flat[position] for position in bound.const_positions}, "")
    values = [given.make() if isinstance(given, Resource) else given for given in flat]
    if op.overwrites:
        values[0] = values[0].copy()
    kernel = bound.kernel(device.xp, state)
    if device.accelerator:
        kernel = _uploading(state.session.adapt(kernel, bound, device, specs), bound, device.xp, call.as_views)
    with np.errstate(all="ignore"):
        result = kernel(*values)
    if isinstance(result, Future):
        raise errors.DeadlineExceededError(f"{name} would wait")
    outputs = [to_host(output) for output in ([result] if bound.has_bare_output else result or ())]
    for output, spec in zip(outputs, inferred, strict=True):
        if spec.dtype is dtypes.RESOURCE:
            assert spec.shape == ()
            continue
        assert output.dtype == spec.dtype, f"{name} inferred {spec.dtype}, but gave {output.dtype}"
        assert spec.shape in (None, output.shape), f"{name} inferred {spec.shape}, but gave {output.shape}"
        assert spec.shape is None or all(type(size) is int for size in spec.shape)
        assert isinstance(output, np.ndarray) or output.shape == ()
    return [np.asarray(output) if isinstance(output, np.generic) else output for output in outputs]


def _uploading(kernel, bound, xp, as_views):
    """Wraps a kernel so that its inputs exist only on the device, as the results of earlier ops would."""

    def upload(value, as_view=as_views):
        if not isinstance(value, np.ndarray):
            return value
        if not as_view:
            return xp.asarray(value, copy=True)
        base = xp.asarray(np.stack([np.ones_like(value.T), value.T], axis=-1), copy=True)
        return xp.permute_dims(base[..., 1], range(value.ndim)[::-1])

    def run(*values):
        cells = [value for value in values if isinstance(value, VariableCell)]
        for cell in cells:
            cell.value = upload(cell.value)
        inputs = [value if at in bound.const_positions else upload(value) for at, value in enumerate(values)]
        if bound.op.overwrites:
            inputs[0] = upload(values[0], as_view=False)
        try:
            return kernel(*inputs)
        finally:
            for cell in cells:
                cell.value = to_host(cell.value)
            for value, uploaded in list(zip(values, inputs, strict=True))[bound.op.overwrites :]:
                assert not isinstance(uploaded, DeviceArray) or uploaded.tobytes() == value.tobytes(), "input changed"

    return run


def _frozen(value):
    """Returns a read-only view, so that a kernel fails if it writes to its input."""
    if isinstance(value, Resource):
        return value
    array = np.asarray(value).view()
    array.flags.writeable = False
    return array
