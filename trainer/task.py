"""The user's model and step functions, behind one calling convention."""

import contextlib
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from traind.core.config.loading import Config
from traind.trainer.conventions import Step, StepMistake, Steps, describe, outline
from traind.trainer.data.loading import MicroBatch
from traind.trainer.metrics import Weighted
from traind.worker.fetch import Number
from traind.worker.platform import stop_cudnn_benchmarks

_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Output:
    """What a step function returned for one micro-batch, checked and sorted."""

    returned: dict[str, Any]
    logged: dict[str, Any]
    """The single numbers among `returned` and its `log_vars`. Some may be `Weighted`."""
    weight: Number
    """The weight that the values in `logged` have in a mean."""
    mean_over: Number | None
    """What the loss is a mean over, where that is not the samples."""


class Task(nn.Module):
    """The user's model with its step functions. Calling it runs one step on one micro-batch.

    DDP wraps this module and not the model, so the step function gets the user's own model, methods
    and all.
    """

    def __init__(
        self, model: nn.Module, steps: Steps, config: Config, device: torch.device, is_sharded: bool
    ) -> None:
        super().__init__()
        self.model = model
        for name, built in steps.objects.items():
            if isinstance(built, nn.Module):
                self.add_module(name.replace(".", "_"), built)
        self.steps = steps
        self._weights: list[nn.Parameter] = []
        self._source = config.source
        self._is_deterministic = bool(config.settings.train.deterministic)
        self._autocast: Callable[[], contextlib.AbstractContextManager[object]]
        self._autocast = contextlib.nullcontext
        if kind := _AUTOCAST_TYPES.get(config.settings.train.precision):
            # Its cache would hold a whole copy of every sharded weight until the step returns.
            self._autocast = lambda: torch.autocast(device.type, kind, cache_enabled=not is_sharded)

    def forward(self, step: Step, batch: MicroBatch, model: nn.Module | None = None) -> Output:
        """`model` stands in for the live one, as the averaged weights do in an evaluation."""
        if self._is_deterministic:
            stop_cudnn_benchmarks()
        try:
            with self._autocast():
                returned = step.call(self.model if model is None else model, batch)
            targets = step.count_targets(batch) if step.count_targets else None
            return self._read(returned, step.loss, batch.size, targets)
        except StepMistake as mistake:
            raise self._source.error(step.key, str(mistake)) from None
        except Exception as error:
            if "more than 1 value per channel" not in str(error):
                error.add_note(self._circumstances(batch))
                raise
            cause = (
                f"BatchNorm cannot train on a micro-batch of {batch.size}, which this epoch has at "
                f"sample {batch.position}. If that is its short last batch, set data.drop_last to "
                "true; otherwise choose data.batch_size and data.micro_batch_size so that every "
                "micro-batch has two samples or more"
            )
            raise self._source.error(("data", "drop_last"), cause) from None

    def _circumstances(self, batch: MicroBatch) -> str:
        shapes, mode = outline(batch.data), "training" if self.training else "an evaluation"
        note = f"This was in {mode}, on a batch {shapes}."
        if "float64" in shapes and all(w.dtype != torch.float64 for w in self.parameters()):
            note += " The model has no float64, NumPy's default: convert it in the dataset."
        return note

    def weight_names(self) -> dict[torch.Tensor, str]:
        return {weight: name.removeprefix("model.") for name, weight in self.named_parameters()}

    def clear_gradients(self) -> None:
        """As `zero_grad` does, with no walk over the modules. The weights must be in place."""
        self._weights = self._weights or list(self.parameters())
        for weight in self._weights:
            weight.grad = None

    def _read(self, returned: Any, loss_key: str, samples: int, targets: Number | None) -> Output:
        values = dict(returned) if isinstance(returned, Mapping) else {loss_key: returned}
        if self.training or not isinstance(returned, Mapping):
            if loss_key not in values:
                raise StepMistake(f"returned no {loss_key!r}, only {', '.join(map(repr, values))}")
            loss = values[loss_key]
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
                raise StepMistake(
                    "must return the mean loss as a tensor with one element, or a mapping with "
                    f"that under {loss_key!r}; the loss was {describe(loss)}"
                    + (". Leave out .item()" if isinstance(loss, float) else "")
                )
            if self.training and not loss.requires_grad:
                raise StepMistake("returned a loss that depends on no trainable parameter")
        candidates = {**values.get("log_vars", {}), **values}
        found = {str(name): _number(value, name == loss_key) for name, value in candidates.items()}
        logged = {name: number for name, number in found.items() if number is not None}
        mean_over = logged.pop("mean_over", targets)
        if "mean_over" in values and (
            mean_over is None or (not torch.is_tensor(mean_over) and not mean_over >= 0)
        ):
            raise StepMistake(f"returned mean_over={values['mean_over']!r}, which is not a count")
        weight = logged.pop("num_samples", samples if mean_over is None else mean_over)
        weighted = _weighted(values.get("log_vars", {}))
        return Output(values, logged | weighted, weight, mean_over)


def _weighted(log_vars: Mapping[str, Any]) -> dict[str, Weighted]:
    return {
        str(name): Weighted(number, each.weight)
        for name, each in log_vars.items()
        if isinstance(each, Weighted) and (number := _number(each.value, False)) is not None
    }


def _number(value: Any, is_loss: bool) -> Number | None:
    """A tensor of shape (1,) is no metric: it may be an output for a batch of one."""
    if isinstance(value, torch.Tensor):
        if value.ndim and not (is_loss and value.numel() == 1):
            return None
        # The copy is for a value that the model goes on to change in place.
        return value.item() if value.is_cpu else value.detach().clone()
    is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    return float(value) if is_number else None
