"""What a loader's sampler and dataset remember from one pass to the next."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, Sampler

from traind.integrations.attributes import Attributes
from traind.integrations.generators import find_generators, get_states, set_states


class Parts:
    """The generators that a loader's parts hold, and the attributes of its samplers or stream."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        is_stream = isinstance(loader.dataset, IterableDataset)
        order: dict[str, object] = {
            "batch_sampler": loader.batch_sampler,
            "sampler": loader.sampler,
        }
        self._roots = {"generator": loader.generator, **order}
        self._roots |= {"dataset": loader.dataset, "collate_fn": loader.collate_fn}
        self.generators = find_generators(self._roots)
        holders = dict(_holders({"dataset": loader.dataset} if is_stream else order, set()))
        self.attributes = Attributes(holders, "data_source".__ne__)

    def look_again(self) -> None:
        """A generator may be made late, as in `worker_init_fn`."""
        self.generators = find_generators(self._roots)

    def state(self) -> dict[str, Any]:
        return {"generators": get_states(self.generators), "attributes": self.attributes.changes()}

    def load(self, state: Mapping[str, Any]) -> None:
        set_states(self.generators, state["generators"])
        self.attributes.load(state["attributes"])


def _holders(things: Mapping[str, object], seen: set[int]) -> Iterator[tuple[str, object]]:
    """These objects, and the samplers and streams that they wrap."""
    for path, thing in things.items():
        if hasattr(thing, "__dict__") and id(thing) not in seen:
            seen.add(id(thing))
            yield path, thing
            parts = vars(thing).items()
            inner = {f"{path}.{n}": p for n, p in parts if isinstance(p, Sampler | IterableDataset)}
            yield from _holders(inner, seen)
