"""The notice that this node is about to go, from a signal such as SIGTERM or from a watcher."""

import asyncio
import signal
import time

from traind.core import process
from traind.core.callback import Callback


class Departure:
    """Whether this node has been told to go, since when, and whether its time is up.

    Signals and watchers call `announce`. The first notice starts the drain through `on_notice`,
    which is `drain` in `lead/run.py` on the leader, and `Follower._on_notice` on a follower.
    """

    def __init__(self, grace_seconds: float | None) -> None:
        self._grace_seconds = grace_seconds
        self._interrupts = 0
        self.since: float | None = None
        self.cause = ""
        self.on_notice = Callback[[str]]()

    def handle_signals(self) -> None:
        """From now on SIGTERM, SIGINT, SIGHUP and SIGUSR1 are notices."""
        loop = asyncio.get_running_loop()
        process.on_preemption(lambda received: loop.call_soon_threadsafe(self._on_signal, received))

    def _on_signal(self, received: signal.Signals) -> None:
        if received == signal.SIGINT:
            self._interrupts += 1
            self.announce("Ctrl-C (press it again to exit at once)")
        else:
            self.announce(received.name)

    def announce(self, cause: str) -> None:
        """Start the drain. A later notice changes nothing."""
        if self.since is None:
            self.since, self.cause = time.monotonic(), cause
            self.on_notice(cause)

    def is_overdue(self, now: float) -> bool:
        grace = self._grace_seconds
        return grace is not None and self.since is not None and now > self.since + grace

    def reason_to_exit_now(self) -> str | None:
        """Why the daemon must give up the drain and exit, whether or not the run is saved."""
        if self._interrupts > 1:
            return "a second Ctrl-C"
        return "recovery.grace_seconds ran out" if self.is_overdue(time.monotonic()) else None
