"""Weighted means of what the step function returns."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

Sums = dict[str, tuple[float, float]]
"""The weighted sum and the total weight, by name."""

Number = float | torch.Tensor


class Tally:
    """Collects values, and leaves those on a GPU there until `sums` needs them."""

    def __init__(self) -> None:
        self._entries: list[tuple[str, Number, Number]] = []

    def add(self, values: Mapping[str, Number], weight: Number) -> None:
        self._entries += [(name, value, weight) for name, value in values.items()]

    def sums(self) -> Sums:
        floats = ((name, float(value), float(weight)) for name, value, weight in self._entries)
        return merge({name: (value * weight, weight)} for name, value, weight in floats if weight)


def merge(parts: Iterable[Sums]) -> Sums:
    merged: Sums = {}
    for part in parts:
        for name, (total, weight) in part.items():
            so_far = merged.get(name, (0.0, 0.0))
            merged[name] = so_far[0] + total, so_far[1] + weight
    return merged


def means(sums: Sums, prefix: str) -> dict[str, float]:
    return {f"{prefix}/{name}": total / weight for name, (total, weight) in sums.items()}


class EpochMeans:
    """The running means of the epoch in progress."""

    def __init__(self) -> None:
        self._sums: Sums = {}

    def add(self, sums: Sums) -> None:
        self._sums = merge([self._sums, sums])

    def close(self) -> dict[str, float]:
        sums, self._sums = self._sums, {}
        return means(sums, "epoch")

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self._sums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums = state["sums"]
