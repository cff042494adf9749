"""How far a session's batches have come."""


class Frontier(dict[int, int]):
    """Counts the outstanding ops of each batch. Batches are first counted in order, so the first key is the oldest."""

    def hold(self, sequence: int) -> None:
        self[sequence] = self.get(sequence, 0) + 1

    def release(self, sequence: int) -> None:
        self[sequence] -= 1
        if not self[sequence]:
            del self[sequence]

    def position(self, last_complete: int) -> int:
        """The highest batch number up to which nothing is outstanding."""
        return min(next(iter(self)) - 1, last_complete) if self else last_complete
