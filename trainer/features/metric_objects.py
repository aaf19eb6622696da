"""What torchmetrics objects need on several ranks. torchmetrics itself is never imported here."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from traind.worker.group import Group


def metrics_in(module: object) -> list[Any]:
    """Find the torchmetrics objects in a model or a collection. They gather their own state."""
    modules = module.modules() if isinstance(module, nn.Module) else ()
    return [each for each in modules if is_metric(each)]


def is_metric(module: object) -> bool:
    return hasattr(type(module), "metric_state") and hasattr(module, "sync")


def compute_over_ranks(name: str, metric: Any, group: Group) -> dict[str, float]:
    """Compute a metric over all ranks. Every rank must call this.

    A rank that had no batch stays out of the gathering, since its empty lists would break it.
    """
    parts = metrics_in(metric)
    were_fed = group.exchange(any(part.update_called for part in parts))
    if all(were_fed) or not any(were_fed):
        return flatten(name, metric.compute())
    fed, own = _group_of(tuple(rank for rank, was in enumerate(were_fed) if was)), {}
    if were_fed[group.rank]:
        before = [part.process_group for part in parts]
        for part in parts:
            part.process_group = fed
        own = flatten(name, metric.compute())
        for part, earlier in zip(parts, before, strict=True):
            part.process_group = earlier
    return group.gather(own)[were_fed.index(True)]


@functools.cache
def _group_of(ranks: tuple[int, ...]) -> Any:
    return dist.new_group(list(ranks))


@contextlib.contextmanager
def uncounted(model: nn.Module) -> Iterator[None]:
    """Undoes the updates that the model makes to its metric objects meanwhile."""
    saved = [
        (metric, copy.deepcopy(metric.metric_state) | {"_update_count": metric.update_count})
        for metric in metrics_in(model)
    ]
    yield
    for metric, state in saved:
        for key, value in state.items():
            setattr(metric, key, value)


def flatten(name: str, result: Any) -> dict[str, float]:
    """A result with several numbers gives `name/KEY` or `name/INDEX` for each."""
    if isinstance(result, torch.Tensor):
        result = result.tolist()
    if isinstance(result, Mapping | list | tuple):
        items = result.items() if isinstance(result, Mapping) else enumerate(result)
        return {k: v for key, item in items for k, v in flatten(f"{name}/{key}", item).items()}
    return {name: float(result)}
