"""What a failed write leaves behind: its failure, and the value that it should have replaced.

A write nearly always fails before it touches its target, because an input has failed, memory is refused or the op is
cancelled. The target is then kept as it is, so nothing is ever copied in case of a failure. A kernel that stops while
it works in place leaves `HALF_WRITTEN` instead.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from teletensor.common.errors import DataLossError, Error, FailedPreconditionError, InternalError
from teletensor.common.failure import Failure
from teletensor.server.execution.entries import Entry, Pending

HALF_WRITTEN: Entry = Failure.of(DataLossError("a kernel failed while it was overwriting this tensor")), None


class Patch(NamedTuple):
    """Puts back a part that was overwritten. `write` takes the whole tensor, and then `operands`."""

    write: Callable[[list[Entry]], Any]
    operands: Sequence[Entry]


@dataclasses.dataclass(slots=True, eq=False)
class Backup:
    """A value as it was: `entry`, once `patches` have been applied to it from last to first.

    The journal of a graph's writes in place is a backup too. Its entry is None for as long as the writes go on.

    Attributes:
        op_id: That of the first write that failed.
    """

    entry: Entry | None
    op_id: int = 0
    patches: list[Patch] = dataclasses.field(default_factory=list)

    def restore(self) -> Entry:
        """Applies the patches, in place if nothing else sees the value. After an error, another call goes on."""
        assert self.entry is not None
        while isinstance(value := self.entry[0], Pending | Spoilt):  # The write was aborted before its turn.
            if isinstance(value, Spoilt):
                self.entry, self.op_id = value.backup.restore(), value.backup.op_id
            elif value.result is None:
                raise FailedPreconditionError("the tensor's last good value has yet to be computed. Try again later")
            else:
                self.entry = value.result
        del value
        while self.patches and self.entry[1] is not None:
            write, operands = self.patches[-1]
            inputs, self.entry = [self.entry, *operands], None
            try:
                (inputs[0],) = write(inputs)
            finally:
                self.entry = inputs[0]
            self.patches.pop()
        return self.entry


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Spoilt(Failure):
    """The output of a failed write. Later writes pass it on. Other ops inherit only its `cause`."""

    backup: Backup

    @property
    def cause(self) -> Failure:
        return Failure(**self.as_dict())


class Mutable:
    """A value that ops change in place, and which therefore holds their failure itself.

    Attributes:
        failure: That of the first op which should have written to it. Ops that use it then fail too.
        spoilt_by: That op's id, or 0 if there was no value before it.
        is_half_written: That op's kernel had begun.
        is_blank: It has been allocated, and no write to it has succeeded yet.
    """

    failure: Failure | None = None
    spoilt_by = 0
    is_half_written = is_blank = False


def spoil(target: Entry, failure: Failure, op_id: int) -> Entry:
    """The output of a write to `target` that has failed."""
    if isinstance(target[0], Spoilt):
        return target
    if isinstance(target[0], Failure) and target is not HALF_WRITTEN:  # It never had a value.
        return failure.cause, None
    return spoilt_with(Backup(target), failure, op_id)


def spoilt_with(backup: Backup, failure: Failure, op_id: int) -> Entry:
    backup.op_id = op_id
    fields: dict[str, Any] = failure.as_dict() | {"spoils": True}
    return Spoilt(**fields, backup=backup), None


def may_have_written(error: Exception) -> bool:
    """For one of our kernels that works in place. Those check their inputs and ask for memory before they write."""
    return isinstance(error, InternalError) or not isinstance(error, Error)


def backed_up(values: Iterable[Any]) -> Iterator[Entry]:
    """The entries that only the backups among these values may lead to."""
    for value in values:
        backup = value.backup if type(value) is Spoilt else value
        if type(backup) is Backup:
            yield from filter(None, [backup.entry])
            for patch in backup.patches.copy():
                yield from patch.operands
