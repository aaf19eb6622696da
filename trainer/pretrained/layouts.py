"""Where other trainers keep the weights, the optimizer and the counters in their checkpoints."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from traind.core.errors import UsageError

_WEIGHTS = ("state_dict", "model_state", "model")
_OPTIMIZER = ("optimizer", "optimizer_state", "checkpoint")
_EPOCHS = ("meta.epoch", "config_dict.epoch", "epoch")
_STEPS = ("meta.iter", "total_iters.train", "config_dict.iters", "it", "global_step")
_WRAPPERS = ("module.", "_orig_mod.")


@dataclass(frozen=True)
class Foreign:
    weights: Mapping[str, Any]
    ema: Mapping[str, Any] | None = None
    ema_updates: int | None = None
    optimizer: Any = None
    scaler: Any = None
    epoch: int | None = None
    step: int | None = None


def recognise(content: Any) -> Foreign:
    if _is_weights(content):
        return Foreign(content)
    ema = _first(content, "ema.module")
    weights = next(filter(_is_weights, (_first(content, key) for key in _WEIGHTS)), ema)
    if not _is_weights(weights):
        is_mapping = isinstance(content, Mapping)
        found = (
            f"the keys {', '.join(map(str, list(content)[:12]))}"
            if is_mapping
            else f"a {type(content).__name__}"
        )
        raise UsageError(
            f"its layout is unknown: it has {found}, and no weights under {', '.join(_WEIGHTS)}"
        )
    last_epoch = _first(content, "last_epoch")
    return Foreign(
        weights=weights,
        ema=ema if _is_weights(ema) else None,
        ema_updates=_first(content, "ema.updates"),
        optimizer=_first(content, *_OPTIMIZER),
        scaler=_first(content, "scaler"),
        epoch=_first(content, *_EPOCHS) if last_epoch is None else last_epoch + 1,
        step=_first(content, *_STEPS),
    )


def unwrapped(weights: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Without the prefixes of DDP and torch.compile, unless the model's own name has them."""

    def strip(name: str) -> str:
        while name not in wanted and name.startswith(_WRAPPERS):
            name = name.partition(".")[2]
        return name if name in wanted else name.replace("._orig_mod.", ".")

    return {strip(name): value for name, value in weights.items()}


def _is_weights(value: Any) -> bool:
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        return False
    tensors = [
        isinstance(v, torch.Tensor) for k, v in value.items() if not k.endswith("_extra_state")
    ]
    return bool(tensors) and all(tensors)


def _first(content: Any, *paths: str) -> Any:
    for path in paths:
        value = content
        for key in path.split("."):
            value = value.get(key) if isinstance(value, Mapping) else None
        if value is not None:
            return value
    return None
