"""Lists and arrays of indices that a script shuffles in place, each time from the last order."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_MOST_ITEMS = 10**7


class Orders:
    """Remembers the script's variables as a loop finds them, and saves how they were rearranged.

    A resume redoes only the last epoch's `random.shuffle(samples)`, and needs the order before it.
    """

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._lists = {
            n: (v, list(v))
            for n, v in variables.items()
            if type(v) is list and 1 < len(v) <= _MOST_ITEMS
        }
        arrays = ((name, _indices(value)) for name, value in variables.items())
        self._arrays = {name: (array, array.copy()) for name, array in arrays if array is not None}

    def state(self) -> dict[str, Any]:
        found = {}
        for name, (now, first) in self._lists.items():
            if len(now) == len(first) and not all(map(operator.is_, now, first)):
                places = {id(item): place for place, item in enumerate(first)}
                if all(id(item) in places for item in now):
                    found[name] = np.array([places[id(item)] for item in now])
        arrays = self._arrays.items()
        return found | {name: now.copy() for name, (now, first) in arrays if (now != first).any()}

    def load(self, state: Mapping[str, Any]) -> None:
        for name, (now, first) in self._lists.items():
            if len(state.get(name, ())) == len(first):
                now[:] = [first[place] for place in state[name].tolist()]
        for name, (array, _) in self._arrays.items():
            if len(state.get(name, ())) == len(array):
                array[:] = state[name]


def _indices(value: Any) -> Any:
    """The memory of a row of whole numbers, or `None`."""
    if (
        type(value) is torch.Tensor
        and value.is_cpu
        and value.dtype == torch.int64
        and not value.is_sparse
    ):
        value = value.numpy()
    is_row = type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind == "i"
    return value if is_row and 1 < len(value) <= _MOST_ITEMS and value.flags.writeable else None
