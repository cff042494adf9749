"""What a stateful kernel can ask of the worker, through its keyword-only parameter `state`."""

from typing import Protocol

import numpy as np


class KernelState(Protocol):
    def generator(self, seed: int, seed2: int) -> np.random.Generator:
        """The session's stream for this op type, device and seeds. Two zeros mean fresh entropy."""
