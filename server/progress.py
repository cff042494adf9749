"""How far a session's batches have come."""


class Frontier:
    """The highest batch number up to which nothing is outstanding."""

    def __init__(self) -> None:
        # Batches are first counted in rising order, so the oldest outstanding one is the first key.
        self._outstanding: dict[int, int] = {}
        self._newest = 0

    def hold(self, sequence: int) -> None:
        self._outstanding[sequence] = self._outstanding.get(sequence, 0) + 1
        self._newest = sequence

    def release(self, sequence: int) -> None:
        self._outstanding[sequence] -= 1
        if not self._outstanding[sequence]:
            del self._outstanding[sequence]

    @property
    def position(self) -> int:
        return next(iter(self._outstanding)) - 1 if self._outstanding else self._newest
