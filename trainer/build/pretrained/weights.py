"""Chooses among a checkpoint's sets of weights, and matches one to the model by name and shape."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from traind.core.errors import UsageError
from traind.state.tensors import cut_like, identity
from traind.trainer.build.pretrained.layouts import Foreign, Weights

_WRAPPERS = ("module.", "_orig_mod.")
_SHOWN_NAMES = 8


@dataclass(frozen=True)
class Match:
    """How well a set of weights fits the model."""

    fitting: Weights
    misfits: str
    """A line each for the missing, unexpected and mismatched names. It is empty if all fit."""


def match(weights: Weights, own: Weights) -> Match:
    given = unwrapped(weights, own)
    shapes = {name: (shape(given[name]), shape(own[name])) for name in given if name in own}
    fitting = {name: given[name] for name, (theirs, ours) in shapes.items() if theirs == ours}
    # safetensors files have only one name of a tied pair, and old files no BatchNorm counter.
    covered = {identity(own[name]) for name in fitting if shape(own[name]) is not None}
    report = {
        "missing": [
            name
            for name, value in own.items()
            if name not in given
            and not name.endswith("num_batches_tracked")
            and not (shape(value) is not None and identity(value) in covered)
        ],
        "unexpected": [name for name in given if name not in own],
        "mismatched": [f"{n} (file {a}, model {b})" for n, (a, b) in shapes.items() if a != b],
    }
    lines = (f"\n  {len(names)} {kind}: {some(names)}" for kind, names in report.items() if names)
    return Match(fitting, "".join(lines))


def load_fitting(model: nn.Module, fitting: Weights) -> None:
    merged = model.state_dict()  # it carries the modules' versions
    for name in merged.keys() - fitting.keys():
        del merged[name]
    merged.update({name: cut_like(value, merged[name]) for name, value in fitting.items()})
    model.load_state_dict(merged, strict=False)


def under_key(foreign: Foreign, key: str) -> Weights:
    """The key may go on into the tensors' names, as `state_dict.net` does."""
    if key in foreign.weights:
        return foreign.weights[key]
    for start, weights in foreign.weights.items():
        if not start or key.startswith(f"{start}."):
            prefix = f"{key[len(start) :].removeprefix('.')}."
            if found := {n[len(prefix) :]: w for n, w in weights.items() if n.startswith(prefix)}:
                return found
    raise UsageError(
        f"it has no weights under init_from.key, '{key}', but under {_keys(foreign.weights)}"
    )


def choose_key(foreign: Foreign, own: Weights) -> tuple[str, list[str]]:
    """The key of the model's weights, and those of other sets that fit it wholly."""
    matches = {key: match(weights, own) for key, weights in foreign.weights.items()}
    for start in [key for key, found in matches.items() if not found.fitting]:
        for prefix in _prefixes(foreign.weights[start], own):
            key = f"{start}.{prefix}".removeprefix(".")
            matches[key] = match(under_key(foreign, key), own)
    whole = [key for key, found in matches.items() if not found.misfits]
    usual = foreign.usual_key or ""
    if usual in whole or (foreign.usual_key is not None and matches[usual].fitting):
        return usual, [key for key in whole if key != usual]
    candidates = whole or [key for key in foreign.weights if matches[key].fitting]
    if len(candidates) > 1:
        raise UsageError(
            f"{len(candidates)} sets of its weights fit the model: {_keys(candidates)}. "
            f"Choose one with init_from.key, as in init_from.key={candidates[-1]}"
        )
    if not candidates and foreign.usual_key is None and len(foreign.weights) > 1:
        raise UsageError(
            f"none of its sets of weights fits the model: {_keys(foreign.weights)}. "
            "To see how one differs, name it in init_from.key"
        )
    fallback = usual if foreign.usual_key is not None else next(iter(foreign.weights))
    return candidates[0] if candidates else fallback, []


def _prefixes(weights: Weights, own: Weights) -> set[str]:
    """Where the model may lie inside a larger module, such as a LightningModule that wraps it."""
    found = set()
    for name in weights:
        parts = name.split(".")
        found |= {".".join(parts[:i]) for i in range(1, len(parts)) if ".".join(parts[i:]) in own}
    return found


def unwrapped(weights: Weights, wanted: Mapping[str, object]) -> dict[str, Any]:
    """Strip the prefixes of DDP and torch.compile, unless the model's own name has them."""

    def strip(name: str) -> str:
        while name not in wanted and name.startswith(_WRAPPERS):
            name = name.partition(".")[2]
        return name if name in wanted else name.replace("._orig_mod.", ".")

    return {strip(name): value for name, value in weights.items()}


def shape(value: object) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, torch.Tensor) else None


def some(names: list[str]) -> str:
    return ", ".join(names[:_SHOWN_NAMES]) + (", ..." if len(names) > _SHOWN_NAMES else "")


def _keys(keys: Iterable[str]) -> str:
    return some(sorted(key or "(its top)" for key in keys))
