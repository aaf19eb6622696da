"""One attempt: the time from starting a set of ranks until they are gone, for whatever reason."""

import logging
import time
from dataclasses import dataclass
from typing import Literal

from traind.core import messages as m
from traind.core import process
from traind.core.progress import Progress
from traind.daemon.journal import Pause
from traind.daemon.link import ChildDied
from traind.daemon.node import Node
from traind.daemon.orders import Answer
from traind.daemon.policies import Watchdog
from traind.daemon.ranks import Ranks
from traind.daemon.run import Run

log = logging.getLogger("traind")

TICK_SECONDS = 0.05
_LONGEST_TICK_SECONDS = 1.0
_ECHO_SECONDS = 1.0
_CLEAN_UP_SECONDS = 5.0


@dataclass(frozen=True)
class Left:
    """The ranks staged a last snapshot and left, or were not needed any more."""


@dataclass(frozen=True)
class Broke:
    kind: Literal["usage", "damage", "crash", "hang"]
    message: str
    rank: int | None = None
    traceback: str | None = None


Ending = Left | Broke | m.Diverged


class Attempt:
    def __init__(self, run: Run, node: Node, launch: m.Launch) -> None:
        self._run, self._node, self._launch = run, node, launch
        self._ranks = Ranks(node.buffers, self._hear)
        self._watchdog = Watchdog(run.config.settings.recovery.deadlines, _LONGEST_TICK_SECONDS)
        self.was_ready = False
        self._ending: Ending | None = None
        self._end_at = 0.0
        self._divergence: m.Diverged | None = None
        self._done: set[int] = set()
        self._told_to_exit = False

    async def run(self) -> Ending:
        run, node = self._run, self._node
        try:
            await self._ranks.start(node.forker, self._launch)
            node.orders.connect(self._ranks.send)
            last_tick = time.monotonic()
            while self._ending is None or time.monotonic() < self._end_at:
                self._grant()
                await run.changed(TICK_SECONDS)
                self._watchdog.tick(time.monotonic() - last_tick)
                last_tick = time.monotonic()
                if self._ending is None:
                    await self._look()
        except ChildDied as error:
            self._ending = Broke("crash", str(error))
        finally:
            node.orders.connect(None)
            await self._ranks.end()
            node.slots.revoke()
            run.workers.clear()
            run.wake()
        return self._divergence or self._ending

    def _end(self, ending: Ending, after: float = 0.0) -> None:
        """The first cause counts, except that an echo gives way to what caused it."""
        if self._ending is None or (isinstance(self._ending, Broke) and self._end_at and not after):
            self._ending = ending
            self._end_at = time.monotonic() + after if after else 0.0
            self._run.wake()

    def _grant(self) -> None:
        if (slot := self._node.slots.grant()) is not None:
            self._ranks.send(m.Grant(slot))

    async def _look(self) -> None:
        """Act on wishes and on the clock."""
        run, watchdog = self._run, self._watchdog
        grace = run.config.settings.recovery.grace_seconds
        waited = 0.0 if run.preempted_at is None else time.monotonic() - run.preempted_at
        if run.fatal or ((run.leaving or run.is_released) and not self.was_ready):
            self._end(Left())
        elif self._ranks.launcher_is_dead:
            self._end(Broke("crash", "the launcher died"))
        elif grace is not None and waited > grace / 2:
            self._end(Broke("hang", "the ranks did not stop within half of recovery.grace_seconds"))
        elif watchdog.is_hung(preempted=run.preempted_at is not None and grace is None):
            cause = (
                f"the ranks hang: no sign of life for {watchdog.silence:.0f} s ({watchdog.phase})"
            )
            self._end(Broke("hang", cause, traceback=await self._ranks.collect_stacks(run.workers)))
        elif run.leaving or run.is_released:
            if not self._told_to_exit:
                self._told_to_exit = True
                self._node.orders.issue("exit", run.leaving or "pause")
        elif self.was_ready:
            self._node.ask_for_due_snapshot()

    def _hear(self, rank: int, message: object) -> None:
        run, node = self._run, self._node
        if rank == 0:
            self._watchdog.heard()
        match message:
            case m.Advanced(progress, metrics, samples):
                self._on_advance(progress, metrics, samples)
            case m.Beat(phase, waiting):
                self._on_beat(phase, waiting)
            case m.Probed(probes):
                run.records.add_probes(probes)
                node.flush_soon()
            case m.Staging(slot):
                node.slots.overwriting(slot)
            case m.Staged():
                run.progress = message.progress
                run.goodput.spend("blocked", at_most=message.seconds)
                node.take_snapshot(message)
                self._grant()
            case m.Resumed(order):
                run.phase = "running"
                node.orders.answer([order], Answer(run.progress.step))
            case m.Started(pid):
                run.workers[rank] = pid
            case m.Ready(progress, notes):
                self._on_ready(progress, notes)
            case m.Signalled(name):
                run.preempt(f"{name} reached a rank")
            case m.Deferred(step):
                log.warning("storage is behind, so the checkpoint due at step %d comes later", step)
            case m.Diverged():
                self._on_divergence(message)
            case m.Done():
                self._done.add(rank)
                self._end(Left(), after=_CLEAN_UP_SECONDS)
                if len(self._done) == len(node.buffers):
                    self._end_at = 0.0
                    run.wake()
            case m.Failed("peer", cause, trace):
                self._end(
                    Broke("crash", f"rank {rank} failed: {cause}", rank, trace), _ECHO_SECONDS
                )
            case m.Failed("crash", cause, trace):
                self._end(Broke("crash", f"rank {rank} failed: {cause}", rank, trace))
            case m.Failed("usage" | "damage" as kind, cause):
                self._end(Broke(kind, cause, rank))
            case m.RankExited(dead, code) if self._end_at or self._ending is None:
                cause = f"rank {dead} {process.describe_exit(code)}"
                self._end(Broke("crash", cause, dead, self._ranks.stack(dead) or None))

    def _on_ready(self, progress: Progress, notes: tuple[str, ...]) -> None:
        run, resume = self._run, self._launch.resume
        self.was_ready = True
        self._watchdog.heard("step")
        run.progress = progress
        run.phase = "paused" if self._launch.paused else "running"
        run.records.rewind(progress.step)
        run.records.claim()
        run.goodput.switch("paused" if self._launch.paused else "useful")
        run.throughput.restart()
        self._node.flush_soon()
        place = f"step {progress.step} of {progress.total_steps or '?'}"
        if resume is None:
            log.info("starting at %s", place)
        else:
            source = "memory" if isinstance(resume, m.FromMemory) else f"checkpoint {resume.id}"
            log.info("resumed at %s from %s", place, source)
        if self._launch.paused:
            log.info("the run is paused; `traind resume` goes on")
        if (detours := self._launch.detours) and not run.restarts:
            log.warning(
                "after a rollback to step %d, this run leaves out the data from there to sample %d "
                "of epoch %d. To train on all of it, start a new run with another run_dir",
                *(detours[-1].step, detours[-1].position, detours[-1].epoch),
            )
        for note in notes:
            log.warning("%s", note)

    def _on_advance(self, progress: Progress, metrics: dict[str, float], samples: int) -> None:
        run = self._run
        is_new = (
            progress.step > run.furthest_step if samples else progress.step >= run.furthest_step
        )
        run.goodput.activity = "useful" if is_new else "replayed"
        run.goodput.spend(run.goodput.activity)
        run.progress, run.furthest_step = progress, max(run.furthest_step, progress.step)
        run.records.add_metrics(progress.step, metrics)
        if samples:
            run.throughput.stepped(samples)
        self._watchdog.heard("step")
        self._node.clock.advanced()
        run.on_metrics(metrics)

    def _on_beat(self, phase: str, waiting: Literal["pause", "buffer"] | None) -> None:
        run = self._run
        self._watchdog.heard(phase)
        if run.goodput.activity == "paused":
            run.throughput.restart()
        if waiting:
            run.goodput.switch("paused" if waiting == "pause" else "blocked")
        elif run.goodput.activity in ("paused", "blocked"):
            run.goodput.switch("useful")
        run.phase = "paused" if waiting == "pause" else "running"

    def _on_divergence(self, diverged: m.Diverged) -> None:
        if diverged.action in ("rollback", "fail"):
            self._divergence = diverged  # the ranks are leaving
            return
        then = "skipped the batch" + (" and paused" if diverged.action == "pause" else "")
        message = f"after step {diverged.progress.step} {diverged.cause}: {then}"
        self._run.note_failure("divergence", message)
        if diverged.action == "pause":
            self._run.records.record(Pause())
            self._node.flush_soon()
