"""The epoch loop. Every rank runs it.

Where it stands is wholly in `job.progress`, so a new process enters it at any boundary as if it
had been here all along.
"""

from collections.abc import Sequence

from traind.core.progress import Detour
from traind.trainer.control import Control
from traind.trainer.divergence import pass_over_batch, respond_to_bad_batch
from traind.trainer.evaluation import evaluate
from traind.trainer.job import Job
from traind.trainer.step import BadBatch, advance_scheduler, train_step


def train(job: Job, control: Control, detours: Sequence[Detour] = ()) -> None:
    """Train until the run is complete or the ranks agree to leave. Both end in `Exit`."""
    progress, checkpoint = job.progress, job.settings.checkpoint
    while not job.is_complete:
        control.boundary()
        step, epoch = progress.step, progress.epoch

        if not job.epoch_is_used_up and not _evaluation_is_owed(job):
            _use_next_batch(job, control, detours)
        if _evaluation_is_owed(job):
            _evaluate(job, control)
        if job.epoch_is_used_up:
            _end_epoch(job, control)

        if job.is_complete:
            break
        if progress.epoch > epoch and _is_multiple(progress.epoch, checkpoint.every_epochs):
            control.schedule_checkpoint("epochs")
        elif progress.step > step and _is_multiple(progress.step, checkpoint.every_steps):
            control.schedule_checkpoint("steps")

    _evaluate(job, control)
    progress.finished = True
    control.leave("final")


def _use_next_batch(job: Job, control: Control, detours: Sequence[Detour]) -> None:
    if any(detour.covers(job.progress) for detour in detours):
        pass_over_batch(job, control)
        return
    batch = job.data.next_batch(job.progress)
    outcome = train_step(job, batch)
    if isinstance(outcome, BadBatch):
        respond_to_bad_batch(job, control, outcome)
    else:
        control.advanced(outcome, batch.size)


def _evaluation_is_owed(job: Job) -> bool:
    progress, every = job.progress, job.settings.eval
    ends_epoch = job.epoch_is_used_up and _is_multiple(progress.epoch + 1, every.every_epochs)
    due = ends_epoch or _is_multiple(progress.step, every.every_steps)
    return due and job.data.val_samples > 0 and progress.evaluated_step != progress.step


def _evaluate(job: Job, control: Control) -> None:
    if job.data.val_samples and job.progress.evaluated_step != job.progress.step:
        metrics = evaluate(job, between_batches=lambda: control.boundary("evaluation"))
        job.progress.evaluated_step = job.progress.step
        control.advanced(metrics)


def _end_epoch(job: Job, control: Control) -> None:
    metrics = job.epoch_means.close()
    job.progress.epoch += 1
    job.progress.position = 0
    advance_scheduler(job, "epoch", metrics)
    control.advanced(metrics)


def _is_multiple(count: int, every: int | None) -> bool:
    return every is not None and count > 0 and count % every == 0
