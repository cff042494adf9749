"""Dask arrays whose chunks are tensors on workers. See docs/distributed.md."""

from teletensor.client.support.requirements import require_dask

require_dask()

import teletensor.client.dask.backend  # noqa: E402, F401 - It registers tensors with Dask.
from teletensor.client.dask.files import load, save  # noqa: E402
from teletensor.client.dask.scheduler import get  # noqa: E402
from teletensor.client.dask.sources import from_array  # noqa: E402

__all__ = ["from_array", "get", "load", "save"]
