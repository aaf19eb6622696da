"""Collects what a script logs, until it is reported."""

import numbers
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from traind.core.errors import UsageError
from traind.state.tensors import local
from traind.worker.fetch import Number


class Logbook:
    """A tensor on a GPU stays there, so logging never waits for the device."""

    def __init__(self) -> None:
        self._values: dict[str, list[Number]] = defaultdict(list)

    def add(self, metrics: Mapping[str, object]) -> None:
        for name, value in metrics.items():
            if not isinstance(name, str):
                raise UsageError(f"run.log: a metric's name must be text, not {name!r}")
            if value is not None:
                self._values[name if "/" in name else f"train/{name}"].append(_number(name, value))

    def take(self) -> dict[str, Number]:
        """The mean of each."""
        taken, self._values = self._values, defaultdict(list)
        return {
            name: each[0] if len(each) == 1 else sum(each) / len(each)
            for name, each in taken.items()
        }


def _number(name: str, value: Any) -> Number:
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        own = local(value)
        # A copy, since the script may go on to change it in place.
        return (
            float(own.item())
            if own.is_cpu
            else own.detach().reshape(()).to(torch.float64, copy=True)
        )
    if isinstance(value, numbers.Real | np.bool_):
        return float(value)
    if isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "biuf":
        return float(value.item())
    what = (
        f"of shape {list(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
    )
    raise UsageError(f"run.log: {name} is {what}, and a metric must be one real number")


def count_samples(batch: Any) -> int:
    """The length of the first tensor in a batch, or 1 if it has none."""
    while isinstance(batch, list | tuple | Mapping) and batch:
        batch = next(iter(batch.values())) if isinstance(batch, Mapping) else batch[0]
    is_array = isinstance(batch, torch.Tensor | np.ndarray) and batch.ndim > 0
    return max(1, batch.shape[0]) if is_array else 1
