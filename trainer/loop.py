"""The epoch loop. Every rank runs it.

Where it stands is wholly in `job.progress`, so a new process enters it at any boundary as if it
had been here all along.
"""

from traind.core import retention
from traind.core.manifest import Reason
from traind.core.progress import is_multiple
from traind.worker.session import Control
from traind.trainer.divergence import fail_untrained, pass_over_batch, respond_to_bad_batch
from traind.trainer.evaluation import evaluate
from traind.trainer.gradient import BadBatch
from traind.trainer.job import Job
from traind.trainer.step import advance_schedulers, train_step


def train(job: Job, control: Control) -> None:
    """Train until the run is complete or the ranks agree to leave. Both end in `Exit`."""
    progress = job.progress
    while not job.is_complete:
        control.boundary()
        if control.wants_evaluation and "val" in job.data.held_out:
            if progress.evaluated_step != progress.step:
                _evaluate(job, control, "val")
            control.evaluated()
            continue
        step, epoch = progress.step, progress.epoch
        if not job.epoch_is_used_up and not _validation_is_due(job):
            _use_next_batch(job, control)
        if reason := progress.step > step and _checkpoint_for_step(job):
            control.schedule_checkpoint(reason)
        if _validation_is_due(job):
            _evaluate(job, control, "val")
        if job.epoch_is_used_up:
            _end_epoch(job, control)
        if reason := progress.epoch > epoch and _checkpoint_for_epoch(job):
            control.schedule_checkpoint(reason)

    if progress.step == 0:
        fail_untrained(job, control)
    if progress.evaluated_step != progress.step:
        _evaluate(job, control, "val")
    control.evaluated()
    _evaluate(job, control, "test")
    job.hooks.call("after_run", job.task.model, metrics=progress.metrics)
    control.advanced({})
    progress.finished = True
    control.leave("final")


def _use_next_batch(job: Job, control: Control) -> None:
    progress, model = job.progress, job.task.model
    if not progress.epoch_started:
        progress.epoch_started = True
        job.hooks.call("before_epoch", model)
    if control.steering.leaves_out(progress):
        progress.streak_position = None
        pass_over_batch(job, control, job.data.train.pass_over(progress))
        return
    batch = job.data.train.next_batch(progress)
    if batch.size == 0:  # a stream has run out
        return
    with control.probing("train"):
        job.hooks.call("before_step", model)
        outcome = train_step(job, batch, control.steering.scale_at(progress.step))
        if not isinstance(outcome, BadBatch):
            job.hooks.call("after_step", model, metrics=outcome)
    if isinstance(outcome, BadBatch):
        respond_to_bad_batch(job, control, outcome, batch.size)
    else:
        control.advanced(outcome, batch.size)


def _evaluate(job: Job, control: Control, split: str) -> None:
    if split in job.data.held_out:
        metrics = evaluate(job, split, control)
        if split == "val":
            job.progress.evaluated_step = job.progress.step
        control.advanced(metrics)


def _end_epoch(job: Job, control: Control) -> None:
    progress, metrics = job.progress, job.epoch_means.close()
    job.hooks.call("after_epoch", job.task.model, metrics=metrics)
    progress.epoch, progress.position, progress.epoch_started = progress.epoch + 1, 0, False
    advance_schedulers(job, "epoch", metrics)
    control.advanced(metrics)


def _validation_is_due(job: Job) -> bool:
    progress, every = job.progress, job.settings.eval
    ends_epoch = job.epoch_is_used_up and is_multiple(progress.epoch + 1, every.every_epochs)
    due = ends_epoch or is_multiple(progress.step, every.every_steps)
    return due and "val" in job.data.held_out and progress.evaluated_step != progress.step


def _checkpoint_for_step(job: Job) -> Reason | None:
    policy = job.settings.checkpoint
    is_floor = job.progress.step == job.progress.floor_step
    if is_floor or retention.is_milestone_step(job.progress, policy):
        return "milestone"
    return "steps" if is_multiple(job.progress.step, policy.every_steps) else None


def _checkpoint_for_epoch(job: Job) -> Reason | None:
    policy = job.settings.checkpoint
    if retention.is_milestone_epoch(job.progress, policy):
        return "milestone"
    return "epochs" if is_multiple(job.progress.epoch, policy.every_epochs) else None
