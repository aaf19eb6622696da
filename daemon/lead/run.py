"""The live state of a run: what is known about it, and what is wished of it."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Literal

from traind.core.catalog import Checkpoint
from traind.core.config.loading import Config
from traind.core.errors import TraindError, well_formed
from traind.core.journal import Failure, FailureKind, Outcome, now
from traind.core.manifest import Manifest
from traind.core.progress import Progress
from traind.daemon.cluster.roster import Member, Roster
from traind.daemon.lead.accounting import Goodput, Throughput
from traind.daemon.node.node import Node
from traind.daemon.notices.departure import Departure
from traind.daemon.records.records import Records
from traind.daemon.records.status import Phase, State
from traind.daemon.records.tensorboard import TensorBoard

log = logging.getLogger("traind")

_OUTAGE_SECONDS = 3.0


@dataclass
class ReturnWish:
    target: Checkpoint
    is_checked: bool = False
    """Until it is known to be intact, training goes on."""
    error: TraindError | None = None


class Run:
    """Signals and commands write wishes here, the supervisor acts on them, and the API reads."""

    def __init__(
        self,
        config: Config,
        records: Records,
        accept_changes: bool,
        node: Node,
        departure: Departure,
    ) -> None:
        self.config, self.records, self.accept_changes = config, records, accept_changes
        identity, cluster = node.identity, config.settings.cluster
        own = Member(identity.name, identity.order, cluster.ranks_per_node, node.ask)
        self.roster = Roster(own, identity.fewest_nodes, identity.most_nodes, cluster.join_seconds)
        if config.settings.tensorboard:
            records.tensorboard = TensorBoard(records.directory.path / "tensorboard")
        newest = records.catalog.newest
        self.progress = newest.progress if newest else Progress()
        self.origin = records.catalog.last_origin
        """The config and the facts that the run trains with, as last known."""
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
        self.departure = departure
        self.wanted_return: ReturnWish | None = None
        self.is_over = False
        """This daemon has nothing more to tell about it."""
        self.fatal: TraindError | None = None
        self._changed = asyncio.Event()
        self._told_state: State | None = None
        departure.on_notice = self._on_notice
        if departure.since is not None:
            self._on_notice(departure.cause)

    @property
    def state(self) -> State:
        return self.outcome or ("draining" if self.leaving else self.phase)

    @property
    def is_released(self) -> bool:
        pause = self.records.journal.pause
        return pause is not None and pause.release

    @property
    def first_notice(self) -> float | None:
        """When the first of the nodes that train learnt that it has to go."""
        times = [self.departure.since, *(member.leaving_since for member in self.roster.active)]
        return min((since for since in times if since is not None), default=None)

    def lose_soon(self, member: Member, cause: str) -> None:
        if member is self.roster.own:
            self.departure.announce(cause)
        elif member.leaving_since is None:
            log.info("node %s is leaving: %s", member.name, cause)
            member.leaving_since = time.monotonic()
            if member not in self.roster.active:
                member.dismiss("preempted")
            self.wake()

    def _on_notice(self, cause: str) -> None:
        if self.outcome is None:
            log.info("%s: finishing the step, saving and exiting", cause, extra={"is_local": True})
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
        message, traceback = well_formed(message), traceback and well_formed(traceback)
        is_news = not (self.last_error and self.last_error.traceback == traceback)
        self.last_error = Failure(
            kind=kind, message=message, step=step, time=now(), rank=rank, traceback=traceback
        )
        self.records.events.add("failure", step, message, "warning")
        log.warning("%s", f"{message}\n{traceback.rstrip()}" if traceback and is_news else message)

    def fail(self, kind: FailureKind, error: TraindError) -> TraindError:
        """Returns the error that ends the run, for the caller to raise."""
        step = self.progress.step
        self.last_error = Failure(kind=kind, message=str(error), step=step, time=now())
        return error

    async def wait_for_store(self, cause: str) -> None:
        self.note_failure("storage", f"{cause}; waiting for the store")
        await self.unless_leaving(asyncio.sleep(_OUTAGE_SECONDS))

    def clear_failure(self, kind: FailureKind) -> None:
        if self.last_error and self.last_error.kind == kind:
            self.last_error = None

    def wake(self) -> None:
        """Tell those in `changed` and `until` to look again."""
        if self.state != self._told_state:
            self._told_state = self.state
            self.records.events.add("state", self.progress.step, self.state)
        self._changed.set()
        self._changed = asyncio.Event()

    async def changed(self, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds):
                await self._changed.wait()
        except TimeoutError:
            return

    async def unless_leaving(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self.wake())
        await self.until(lambda: task.done() or self.leaving)
        task.cancel()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()
