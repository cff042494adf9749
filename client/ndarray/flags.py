"""`Tensor.flags`."""

from typing import Any

from teletensor.client.ndarray.orders import is_contiguous
from teletensor.client.tensor.projections import Projection
from teletensor.client.tensor.storage import Storage

_SHOWN = ("C_CONTIGUOUS", "F_CONTIGUOUS", "OWNDATA", "WRITEABLE", "ALIGNED", "WRITEBACKIFCOPY")
_KEYS = {
    **{key: name for name in (*_SHOWN[:-1], "BEHAVED") for key in (name, name[0])},
    **{name: name for name in ("CONTIGUOUS", "FORTRAN", "FNC", "FORC", "WRITEBACKIFCOPY")},
    "X": "WRITEBACKIFCOPY",
}


class Flags:
    """NumPy's flags, as attributes and by key. Only `writeable` can be set."""

    __slots__ = ("_tensor",)
    aligned, writebackifcopy = True, False

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    @property
    def c_contiguous(self) -> bool:
        return isinstance(self._tensor.region, Storage) or is_contiguous(self._tensor, "C")

    @property
    def f_contiguous(self) -> bool:
        return is_contiguous(self._tensor, "F")

    @property
    def fnc(self) -> bool:
        return not self.c_contiguous and self.f_contiguous

    @property
    def forc(self) -> bool:
        return self.c_contiguous or self.f_contiguous

    @property
    def owndata(self) -> bool:
        return self._tensor.base is None

    @property
    def writeable(self) -> bool:
        if type(projection := self._tensor.region) is Projection:
            return projection.conversion.write is not None and Flags(projection.source).writeable
        return bool(self._tensor.region.is_writable or self._tensor.resolved(settle=True).is_writable)

    @writeable.setter
    def writeable(self, value: bool) -> None:
        self._tensor.setflags(write=bool(value))

    contiguous, fortran, behaved = c_contiguous, f_contiguous, writeable

    def __getitem__(self, key: str) -> bool:
        return bool(getattr(self, _KEYS[key].lower()))

    def __setitem__(self, key: str, value: bool) -> None:
        if _KEYS[key] != "WRITEABLE":
            raise KeyError(f"Of a tensor's flags, only WRITEABLE can be set, not {key}.")
        self.writeable = value

    def __repr__(self) -> str:
        return "".join(f"  {name} : {self[name]}\n" for name in _SHOWN)
