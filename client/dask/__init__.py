"""Dask arrays whose chunks are tensors. Dask has the algorithms, and its tasks run here, where each only issues ops."""
