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
        return self.sums_with()[0]

    def sums_with(self, *others: Number) -> tuple[Sums, list[float]]:
        """Also `others` as floats. All that is on a GPU comes back in one transfer."""
        numbers = [*others, *(number for _, *pair in self._entries for number in pair)]
        far = [n for n in numbers if isinstance(n, torch.Tensor) and not n.is_cpu]
        fetched = iter(torch.stack([n.reshape(()).double() for n in far]).tolist() if far else [])
        floats = [
            next(fetched) if isinstance(n, torch.Tensor) and not n.is_cpu else float(n)
            for n in numbers
        ]
        first = len(others)
        entries = zip(self._entries, floats[first::2], floats[first + 1 :: 2], strict=True)
        parts = ({name: (v * weight, weight)} for (name, *_), v, weight in entries if weight)
        return merge(parts), floats[:first]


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
