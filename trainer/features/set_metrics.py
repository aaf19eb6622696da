"""Metrics that only a whole validation or test set can give."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from traind.core.config.loading import Config
from traind.core.errors import suggestion
from traind.trainer.data.loading import to_device
from traind.trainer.features.metric_objects import compute_over_ranks, flatten
from traind.worker.group import Group


class SetMetric:
    """One of the config's `metrics`. An evaluation resets it, feeds it each batch, and computes it.

    With no `metric` object, it is a ratio of two sums.
    """

    def __init__(
        self, name: str, metric: Any, postprocess: Any, config: Config, device: torch.device
    ) -> None:
        wanted = config.settings.metrics[name]
        self._name, self._source, self._device = name, config.source, device
        self._inputs = wanted.ratio or wanted.inputs
        self._metric, self._postprocess = metric, postprocess
        if isinstance(self._metric, nn.Module):
            self._metric.to(device)
        # torchmetrics objects and their collections gather their own state in `compute`.
        self._gathers_itself = hasattr(self._metric, "sync") or hasattr(self._metric, "add_metrics")
        self._kept: list[Any] = []

    def reset(self) -> None:
        self._kept = []
        if self._metric is not None:
            self._metric.reset()

    def update(self, returned: Mapping[str, Any], position: int) -> None:
        values = self._postprocess(returned) if self._postprocess else returned
        for name in self._inputs:
            if not isinstance(values, Mapping) or name not in values:
                known = list(values) if isinstance(values, Mapping) else []
                hint = suggestion(name, known) or f"; there are: {', '.join(known) or 'none'}"
                giver = "the postprocessor" if self._postprocess else "the step"
                raise self._source.error(("metrics", self._name), f"{giver} gave no '{name}'{hint}")
        inputs = [values[name] for name in self._inputs]
        if self._metric is None:
            self._kept = _added([self._kept, [torch.as_tensor(x).double().cpu() for x in inputs]])
        elif self._gathers_itself:
            self._metric.update(*inputs)
        else:
            self._kept.append((position, to_device(inputs, torch.device("cpu"))))

    def compute(self, group: Group) -> dict[str, float]:
        """Every rank must call this."""
        if self._metric is None:
            above, below = _added(group.gather(self._kept))
            # With a sum for each class, this is the mean over the classes that occur.
            return {self._name: float((above / below)[below != 0].mean())}
        if self._gathers_itself:
            return compute_over_ranks(self._name, self._metric, group)
        kept = [item for rank in group.gather(self._kept) for item in rank]
        is_on_device = isinstance(self._metric, nn.Module)
        for _, inputs in sorted(kept, key=lambda item: item[0]):
            self._metric.update(*(to_device(inputs, self._device) if is_on_device else inputs))
        return flatten(self._name, self._metric.compute())


def _added(pairs: list[list[torch.Tensor]]) -> list[torch.Tensor]:
    return [torch.stack(column).sum(0) for column in zip(*filter(None, pairs), strict=True)]
