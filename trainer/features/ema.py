"""An exponential moving average of the model."""

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from traind.core.config.features import EmaConfig
from traind.trainer.fsdp.tensors import local


class Ema:
    def __init__(self, model: nn.Module, config: EmaConfig) -> None:
        self._live, self._config = model, config
        self.module = copy.deepcopy(model).requires_grad_(False)
        self.updates = 0
        self._pairs = list(zip(self.module.modules(), model.modules(), strict=True))

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Otherwise it is in training mode, since `eval()` may fold an adapter into the weights."""
        self.module.eval()
        yield
        self.module.train()

    def restart(self) -> None:
        """From the live weights, as they are now."""
        state = self._live.state_dict()
        for name, value in state.items():
            state[name] = value if isinstance(value, torch.Tensor) else copy.deepcopy(value)
        self.module.load_state_dict(state)

    @torch.no_grad()
    def update(self) -> None:
        self.updates += 1
        decay, warmup = self._config.decay, self._config.warmup_steps
        decay *= 1 - math.exp(-self.updates / warmup) if warmup else 1
        weights = zip(self.module.parameters(), self._live.parameters(), strict=True)
        tensors = {local(averaged): local(live) for averaged, live in weights}
        for averaged, live in self._pairs:
            for name, buffer in averaged._buffers.items():
                if buffer is not None and name not in averaged._non_persistent_buffers_set:
                    tensors[buffer] = getattr(live, name)
            if type(live).get_extra_state is not nn.Module.get_extra_state:
                averaged.set_extra_state(copy.deepcopy(live.get_extra_state()))
        floating = [tensor for tensor in tensors if tensor.is_floating_point()]
        torch._foreach_mul_(floating, decay)
        torch._foreach_add_(floating, [tensors[tensor] for tensor in floating], alpha=1 - decay)
        for tensor, live_tensor in tensors.items():
            if not tensor.is_floating_point():
                tensor.copy_(live_tensor)

    def state_dict(self) -> dict[str, Any]:
        """The counter. The weights are a component of their own, so that they can be exported."""
        return {"updates": self.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]
