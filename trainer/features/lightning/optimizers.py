"""Reads what `configure_optimizers` returns, in each of the forms that Lightning takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from traind.core.config.loading import Config
from traind.trainer.features.lightning.support import refusal


@dataclass(frozen=True)
class Configured:
    """The one optimizer of a `LightningModule`, with its scheduler's settings."""

    optimizer: torch.optim.Optimizer
    scheduler: Any
    interval: str
    monitor: str | None
    is_strict: bool
    """Whether it is an error if nothing has been logged as `monitor`."""


def read_configured(given: Any, config: Config) -> Configured:
    monitor, schedulers = None, None
    if isinstance(given, list | tuple) and len(given) == 1:
        given = given[0]
    if isinstance(given, Mapping):
        monitor, schedulers = given.get("monitor"), given.get("lr_scheduler")
        given = given.get("optimizer")
    elif isinstance(given, list | tuple) and len(given) == 2 and isinstance(given[0], list | tuple):
        given, schedulers = given
    optimizers, schedulers = _as_list(given), _as_list(schedulers)
    is_one = len(optimizers) == 1 and isinstance(optimizers[0], torch.optim.Optimizer)
    if not is_one or len(schedulers) > 1:
        what = "configure_optimizers with other than one optimizer and at most one scheduler"
        raise refusal(config, what)

    entry = schedulers[0] if schedulers else None
    options: Mapping[str, Any] = entry if isinstance(entry, Mapping) else {"scheduler": entry}
    if "scheduler" not in options:
        raise refusal(config, "an lr_scheduler dict without the key 'scheduler'")
    scheduler, interval = options["scheduler"], options.get("interval", "epoch")
    if interval not in ("step", "epoch"):
        raise refusal(config, f"a scheduler's interval of {interval!r}. Use 'step' or 'epoch'")
    if options.get("frequency", 1) != 1:
        raise refusal(config, "a scheduler's frequency")
    monitor = options.get("monitor", monitor)
    return Configured(optimizers[0], scheduler, interval, monitor, options.get("strict", True))


def _as_list(given: object) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
