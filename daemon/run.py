"""The live state of a run: what is known about it, and what is wished of it."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Literal

from traind.core.config.loading import Config
from traind.core.errors import TraindError
from traind.core.manifest import Manifest
from traind.core.progress import Progress
from traind.daemon.accounting import Goodput, Throughput
from traind.daemon.journal import Failure, FailureKind, Outcome, now
from traind.daemon.records import Records
from traind.daemon.tensorboard import TensorBoard

log = logging.getLogger("traind")

Phase = Literal["starting", "running", "paused", "recovering"]
State = Literal[Phase, "draining", Outcome]


class Run:
    """Signals and commands write wishes here, the supervisor acts on them, and the API reads."""

    def __init__(self, config: Config, records: Records, accept_changes: bool) -> None:
        self.config, self.records, self.accept_changes = config, records, accept_changes
        if config.settings.tensorboard:
            records.tensorboard = TensorBoard(records.directory.path / "tensorboard")
        newest = records.catalog.newest
        self.progress = newest.progress if newest else Progress()
        self.furthest_step = self.progress.step
        self.phase: Phase = "starting"
        self.outcome: Outcome | None = None
        self.workers: dict[int, int] = {}
        """Pids by rank."""
        self.restarts = 0
        self.last_error: Failure | None = None
        self.goodput = Goodput(records.goodput)
        self.throughput = Throughput()
        self.on_metrics: Callable[[dict[str, float]], None] = lambda _: None
        self.on_commit: Callable[[Manifest], None] = lambda _: None

        self.leaving: Literal["stop", "preempt"] | None = None
        self.preempted_at: float | None = None
        self.fatal: TraindError | None = None
        self._changed = asyncio.Event()

    @property
    def state(self) -> State:
        return self.outcome or ("draining" if self.leaving else self.phase)

    @property
    def is_released(self) -> bool:
        pause = self.records.journal.pause
        return pause is not None and pause.release

    def preempt(self, cause: str) -> None:
        if self.preempted_at is None and self.outcome is None:
            log.info("%s: finishing the step, saving and exiting", cause)
            self.preempted_at = time.monotonic()
            self.leaving = self.leaving or "preempt"
            self.wake()

    def abort(self, error: TraindError) -> None:
        """End the run without another write to the store."""
        self.fatal = error
        self.wake()

    def note_failure(
        self, kind: FailureKind, message: str, rank: int | None = None, traceback: str | None = None
    ) -> None:
        step = self.progress.step
        self.last_error = Failure(
            kind=kind, message=message, step=step, time=now(), rank=rank, traceback=traceback
        )
        log.warning("%s", f"{message}\n{traceback.rstrip()}" if traceback else message)

    def clear_failure(self, kind: FailureKind) -> None:
        if self.last_error and self.last_error.kind == kind:
            self.last_error = None

    def wake(self) -> None:
        """Tell those in `changed` and `until` to look again."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def changed(self, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds):
                await self._changed.wait()
        except TimeoutError:
            return

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()
