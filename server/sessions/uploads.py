"""A session's uploads, from their first chunk until a put turns them into tensors."""

import threading
from collections import deque
from collections.abc import Callable

from teletensor.common.chunks import Assembly
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import InvalidArgumentError, ResourceExhaustedError
from teletensor.common.specs import TensorSpec

MAX_UPLOADS = 4096


class Uploads:
    def __init__(
        self, allocate: Callable[[TensorSpec], HostArray], is_tight: Callable[[int], bool] = lambda _: False
    ) -> None:
        self._allocate, self._is_tight = allocate, is_tight
        self._lock = threading.Lock()
        self._assemblies: dict[int, Assembly] = {}
        # An upload has a connection of its own, so its first message can come after the op stream has discarded it.
        self._ended: deque[int] = deque(maxlen=MAX_UPLOADS)

    def open(self, upload_id: int, spec: TensorSpec, overtakes: bool = False) -> Assembly:
        """Begins the upload, or returns the existing one to resume it."""
        with self._lock:
            if upload_id not in self._assemblies:
                if upload_id in self._ended:
                    raise InvalidArgumentError(f"upload {upload_id} has been claimed or discarded. Take a new id")
                if len(self._assemblies) >= MAX_UPLOADS:
                    raise ResourceExhaustedError(f"{MAX_UPLOADS:,} uploads await their puts, which is the limit")
                if overtakes and self._is_tight(spec.nbytes):
                    raise ResourceExhaustedError("the ops before this upload may need its room. Let them finish first")
                self._assemblies[upload_id] = Assembly(self._allocate(spec))
            assembly = self._assemblies[upload_id]
        if (assembly.array.dtype, assembly.array.shape) != (spec.dtype, spec.shape):
            raise InvalidArgumentError(f"upload {upload_id} began with another dtype or shape than {spec}")
        return assembly

    def claim(self, upload_id: int) -> HostArray:
        assembly = self.discard(upload_id)
        if assembly is None or assembly.filled < assembly.array.nbytes:
            raise InvalidArgumentError(f"upload {upload_id} has not completed")
        return assembly.array

    def discard(self, upload_id: int) -> Assembly | None:
        with self._lock:
            self._ended.append(upload_id)
            return self._assemblies.pop(upload_id, None)

    def arrays(self) -> list[HostArray]:
        return [assembly.array for assembly in self._assemblies.copy().values()]

    def clear(self) -> None:
        self._assemblies.clear()
