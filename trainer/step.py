"""One optimizer update."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Literal

from traind.core.errors import suggestion
from traind.trainer.data import Batch
from traind.trainer.job import OPTIMIZER, Job
from traind.trainer.metrics import Sums, means, merge
from traind.trainer.seeding import seed_at


@dataclass(frozen=True)
class BadBatch:
    """No update was made, and the buffers are as they were."""

    cause: str
    overflow: bool = False
    """Only the fp16 loss scale was too high, and it has been lowered."""


def train_step(job: Job, batch: Batch) -> dict[str, float] | BadBatch:
    """Take a step, and return its metrics. Every rank must call this, and gets the same result."""
    optimization, progress = job.optimization, job.progress
    if optimization.needs_closure:
        batch = dataclasses.replace(batch, parts=list(batch.parts))
    job.buffers.save()
    result = _gradients(job, batch)
    if isinstance(result, BadBatch):
        job.buffers.restore()
        return result
    sums, norm = result

    metrics = means(sums, "train")
    if job.settings.train.clip_norm is not None:
        metrics["train/grad_norm"] = norm
    for index, rate in enumerate(optimization.lr):
        metrics[f"lr/{OPTIMIZER}" + (f"/{index}" if index else "")] = rate

    computed = [sums]

    def closure() -> float:
        """For optimizers such as LBFGS, which look at the loss at several points."""
        again = (computed.pop(), norm) if computed else _gradients(job, batch)
        return math.inf if isinstance(again, BadBatch) else means(again[0], "")["/loss"]

    seed_at(job.settings.seed, "update", progress.step)
    optimization.update(closure)
    job.scaler.update()
    job.task.zero_grad()
    job.epoch_means.add(sums)
    progress.step += 1
    progress.position += batch.size
    progress.bad_streak = 0
    advance_scheduler(job, "step", metrics)
    return metrics


def _gradients(job: Job, batch: Batch) -> tuple[Sums, float] | BadBatch:
    """Compute and clip the gradients. Returns the metrics of all ranks, and the gradients' norm."""
    job.task.zero_grad()
    own = job.backprop.run(batch, job.scaler.scale)
    reports = job.group.exchange((own, job.buffers.poisoned()))
    sums = merge(rank_sums for rank_sums, _ in reports)
    loss = sums.get("loss", (0.0,))[0]
    if not math.isfinite(loss):
        return BadBatch(f"the loss is {loss}")
    if poisoned := next((name for _, name in reports if name), None):
        return BadBatch(f"the buffer {poisoned} is no longer finite")

    job.scaler.unscale_(job.optimization.optimizer)
    norm = job.optimization.clip(job.settings.train.clip_norm)
    if math.isfinite(norm):
        return sums, norm
    overflow = job.scaler.get_scale() > 1
    job.scaler.update(None if overflow else job.scaler.get_scale())
    return BadBatch(f"the gradient's norm is {norm}", overflow)


def advance_scheduler(job: Job, interval: Literal["step", "epoch"], new: dict[str, float]) -> None:
    """Step the scheduler, if this is its interval. `new` has the metrics not yet reported."""
    scheduler, train, progress = job.optimization.scheduler, job.settings.train, job.progress
    if scheduler is None or train.scheduler_interval != interval:
        return
    seed_at(job.settings.seed, "schedule", progress.step)
    if not job.optimization.follows_metric:
        scheduler.step()
        return
    by_epoch = "val/loss" if job.data.val_samples else "epoch/loss"
    name = train.scheduler_metric or (by_epoch if interval == "epoch" else "train/loss")
    needs_evaluation = name.startswith("val/") and interval == "epoch" and job.data.val_samples
    if needs_evaluation and progress.epoch % job.settings.eval.every_epochs:
        return
    known = progress.metrics | new
    if name in known:
        scheduler.step(known[name])
    elif progress.step > 0:
        hint = suggestion(name, known) or f"; so far there are {', '.join(known)}"
        cause = f"there is no metric '{name}' at the end of this {interval}{hint}"
        raise job.config.source.error(("train", "scheduler_metric"), cause)
