"""Runs the same code on the CPU and on a worker, and compares values and gradients."""

import os

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from teletensor.common.pytorch.values import Layout

SAMPLES = int(os.environ.get("TELE_SAMPLES", "3"))
ON_GPU = {"rtol": 2e-3, "atol": 2e-3}


def sampled(cases, step, name=str):
    """`--sample` runs every `step`th case."""
    return [
        pytest.param(case, id=name(case), marks=[pytest.mark.unsampled] * bool(index % step))
        for index, case in enumerate(cases)
    ]


def copied_to(device, tree):
    """Keeps each tensor's strides, offset and lazy flags, and which tensors share memory."""
    storages = {}

    def copy(value):
        if isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu"):
            return device
        if not isinstance(value, torch.Tensor):
            return value
        if value.layout is not torch.strided:
            return value.detach().to(device).requires_grad_(value.requires_grad)
        storage = value.untyped_storage()
        if storage._cdata not in storages:
            storages[storage._cdata] = torch.empty(0, dtype=torch.uint8).set_(storage).to(device, copy=True)
        tensor = torch.empty(0, dtype=value.dtype, device=device)
        tensor.set_(storages[storage._cdata].untyped_storage(), value.storage_offset(), value.shape, value.stride())
        return Layout.of(value).flagged(tensor).requires_grad_(value.requires_grad)

    return tree_map(copy, tree)


def tensors_of(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def gradients_of(results, inputs):
    """For a fixed, uneven weighting of the results."""
    results = [result.to_dense() for result in tensors_of(results)]
    results = [it.abs() if it.is_complex() else it for it in tensors_of(results) if it.requires_grad]
    inputs = [given for given in tensors_of(inputs) if given.requires_grad]
    if not (results and inputs):
        return []
    weights = [torch.arange(1, it.numel() + 1).cos().view(it.shape).to(it.device, it.dtype) for it in results]
    return torch.autograd.grad(results, inputs, weights, allow_unused=True, materialize_grads=True)


def assert_same(actual, expected, **tolerances):
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    actual = [leaf.cpu() if isinstance(leaf, torch.Tensor) else leaf for leaf in actual]
    assert len(actual) == len(expected)
    for mine, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, torch.Tensor | float | complex):
            torch.testing.assert_close(mine, theirs, check_device=False, equal_nan=True, **tolerances)
        else:
            assert mine == theirs
