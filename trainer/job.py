"""A job: all the objects that a config describes, built, with their state in one registry."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset

from traind.core.config.loading import Config
from traind.core.config.reader import KeyPath
from traind.core.config.references import RUN_VALUES
from traind.core.config.schema import Settings
from traind.core.manifest import Origin
from traind.core.progress import Progress, total_steps
from traind.trainer.buffer_guard import BufferGuard
from traind.trainer.data import Data
from traind.trainer.group import Group
from traind.trainer.instantiate import Builder
from traind.trainer.metrics import EpochMeans
from traind.trainer.optimization import Optimization
from traind.trainer.parallel import Backprop
from traind.trainer.platform import describe_platform
from traind.trainer.seeding import seed_plainly
from traind.trainer.snapshot.registry import Registry
from traind.trainer.task import Task

OPTIMIZER = "default"


@dataclass
class Job:
    config: Config
    group: Group
    device: torch.device
    data: Data
    task: Task
    optimization: Optimization
    scaler: torch.amp.GradScaler
    epoch_means: EpochMeans
    progress: Progress

    @property
    def settings(self) -> Settings:
        return self.config.settings

    @cached_property
    def registry(self) -> Registry:
        """Everything that a snapshot holds, beside `progress`."""
        registry = Registry(self.task)
        registry.add("model", self.task.model)
        registry.add("step", self.task.step)
        registry.add("criterion", self.task.criterion)
        registry.add(f"optimizer.{OPTIMIZER}", self.optimization, replicated=True)
        registry.add(f"scheduler.{OPTIMIZER}", self.optimization.scheduler)
        registry.add("scaler", self.scaler if self.scaler.is_enabled() else None)
        registry.add("epoch_means", self.epoch_means)
        return registry

    @cached_property
    def backprop(self) -> Backprop:
        """The first use is a collective."""
        return Backprop(self.task, self.group, self.device, self.settings.seed)

    @cached_property
    def buffers(self) -> BufferGuard:
        return BufferGuard(self.task)

    @cached_property
    def origin(self) -> Origin:
        facts: dict[str, Any] = {
            "len(data.train)": self.data.batching.samples,
            "len(data.val)": self.data.val_samples,
        }
        for name, value in run_values(self.data, self.progress).items():
            if self.config.keys_that_use(name):
                facts[f"${{{name}}}"] = value
        if self.optimization.follows_metric:
            facts["eval"] = self.settings.eval.model_dump(exclude_defaults=True)
        platform = describe_platform(self.device, self.group.size)
        return Origin(config=self.config.recorded(), facts=facts, platform=platform)

    @property
    def epoch_is_used_up(self) -> bool:
        return self.data.batching.size_at(self.progress.position) == 0

    @property
    def is_complete(self) -> bool:
        return self.progress.has_reached(self.settings.train) and not self.epoch_is_used_up

    def note(self, metrics: dict[str, float]) -> None:
        self.progress.metrics.update(metrics)
        self.progress.lr = {OPTIMIZER: self.optimization.lr}


def run_values(data: Data, progress: Progress) -> dict[str, int]:
    return dict(zip(RUN_VALUES, (progress.total_steps, data.batching.steps_per_epoch), strict=True))


def build_data(config: Config, group: Group, device: torch.device) -> Data:
    settings, builder = config.settings, Builder(config)
    train = _build_dataset(config, builder, ("data", "train"), settings.data.train)
    val = settings.data.val and _build_dataset(config, builder, ("data", "val"), settings.data.val)
    data = Data(train, val, settings, group, device)
    if data.batching.steps_per_epoch == 0:
        cause = f"it leaves no batch: there are {len(train)} samples, fewer than data.batch_size"
        raise config.source.error(("data", "drop_last"), cause)
    return data


def build_job(
    config: Config, group: Group, device: torch.device, data: Data, progress: Progress
) -> Job:
    settings, builder = config.settings, Builder(config)
    per_epoch = data.batching.steps_per_epoch
    progress.total_steps = total_steps(settings.train, per_epoch, progress.step_offset)
    builder.run_values = run_values(data, progress)
    task = _build_task(config, builder, device)
    _materialise_lazy_modules(task, data, settings.seed)
    optimization = _build_optimization(config, builder, task)
    scaler = torch.amp.GradScaler(device.type, enabled=settings.train.precision == "fp16")
    return Job(config, group, device, data, task, optimization, scaler, EpochMeans(), progress)


def _build_dataset(config: Config, builder: Builder, path: KeyPath, spec: dict[str, Any]) -> Any:
    dataset = builder.build(path, spec)
    indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, IterableDataset) or not indexable:
        cause = f"{type(dataset).__name__} is not a map-style dataset with __len__ and __getitem__"
        raise config.source.error(path, cause)
    if len(dataset) == 0:
        raise config.source.error(path, "the dataset is empty")
    return dataset


def _build_task(config: Config, builder: Builder, device: torch.device) -> Task:
    settings = config.settings
    model = builder.build(("model",), settings.model)
    _expect(config, "model", model, isinstance(model, nn.Module), "a torch.nn.Module")
    step = criterion = None
    if isinstance(settings.step, str):
        step = builder.locate(("step",), settings.step)
    elif settings.step is not None:
        step = builder.build(("step",), settings.step)
        _expect(config, "step", step, callable(step), "callable")
    elif settings.criterion is not None:
        criterion = builder.build(("criterion",), settings.criterion)
        _expect(config, "criterion", criterion, callable(criterion), "callable")
    task = Task(model, step, criterion, config.source, device, settings.train.precision)
    return task.to(device).train()


def _materialise_lazy_modules(task: Task, data: Data, seed: int) -> None:
    """Modules such as LazyLinear have no weights to save or to share until they have seen data."""
    tensors: Iterable[torch.Tensor] = (*task.parameters(), *task.buffers())
    if any(map(nn.parameter.is_lazy, tensors)):
        batch = data.first_micro_batch()
        seed_plainly(seed)
        with torch.no_grad():
            task.eval()(batch)
        task.train()


def _build_optimization(config: Config, builder: Builder, task: Task) -> Optimization:
    settings = config.settings
    names = {parameter: name.removeprefix("model.") for name, parameter in task.named_parameters()}
    if not any(parameter.requires_grad for parameter in names):
        raise config.source.error(("model",), "it has no trainable parameters")
    optimizer = builder.build(("optimizer",), settings.optimizer, list(names))
    is_optimizer = isinstance(optimizer, torch.optim.Optimizer)
    _expect(config, "optimizer", optimizer, is_optimizer, "a torch.optim.Optimizer")
    scheduler = None
    if settings.scheduler is not None:
        scheduler = builder.build(
            ("scheduler",), settings.scheduler, optimizer, optimizer=optimizer
        )
        complete = all(hasattr(scheduler, m) for m in ("step", "state_dict", "load_state_dict"))
        _expect(config, "scheduler", scheduler, complete, "a scheduler with step and state_dict")
    return Optimization(optimizer, scheduler, names)


def _expect(config: Config, key: str, built: Any, fits: bool, wanted: str) -> None:
    if not fits:
        raise config.source.error(
            (key,), f"it gave a {type(built).__name__}, which is not {wanted}"
        )
