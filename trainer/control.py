"""How ranks hear the daemon's wishes, agree on them, and act at the same step."""

import contextlib
import math
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, get_args

from traind.core.channel import Channel
from traind.core.manifest import Reason
from traind.core.messages import (
    Advanced,
    Beat,
    Copied,
    Grant,
    Obeyed,
    Order,
    Plan,
    Probed,
    RankMessage,
    Signalled,
    Staged,
    Staging,
    Warned,
)
from traind.core.progress import is_multiple
from traind.core.steering import place_of
from traind.trainer.features import probes
from traind.trainer.features.best import note_records
from traind.trainer.job import Job
from traind.trainer.metric_names import MetricNames
from traind.trainer.snapshot.staging import Stager

_BEAT_SECONDS = 0.2
_REASONS = (None, *get_args(Reason))  # in rising order of importance


class Exit(Exception):
    """The ranks have agreed to end, and their last snapshot is staged."""


@dataclass
class _Wanted:
    """A snapshot that is yet to be taken."""

    reason: Reason | None = None
    orders: list[int] = field(default_factory=list)
    wait_until: float | None = None
    """For a scheduled checkpoint: how long training stands still for a free buffer."""


@dataclass(frozen=True)
class _OutOfPatience:
    pass


class Control:
    """Every rank must call `boundary` and `leave` at the same points."""

    def __init__(
        self,
        channel: Channel,
        job: Job,
        stager: Stager,
        signals: list[signal.Signals],
        plan: Plan,
    ) -> None:
        self._channel, self._job, self._stager, self._signals = channel, job, stager, signals
        self._paused = plan.paused
        self.steering = plan.steering
        self._evaluation_orders: list[Order] = []
        self._names = MetricNames(
            job.progress.metrics,
            lambda text: self.report(Warned(text)),
            job.settings.needed_metrics,
        )
        self._leaving = False
        self._blocked = 0.0
        self._slot: int | None = None
        self._wanted: _Wanted | None = None

    def report(self, message: RankMessage) -> None:
        if self._job.group.rank == 0:
            self._channel.send(message)

    def advanced(self, metrics: dict[str, float], samples: int = 0) -> None:
        job = self._job
        if job.hooks.are_present:
            metrics = metrics | job.group.exchange(job.hooks.take_logged())[0]
        metrics = self._names.admit(metrics)
        job.note(metrics)
        if note_records(job.config, job.progress, metrics):
            self.schedule_checkpoint("best")
        self.report(
            Advanced(job.progress, metrics, samples, self._blocked + job.copier.take_waited())
        )
        self._blocked = 0.0
        if samples:
            self._stager.rehearse_once(self._slot)

    @contextlib.contextmanager
    def probing(self, mode: str) -> Iterator[None]:
        job, wanted = self._job, self._job.settings.probes
        is_due = wanted and (
            mode != "train" or is_multiple(job.progress.step + 1, wanted.every_steps)
        )
        step = job.progress.step + (mode == "train")
        probes.start(wanted if is_due else None)
        yield
        if recorded := probes.finish(job.group, step, mode):
            self.report(Probed(recorded))

    def schedule_checkpoint(self, reason: Reason) -> None:
        """Take one at the next boundary between steps."""
        is_late = self._wanted and self._wanted.reason in ("steps", "epochs")
        wanted = self._want(reason)
        if reason in ("best", "milestone"):  # no later step can stand in for these
            wanted.wait_until = math.inf
        elif not is_late and wanted.wait_until is None:
            wanted.wait_until = time.monotonic() + self._job.settings.checkpoint.max_wait_seconds

    @property
    def wants_evaluation(self) -> bool:
        """One was ordered now, or was ordered here before the run went back."""
        progress = self._job.progress
        is_replayed = place_of(progress) in self.steering.evaluations
        return bool(self._evaluation_orders) or (
            is_replayed and progress.evaluated_step != progress.step
        )

    def evaluated(self) -> None:
        """A pause that an order to evaluate has lifted holds again."""
        while self._evaluation_orders:
            while self._evaluation_orders:
                self._obeyed(self._evaluation_orders.pop(0))
            self.boundary()

    def _obeyed(self, order: Order) -> None:
        self.report(Obeyed(order, place_of(self._job.progress)))

    def pause(self) -> None:
        self._paused = True
        self._want("pause")

    def checkpoint_now(self, reason: Reason) -> None:
        """Of the state as it is, however long that waits for a free buffer."""
        self._want(reason).wait_until = math.inf
        self.boundary()

    def leave(self, reason: Reason) -> None:
        """Stage a last snapshot, and raise `Exit`."""
        self._leaving = True
        self._want(reason)
        self.boundary()

    def between_batches(self, may_save: bool) -> None:
        """Of an evaluation. Without `may_save`, all wishes wait for its end."""
        if may_save:
            self.boundary("evaluation")
        else:
            self._job.group.exchange(None)  # rank 0's beat stands for all
            self.report(Beat("evaluation"))

    def boundary(self, phase: Literal["step", "evaluation"] = "step") -> None:
        """Act on all wishes. The state must be one that a resume can go on from."""
        waited = False
        while True:
            self._agree()
            # One that was scheduled for this step waits for the step's evaluation, and has it too.
            if self._wanted and phase != "step" and self._can_wait(self._wanted):
                break
            if self._wanted and self._slot is not None:
                self._stage(self._wanted, self._slot)
            if self._leaving and not self._wanted:
                raise Exit
            needs_buffer = self._wanted and (self._leaving or self._wanted.wait_until is not None)
            if not (needs_buffer or (self._paused and not self._evaluation_orders)):
                break
            self._job.copier.finish()
            # The others wait inside the next collective, which the beat keeps from timing out.
            self.report(Beat(phase, "pause" if self._paused else "buffer"))
            waited = True
            if self._job.group.rank == 0:
                self._channel.poll(_BEAT_SECONDS)
        if waited or phase != "step":
            self.report(Beat(phase))

    def _can_wait(self, wanted: _Wanted) -> bool:
        is_scheduled = wanted.reason in ("steps", "epochs", "milestone", "best")
        return is_scheduled and not (self._paused or self._leaving)

    def _agree(self) -> None:
        news: list[object] = []
        while self._channel.poll():
            news.append(self._channel.receive())
        while self._signals:
            news.append(Signalled(self._signals.pop().name, self._job.group.rank))
        wait_until = self._wanted and self._wanted.wait_until
        if wait_until and self._slot is None and time.monotonic() >= wait_until:
            news.append(_OutOfPatience())
        for items in self._job.group.exchange(news):
            for item in items:
                self._hear(item)

    def _hear(self, item: object) -> None:
        match item:
            case Grant(slot):
                self._slot = slot
                self._stager.prepare(slot)
            case Order(action="resume"):
                self._paused = False
                self._obeyed(item)
            case Order(action="scale"):
                self.steering = self.steering.scaled(self._job.progress.step, item.scale)
                self._obeyed(item)
            case Order(action="evaluate"):
                self._evaluation_orders.append(item)
            case Order(id, action, reason):
                self._paused |= action == "pause"
                self._leaving |= action == "exit"
                self._want(reason).orders.append(id)
            case Signalled():
                if not self._leaving:
                    self._want("preempt")
                self._leaving = True
                self.report(item)
            case _OutOfPatience() if (
                self._wanted and self._wanted.wait_until and self._slot is None
            ):
                self._wanted.wait_until = None
                step = self._job.progress.step
                self.report(
                    Warned(f"storage is behind, so the checkpoint due at step {step} comes later")
                )

    def _want(self, reason: Reason | None) -> _Wanted:
        wanted = self._wanted = self._wanted or _Wanted()
        wanted.reason = max(wanted.reason, reason, key=_REASONS.index)
        return wanted

    def _stage(self, wanted: _Wanted, slot: int) -> None:
        job, started = self._job, time.monotonic()
        self._wanted = self._slot = None
        self.report(Staging(slot))
        job.group.exchange(None)  # the daemon must be told before any rank touches the slot
        self.report(Staged(slot, job.progress, job.origin, wanted.reason, tuple(wanted.orders)))
        self._stager.stage(
            slot, lambda size: self._channel.send(Copied(size, time.monotonic() - started))
        )
        self._blocked += time.monotonic() - started
