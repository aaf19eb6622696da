"""Where a diverged run goes back to. It depends on step numbers alone, so a resume stays exact."""

from collections.abc import Sequence

from traind.core.config.schema import RecoveryConfig
from traind.core.journal import Diversion
from traind.core.progress import Progress
from traind.core.steering import Detour


def plan_rollback(
    failed: Progress, earlier: Sequence[Diversion], recovery: RecoveryConfig
) -> Detour | None:
    """`failed` is placed just past the last bad batch. Returns `None` if it is time to give up.

    While the run keeps failing about where it did before, each rollback goes back twice as far.
    """
    repeats, furthest = -1, None
    for step in [*(rollback.failed_step for rollback in earlier), failed.step]:
        if furthest is not None and step <= furthest + recovery.rollback_steps:
            repeats, furthest = repeats + 1, max(furthest, step)
        else:
            repeats, furthest = 0, step
    if repeats >= recovery.max_rollbacks:
        return None
    target = max(failed.floor_step, failed.step - recovery.rollback_steps * (1 << repeats))
    return Detour(min(target, failed.step), failed.epoch, failed.position)


def rollback_reach(recovery: RecoveryConfig) -> int:
    """How far behind the furthest step a target can lie."""
    return recovery.rollback_steps * ((1 << recovery.max_rollbacks) - 1)
