"""The plain attributes of objects that have no `state_dict` for them."""

import contextlib
import copy
import math
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from traind.state import codec

_MOST_BYTES = 64 << 20
_LONGEST_PLAIN_LIST = 64
_MAPPINGS = (dict, defaultdict, OrderedDict, Counter)


class Attributes:
    """Saves those that have changed since this was made: a count of epochs, a list of losses.

    Plain means numbers, text, tensors and arrays, in built-in containers.
    """

    def __init__(
        self, holders: Mapping[str, object], is_state: Callable[[str], bool] = bool
    ) -> None:
        self._holders, self._is_state = holders, is_state
        self._first = self._pickled()

    def save_all(self) -> None:
        """For objects that a resume may make with other values."""
        self._first = {}

    def changes(self) -> dict[str, Any]:
        found = {}
        for key, value in sorted(self._pickled().items() - self._first.items()):
            with contextlib.suppress(codec.UnsavableError):  # an item after the first is not plain
                codec.encode(packed := _packed(pickle.loads(value)), (key,), lambda *_: "")
                found[key] = packed
        return found

    def load(self, changes: Mapping[str, Any]) -> None:
        for key in changes.keys() | (self.changes().keys() & self._first.keys()):
            holder, _, name = key.rpartition(".")
            if holder in self._holders:
                value = (
                    _unpacked(changes[key]) if key in changes else pickle.loads(self._first[key])
                )
                vars(self._holders[holder])[name] = value

    def _pickled(self) -> dict[str, bytes]:
        """To compare with, and to go back to. These bytes are never stored."""
        found = {}
        for path, holder in self._holders.items():
            for name, value in vars(holder).items():
                if self._is_state(name) and _plain_bytes(value) <= _MOST_BYTES:
                    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
                        found[f"{path}.{name}"] = pickle.dumps(value)
        return found


def _plain_bytes(value: Any) -> float:
    """A guess at its size, from each container's first item. It is infinite for other objects."""
    kind = type(value)
    if kind in (list, tuple, set, deque, *_MAPPINGS):
        return len(value) and len(value) * _plain_bytes(
            next(iter(value.values() if kind in _MAPPINGS else value))
        )
    if kind in (np.ndarray, torch.Tensor) or isinstance(value, np.generic):
        return math.inf if value.dtype == object else int(value.nbytes)
    if kind is str:
        return len(value)
    return 8 if value is None or kind in (bool, int, float) else math.inf


def _packed(value: Any) -> dict[str, Any]:
    """A long list of indices is far quicker to save as an array."""
    if type(value) is list and len(value) > _LONGEST_PLAIN_LIST and set(map(type, value)) == {int}:
        return {"indices": np.array(value)}
    return {"value": value}


def _unpacked(packed: Mapping[str, Any]) -> Any:
    return packed["indices"].tolist() if "indices" in packed else copy.deepcopy(packed["value"])
