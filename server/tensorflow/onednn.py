"""Undoes what a client does to a component function for oneDNN.

On processors that suit that library, TensorFlow swaps many ops for variants whose names begin with `_Mkl`, and merges
some, whichever task they are for. Each becomes the registry's ops again here, before the function is compiled.
"""

import contextlib
import re
from collections.abc import Callable

from teletensor.common.ops import OPS
from teletensor.protos import tensorflow_pb2 as tf

_PREFIX = re.compile(r"_Mkl(Native)?")
_DT_FLOAT, _DT_INT32 = 1, 3


class _Expansion:
    """The nodes that replace one node. The last takes the original's name, so that consumers need no change."""

    def __init__(self, original: tf.NodeDef) -> None:
        self.original = original
        self.inputs = [given for given in original.input if not given.startswith("^")]
        self.nodes: list[tf.NodeDef] = []

    def add(self, op_type: str, *inputs: str, **attrs: tf.AttrValue) -> str:
        """Adds a node and returns its output. It inherits the original's control inputs, and any attrs that fit."""
        original = self.original
        node = tf.NodeDef(name=f"{original.name} {len(self.nodes)}", op=op_type, device=original.device)
        node.input.extend([*inputs, *(given for given in original.input if given.startswith("^"))])
        for name, value in {**original.attr, **attrs}.items():
            if name in OPS[op_type].attrs:
                node.attr[name].CopyFrom(value)
        self.nodes.append(node)
        return f"{node.name}:output:0"

    def constant(self, value: tf.TensorProto) -> str:
        return self.add("Const", value=tf.AttrValue(tensor=value))

    def unary(self, stage: bytes, x: str) -> str:
        return self.add("_UnaryOpsComposition", x, op_names=_stages(stage))

    def staged(self, op_type: str) -> None:
        first, second, *args = self.inputs
        x = self.add(op_type, first, second)
        for stage in self.original.attr["fused_ops"].list.s:
            if binary := {b"BiasAdd": "BiasAdd", b"Add": "AddV2", b"Mul": "Mul"}.get(stage):
                x = self.add(binary, x, args.pop(0))
            else:
                x = self.unary(stage, x)


def _stages(stage: bytes) -> tf.AttrValue:
    return tf.AttrValue(list=tf.AttrValue.ListValue(s=[stage]))


def _convolution(it: _Expansion, x: str, weights: str, *args: str, **attrs: tf.AttrValue) -> None:
    it.add("_FusedConv2D", x, weights, *args, num_args=tf.AttrValue(i=len(args)), **attrs)


def _filter_and_bias_gradients(it: _Expansion, x: str, sizes: str, dy: str) -> None:
    both = it.add("Conv2DBackpropFilter", x, sizes, dy), it.add("BiasAddGrad", dy)
    it.add("IdentityN", *both)


def _layer_norm(it: _Expansion, x: str, scale: str, offset: str) -> None:
    last_axis, keep = it.constant(tf.TensorProto(dtype=_DT_INT32, int_val=[-1])), tf.AttrValue(b=True)
    epsilon = it.original.attr.get("epsilon", tf.AttrValue(f=0.001)).f
    floor = it.add(
        "Cast", it.constant(tf.TensorProto(dtype=_DT_FLOAT, float_val=[epsilon])), DstT=it.original.attr["T"]
    )
    centred = it.add("Sub", x, it.add("Mean", x, last_axis, keep_dims=keep))
    variance = it.add("Mean", it.add("Square", centred), last_axis, keep_dims=keep)
    normal = it.add("Mul", centred, it.add("Rsqrt", it.add("AddV2", variance, floor)))
    it.add("AddV2", it.add("Mul", normal, scale), offset)


# By the name after the prefix. Any other op of the registry keeps its inputs as they are.
_EXPANSIONS: dict[str, Callable[..., object]] = {
    "Conv2DBackpropFilterWithBias": _filter_and_bias_gradients,
    "Conv2DWithBias": lambda it, *inputs: _convolution(it, *inputs, fused_ops=_stages(b"BiasAdd")),
    "FusedBatchMatMulV2": lambda it, *_: it.staged("BatchMatMulV2"),
    "FusedConv2D": _convolution,
    "FusedDepthwiseConv2dNative": lambda it, *_: it.staged("DepthwiseConv2dNative"),
    "FusedMatMul": lambda it, *inputs: it.add("_FusedMatMul", *inputs),
    "FusedMish": lambda it, x: it.unary(b"Mish", x),
    "LayerNorm": _layer_norm,
    "MaxPoolGrad": lambda it, x, y, dy, workspace: it.add("MaxPoolGrad", x, y, dy),
    "PadWithConv2D": lambda it, x, weights, pads: it.add("Conv2D", it.add("Pad", x, pads), weights),
    "PadWithFusedConv2D": lambda it, x, *rest: _convolution(it, it.add("Pad", x, rest[-1]), *rest[:-1]),
    "Swish": lambda it, x: it.unary(b"_MklSwish", x),
}


def restore_plain_ops(function: tf.FunctionDef) -> None:
    """A node that is unknown, or has the wrong inputs, is left for the compiler to refuse."""
    for node in function.node_def[:]:
        if not (prefix := _PREFIX.match(node.op)):
            continue
        name, expansion = node.op[prefix.end() :], _Expansion(node)
        with contextlib.suppress(LookupError, TypeError, ValueError):
            if name in _EXPANSIONS:
                _EXPANSIONS[name](expansion, *expansion.inputs)
            else:
                expansion.add(name, *expansion.inputs)
            *others, last = expansion.nodes
            last.name = node.name
            node.CopyFrom(last)
            function.node_def.extend(others)
    for node in function.node_def:
        node.input[:] = map(_renamed, node.input[:])
    function.ret.update({name: _renamed(reference) for name, reference in function.ret.items()})


def _renamed(reference: str) -> str:
    return reference.replace(":bias_grad:0", ":output:1")
