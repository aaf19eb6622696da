"""Trains an unmodified `LightningModule`. Lightning itself is never imported here."""

import inspect
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from traind.core.config.loading import Config
from traind.core.errors import UsageError
from traind.core.progress import Progress
from traind.trainer.data.loading import MicroBatch
from traind.trainer.features.hooks import Context
from traind.trainer.features.metric_objects import compute_over_ranks
from traind.trainer.group import Group
from traind.trainer.seeding import seed_plainly

_STAGES = {"train": "train", "val": "validation", "test": "test"}
_CALLED = {
    "training_step",
    "validation_step",
    "test_step",
    "configure_optimizers",
    "setup",
    "on_fit_start",
    "on_fit_end",
    "on_train_start",
    "on_train_end",
    *(f"on_{stage}_epoch_{edge}" for stage in _STAGES.values() for edge in ("start", "end")),
}
# These do not bear on training here: data comes from the config, and nothing predicts.
_HARMLESS = (
    "forward",
    "predict",
    "on_predict",
    "prepare_data",
    "teardown",
    "to_onnx",
    "to_torchscript",
)


def _lightning_base(model: nn.Module) -> type | None:
    return next((kind for kind in type(model).__mro__ if kind.__name__ == "LightningModule"), None)


def adapt_lightning(
    model: nn.Module, config: Config, group: Group, progress: Progress
) -> "Lightning | None":
    return Lightning(model, config, group, progress) if _lightning_base(model) else None


class _Trainer:
    """What `self.trainer` answers."""

    def __init__(self, config: Config, group: Group, progress: Progress) -> None:
        self._config, self._progress = config, progress
        train = config.settings.train
        self.max_epochs, self.max_steps = train.epochs, train.max_steps or -1
        self.global_rank = self.local_rank = group.rank
        self.world_size = self.num_devices = group.size
        self.is_global_zero, self.sanity_checking = group.rank == 0, False
        self.logger, self.loggers = None, ()
        self.used_total_steps = False

    @property
    def global_step(self) -> int:
        return self._progress.step

    @property
    def current_epoch(self) -> int:
        return self._progress.epoch

    @property
    def estimated_stepping_batches(self) -> int:
        self.used_total_steps = True
        return self._progress.total_steps

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise self._config.source.error(("model",), f"self.trainer.{name} is not supported")


