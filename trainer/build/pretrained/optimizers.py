"""Gives our optimizers the state of another run's. The settings stay those of the config."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from traind.core.errors import UsageError
from traind.core.extras import optional_import
from traind.state.optimizers import HOST_SCALARS
from traind.state.tensors import cut_like
from traind.trainer.build.pretrained.layouts import Foreign
from traind.trainer.build.pretrained.weights import shape, some, unwrapped
from traind.trainer.job import Job

_HINT = "; to leave it behind, set init_from.optimizer to false"
# A schedule-free optimizer keeps this part of its state among the settings of its groups.
_SCHEDULE_FREE_STATE = ("k", "train_mode", "weight_sum", "lr_max", "scheduled_lr")


def load_optimizer(job: Job, name: str, foreign: Foreign) -> list[str]:
    """Returns what the user should be warned of."""
    optimization = job.optimizations[name]
    saved = _find(foreign.optimizers, name, list(job.optimizations))
    own, parameters = optimization.state_dict(), optimization.by_name()
    groups, notes = saved["param_groups"], []
    keys = [str(key) for group in groups for key in group["params"]]
    labels = [label for group in groups for label in group.get("param_names", group["params"])]
    if foreign.is_from_transformers:
        labels = _as_transformers_groups_them(job.task.model, groups) or labels
    names = _by_name(labels, parameters, job.task.model)
    if names is None:
        names = _by_order(len(keys), parameters)
        if _sizes(groups, keys) != _sizes(own["param_groups"], names):
            notes.append(
                f"the optimizer '{name}' has other groups than the saved one. Its state was "
                "matched by order, which is right only if both list the parameters alike"
            )
    elif new := [n for n, weight in parameters.items() if weight.requires_grad and n not in names]:
        notes.append(f"the optimizer '{name}' starts with no state for {some(new)}")
    theirs = groups[0]
    marks = ("betas", "nesterov", "alpha", "train_mode")
    if any((key in theirs) != (key in own["param_groups"][0]) for key in marks):
        raise UsageError(f"its optimizer is of another kind, with {', '.join(theirs)}{_HINT}")
    # torch.distributed.checkpoint turns the keys into text, and drops a state that is empty.
    states = {str(key): values for key, values in saved.get("state", {}).items()}
    state = {
        own_name: _fitted(own_name, parameters[own_name], states[key])
        for own_name, key in zip(names, keys, strict=True)
        if key in states and own_name in parameters
    }
    was_training = own["param_groups"][0].get("train_mode")
    if "train_mode" in theirs:
        group_of = dict(zip(names, (g for g in groups for _ in g["params"]), strict=True))
        for group in own["param_groups"]:
            source = next((group_of[n] for n in group["params"] if n in group_of), theirs)
            group.update({key: source[key] for key in _SCHEDULE_FREE_STATE if key in source})
    optimization.load_state_dict({**own, "state": state})
    if was_training:  # other trainers save it in its `eval()` mode
        optimization.optimizer.train()  # type: ignore[attr-defined]
    return notes


def _find(saved: Mapping[str, Any], name: str, names: list[str]) -> Any:
    by_name = {key.rpartition(".")[2]: state for key, state in saved.items()}
    if len(saved) == len(names) == 1:
        return next(iter(saved.values()))
    if name in by_name and len(by_name) == len(saved):
        return by_name[name]
    if list(by_name) == [str(index) for index in range(len(names))]:
        return by_name[str(names.index(name))]
    raise UsageError(
        f"it has no state for the optimizer '{name}', but only {some(list(saved))}{_HINT}"
    )


def _by_name(
    labels: list[Any], parameters: Mapping[str, nn.Parameter], model: nn.Module
) -> list[str] | None:
    """Our name for each saved parameter, if they have names that tell. It is empty for one that
    this optimizer does not train."""
    if not all(isinstance(label, str) for label in labels):
        return None
    ours = {weight: name for name, weight in parameters.items()}
    known = {name: ours.get(w, "") for name, w in model.named_parameters(remove_duplicate=False)}
    known |= {name: name for name in parameters}
    names = [known.get(label) for label in unwrapped(dict.fromkeys(labels), known)]
    is_renamed = None in names and len(names) == len(parameters)
    if is_renamed or len(names) != len(labels) or not any(names):
        return None
    return [name or "" for name in names]


def _by_order(count: int, parameters: Mapping[str, nn.Parameter]) -> list[str]:
    names = list(parameters)
    if count != len(names):  # many trainers hand the optimizer only what is trainable
        names = [name for name in names if parameters[name].requires_grad]
    if count != len(names):
        raise UsageError(
            f"its optimizer has {count} parameters, and ours has {len(parameters)}{_HINT}"
        )
    return names


def _sizes(groups: list[Mapping[str, Any]], among: list[str]) -> list[int]:
    wanted = set(among)
    return [n for group in groups if (n := sum(str(key) in wanted for key in group["params"]))]


def _as_transformers_groups_them(model: nn.Module, groups: list[Any]) -> list[str] | None:
    """Its Trainer puts the weights that decay in a first group, and all others in a second."""
    trainer = optional_import("transformers", "the optimizer state of its Trainer").Trainer
    decaying = set(trainer.get_decay_parameter_names(None, model))
    names = [name for name, weight in model.named_parameters() if weight.requires_grad]
    first, second = [n for n in names if n in decaying], [n for n in names if n not in decaying]
    is_alike = [len(group["params"]) for group in groups] == [len(first), len(second)]
    return first + second if is_alike else None


def _fitted(name: str, weight: torch.Tensor, values: Mapping[str, Any]) -> dict[str, Any]:
    for key in ("exp_avg", "momentum_buffer", "square_avg", "sum"):
        if (found := shape(values.get(key))) not in (None, shape(weight)):
            raise UsageError(
                f"its optimizer has {key} of shape {found} for {name}, "
                f"which is {shape(weight)}{_HINT}"
            )
    return {key: _beside(weight, key, value) for key, value in values.items()}


def _beside(weight: torch.Tensor, key: str, value: Any) -> Any:
    """A value of the weight's optimizer state, on the weight's device and sharded as it is."""
    value = cut_like(value, weight)
    moves = isinstance(value, torch.Tensor) and key not in HOST_SCALARS
    return value.to(weight.device) if moves else value
