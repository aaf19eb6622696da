"""What ranks do about a batch whose loss or gradient is not finite."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator

from traind.core.messages import Diverged
from traind.core.progress import Progress
from traind.worker.session import Control, Exit
from traind.trainer.data.stream import StreamFeed
from traind.trainer.gradient import BadBatch
from traind.trainer.job import Job

_SKIPPED = "train/skipped_batches"


def respond_to_bad_batch(job: Job, control: Control, bad: BadBatch, size: int) -> None:
    progress, recovery = job.progress, job.settings.recovery
    streak = progress.bad_streak
    if bad.overflow:
        progress.streak_position = None
        pass_over_batch(job, control, size, streak)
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
    control.report(Diverged(past_batch, bad.cause, action))

    if action == "fail" and not left_no_trace:
        raise Exit  # the daemon saves its newest snapshot
    if action in ("fail", "rollback"):
        if progress.streak_position is None:
            pass_over_batch(job, control, size, streak + 1)
        with _before_the_streak(progress):
            control.leave("failure")
    if action == "skip" and progress.streak_position is not None:
        _save_before_an_epochs_end(job, control, past_batch)
    pass_over_batch(job, control, size, streak + 1)
    if action == "pause":
        progress.streak_position = None  # whoever resumes the run has accepted the skip
        control.pause()


def _save_before_an_epochs_end(job: Job, control: Control, past_batch: Progress) -> None:
    """Its hooks, schedulers and validation would put the state before the streak out of reach."""
    if job.data.train.is_used_up(past_batch):
        with _before_the_streak(job.progress):
            control.checkpoint_now("failure")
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


def pass_over_batch(job: Job, control: Control, size: int, bad_streak: int = 0) -> None:
    """Move past the data. The step count, the schedule and the EMA stay where they are."""
    if size:
        progress = job.progress
        progress.position += size
        progress.skipped_batches += 1
        progress.bad_streak = bad_streak
        control.advanced({_SKIPPED: progress.skipped_batches})


def fail_untrained(job: Job, control: Control) -> None:
    cause = "the data has run out, and no batch had a finite loss and gradient"
    control.report(Diverged(job.progress, cause, "fail"))
    raise Exit
