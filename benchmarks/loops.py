"""Loops over slices of ever new lengths. Each takes NumPy arrays or tensors, and returns what it has computed."""

import numpy as np

LENGTH = 2000


def inputs():
    random = np.random.default_rng(0)
    return random.random(LENGTH), random.random(LENGTH), random.random((200, 200))


def repeated_add(x, y, _):
    x, y = x[:8].copy(), y[:8].copy()
    for _ in range(LENGTH):
        total = x + y
    return total


def sliced_add(x, *_):
    for _ in range(LENGTH):
        total = x[1:9] + x[2:10]
    return total


def growing_product(x, *_):
    for i in range(1, LENGTH + 1):
        product = x[:i] @ x[:i]
    return product


def operators(x, y, matrix):
    for i in range(1, LENGTH + 1):
        y[:i] = 0.5 * y[:i] + x[-i:] / (x[:i] @ x[:i])
        matrix[i % 200, i // 10 :] -= 0.01 * matrix[(i + 1) % 200, i // 10 :]
    return y[:200] + matrix[0]


def functions(x, y, _):
    for i in range(1, LENGTH + 1):
        weights = np.exp(x[:i] - np.max(x[:i]))
        y[:i] += np.sqrt(np.flip(weights)) * np.dot(weights, x[-i:]) / np.sum(weights)
    return y


def methods(x, y, matrix):
    for i in range(1, LENGTH + 1):
        block = matrix[: i % 30 + 1, : i // 30 + 1]
        y[: i // 30 + 1] += block.sum(axis=0) * x[:i].mean() - block.T.dot(x[: i % 30 + 1])
        y[-i:] = y[-i:].clip(-1, x[:i].max())
    return y


def elements(x, y, _):
    """Forward substitution, in which NumPy's work on scalars is almost free."""
    for i in range(1, LENGTH):
        y[i] = (y[i] - x[i:0:-1] @ y[:i] / LENGTH) / (x[i] + 1)
    return y


def run(loop, count, arrays):
    """`count` is a multiple of `LENGTH`."""
    for _ in range(count // LENGTH):
        result = loop(*arrays)
    return result.sum().item()
