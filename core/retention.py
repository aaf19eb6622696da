"""Which checkpoints to keep."""

from collections.abc import Sequence

from traind.core.progress import Progress

# The checkpoint kept for rollbacks moves forward once in this many steps.
BASE_SPACING = 1000


def kept(checkpoints: Sequence[Progress], keep_last: int, rollback_reach: int) -> set[int]:
    """The indices to keep among `checkpoints`, which are oldest first.

    Beside the newest, keep a base from which any rollback can replay to its target, which lies at
    most `rollback_reach` steps back, and the checkpoint that will be the next base. Step 0 needs
    none, since it can be built again.
    """
    indices = range(len(checkpoints))
    keep = set(indices[-keep_last:])
    if checkpoints and not checkpoints[-1].finished:
        newest = checkpoints[-1]
        line = max(0, newest.step - rollback_reach) // BASE_SPACING * BASE_SPACING
        for limit in (line, line + BASE_SPACING):
            limit = max(limit, newest.floor_step)
            if limit > 0:
                keep.update([i for i in indices if checkpoints[i].step <= limit][-1:])
    return keep
