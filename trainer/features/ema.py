"""An exponential moving average of the model."""

import contextlib
import copy
import math
from collections.abc import Iterator

import torch
from torch import nn

from traind.core.config.features import EmaConfig
from traind.state.forms import own_tensors, put_tensor
from traind.state.tensors import local


class Ema:
    """A copy of the model that follows it slowly. `train_step` calls `update` after each step."""

    def __init__(self, model: nn.Module, config: EmaConfig) -> None:
        self._live, self._config = model, config
        self.module = _copy(model).requires_grad_(False)
        self.updates = 0

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Put it in eval mode only meanwhile, since `eval()` may fold an adapter into weights."""
        self.module.eval()
        yield
        self.module.train()

    def restart(self) -> None:
        """Start the average again from the live weights."""
        state = self._live.state_dict()
        for name, value in state.items():
            state[name] = value if isinstance(value, torch.Tensor) else copy.deepcopy(value)
        self.module.load_state_dict(state)

    @torch.no_grad()
    def update(self) -> None:
        self.updates += 1
        decay, warmup = self._config.decay, self._config.warmup_steps
        decay *= 1 - math.exp(-self.updates / warmup) if warmup else 1
        pairs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        for averaged, live in zip(self.module.modules(), self._live.modules(), strict=True):
            known = dict(own_tensors(averaged))
            for name, tensor in own_tensors(live):
                kept = known.get(name)
                if kept is None or (kept.shape, kept.dtype) != (tensor.shape, tensor.dtype):
                    # It is new or has another form, so its average starts again.
                    put_tensor(averaged, name, tensor.detach().clone(), name in live._parameters)
                elif kept.is_floating_point() or kept.is_complex():
                    pairs[id(kept)] = local(kept), local(tensor)
                else:
                    local(kept).copy_(local(tensor))
            if type(live).get_extra_state is not nn.Module.get_extra_state:
                averaged.set_extra_state(copy.deepcopy(live.get_extra_state()))
        averages, news = zip(*pairs.values(), strict=True)
        torch._foreach_mul_(averages, decay)
        torch._foreach_add_(averages, news, alpha=1 - decay)

    def state_dict(self) -> dict[str, int]:
        """Only the counter. The weights are a component of their own, so they can be exported."""
        return {"updates": self.updates}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.updates = state["updates"]


def _copy(model: nn.Module) -> nn.Module:
    """`deepcopy` refuses computed tensors, as `weight_norm` keeps, and things such as locks.

    The first are copied without their history. The second are no state, and both models share them.
    """
    with contextlib.suppress(RuntimeError, TypeError):
        return copy.deepcopy(model)
    stand_ins: dict[int, object] = {}
    state = {id(part): part for part in (*model.modules(), *model.parameters())}

    def visit(value: object) -> None:
        if isinstance(value, torch.Tensor):
            stand_ins.update({} if value.is_leaf else {id(value): value.detach().clone()})
        elif isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                visit(item)
        elif id(value) not in state:
            try:
                copy.deepcopy(value, state | stand_ins)
            except (RuntimeError, TypeError):
                stand_ins[id(value)] = value

    for module in model.modules():
        visit(vars(module))
    return copy.deepcopy(model, stand_ins)
