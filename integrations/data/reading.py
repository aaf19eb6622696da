"""Turns a loader's indices, or its stream, into batches, with torch's own fetchers."""

import copy
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, _DatasetKind

from traind.state.codec import has_state


class Recipe:
    """What it takes to make a loader's batches. It can be sent to a spawned worker."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset
        self.collate, self.is_batched = loader.collate_fn, loader.batch_sampler is not None
        self.batch_size, self.drop_last = loader.batch_size, loader.drop_last
        self.is_stream = isinstance(self.dataset, IterableDataset)
        # Those of Hugging Face `datasets` have the methods, but lose their shuffle buffer in them.
        is_lossy = type(self.dataset).__module__.startswith("datasets.")
        self.tells_position = self.is_stream and has_state(self.dataset) and not is_lossy
        """Whether it is a stream that can go back to a place without reading up to it."""


class Reading:
    """One pass through a dataset, in the process that reads it. For a stream it is an iterator."""

    def __init__(self, recipe: Recipe, position: Mapping[str, Any] | None = None) -> None:
        self._recipe = recipe
        if position:
            recipe.dataset.load_state_dict(copy.deepcopy(position["dataset"]))
        kind = _DatasetKind.Iterable if recipe.is_stream else _DatasetKind.Map
        self._fetcher = _DatasetKind.create_fetcher(
            kind, recipe.dataset, recipe.is_batched, recipe.collate, recipe.drop_last
        )
        if position:
            self._fetcher.ended = position["ended"]

    def read(self, indices: Any) -> Any:
        return next(self) if self._recipe.is_stream else self._fetcher.fetch(indices)

    def __iter__(self) -> "Reading":
        return self

    def __next__(self) -> Any:
        try:
            return self._fetcher.fetch(range(self._recipe.batch_size or 1))
        except StopIteration:
            self._fetcher.ended = True
            raise

    def position(self) -> dict[str, Any]:
        """Of a stream that `tells_position`."""
        state = copy.deepcopy(self._recipe.dataset.state_dict())
        return {"dataset": state, "ended": self._fetcher.ended}
