"""The names of the ops that keep and restore last good values. docs/protocol.md describes each."""

import enum

COMMIT = "teletensor::commit"
JOURNAL = "teletensor::journal"
RECOVER = "teletensor::recover"
RECOVER_BUFFER = "teletensor::recover_buffer"


class Recovery(enum.IntEnum):
    """What became of a tensor that was to be recovered."""

    UNCHANGED = 0
    RESTORED = 1
    HALF_WRITTEN = 2
