"""Where other trainers keep the weights, the optimizer and the counters in their checkpoints."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from traind.core.errors import UsageError

Weights = Mapping[str, Any]

_WEIGHTS = ("state_dict", "model_state", "model", "ema.module")
_OPTIMIZER = ("optimizer", "optimizer_state", "checkpoint", "optimizer_states")
_SCALER = ("scaler", "MixedPrecision")
_EPOCHS = ("meta.epoch", "config_dict.epoch", "epoch")
_STEPS = ("meta.iter", "total_iters.train", "config_dict.iters", "it", "global_step")
_LIKELY_STEPS = ("step", "iteration", "iter")
_DEEPEST = 5


@dataclass(frozen=True)
class Counters:
    """How far another trainer had come. Whatever its checkpoint does not tell is None."""

    epoch: int | None = None
    """The number of completed epochs."""
    step: int | None = None
    steps_in_epoch: int | None = None
    steps_per_epoch: float | None = None
    likely_step: int | None = None
    """A number that some trainers count over the run, and others within the epoch."""


@dataclass(frozen=True)
class Foreign:
    """What a checkpoint holds. A key is a path into it, with dots; the empty key is its top."""

    weights: Mapping[str, Weights]
    """Every set of named tensors, by its key."""
    usual_key: str | None = None
    """The key of the model's weights, if the layout is a known one."""
    ema: Weights | None = None
    ema_updates: int | None = None
    optimizers: Mapping[str, Any] = field(default_factory=dict)
    is_from_transformers: bool = False
    scaler: Any = None
    counters: Counters = Counters()


def recognise(content: object) -> Foreign:
    parts = dict(_parts(content))
    optimizers = {key: part for key, part in parts.items() if "param_groups" in part}
    weights = {key: found for key, part in parts.items() if (found := _tensors(part))}
    if not weights:
        keys = ", ".join(map(str, list(parts.get("", ()))[:12]))
        instead = f"has the keys {keys}" if keys else f"is a {type(content).__name__}"
        raise UsageError(f"it holds no tensors by name: it {instead}")
    for usual in _OPTIMIZER:
        if under := {k: v for k, v in optimizers.items() if k.partition(".")[0] == usual}:
            optimizers = under
            break
    whole = [
        key for key in ("", *_WEIGHTS) if key in weights and weights[key].keys() >= {*parts[key]}
    ]
    trainer_state = _first(content, "trainer_state")
    return Foreign(
        weights=weights,
        usual_key=whole[0] if whole else None,
        ema=weights["ema.module"] if "ema.module" in whole else None,
        ema_updates=_count(content, "ema.updates"),
        optimizers=optimizers,
        is_from_transformers=_count(trainer_state, "num_train_epochs") is not None,
        scaler=_first(content, *_SCALER),
        counters=_lightning_counters(content)
        or _transformers_counters(trainer_state)
        or _plain_counters(content, parts, optimizers),
    )


def _parts(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """Every mapping with its key, but none inside an optimizer or a module's extra state."""
    if isinstance(value, nn.Module):
        value = value.state_dict()
    children: Any = enumerate(value) if isinstance(value, list | tuple) else ()
    if isinstance(value, Mapping):
        yield ".".join(path), value
        children = () if "param_groups" in value else value.items()
    for key, child in children if len(path) < _DEEPEST else ():
        if not str(key).endswith("_extra_state"):
            yield from _parts(child, (*path, str(key)))


def _tensors(part: Mapping[object, object]) -> Weights:
    named = {name: value for name, value in part.items() if isinstance(name, str)}
    if not any(isinstance(value, torch.Tensor) for value in named.values()):
        return {}
    return {
        name: value
        for name, value in named.items()
        if isinstance(value, torch.Tensor) or name.endswith("_extra_state")
    }


def _lightning_counters(content: object) -> Counters | None:
    """Read Lightning's loops. Its plain `epoch` would be one higher after a fit than during it."""
    loop, step = _first(content, "loops.fit_loop"), _count(content, "global_step")
    if not isinstance(loop, Mapping) or step is None:
        return None
    begun = _count(loop.get("epoch_progress"), "current.ready")
    if not begun:
        return None
    batches = loop.get("epoch_loop.batch_progress")
    updates = loop.get("epoch_loop.automatic_optimization.optim_progress")
    inside = _count(updates, "optimizer.step.current.completed")
    if _count(loop.get("epoch_loop.manual_optimization.optim_step_progress"), "total.completed"):
        # Here `global_step` counts the update of each optimizer, and a step of ours has them all.
        step = _count(batches, "total.processed") or 0
        inside = _count(batches, "current.processed")
    if _first(batches, "is_last_batch"):
        return Counters(begun, step, 0, step / begun)
    per_epoch = (step - inside) / (begun - 1) if begun > 1 and inside is not None else None
    return Counters(begun - 1, step, inside, per_epoch)


def _transformers_counters(state: object) -> Counters | None:
    """Read the state of transformers' Trainer, whose `epoch` has a fraction."""
    epochs, step = _first(state, "epoch"), _count(state, "global_step")
    if not isinstance(epochs, int | float) or not 0 < epochs < math.inf or not step:
        return None
    epoch, per_epoch = int(epochs), math.ceil(round(step / epochs, 6))
    inside = 0 if epoch == epochs else max(0, step - epoch * per_epoch)
    return Counters(epoch, step, inside, per_epoch)


def _plain_counters(
    content: object, parts: Mapping[str, object], optimizers: Mapping[str, Any]
) -> Counters:
    if (last_epoch := _count(content, "last_epoch")) is not None:
        return Counters(last_epoch + 1, _count(content, *_STEPS), 0)
    # Folders often keep the counters in an object of their own, beside the model.
    for part in (content, *(part for key, part in parts.items() if "." not in key)):
        epoch, step = _count(part, *_EPOCHS), _count(part, *_STEPS)
        if (found := Counters(epoch, step, likely_step=_count(part, *_LIKELY_STEPS))) != Counters():
            return found
    states = [state for each in optimizers.values() for state in each.get("state", {}).values()]
    return Counters(likely_step=max((_count(s, "step") or 0 for s in states), default=0) or None)


def _count(content: object, *paths: str) -> int | None:
    for path in paths:
        value = _first(content, path)
        if isinstance(value, torch.Tensor) and value.numel() != 1:
            continue
        try:
            return int(value)
        except (TypeError, ValueError, OverflowError):
            continue
    return None


def _first(content: object, *paths: str) -> Any:
    for path in paths:
        value = content
        for key in path.split("."):
            value = value.get(key) if isinstance(value, Mapping) else None
        if value is not None:
            return value
    return None
