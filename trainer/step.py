"""One step: an update by each optimizer in turn."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Literal

import torch

from traind.core.errors import suggestion
from traind.trainer.conventions import ONLY_THE_LOSS
from traind.trainer.data.loading import Batch
from traind.trainer.job import Job
from traind.trainer.metrics import Sums, means, merge
from traind.trainer.optimization import Optimization
from traind.trainer.seeding import seed_at


@dataclass(frozen=True)
class BadBatch:
    """It made no update, and the buffers are as they were."""

    cause: str
    overflow: bool = False
    """Only the fp16 loss scale was too high."""


def train_step(job: Job, batch: Batch, lr_scale: float) -> dict[str, float] | BadBatch:
    """Take a step, and return its metrics. Every rank must call this, and gets the same result."""
    optimizations, progress = job.optimizations, job.progress
    is_single = len(optimizations) == 1
    if not is_single or any(each.needs_closure for each in optimizations.values()):
        batch = dataclasses.replace(batch, parts=list(batch.parts))
    job.buffers.save()
    sums: Sums = {}
    metrics: dict[str, float] = {}
    for name, optimization in optimizations.items():
        rates = optimization.lr(progress.step, lr_scale)
        result = _update(job, name, batch, lr_scale)
        if isinstance(result, BadBatch):
            job.buffers.restore()
            if job.scaler.is_enabled():
                job.scaler.update(None if result.overflow else job.scaler.get_scale())
            return result
        own, norm = result
        suffix, loss = "" if is_single else f"/{name}", own[job.task.steps.train[name].loss]
        total = (sums["loss"][0] / sums["loss"][1] if sums else 0.0) * loss[1] + loss[0], loss[1]
        sums |= {**own, f"loss{suffix}": loss, "loss": total}
        if job.settings.train.clip_norm is not None:
            metrics[f"train/grad_norm{suffix}"] = norm
        metrics |= {f"lr/{name}" + (f"/{i}" if i else ""): rate for i, rate in enumerate(rates)}

    job.scaler.update()
    job.task.clear_gradients()
    if job.ema:
        job.ema.update()
    job.epoch_means.add(sums)
    progress.step += 1
    progress.position += batch.size
    progress.bad_streak = 0
    metrics = means(sums, "train") | metrics
    advance_schedulers(job, "step", metrics)
    return metrics


def _update(job: Job, name: str, batch: Batch, lr_scale: float) -> tuple[Sums, float] | BadBatch:
    first = _gradients(job, name, batch)
    if isinstance(first, BadBatch):
        return first
    computed = [first]

    def closure() -> float:
        """For optimizers such as LBFGS, which look at the loss at several points."""
        result = computed.pop() if computed else _gradients(job, name, batch)
        if isinstance(result, BadBatch):
            return math.inf
        total, weight = result[0][job.task.steps.train[name].loss]
        return total / weight

    job.copier.fence()
    seed_at(job.settings.seed, f"update {name}", job.progress.step)
    job.optimizations[name].update(job.progress.step, lr_scale, closure)
    return first


def _gradients(job: Job, name: str, batch: Batch) -> tuple[Sums, float] | BadBatch:
    """Compute and clip the gradients. Returns the metrics of all ranks, and the gradients' norm."""
    step, optimization = job.task.steps.train[name], job.optimizations[name]
    job.task.clear_gradients()
    turn = list(job.optimizations).index(name)
    try:
        tally = job.passes.backpropagate(step, turn, batch, job.scaler.scale)
    except RuntimeError as error:
        if "backward through the graph a second time" not in str(error):
            raise
        cause = f"the loss depends on a graph that a backward pass has used. {ONLY_THE_LOSS}."
        cause += " If your code keeps a tensor from one step for the next, detach it"
        raise job.config.source.error(step.key, cause) from None
    if job.progress.step == 0 and all(weight.grad is None for weight in job.task.parameters()):
        print("warning: no weight got a gradient. Is the loss computed from the model's output?")
    job.scaler.unscale_(optimization.optimizer)
    max_norm = job.settings.train.clip_norm
    norm, is_part = optimization.gradient_norm(job.group.rank, clips=max_norm is not None)
    # On a GPU, this is the one place in a step where the host waits for it.
    own, (own_norm, buffers_norm) = tally.sums_with(norm, job.buffers.norm())
    poisoned = None if math.isfinite(buffers_norm) else job.buffers.poisoned()
    reports = job.group.exchange((own, poisoned, own_norm))
    sums = merge(report[0] for report in reports)
    loss = sums.get(step.loss, (math.nan,))[0]
    if not math.isfinite(loss):
        return BadBatch(f"the loss is {loss}")
    if poisoned := next((report[1] for report in reports if report[1]), None):
        return BadBatch(f"the buffer {poisoned} is no longer finite")

    total = math.hypot(*(report[2] for report in reports)) if is_part else own_norm
    if not math.isfinite(total):
        return BadBatch(f"the gradient's norm is {total}", overflow=job.scaler.get_scale() > 1)
    if max_norm is not None:
        optimization.clip(max_norm, torch.as_tensor(total if is_part else norm))
    return sums, total


def advance_schedulers(job: Job, interval: Literal["step", "epoch"], new: dict[str, float]) -> None:
    """Step those whose interval this is. `new` has the metrics that are not yet reported."""
    if 0 < job.progress.total_steps < job.progress.step and interval == "step":
        return  # a stream was longer than it said, and a schedule may refuse to go past its end
    for optimization in job.optimizations.values():
        schedule = optimization.schedule
        has_begun = job.progress.step > schedule.warmup.steps or not schedule.warmup.steps
        if schedule.scheduler is not None and schedule.interval == interval and has_begun:
            job.copier.fence()
            seed_at(job.settings.seed, "schedule", job.progress.step)
            if optimization.follows_metric:
                _follow_metric(job, optimization, new)
            else:
                schedule.scheduler.step()


def _follow_metric(job: Job, optimization: Optimization, new: dict[str, float]) -> None:
    progress, schedule, has_val = job.progress, optimization.schedule, "val" in job.data.held_out
    by_epoch = "val/loss" if has_val else "epoch/loss"
    name = schedule.metric or (by_epoch if schedule.interval == "epoch" else "train/loss")
    needs_evaluation = name.startswith("val") and schedule.interval == "epoch" and has_val
    if needs_evaluation and progress.epoch % job.settings.eval.every_epochs:
        return
    known = progress.metrics | new
    if name in known:
        schedule.scheduler.step(known[name])
    elif progress.step > 0:
        hint = suggestion(name, known) or f"; so far there are {', '.join(known)}"
        cause = f"there is no metric '{name}' at the end of this {schedule.interval}{hint}"
        raise job.config.source.error(("train", "scheduler_metric"), cause)