class Lightning:
    """It is also a hook, and calls the module's own."""

    priority = -100

    def __init__(self, module: Any, config: Config, group: Group, progress: Progress) -> None:
        self._module, self._config, self._group = module, config, group
        self._refuse_unsupported()
        self.trainer = _Trainer(config, group, progress)
        self.attach(module)
        self._synced: set[str] = set()
        self._logged: dict[str, Any] = {}
        self._metric_paths: dict[str, str] = {}
        self._mode = "train"
        self._in_step = False

        def log(own: nn.Module, name: str, value: Any, *_: Any, **options: Any) -> None:
            self._log(own, name, value, options)

        def log_dict(own: nn.Module, values: Mapping[str, Any], *_: Any, **options: Any) -> None:
            for name, value in values.items():
                self._log(own, name, value, options)

        module.log, module.log_dict = (types.MethodType(f, module) for f in (log, log_dict))
        module.print = lambda *words, **options: None if group.rank else print(*words, **options)
        seed_plainly(config.settings.seed)
        module.setup("fit")

    def attach(self, module: Any) -> None:
        """A copy of the module, too, has to be given the trainer."""
        module._trainer = self.trainer

    def training_step(self, module: Any, batch: MicroBatch) -> Any:
        returned = self._step(module.training_step, batch)
        if "loss" not in returned:
            raise self._refusal("a training_step that returns no loss")
        return returned

    def evaluation_step(self, module: Any, batch: MicroBatch) -> Any:
        name = f"{_STAGES[self._mode]}_step"
        if not self._overrides(name):
            raise self._config.source.error(("data", self._mode), f"the model has no {name}")
        return self._step(getattr(module, name), batch)

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, Any, str, str | None]:
        """The optimizer, the scheduler, its interval, and the metric that it follows."""
        seed_plainly(self._config.settings.seed)
        given, monitor = self._module.configure_optimizers(), None
        if isinstance(given, list | tuple) and len(given) == 1:
            given = given[0]
        if isinstance(given, Mapping):
            monitor = given.get("monitor")
            given = [given["optimizer"]], [given["lr_scheduler"]] if "lr_scheduler" in given else []
        is_pair = isinstance(given, list | tuple) and isinstance(given[0], list | tuple)
        optimizers, schedulers = given if is_pair else ([given], [])
        if (
            len(optimizers) != 1
            or len(schedulers) > 1
            or not isinstance(optimizers[0], torch.optim.Optimizer)
        ):
            raise self._refusal(
                "configure_optimizers with other than one optimizer and at most one scheduler"
            )
        entry = schedulers[0] if schedulers else None
        options: Mapping[str, Any] = entry if isinstance(entry, Mapping) else {"scheduler": entry}
        if options.get("frequency", 1) != 1:
            raise self._refusal("a scheduler's frequency")
        monitor, interval = options.get("monitor", monitor), options.get("interval", "epoch")
        by_epoch = (
            "val" if self._config.settings.data.val and "train" not in (monitor or "") else "epoch"
        )
        metric = monitor and f"{by_epoch if interval == 'epoch' else 'train'}/{monitor}"
        return (
            optimizers[0],
            options["scheduler"],
            interval,
            self._config.settings.train.scheduler_metric or metric,
        )

    def before_run(self, context: Context) -> None:
        if context.mode == "train":
            self._call(context, "on_fit_start", "on_train_start")

    def after_run(self, context: Context) -> None:
        self._call(context, "on_train_end", "on_fit_end")

    def before_epoch(self, context: Context) -> None:
        self._mode = context.mode.removesuffix("_ema")
        self._metric_paths = {}
        self._call(context, f"on_{_STAGES[self._mode]}_epoch_start")

    def after_epoch(self, context: Context) -> None:
        self._mode = context.mode.removesuffix("_ema")
        self._call(context, f"on_{_STAGES[self._mode]}_epoch_end")
        if self._mode != "train":
            paths = {
                n: p for rank in self._group.exchange(self._metric_paths) for n, p in rank.items()
            }
            for name, path in sorted(paths.items()):
                metric = context.model.get_submodule(path)
                for key, value in compute_over_ranks(name, metric, self._group).items():
                    context.log(f"{context.mode}/{key}", value)
            for path in paths.values():
                reset: Any = context.model.get_submodule(path).reset
                reset()
        self._mode = "train"

    def _step(self, method: Any, batch: MicroBatch) -> dict[str, Any]:
        self._logged, self._in_step = {}, True
        size = self._config.settings.data.micro_batch_on(self._group.size)
        index = (
            [batch.position // size // self._group.size]
            if len(inspect.signature(method).parameters) > 1
            else []
        )
        returned = method(batch.data, *index)
        if not isinstance(returned, Mapping):
            is_loss = isinstance(returned, torch.Tensor) and (
                returned.ndim == 0 or self._mode == "train"
            )
            returned = {"loss": returned} if is_loss else {}
        return {**returned, "log_vars": self._logged}

    def _call(self, context: Context, *names: str) -> None:
        self._logged, self._in_step = {}, False
        for name in names:
            getattr(context.model, name)()
        prefix = "epoch" if context.mode == "train" else context.mode
        own = {name: float(value) for name, value in self._logged.items()}
        ranks = self._group.exchange(own)
        for name, value in own.items():
            values = (
                [rank[name] for rank in ranks if name in rank] if name in self._synced else [value]
            )
            context.log(f"{prefix}/{name}", sum(values) / len(values))

    def _log(self, module: nn.Module, name: str, value: Any, options: Mapping[str, Any]) -> None:
        if options.get("reduce_fx", "mean") not in ("mean", torch.mean):
            raise self._refusal("self.log with a reduce_fx other than mean")
        if options.get("sync_dist"):
            self._synced.add(name)
        if isinstance(value, nn.Module):  # a torchmetrics object
            if self._mode != "train":
                self._metric_paths[name] = next(p for p, m in module.named_modules() if m is value)
                return
            if not self._in_step:
                raise self._refusal(
                    f"logging the metric object '{name}' for a training epoch, since a checkpoint "
                    f"lacks its state. Log it in training_step, and epoch/{name} has its mean"
                )
            value = getattr(value, "_forward_cache", None)
            if value is None:
                raise self._refusal("logging a metric object in training after only `update`")
        self._logged[name] = value.reshape(()) if isinstance(value, torch.Tensor) else value

    def _overrides(self, name: str) -> bool:
        own, base = type(self._module), _lightning_base(self._module)
        return inspect.getattr_static(own, name) is not inspect.getattr_static(base, name)

    def _refuse_unsupported(self) -> None:
        if not self._module.automatic_optimization:
            raise self._refusal("manual optimization (use `optimizers` and step functions)")
        base = _lightning_base(self._module)
        unsupported = [
            name
            for name in sorted(set(dir(base)) - set(dir(nn.Module)) - _CALLED)
            if not name.startswith(("_", *_HARMLESS))
            and not name.endswith("_dataloader")
            and isinstance(getattr(base, name), types.FunctionType)
            and self._overrides(name)
        ]
        if unsupported:
            raise self._refusal(", ".join(unsupported))

    def _refusal(self, what: str) -> UsageError:
        return self._config.source.error(
            ("model",), f"traind does not support this in a LightningModule: {what}"
        )
