"""Schedulers that torch lacks, for use as a `_target_`."""

from collections.abc import Callable, Sequence

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

__all__ = ["milestones_with_floor"]


def milestones_with_floor(
    optimizer: Optimizer, milestones: Sequence[int], gamma: float = 0.1, floor: float = 0.0
) -> LambdaLR:
    """After k milestones each group has max(its first LR * gamma^k, floor)."""

    def schedule(first: float) -> Callable[[int], float]:
        least = floor / first if first else 0.0
        return lambda count: max(gamma ** sum(count >= at for at in milestones), least)

    return LambdaLR(optimizer, [schedule(group["lr"]) for group in optimizer.param_groups])
