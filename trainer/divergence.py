"""What ranks do about a batch whose loss or gradient is not finite."""

import dataclasses

from traind.core.messages import Diverged
from traind.trainer.control import Control, Exit
from traind.trainer.data.stream import StreamFeed
from traind.trainer.gradient import BadBatch
from traind.trainer.job import Job


def respond_to_bad_batch(job: Job, control: Control, bad: BadBatch, size: int) -> None:
    progress, recovery = job.progress, job.settings.recovery
    streak = progress.bad_streak
    if bad.overflow:
        pass_over_batch(job, control, size, streak)
        return
    action = recovery.on_nonfinite
    if action == "skip" and streak >= recovery.max_skips:
        action = "rollback"
    past_batch = dataclasses.replace(progress, position=progress.position + size)
    control.report(Diverged(past_batch, bad.cause, action))
    if action == "fail" and not isinstance(job.data.train, StreamFeed):
        control.leave("failure")  # a stream has moved on, so its state before the batch is gone
    if action in ("rollback", "fail"):
        raise Exit
    pass_over_batch(job, control, size, streak + 1)
    if action == "pause":
        control.pause()


def pass_over_batch(job: Job, control: Control, size: int, bad_streak: int = 0) -> None:
    """Move past the data. The step count, the schedule and the EMA stay where they are."""
    if size:
        progress = job.progress
        progress.position += size
        progress.skipped_batches += 1
        progress.bad_streak = bad_streak
        control.advanced({"train/skipped_batches": progress.skipped_batches})


def fail_untrained(job: Job, control: Control) -> None:
    cause = "the data has run out, and no batch had a finite loss and gradient"
    control.report(Diverged(job.progress, cause, "fail"))
    raise Exit
