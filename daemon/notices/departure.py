"""The notice that this node is about to go, from a signal or from a watcher."""

import time

from traind.core.callback import Callback


class Departure:
    def __init__(self, grace_seconds: float | None) -> None:
        self._grace_seconds = grace_seconds
        self._cut: str | None = None
        self.since: float | None = None
        self.cause = ""
        self.on_notice = Callback[[str]]()

    def announce(self, cause: str) -> None:
        if self.since is None:
            self.since, self.cause = time.monotonic(), cause
            self.on_notice(cause)

    def cut_short(self, cause: str) -> None:
        self._cut = cause

    def is_overdue(self, now: float) -> bool:
        grace = self._grace_seconds
        return grace is not None and self.since is not None and now > self.since + grace

    def cut(self, now: float) -> str | None:
        """Why the daemon must exit at once, saved or not."""
        return self._cut or ("recovery.grace_seconds ran out" if self.is_overdue(now) else None)
