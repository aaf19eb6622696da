"""What a loader's sampler and dataset remember from one pass to the next."""

import contextlib
import copy
import math
import pickle
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from traind.integrations.generators import find_generators, get_states, set_states

_MOST_BYTES = 64 << 20
_LONGEST_PLAIN_LIST = 64


class Parts:
    """The generators that a loader's parts hold, and the attributes of its samplers or its stream.

    Of the attributes, only plain ones that have changed since the loader was made are saved: a
    count of epochs, say, or an order that is shuffled in place.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        is_stream = isinstance(loader.dataset, IterableDataset)
        order: dict[str, object] = {
            "batch_sampler": loader.batch_sampler,
            "sampler": loader.sampler,
        }
        self._roots = {"generator": loader.generator, **order}
        self._roots |= {"dataset": loader.dataset, "collate_fn": loader.collate_fn}
        self.generators = find_generators(self._roots)
        self._holders = dict(_holders({"dataset": loader.dataset} if is_stream else order, set()))
        self._first = self._attributes()

    def look_again(self) -> None:
        """A generator may be made late, as in `worker_init_fn`."""
        self.generators = find_generators(self._roots)

    def state(self) -> dict[str, Any]:
        return {"generators": get_states(self.generators), "attributes": self.changes()}

    def load(self, state: Mapping[str, Any]) -> None:
        set_states(self.generators, state["generators"])
        changed = state["attributes"]
        for key in changed.keys() | (self.changes().keys() & self._first.keys()):
            holder, _, name = key.rpartition(".")
            if holder in self._holders:
                value = (
                    _unpacked(changed[key]) if key in changed else pickle.loads(self._first[key])
                )
                vars(self._holders[holder])[name] = value

    def changes(self) -> dict[str, Any]:
        changed = self._attributes().items() - self._first.items()
        return {key: _packed(pickle.loads(value)) for key, value in sorted(changed)}

    def _attributes(self) -> dict[str, bytes]:
        """Pickled, to compare with and to go back to. These bytes are never stored."""
        found = {}
        for path, holder in self._holders.items():
            for name, value in vars(holder).items():
                if name != "data_source" and _plain_bytes(value) <= _MOST_BYTES:
                    # It is judged by its first item, so a later one may not be plain.
                    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
                        found[f"{path}.{name}"] = pickle.dumps(value)
        return found


def _holders(things: Mapping[str, object], seen: set[int]) -> Iterator[tuple[str, object]]:
    """These objects, and the samplers and streams that they wrap."""
    for path, thing in things.items():
        if hasattr(thing, "__dict__") and id(thing) not in seen:
            seen.add(id(thing))
            yield path, thing
            parts = vars(thing).items()
            inner = {f"{path}.{n}": p for n, p in parts if isinstance(p, Sampler | IterableDataset)}
            yield from _holders(inner, seen)


def _plain_bytes(value: Any) -> float:
    """A guess at its size, from each container's first item. It is infinite for other objects."""
    kind = type(value)
    if kind in (list, tuple, set, deque, dict):
        return len(value) and len(value) * _plain_bytes(
            next(iter(value.values() if kind is dict else value))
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
