"""The ops that keep and restore last good values. Unlike all others, they run on inputs that have failed."""

from collections.abc import Hashable, Sequence

import numpy as np

from teletensor.common import codec, dtypes
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.failure import Failure
from teletensor.common.packed import OUTPUT_BITS
from teletensor.common.recovery import COMMIT, JOURNAL, RECOVER, RECOVER_BUFFER, Recovery
from teletensor.common.specs import spec_of
from teletensor.protos.operation_pb2 import Operation
from teletensor.protos.tensor_pb2 import RemoteTensorHandle
from teletensor.server.execution.backups import HALF_WRITTEN, Backup, Mutable, Patch, Spoilt, spoil, spoilt_with
from teletensor.server.execution.entries import Entry, Pending
from teletensor.server.execution.prepared import Prepared, has_layouts


class _RecoveryOp(Prepared):
    """It is never cancelled, since a last good value would be lost with it."""

    is_cancellable = False

    def run(self, inputs: Sequence[Entry]) -> list[Entry] | None:
        if self.failure is not None or any(type(value) is Pending for value, _ in inputs):
            return None
        return self._outputs(inputs)

    def _outputs(self, inputs: Sequence[Entry]) -> list[Entry] | None:
        raise NotImplementedError

    def _count_outputs(self, message: Operation) -> int:
        """0 if the op does not take that many inputs."""
        raise NotImplementedError

    def _validate(self, message: Operation) -> None:
        self._device = self._context.device(message.device)
        self.device_name = str(self._device.name)
        if self.reads_peers or self.consumes_input or message.control_op_ids or has_layouts(message):
            raise InvalidArgumentError("it takes only whole tensors on its own worker, and consumes none")
        if not 0 < (count := self._count_outputs(message)) < 1 << OUTPUT_BITS:
            raise InvalidArgumentError(f"it does not take {len(message.op_inputs)} inputs")
        for position, given in enumerate(message.op_inputs):
            if given.HasField("tensor"):
                self.indirect.append((position, codec.decode_header(given.tensor, self.device_name)))
        self.output_count, self.is_direct = count, not self.indirect


class _Commit(_RecoveryOp):
    """Takes some tensors' old values or journals, and then their new values. Gives all new values, or spoils all."""

    def _count_outputs(self, message: Operation) -> int:
        count, is_odd = divmod(len(message.op_inputs), 2)
        return 0 if is_odd else count

    def _outputs(self, inputs: Sequence[Entry]) -> list[Entry] | None:
        news = list(inputs[self.output_count :])
        return None if any(spec is None for _, spec in news) else news

    def failed(self, failure: Failure, inputs: Sequence[Entry], op_id: int) -> list[Entry]:
        if self.failure is not None:
            return super().failed(failure, inputs, op_id)
        news = inputs[self.output_count :]
        causes = [value for value, _ in news if isinstance(value, Failure)]  # An old value's failure is not to blame.
        failure = min(causes, key=lambda it: it.op_id, default=failure)
        return [_undone(old, new, failure, op_id) for old, new in zip(inputs, news, strict=False)]


def _undone(old: Entry, new: Entry, failure: Failure, op_id: int) -> Entry:
    journal = old[0]
    if not isinstance(journal, Backup):
        return spoil(old, failure, op_id)
    if journal.entry is not None:
        return spoilt_with(journal, failure, op_id)
    outcome = spoil(new, failure, op_id)
    if isinstance(outcome[0], Spoilt):
        outcome[0].backup.patches += journal.patches
        journal.patches.clear()
    return outcome


