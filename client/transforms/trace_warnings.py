"""Tells the user when a `tt.function` is not what it seems: one message per call, with the effects of the function."""

import logging

from teletensor.client.support import callsite

_REPEATS_BEFORE_WARNING = 3  # The first calls may only fill the function's caches.
_REPEATS_BEFORE_THREADS_ARE_LOGGED = 5
_REPLAYS_TO_FORGIVE = 64

log = logging.getLogger("teletensor")


class TraceWarning(UserWarning):
    """A `tt.function` keeps being traced, is called as it is, or reads something whose changes would go unnoticed."""


class Advice:
    """Says each kind of thing once per function."""

    def __init__(self, name: str) -> None:
        self._name = f"The tt.function {name!r}"
        self._said: set[str] = set()
        self._debt = 0.0  # A trace adds to it, and a replay takes from it.
        self._shared_traces = 0

    def note_replay(self) -> None:
        if self._debt > 0:
            self._debt = max(0, self._debt - 1 / _REPLAYS_TO_FORGIVE)

    def note_retrace(self, cause: str, patience: int) -> None:
        """`patience` is how many such traces in a row an ordinary program may need as it starts."""
        self._debt += 1 / patience
        if self._debt >= 1:
            self._warn("retraces", f"keeps being traced, which is slower than a plain call, because {cause}.")

    def note_own_change(self, path: str, repeats: int) -> None:
        if repeats >= _REPEATS_BEFORE_WARNING:
            self.warn_of_impurity(f"changes `{path}`, which it also reads. Keep that in a tensor, updated in place")

    def warn_of_impurity(self, cause: str) -> None:
        self._warn("retraces", f"is traced anew on each call, which is slower than a plain call, because it {cause}.")

    def warn_of_plain_call(self, cause: str, was_traced: bool) -> None:
        repeat = " A trace has just shown that, so its Python code up to there runs twice in this call." * was_traced
        self._warn("plain call", f"is called as it is, one op at a time, because {cause}.{repeat}")

    def warn_of_blind_spot(self, cause: str) -> None:
        self._warn("blind spot", f"may give stale results, because it {cause}.")

    def note_other_threads(self) -> None:
        self._shared_traces += 1
        if self._shared_traces == _REPEATS_BEFORE_THREADS_ARE_LOGGED:
            log.warning(
                "%s is traced anew on each call, because other threads use its tensors while it is being traced. "
                "Call it once before they start.",
                self._name,
            )

    def note_skipped_tally(self, path: str) -> None:
        """It is logged, and is no warning, because programs count their traces this way on purpose."""
        if "tally" not in self._said:
            self._said.add("tally")
            log.warning(
                "%s, called at %s, adds to `%s` only when it is traced. To count calls, do that outside.",
                *(self._name, callsite.describe(callsite.caller()), path),
            )

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            callsite.warn(TraceWarning(f"{self._name} {message}"))
