"""Which checkpoints to take by count, and which to keep."""

from collections.abc import Sequence

from traind.core.config.schema import CheckpointConfig
from traind.core.manifest import Reason
from traind.core.progress import Progress, is_multiple

# The checkpoint kept for rollbacks moves forward once in this many steps.
BASE_SPACING = 1000


def is_best(progress: Progress, key: str) -> bool:
    """Whether this state set the record for `key`, as of its own time."""
    return key in progress.best and progress.best[key][0] == progress.step


def is_milestone_step(progress: Progress, policy: CheckpointConfig) -> bool:
    return progress.step in policy.keep_steps or is_multiple(progress.step, policy.keep_every_steps)


def is_milestone_epoch(progress: Progress, policy: CheckpointConfig) -> bool:
    return progress.position == 0 and is_multiple(progress.epoch, policy.keep_every_epochs)


def checkpoint_due(
    progress: Progress, step: int, epoch: int, policy: CheckpointConfig
) -> Reason | None:
    """Why a run needs one by count, now that it has come from `step` and `epoch` to `progress`."""
    has_stepped, has_ended_epoch = progress.step > step, progress.epoch > epoch
    is_floor = progress.step == progress.floor_step
    if has_stepped and (is_floor or is_milestone_step(progress, policy)):
        return "milestone"
    if has_ended_epoch and is_milestone_epoch(progress, policy):
        return "milestone"
    if has_ended_epoch and is_multiple(progress.epoch, policy.every_epochs):
        return "epochs"
    return "steps" if has_stepped and is_multiple(progress.step, policy.every_steps) else None


def furthest_first(checkpoints: Sequence[Progress]) -> list[int]:
    """Order their indices by step, highest first. A tie goes to that which skipped less data."""

    def reach(index: int) -> tuple[int, int, int]:
        return checkpoints[index].step, -checkpoints[index].skipped_batches, index

    return sorted(range(len(checkpoints)), key=reach, reverse=True)


def kept(
    checkpoints: Sequence[Progress], policy: CheckpointConfig, rollback_reach: int | None
) -> set[int]:
    """The indices to keep among `checkpoints`, which are oldest first.

    Beside the newest, the best, the milestones and the furthest, keep a base from which any
    rollback can replay to its target, which lies at most `rollback_reach` steps back, and the
    checkpoint that will be the next base. Step 0 needs none, since it can be built again. Where
    there is none that early, keep the oldest: that it has no parent shows that none was lost.
    A run that never rolls back by itself has no reach, and needs no base.
    """
    indices = range(len(checkpoints))
    keep = set(indices[-policy.keep_last :])
    for best in policy.best:
        keep.update([i for i in indices if is_best(checkpoints[i], best.key)][-1:])
    by_step = {p.step: i for i, p in enumerate(checkpoints) if is_milestone_step(p, policy)}
    by_epoch = {p.epoch: i for i, p in enumerate(checkpoints) if is_milestone_epoch(p, policy)}
    keep.update(by_step.values(), by_epoch.values())
    if checkpoints and not checkpoints[-1].finished and rollback_reach is not None:
        newest = checkpoints[-1]
        keep.update(furthest_first(checkpoints)[:1])
        line = max(0, newest.step - rollback_reach) // BASE_SPACING * BASE_SPACING
        for limit in (line, line + BASE_SPACING):
            limit = max(limit, newest.floor_step)
            if limit > 0:
                keep.update([i for i in indices if checkpoints[i].step <= limit][-1:] or [0])
    return keep
