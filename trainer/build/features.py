"""Builds the features that a config asks for: hooks, whole-set metrics and BatchNorm's options."""

import types

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from traind.core.config.loading import Config
from traind.core.errors import suggestion
from traind.trainer.build.instantiate import Builder
from traind.trainer.build.optimizers import matching
from traind.trainer.features.hooks import EVENTS
from traind.trainer.features.set_metrics import SetMetric


def build_hooks(config: Config, builder: Builder) -> list[tuple[object, float]]:
    """Returns each hook with its priority."""
    hooks = []
    for index, spec in enumerate(config.settings.hooks):
        key = ("hooks", index)
        hook = builder.build(key, {name: v for name, v in spec.items() if name != "_priority_"})
        for name in dir(hook):
            is_unknown_event = name.startswith(("before_", "after_")) and name not in EVENTS
            if is_unknown_event and callable(getattr(hook, name)):
                cause = f"{name} would never be called{suggestion(name, EVENTS)}"
                raise config.source.error(key, cause)
        fits = any(hasattr(hook, event) for event in EVENTS)
        builder.expect(key, hook, fits, f"a hook with any of {', '.join(EVENTS)}")
        priority = spec.get("_priority_", getattr(hook, "priority", 0))
        if not isinstance(priority, int | float):
            raise config.source.error((*key, "_priority_"), f"should be a number, not {priority!r}")
        hooks.append((hook, priority))
    return hooks


def build_set_metric(
    name: str, config: Config, builder: Builder, device: torch.device
) -> SetMetric:
    wanted, key, metric = config.settings.metrics[name], ("metrics", name, "metric"), None
    postprocess = builder.function(("metrics", name, "postprocess"), wanted.postprocess)
    if wanted.metric:
        metric = builder.build(key, wanted.metric)
        fits = all(hasattr(metric, method) for method in ("update", "compute", "reset"))
        builder.expect(key, metric, fits, "a metric with update, compute and reset")
    return SetMetric(name, metric, postprocess, config, device)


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
            cause = "every rank must make the same passes: set data.drop_last, use no batch_sampler"
            raise config.source.error(key, f"{cause}, and a batch_size that {per_round} divides")
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    if wanted.freeze:
        layers = {m: name for name, m in model.named_modules() if isinstance(m, _BatchNorm)}
        patterns = wanted.freeze if isinstance(wanted.freeze, list) else [".*"]
        for layer in matching(config, ("batchnorm", "freeze"), patterns, layers):
            layer.requires_grad_(False).eval()
            layer.train = types.MethodType(_stay_in_eval_mode, layer)  # type: ignore[method-assign]
    return model


def _stay_in_eval_mode(layer: nn.Module, mode: bool = True) -> nn.Module:
    return layer
