"""The worker's log, as text or JSON. Text from clients is escaped, and a slow reader cannot block the worker."""

import json
import logging
import select
import traceback
from datetime import UTC, datetime
from typing import Any, TextIO

from teletensor.common.text import printable

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "asctime", "message"}


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))

    def formatException(self, ei: Any) -> str:
        """Escapes everything but the stack frames, which quote only our own source."""
        parts = (part.strip("\n") for part in traceback.format_exception(*ei))
        return "\n".join(part if part.startswith('  File "') else printable(part) for part in parts)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        line |= {name: value for name, value in vars(record).items() if name not in _STANDARD_FIELDS}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class _Handler(logging.StreamHandler[TextIO]):
    """Drops lines while stderr is full, as with a pipe that nobody reads, and later logs how many it dropped."""

    _dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        if not select.select([], [self.stream], [], 0)[1]:
            self._dropped += 1
            return
        if lines := self._dropped:
            self._dropped = 0
            facts = {"name": __name__, "levelname": "WARNING", "event": "log_dropped", "lines": lines}
            super().emit(logging.makeLogRecord(facts | {"msg": f"Dropped {lines} lines while stderr was full"}))
        super().emit(record)


FORMATS = {"text": _TextFormatter("%(asctime)s %(message)s"), "json": _JsonFormatter()}


def log_to_stderr(level: int | str, format: str = "text") -> None:
    handler = _Handler()
    handler.setFormatter(FORMATS[format])
    logging.basicConfig(level=level, handlers=[handler])
    logging.captureWarnings(True)
