"""Device names, full or partial, in any of the ways that people type them."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from teletensor.common.errors import InvalidArgumentError

JOB_NAME = re.compile(r"[A-Za-z][\w.-]*", re.ASCII)
_MAX_NAME_CHARS = 1024
_FIELDS = re.compile(
    rf"job:(?P<job>{JOB_NAME.pattern}|\*)"
    r"|replica:(?P<replica>\d{1,9}|\*)"
    r"|task:(?P<task>\d{1,9}|\*)"
    r"|(?:device:)?(?P<kind>cpu|gpu|cuda)(?::(?P<index>\d{1,9}|\*))?",
    re.IGNORECASE | re.ASCII,
)


class DeviceName(NamedTuple):
    """A field that is None matches anything."""

    job: str | None = None
    replica: int | None = None
    task: int | None = None
    kind: str | None = None
    number: int | None = None

    def __str__(self) -> str:
        fields = zip(("job", "replica", "task"), self, strict=False)
        text = "".join(f"/{label}:{value}" for label, value in fields if value is not None)
        return f"{text}/device:{self.kind}:{'*' if self.number is None else self.number}" if self.kind else text

    @property
    def task_name(self) -> str:
        return str(DeviceName(job=self.job, task=self.task))

    @property
    def local_name(self) -> str:
        """The part that is the same in every session, such as "CPU:0"."""
        return f"{self.kind}:{self.number}"

    def over(self, outer: "DeviceName") -> "DeviceName":
        """Fills the fields that this name leaves open from `outer`."""
        return outer._replace(**{field: value for field, value in self._asdict().items() if value is not None})

    def inside(self, scope: "DeviceName") -> "DeviceName":
        """Like `over`, but a name in another job inherits nothing, since that job's tasks are unrelated."""
        return self.over(scope) if None in (self.job, scope.job) or self.job == scope.job else self

    def matches(self, full: "DeviceName") -> bool:
        return self.over(full) == full

    def first_match(self, devices: Iterable["DeviceName"]) -> "DeviceName":
        known = list(devices)
        for device in known:
            if self.matches(device):
                return device
        raise InvalidArgumentError(f"No device matches {str(self)!r}. The devices are: {', '.join(map(str, known))}.")


@functools.lru_cache(maxsize=1024)
def parse_device_name(text: str) -> DeviceName:
    if len(text) > _MAX_NAME_CHARS:  # The cache would keep a huge name alive after its session.
        raise InvalidArgumentError(f"a device name has at most {_MAX_NAME_CHARS} characters, not {len(text):,}")
    found: dict[str, str] = {}
    for part in filter(None, "".join(text.split()).split("/")):
        match = _FIELDS.fullmatch(part)
        fields = {name: value for name, value in match.groupdict().items() if value} if match else {}
        if not fields or fields.keys() & found.keys():
            raise InvalidArgumentError(
                f"{text!r:.100} is not a device name: {part!r:.40} is {'given twice' if fields else 'not understood'}. "
                "Names look like '/job:worker/task:1/device:CPU:0', and any part may be left out."
            )
        found |= fields
    found = {name: value for name, value in found.items() if value != "*"}
    replica, task, number = (int(found[name]) if name in found else None for name in ("replica", "task", "index"))
    kind = found["kind"].upper().replace("CUDA", "GPU") if "kind" in found else None
    return DeviceName(found.get("job"), replica, task, kind, number)
