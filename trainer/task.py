"""The user's model and step function, behind one calling convention."""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from traind.core.config.loading import Source
from traind.core.errors import UsageError
from traind.trainer.data import MicroBatch
from traind.trainer.metrics import Number

AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Output:
    loss: torch.Tensor
    values: dict[str, Number]
    weight: Number


class Task(nn.Module):
    """DDP wraps this module, so the step function gets the user's own model, methods and all."""

    def __init__(
        self,
        model: nn.Module,
        step: Callable[..., Any] | None,
        criterion: Callable[..., Any] | None,
        source: Source,
        device: torch.device,
        precision: str,
    ) -> None:
        super().__init__()
        self.model = model
        self.step = step
        self.criterion = criterion
        self._source = source
        self._device = device
        self._autocast_type = AUTOCAST_TYPES.get(precision)

    def forward(self, batch: MicroBatch) -> Output:
        try:
            if self._autocast_type is None:
                returned = self._call(batch.data)
            else:
                with torch.autocast(self._device.type, self._autocast_type):
                    returned = self._call(batch.data)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            cause = (
                f"BatchNorm cannot train on a micro-batch of {batch.size}, which this epoch has at "
                f"sample {batch.position}. If that is its short last batch, set data.drop_last to "
                "true; otherwise choose data.batch_size and data.micro_batch_size so that every "
                "micro-batch has two samples or more"
            )
            raise self._source.error(("data", "drop_last"), cause) from None
        return self._read(returned, batch.size)

    def _call(self, data: Any) -> Any:
        if self.step is not None:
            return self.step(self.model, data)
        assert self.criterion is not None
        if not isinstance(data, list | tuple) or len(data) != 2:
            raise self._mistake(
                f"needs samples that are (inputs, targets) pairs, and got {_describe(data)}. "
                "For other batches, set `step` instead"
            )
        return self.criterion(self.model(data[0]), data[1])

    def _read(self, returned: Any, samples: int) -> Output:
        values = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
        if "loss" not in values:
            raise self._mistake(f"returned no 'loss', only {', '.join(map(repr, values))}")
        loss = values["loss"]
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise self._mistake(
                "must return the mean loss as a tensor with one element, or a mapping with that "
                f"under 'loss'; the loss was {_describe(loss)}"
            )
        if self.training and torch.is_grad_enabled() and not loss.requires_grad:
            raise self._mistake("returned a loss that depends on no trainable parameter")
        logged = {str(name): self._number(name, value) for name, value in values.items()}
        return Output(loss.reshape(()), logged, weight=logged.pop("num_samples", samples))

    def _number(self, name: str, value: Any) -> Number:
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            # The copy is for a value that the model goes on to change in place.
            return value.item() if value.is_cpu else value.detach().clone()
        if isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
            return float(value)
        raise self._mistake(f"returned {_describe(value)} under {name!r}; a metric is one number")

    def _mistake(self, cause: str) -> UsageError:
        return self._source.error(("criterion" if self.step is None else "step",), cause)


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    size = f" of {len(value)}" if isinstance(value, list | tuple) else ""
    return "None" if value is None else f"a {type(value).__name__}{size}"
