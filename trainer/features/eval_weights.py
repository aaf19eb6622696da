"""The weights that schedule-free optimizers give in `eval()`, which are a run's real result."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from traind.state.tensors import identity
from traind.trainer.optimization import Optimization


class EvalWeights:
    """Puts those weights in place for an evaluation, and gives them to each snapshot."""

    def __init__(self, model: nn.Module, optimizations: Iterable[Optimization]) -> None:
        self._model = model
        self.optimizations = [each for each in optimizations if each.has_eval_mode]

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for optimization in self.optimizations:
                stack.enter_context(optimization.evaluating())
            yield

    def state_dict(self) -> dict[str, Any]:
        with self.in_place():
            weights = (weight for each in self.optimizations for weight in each.parameters)
            copies = {identity(weight): weight.detach().clone() for weight in weights}
            return {
                key: copies.get(identity(value), value) if torch.is_tensor(value) else value
                for key, value in self._model.state_dict().items()
            }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Do nothing, since these weights follow from the live ones and the optimizer's state."""
