"""Starts a job, from nothing or from saved state, and applies changes that the user accepted."""

import copy
from typing import Any

import torch

from traind.core.config.changes import Change, config_changes, fact_changes, refusal
from traind.core.config.loading import Config
from traind.core.errors import UsageError
from traind.core.progress import Progress
from traind.trainer.group import Group
from traind.trainer.job import OPTIMIZER, Job, build_data, build_job
from traind.trainer.snapshot.restore import Saved
from traind.trainer.tracebacks import summary

_BATCHING_KEYS = ("data.batch_size", "data.drop_last")
_OPTIMIZER, _SCHEDULER = f"optimizer.{OPTIMIZER}", f"scheduler.{OPTIMIZER}"


def start_job(
    config: Config, group: Group, device: torch.device, saved: Saved | None, accept_changes: bool
) -> tuple[Job, tuple[str, ...]]:
    """The job, ready for its next step, and what the user should know about how it started."""
    data = build_data(config, group, device)
    if saved is None:
        job = build_job(config, group, device, data, Progress())
        job.note({})
        return job, ()

    progress = copy.deepcopy(saved.progress)
    changes = config_changes(saved.origin.config, config.recorded())
    resized = saved.origin.facts["len(data.train)"] != data.batching.samples
    if resized or any(change.is_under(*_BATCHING_KEYS) for change in changes):
        batching = data.batching
        at_epoch_end = progress.step + batching.steps_from(progress.position)
        progress.step_offset = at_epoch_end - (progress.epoch + 1) * batching.steps_per_epoch
    job = build_job(config, group, device, data, progress)
    changes += fact_changes(saved.origin.facts, job.origin.facts)
    if changes and not accept_changes:
        raise refusal(config.source.file, progress.step, changes)

    notes = [f"accepted a change: {change}" for change in changes]
    same_ranks = saved.origin.platform["ranks"] == group.size
    state = saved.load(group.rank if same_ranks else 0)
    _load(job, state, _adapt(job, state, changes, notes))
    if changes or progress.finished:
        progress.floor_step = progress.step
    progress.finished = False
    job.note({})
    notes += [
        f"{change}, so this run may differ in rounding from one that was never interrupted"
        for change in fact_changes(saved.origin.platform, job.origin.platform)
    ]
    return job, tuple(notes)


def _adapt(job: Job, state: dict[str, Any], changes: list[Change], notes: list[str]) -> set[str]:
    """Keep saved values from overwriting new settings. Returns the components that start anew."""
    changed = {change.key for change in changes if not change.key.startswith("${")}
    for change in changes:
        if change.key.startswith("${"):
            users = job.config.keys_that_use(change.key[2:-1])
            changed.update(".".join(map(str, key)) for key in users)

    def keys_under(section: str) -> set[str]:
        return {f"{key}.".split(".")[1] for key in changed if key.split(".")[0] == section}

    anew = {"scaler"} if "train.precision" in changed else set()
    for name in ("step", "criterion"):
        if keys_under(name) & {"", "_target_"}:
            anew.add(name)
        elif keys_under(name) and isinstance(module := getattr(job.task, name), torch.nn.Module):
            # A loss keeps arguments such as class weights in buffers.
            learnt = {key: state[name][key] for key, _ in module.named_parameters()}
            state[name] = {**module.state_dict(), **learnt}

    if keys_under("optimizer") or keys_under("scheduler") or "train.scheduler_interval" in changed:
        _rebuild_schedule(job)
        anew.add(_SCHEDULER)
        if "_target_" in keys_under("optimizer"):
            anew.add(_OPTIMIZER)
            notes.append("the optimizer is of another kind now, so its state starts empty")
        else:
            settings = keys_under("optimizer")
            state[_OPTIMIZER] = job.optimization.with_new_settings(state[_OPTIMIZER], settings)
    return anew


def _rebuild_schedule(job: Job) -> None:
    optimization, progress = job.optimization, job.progress
    refused = f"{type(optimization.scheduler).__name__} cannot be advanced to step {progress.step}"
    if optimization.follows_metric:
        cause = f"{refused}, since it depends on past metrics. Undo the change, or start a new run"
        raise job.config.source.error(("scheduler",), cause)
    by_step = job.settings.train.scheduler_interval == "step"
    try:
        optimization.replay_schedule(progress.step if by_step else progress.epoch)
    except Exception as error:
        raise job.config.source.error(("scheduler",), f"{refused}: {summary(error)}") from None


def _load(job: Job, state: dict[str, Any], anew: set[str]) -> None:
    for name in sorted(job.registry.names | state.keys(), key=job.registry.order):
        if name in anew:
            continue
        try:
            if name not in state or name not in job.registry.names:
                raise UsageError("only one of the two has state of this kind")
            job.registry.load(name, state[name])
        except (UsageError, RuntimeError, ValueError, KeyError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            cause = (
                f"it does not fit the checkpoint at step {job.progress.step}: {error}\n"
                "Undo the change to its code or config, or start a new run with another run_dir."
            )
            raise job.config.source.error((name.split(".")[0],), cause) from None