class _Journal(_RecoveryOp):
    """Copies the part that an ArrayWrite is about to overwrite, and adds it to the tensor's journal.

    It has that op's attrs and inputs, but in place of the value, the journal so far or any tensor to begin one.
    """

    def _count_outputs(self, message: Operation) -> int:
        return int(len(message.op_inputs) >= 3)

    def _validate(self, message: Operation) -> None:
        super()._validate(message)
        x, offset, _, *indices = message.op_inputs
        part = Operation.Input(remote_handle=RemoteTensorHandle())

        def prepared(name: str, inputs: list[Operation.Input], *attrs: str, **flags: bool) -> Prepared:
            operation = Operation(name=name, device=message.device, op_inputs=inputs)
            for attr in filter(message.attrs.__contains__, attrs):
                operation.attrs[attr].CopyFrom(message.attrs[attr])
            for flag, value in flags.items():
                operation.attrs[flag].b = value
            return Prepared(operation, self._context)

        self._view = prepared("ArrayView", [x, offset], "shape", "strides", copy=not indices)
        self._gather = prepared("ArrayGather", [part, *indices], "axis") if indices else None
        self._write = prepared("ArrayWrite", [x, offset, part, *indices], "shape", "strides", "axis")
        self.is_view = True  # It changes nothing, so a chain that ends in the write need not run first.

    def _outputs(self, inputs: Sequence[Entry]) -> list[Entry]:
        x, offset, (journal, _), *indices = inputs
        journal = journal if isinstance(journal, Backup) else Backup(None)
        if journal.entry is None and all(spec is not None for _, spec in inputs):  # Otherwise the write fails too.
            try:
                journal.patches.append(Patch(self._write.run, [offset, self._copy_part(x, offset, indices), *indices]))
            except Exception:
                journal.entry = x  # This reference makes the write work on a copy, or fail.
        return [(journal, spec_of(dtypes.RESOURCE, (), self.device_name))]

    def failed(self, failure: Failure, inputs: Sequence[Entry], op_id: int) -> list[Entry]:
        """If there is no room to park it, the write may still run, and then cannot be undone."""
        if self.failure is not None:
            return super().failed(failure, inputs, op_id)
        return [(Backup(HALF_WRITTEN), spec_of(dtypes.RESOURCE, (), self.device_name))]

    def _copy_part(self, x: Entry, offset: Entry, indices: list[Entry]) -> Entry:
        outputs = self._view.run([x, offset])
        if self._gather and isinstance(outputs, list):
            outputs = self._gather.run([*outputs, *indices])
        if not isinstance(outputs, list):
            raise InvalidArgumentError("its attrs are not those of a write")
        return outputs[0]


class _Recover(_RecoveryOp):
    """Gives a tensor's last good value, and a `Recovery`.

    A second input is an op id. If the first write that failed is no later than that, nothing is restored.
    """

    def _count_outputs(self, message: Operation) -> int:
        return 2 * (len(message.op_inputs) in (1, 2))

    def _outputs(self, inputs: Sequence[Entry]) -> list[Entry]:
        since = inputs[1][0] if len(inputs) > 1 else np.int64(0)
        if not isinstance(since, np.ndarray | np.generic) or since.shape or since.dtype != dtypes.INT64:
            raise InvalidArgumentError("its second input is an int64 scalar")
        entry, recovery = self._recovered(inputs[0], int(since))
        return [entry, (np.array(recovery, np.uint8), spec_of(dtypes.UINT8, (), self.device_name))]

    def _recovered(self, entry: Entry, since: int) -> tuple[Entry, Recovery]:
        if isinstance(entry[0], Spoilt):
            restored = entry[0].backup.restore()
            if entry[0].backup.op_id <= since:
                return entry, Recovery.UNCHANGED
            if restored is HALF_WRITTEN:
                return entry, Recovery.HALF_WRITTEN
            if restored[1] is not None:
                return restored, Recovery.RESTORED
        return entry, Recovery.UNCHANGED


class _RecoverBuffer(_Recover):
    """Likewise for a buffer of PyTorch's, in its turn among the device's operators. It changes the buffer itself."""

    def _validate(self, message: Operation) -> None:
        super()._validate(message)
        self.is_ordered = True

    def strands(self, inputs: Sequence[Entry]) -> set[Hashable]:
        return {(self.device_name, "pytorch")}

    def _recovered(self, entry: Entry, since: int) -> tuple[Entry, Recovery]:
        buffer = entry[0]
        if not isinstance(buffer, Mutable) or buffer.failure is None or buffer.spoilt_by <= since:
            return entry, Recovery.UNCHANGED
        if buffer.is_half_written:
            return entry, Recovery.HALF_WRITTEN
        buffer.failure = None
        return entry, Recovery.RESTORED


RECOVERY_OPS: dict[str, type[Prepared]] = {
    COMMIT: _Commit,
    JOURNAL: _Journal,
    RECOVER: _Recover,
    RECOVER_BUFFER: _RecoverBuffer,
}
