"""Has a script's loaders report to the tracker, whether or not it wraps them.

A validation loader draws from the generators that training uses, and with persistent workers it
does so only once. So a resume is exact only if every loader is known. torch has no hook for that.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader

from traind.integrations.callers import is_called_by_traind
from traind.integrations.data.loaders import can_follow
from traind.integrations.data.tracker import Tracker


def watch_loaders(tracker: Tracker) -> None:
    """Only in a rank's own process, and before the script's first line."""
    make, iterate = DataLoader.__init__, DataLoader.__iter__

    @functools.wraps(make)
    def make_known(loader: DataLoader[Any], *args: Any, **kwargs: Any) -> None:
        make(loader, *args, **kwargs)
        if tracker.is_in_charge and not _is_ours(loader):
            tracker.note_loader(loader)

    @functools.wraps(iterate)
    def iterate_known(loader: DataLoader[Any]) -> Any:
        if not tracker.is_in_charge or _is_ours(loader):
            return iterate(loader)
        if can_follow(loader):
            return tracker.open_loader(loader, counts_laps=not is_called_by_traind())
        if not loader.in_order:
            tracker.warn("a loader has in_order=False, so no run or resume can repeat its order")
        return iterate(loader)

    DataLoader.__init__ = make_known  # type: ignore[method-assign, assignment]
    DataLoader.__iter__ = iterate_known  # type: ignore[method-assign]
    _watch_cycles(tracker)


def _is_ours(loader: DataLoader[Any]) -> bool:
    return type(loader.dataset).__module__.startswith(f"{__package__}.")


def _watch_cycles(tracker: Tracker) -> None:
    """`itertools.cycle` keeps the first pass's batches, so a resume has to read them again."""
    plain = itertools.cycle

    class cycle(plain):  # type: ignore[valid-type, misc]
        def __new__(cls, iterable: Iterable[Any], /) -> Any:
            inner = getattr(iterable, "__wrapped__", iterable)  # the loader in `run.batches`
            if isinstance(inner, DataLoader) and tracker.is_in_charge:
                return tracker.open(plain(inner))
            return super().__new__(cls, iterable)

    itertools.cycle = cycle  # type: ignore[misc]
