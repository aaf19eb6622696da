"""`run.state`, and how it is put back."""

import copy
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from traind.core.manifest import LARGE_BYTES


class Values:
    """The script may have a name of its own for a list or a tensor in there, from before its loop.

    So a value that training changes in place is restored in place. One that it replaces is
    replaced, since the first may belong to something else, as a batch does to the dataset.
    """

    def __init__(self, live: dict[str, Any]) -> None:
        self.live = live
        self._first: dict[str, Any] = {}

    def note_start(self) -> None:
        self._first = {
            key: value for key, value in self.live.items() if isinstance(value, _MUTABLE)
        }

    def kept(self) -> list[str]:
        """The keys that still have the object which they had when the loop began."""
        return [key for key, value in self._first.items() if self.live.get(key) is value]

    def load(self, saved: Mapping[str, Any], kept: Collection[str]) -> None:
        self.live.clear()
        for key, value in saved.items():
            self.live[key] = _filled(self._first.get(key), value) if key in kept else value


_MUTABLE = (dict, list, deque, set, torch.Tensor, np.ndarray)


def copied(value: Any) -> Any:
    """Large tensors are shared. Mostly they are best weights, which nothing changes in place."""
    if isinstance(value, torch.Tensor):
        return value if value.nbytes > LARGE_BYTES else value.detach().clone()
    if isinstance(value, dict):
        made = copy.copy(value)
        dict.update(made, {key: copied(item) for key, item in value.items()})
        return made
    if type(value) is list:
        return [copied(item) for item in value]
    return copy.copy(value) if isinstance(value, _MUTABLE) else value


def _filled(own: Any, saved: Any) -> Any:
    if type(own) is not type(saved) or not isinstance(own, _MUTABLE):
        return saved
    if isinstance(own, dict):
        old = {key: item for key, item in own.items() if not hasattr(item, "shape")}
        own.clear()
        for key, item in saved.items():
            own[key] = _filled(old.get(key), item)
    elif isinstance(own, list | deque | set):
        own.clear()
        own.update(saved) if isinstance(own, set) else own.extend(saved)
    elif own.shape == saved.shape:
        with torch.no_grad():
            own[...] = saved
    else:
        return saved
    return own
