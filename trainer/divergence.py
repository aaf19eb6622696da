"""What ranks do about a batch whose loss or gradient is not finite."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator

from traind.core.progress import Progress
from traind.trainer.data.stream import StreamFeed
from traind.trainer.gradient import BadBatch
from traind.trainer.job import Job
from traind.trainer.reporting import report
from traind.worker.session import Session

_SKIPPED = "train/skipped_batches"


def respond_to_bad_batch(job: Job, session: Session, bad: BadBatch, size: int) -> None:
    progress, recovery = job.progress, job.settings.recovery
    streak = progress.bad_streak
    if bad.overflow:
        progress.streak_position = None
        pass_over_batch(job, session, size, streak)
        return
    action = recovery.on_nonfinite
    if action == "skip" and streak >= recovery.max_skips:
        action = "rollback"
    # A stream has moved on, and an earlier optimizer or a hook may have changed its state.
    is_stream = isinstance(job.data.train, StreamFeed)
    left_no_trace = not (is_stream or bad.is_partial or job.hooks.may_remember("before_step"))
    if streak == 0 or not left_no_trace:
        progress.streak_position = progress.position if left_no_trace else None
    past_batch = dataclasses.replace(progress, position=progress.position + size)
    session.report_divergence(past_batch, bad.cause, action)

    if action == "fail" and not left_no_trace:
        session.abandon()
    if action in ("fail", "rollback"):
        if progress.streak_position is None:
            pass_over_batch(job, session, size, streak + 1)
        with _before_the_streak(progress):
            session.leave("failure")
    if action == "skip" and progress.streak_position is not None:
        _save_before_an_epochs_end(job, session, past_batch)
    pass_over_batch(job, session, size, streak + 1)
    if action == "pause":
        progress.streak_position = None  # whoever resumes the run has accepted the skip
        session.pause()


def _save_before_an_epochs_end(job: Job, session: Session, past_batch: Progress) -> None:
    """Take a checkpoint from before the streak, if this bad batch is the epoch's last.

    The epoch's hooks, schedulers and validation would put that state out of reach.
    """
    if job.data.train.is_used_up(past_batch):
        with _before_the_streak(job.progress):
            session.schedule_checkpoint("failure")
            session.boundary()
        job.progress.streak_position = None


@contextlib.contextmanager
def _before_the_streak(progress: Progress) -> Iterator[None]:
    """Take the skips back for a checkpoint, from which mended code will train on those batches."""
    now = copy.deepcopy(vars(progress))
    if progress.streak_position is not None:
        progress.position, progress.streak_position = progress.streak_position, None
        progress.skipped_batches -= progress.bad_streak
        progress.bad_streak = 0
        progress.metrics.pop(_SKIPPED, None)
        progress.metrics |= {_SKIPPED: progress.skipped_batches} if progress.skipped_batches else {}
    yield
    vars(progress).update(now)


def pass_over_batch(job: Job, session: Session, size: int, bad_streak: int = 0) -> None:
    """Move past the data. The step count, the schedule and the EMA stay where they are."""
    if size:
        progress = job.progress
        progress.position += size
        progress.skipped_batches += 1
        progress.bad_streak = bad_streak
        report(job, session, {_SKIPPED: progress.skipped_batches})


def fail_untrained(job: Job, session: Session) -> None:
    cause = "the data has run out, and no batch had a finite loss and gradient"
    session.report_divergence(job.progress, cause, "fail")
    session.abandon()
