"""`load` and `save`. Workers read and write the files, and the client sees only names, dtypes and shapes."""

from teletensor.client.state.checkpoints.loading import load, load_metadata
from teletensor.client.state.checkpoints.saving import save

__all__ = ["load", "load_metadata", "save"]
