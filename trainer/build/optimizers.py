"""Builds a config's optimizers, with their parameter groups and schedulers."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch

from traind.core.config.features import GroupConfig, OptimizerConfig
from traind.core.config.loading import Config
from traind.core.config.reader import KeyPath
from traind.core.config.schema import DEFAULT_OPTIMIZER, Settings
from traind.trainer.build.instantiate import Builder
from traind.trainer.features.lightning import Lightning
from traind.trainer.optimization import Optimization, Schedule
from traind.trainer.task import Task
from traind.trainer.warmup import Warmup

T = TypeVar("T")
Names = Mapping[torch.Tensor, str]


def config_prefix(settings: Settings, name: str) -> KeyPath:
    return ("optimizers", name) if settings.optimizers else ()


def build_optimizers(
    config: Config, builder: Builder, task: Task, lightning: Lightning | None
) -> dict[str, Optimization]:
    settings = config.settings
    names = task.weight_names()
    if not any(parameter.requires_grad for parameter in names):
        raise config.source.error(("model",), "it has no trainable parameters")
    if settings.optimizers:
        return {
            name: _build(config, builder, ("optimizers", name), named, task, named.params)
            for name, named in settings.optimizers.items()
        }
    if settings.optimizer:
        return {DEFAULT_OPTIMIZER: _build(config, builder, (), settings, task, None)}
    if lightning is None or settings.param_groups or settings.scheduler:
        raise config.source.error(("optimizer",), "this key is required")
    optimizer, scheduler, interval, metric = lightning.configure_optimizers()
    schedule = Schedule(scheduler, interval, metric, Warmup(settings.warmup))
    optimization = Optimization(optimizer, task.weight_names, schedule)
    optimization.is_lent = True  # the module made it, and may have kept it
    return {DEFAULT_OPTIMIZER: optimization}


def matching(
    config: Config, key: KeyPath, patterns: Sequence[str], names: Mapping[T, str]
) -> list[T]:
    """Pick the things in whose name one of the patterns is found. Each pattern must match one."""
    for pattern in patterns:
        if not any(re.search(pattern, name) for name in names.values()):
            examples = ", ".join(list(names.values())[:4]) or "none"
            cause = f"'{pattern}' matches nothing among names such as {examples}"
            raise config.source.error(key, cause)
    return [thing for thing, name in names.items() if any(re.search(p, name) for p in patterns)]


def _build(
    config: Config,
    builder: Builder,
    prefix: KeyPath,
    section: OptimizerConfig | Settings,
    task: Task,
    patterns: Sequence[str] | None,
) -> Optimization:
    assert section.optimizer is not None
    names = task.weight_names()
    key = (*prefix, "params")
    own = list(names) if patterns is None else matching(config, key, patterns, names)
    groups = _group(config, prefix, section.param_groups, {p: names[p] for p in own})
    key = (*prefix, "optimizer")
    optimizer = builder.build(key, section.optimizer, groups if section.param_groups else own)
    fits = isinstance(optimizer, torch.optim.Optimizer)
    builder.expect(key, optimizer, fits, "a torch.optim.Optimizer")
    scheduler = None
    if section.scheduler is not None:
        key = (*prefix, "scheduler")
        scheduler = builder.build(key, section.scheduler, optimizer, given={"optimizer": optimizer})
        complete = all(hasattr(scheduler, m) for m in ("step", "state_dict", "load_state_dict"))
        builder.expect(key, scheduler, complete, "a scheduler with step and state_dict")
    train = config.settings.train
    warmup = Warmup(section.warmup, [group.warmup for group in section.param_groups])
    schedule = Schedule(scheduler, train.scheduler_interval, train.scheduler_metric, warmup)
    return Optimization(optimizer, task.weight_names, schedule)


def _group(
    config: Config, prefix: KeyPath, wanted: Sequence[GroupConfig], names: Names
) -> list[dict[str, Any]]:
    groups, left = [], dict(names)
    for index, group in enumerate(wanted):
        parameters = matching(config, (*prefix, "param_groups", index, "match"), group.match, left)
        options = group.model_dump(include={"lr", "weight_decay"}, exclude_none=True)
        groups.append({"params": parameters, **options})
        for parameter in parameters:
            del left[parameter]
    return [*groups, {"params": list(left)}] if left else groups
