"""What is known about the iterables that people put around a loader."""

import types
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from traind.integrations.data.cursors import Cursor
from traind.integrations.data.loaders import can_follow

_READS_AHEAD = "DataLoaderShard.__iter__"
"""Accelerate's wrapper. It fetches one batch more than it has handed out, and counts nothing."""


def plain_loader(iterable: Any) -> DataLoader[Any] | None:
    """The loader that this is, or that Accelerate has wrapped in it."""
    if not isinstance(iterable, DataLoader):  # Accelerate's wrappers pass for one
        return None
    loader: DataLoader[Any] = vars(iterable).get("base_dataloader", iterable)
    return loader


def reads_ahead(maker: str, loader: DataLoader[Any]) -> bool:
    """Whether that function holds a batch of this loader, which a resume has to read again."""
    return maker == _READS_AHEAD and not isinstance(loader.dataset, IterableDataset)


def keeps_its_place(iterable: Any) -> bool:
    """Whether all that it has to remember is in the cursors of loaders."""
    kind = type(iterable)
    if (loader := plain_loader(iterable)) is not None:
        is_bare = type(loader).__iter__ is DataLoader.__iter__ and can_follow(loader)
        if loader is iterable or not is_bare:
            return is_bare
        return reads_ahead(kind.__iter__.__qualname__, loader) and not iterable.skip_batches
    if kind is types.GeneratorType and iterable.__qualname__ == _READS_AHEAD and iterable.gi_frame:
        return keeps_its_place(iterable.gi_frame.f_locals["self"])
    if kind is zip:
        return all(map(keeps_its_place, iterable.__reduce__()[1]))
    if kind.__module__.startswith("tqdm."):
        return keeps_its_place(getattr(iterable, "iterable", None))
    return isinstance(iterable, Cursor) or (isinstance(iterable, Through) and iterable.is_plain)


class Through:
    """A framework's iterator over these iterables. Its adapter saves what it counts itself."""

    def __init__(self, iterator: Any, iterables: list[Any], length: int | None) -> None:
        self._iterator, self._length = iterator, length
        self.is_plain = length is not None and all(map(keeps_its_place, iterables))

    def __iter__(self) -> "Through":
        return self

    def __next__(self) -> Any:
        return next(self._iterator)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("it has no length")
        return self._length
