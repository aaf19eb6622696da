"""What a step function is to the loop, and the words for one that does not fit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from traind.core.config.reader import KeyPath
from traind.state.codec import dtype_name
from traind.trainer.data.loading import MicroBatch
from traind.worker.fetch import Number

ONLY_THE_LOSS = "A step only computes the loss: traind calls zero_grad, backward and the optimizer"
_SHOWN_ITEMS = 8


class StepMistake(Exception):
    """The step does not fit its batch, or returned the wrong thing."""


@dataclass(frozen=True)
class Step:
    """A step function, whatever form the user gave it, as `call(model, micro_batch)`."""

    call: Callable[[nn.Module, MicroBatch], object]
    key: KeyPath
    """The config key that an error names."""
    loss: str = "loss"
    count_targets: Callable[[MicroBatch], Number] | None = None
    """Gives what the loss is a mean over, where that is not the samples."""


@dataclass(frozen=True)
class Steps:
    """All of a job's step functions. `build/steps.py` finds them, and `Task` calls them."""

    train: dict[str, Step]
    """The step that each optimizer minimises, by the optimizer's name."""
    evaluate: list[Step]
    objects: dict[str, Any]
    """The objects behind the steps, by component name. They may have state and parameters."""


def outline(data: object) -> str:
    """The types and shapes in a batch, such as `[float32[8, 4], int64[8]]`."""
    if isinstance(data, torch.Tensor):
        return dtype_name(data.dtype) + ("" if data.is_nested else str(list(data.shape)))
    if isinstance(data, Mapping) and len(data) <= _SHOWN_ITEMS:
        return "{" + ", ".join(f"{key}: {outline(item)}" for key, item in data.items()) + "}"
    if isinstance(data, list | tuple) and len(data) <= _SHOWN_ITEMS:
        return f"[{', '.join(map(outline, data))}]"
    return type(data).__name__


def describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    size = f" of {len(value)}" if isinstance(value, list | tuple) else ""
    return "None" if value is None else f"a {type(value).__name__}{size}"
