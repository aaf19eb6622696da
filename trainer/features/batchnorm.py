"""A schedule for the momentum of BatchNorm layers."""

from collections.abc import Callable

from torch.nn.modules.batchnorm import _BatchNorm

from traind.core.config.features import MomentumConfig
from traind.trainer.features.hooks import Context


class MomentumSchedule:
    """A hook that sets the momentum by the epoch."""

    priority = -1000

    def __init__(self, config: MomentumConfig, function: Callable[[int], float] | None) -> None:
        self._config, self._function = config, function
        self._epoch: int | None = None

    def before_step(self, context: Context) -> None:
        # Not `before_epoch`: a process that resumes in mid-epoch needs the momentum too.
        if context.mode == "train" and context.epoch != self._epoch:
            self._epoch = context.epoch
            momentum = (self._function or self._formula)(context.epoch)
            for layer in context.model.modules():
                if isinstance(layer, _BatchNorm):
                    layer.momentum = momentum

    def _formula(self, epoch: int) -> float:
        config = self._config
        reached = sum(epoch >= milestone for milestone in config.milestones)
        return max(config.initial * config.decay**reached, config.floor)
