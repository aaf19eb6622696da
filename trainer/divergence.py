"""What ranks do about a batch whose loss or gradient is not finite."""

import dataclasses

from traind.core.messages import Diverged
from traind.trainer.control import Control, Exit
from traind.trainer.job import Job
from traind.trainer.step import BadBatch


def respond_to_bad_batch(job: Job, control: Control, bad: BadBatch) -> None:
    progress, recovery = job.progress, job.settings.recovery
    streak = progress.bad_streak
    if bad.overflow:
        pass_over_batch(job, control, streak)
        return
    action = recovery.on_nonfinite
    if action == "skip" and streak >= recovery.max_skips:
        action = "rollback"
    past_batch = progress.position + job.data.batching.size_at(progress.position)
    control.report(Diverged(dataclasses.replace(progress, position=past_batch), bad.cause, action))
    if action == "rollback":
        raise Exit  # the daemon starts new ranks at an earlier step
    if action == "fail":
        control.leave("failure")
    pass_over_batch(job, control, streak + 1)
    if action == "pause":
        control.pause()


def pass_over_batch(job: Job, control: Control, bad_streak: int = 0) -> None:
    """Move past the data. The step count and the schedule stay where they are."""
    progress = job.progress
    progress.position += job.data.batching.size_at(progress.position)
    progress.skipped_batches += 1
    progress.bad_streak = bad_streak
    control.advanced({"train/skipped_batches": progress.skipped_batches})
