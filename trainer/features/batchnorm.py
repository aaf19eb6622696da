"""Frozen and synchronised BatchNorm, and a schedule for its momentum."""

import types
from collections.abc import Callable

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from traind.core.config.features import MomentumConfig
from traind.core.config.loading import Config
from traind.trainer.features.hooks import Context
from traind.trainer.build.optimizers import matching


def prepare_batchnorm(
    model: nn.Module, config: Config, device: torch.device, ranks: int, is_stream: bool
) -> nn.Module:
    wanted, data = config.settings.batchnorm, config.settings.data
    if wanted.sync and ranks > 1:
        key = ("batchnorm", "sync")
        if is_stream:
            cause = "every rank must make the same passes, and with an iterable dataset one may run"
            raise config.source.error(key, f"{cause} out first")
        if device.type != "cuda":
            raise config.source.error(key, "torch has SyncBatchNorm only for GPUs")
        per_round = ranks * data.micro_batch_on(ranks)
        if not data.drop_last or data.batch_size % per_round or data.batch_sampler:
            cause = (
                "every rank must make the same passes: set data.drop_last, use no batch_sampler,"
            )
            raise config.source.error(key, f"{cause} and a batch_size that {per_round} divides")
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    if wanted.freeze:
        layers = {
            layer: name for name, layer in model.named_modules() if isinstance(layer, _BatchNorm)
        }
        patterns = wanted.freeze if isinstance(wanted.freeze, list) else [".*"]
        for layer in matching(config, ("batchnorm", "freeze"), patterns, layers):
            layer.requires_grad_(False).eval()
            layer.train = types.MethodType(_stay_in_eval_mode, layer)
    return model


def _stay_in_eval_mode(layer: nn.Module, mode: bool = True) -> nn.Module:
    return layer


class MomentumSchedule:
    """A hook."""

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
