"""Knows every loader that a script makes and every iterator that it holds."""

import contextlib
import itertools
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from traind.integrations.callers import (
    count_in_generator,
    is_generator_frame,
    is_in_marked_generator,
    mark_generators,
    user_frame,
)
from traind.integrations.data.cursors import (
    CountingCursor,
    Cursor,
    Identity,
    LoaderCursor,
    ReplayingCursor,
)
from traind.integrations.data.loaders import Loader
from traind.integrations.data.wrappers import keeps_its_place, plain_loader, reads_ahead
from traind.integrations.generators import Generators
from traind.integrations.loops import Loops, length_of

Entry = dict[str, Any]
"""A saved cursor: the members of its `Identity`, its `count`, last `tick` and `state`, whether it
is `of_loader`, and the tick `until` which its maker may get it back."""


class Tracker:
    """Saves where all of them stand, and finds them again in a script that starts anew.

    A loader is known by where it was made. A saved cursor goes to the live one that was made at the
    same place, or else to one over the same source. If there is none, as when a generator that
    cycles a loader has yet to start, it waits for its maker to ask for an iterator.
    """

    def __init__(
        self, loops: Loops, generators: Callable[[], Generators], warn: Callable[[str], None]
    ) -> None:
        self._loops, self.generators, self.warn = loops, generators, warn
        self.is_catching_up = False
        self._owner = os.getpid(), threading.get_ident()
        self._by_object = weakref.WeakKeyDictionary[DataLoader[Any], Loader]()
        self._loaders = weakref.WeakValueDictionary[str, Loader]()
        self._cursors, self._serials = weakref.WeakValueDictionary[int, Cursor](), itertools.count()
        self._waiting: list[Entry] = []
        self._lasting: set[tuple[str, str]] = set()
        """The sources and makers of cursors that were used after the iteration that made them."""
        self._replayable = 0

    @property
    def is_in_charge(self) -> bool:
        """Other threads and forked processes run at their own pace, so no place can be kept."""
        return self._owner == (os.getpid(), threading.get_ident())

    def note_loader(self, loader: DataLoader[Any]) -> Loader:
        if loader not in self._by_object:
            key = self._loops.birth(f"the loader of {type(loader.dataset).__name__}")
            self._by_object[loader] = self._loaders[key] = Loader(key, loader, self.warn)
            if self._loops.nesting and not isinstance(loader.dataset, IterableDataset):
                # Its sampler's weights may come from the model, which a resume has yet to load.
                self._loaders[key].parts.attributes.save_all()
        return self._by_object[loader]

    def open_loader(self, loader: DataLoader[Any], counts_laps: bool) -> Iterator[Any]:
        known = self.note_loader(loader)
        known.follow(loader)
        if known.remembers and not self._loops.would_make_again(known.key):
            self.warn(
                "a loader with persistent workers or a generator was made in an earlier iteration, "
                "which a resume skips, so that will not be exact. Make it before the loop"
            )
        return self._open(
            known.key,
            lambda who: LoaderCursor(self, who, known, reads_ahead(who.maker, loader)),
            counts_laps,
        )

    def open(self, iterable: Iterable[Any]) -> Iterator[Any]:
        """An iterator over anything, whose `count` and place are saved."""
        kind = CountingCursor if keeps_its_place(iterable) else ReplayingCursor
        return self._open(self.describe(iterable), lambda who: kind(self, who, iterable), True)

    def describe(self, iterable: Iterable[Any]) -> str:
        loader = plain_loader(iterable)
        name = type(iterable).__name__ if loader is None else self.note_loader(loader).key
        return f"{name}, of length {length_of(iterable)}"

    def note_fetch(self, cursor: Cursor) -> None:
        cursor.is_inner |= self._replayable > 0
        if not self._loops.would_make_again(cursor.identity.birth):
            self._lasting.add(_kind(cursor.identity))
        cursor.last_tick = self._loops.ticks

    @contextlib.contextmanager
    def replayable(self) -> Iterator[None]:
        """What is fetched in here will be fetched again by a restore."""
        self._replayable += 1
        try:
            yield
        finally:
            self._replayable -= 1

    def loaders_state(self) -> dict[str, Any]:
        return {key: loader.state() for key, loader in self._loaders.items()}

    def load_loaders(self, state: Mapping[str, Any]) -> None:
        for key, loader in list(self._loaders.items()):
            if key in state:
                loader.load(state[key])

    def passes_state(self) -> dict[str, Any]:
        return {"loaders": self.loaders_state(), "passes": self._entries(of_loaders=True)}

    def load_passes(self, state: Mapping[str, Any]) -> None:
        self.load_loaders(state["loaders"])
        self._restore(state["passes"], of_loaders=True)

    def facts(self, only_in_use: bool) -> dict[str, str]:
        """What has to stay the same for the loaders' passes to go on."""
        in_use = {each.loader for each in self._cursors.values() if isinstance(each, LoaderCursor)}
        return {
            each.key: each.describe()
            for each in self._loaders.values()
            if each in in_use or not only_in_use
        }

    def state(self) -> dict[str, Any]:
        others, facts = self._entries(of_loaders=False), self.facts(only_in_use=True)
        return self.passes_state() | {
            "others": others,
            "lasting": sorted(self._lasting),
            "facts": facts,
        }

    def load(self, state: Mapping[str, Any], is_between_epochs: bool) -> None:
        self._restore(state["others"], of_loaders=False)  # their replays may move the loaders
        self.load_passes(state)
        self._lasting = set(state["lasting"])
        # A generator that the last epoch has left behind is alive too. The next epoch's is another.
        for entry in self._waiting:
            entry["is_for_an_old_one"] |= is_between_epochs and entry["lap"] is not None
        if any(entry["is_for_an_old_one"] for entry in self._waiting):
            mark_generators()

    def _open(
        self, source: str, make: Callable[[Identity], Cursor], counts_laps: bool
    ) -> Iterator[Any]:
        frame, lap = user_frame(), None
        if is_generator_frame(frame):
            lap = count_in_generator(frame, source) if counts_laps and not self._replayable else 0
        identity = Identity(source, self._loops.birth(source), frame.f_code.co_qualname, lap)
        self._waiting = [entry for entry in self._waiting if entry["until"] >= self._loops.ticks]
        saved = next(
            (e for e in self._waiting if (e["source"], e["maker"]) == (source, identity.maker)),
            None,
        )
        if saved and saved["is_for_an_old_one"] and not is_in_marked_generator(frame):
            self._waiting, saved = [entry for entry in self._waiting if entry is not saved], None
        if saved and lap is not None and lap < (saved["lap"] or 0):
            return iter(())  # the generator hurries through the laps that are done, and counts them
        cursor = make(identity)
        if saved:
            self._waiting = [entry for entry in self._waiting if entry is not saved]
            before = self.passes_state() if isinstance(cursor, ReplayingCursor) else None
            _put_back(cursor, saved)
            self._lasting.add(_kind(identity))
            cursor.stands_for_a_new_one = lap is None and isinstance(cursor, LoaderCursor)
            if before:
                self.load_passes(before)
        else:
            cursor.begin()
        self._cursors[next(self._serials)] = cursor
        return cursor

    def _live(self, of_loaders: bool) -> list[Cursor]:
        cursors = self._cursors.values()
        found = [cursor for cursor in cursors if isinstance(cursor, LoaderCursor) == of_loaders]
        return [cursor for cursor in found if of_loaders or not cursor.is_inner]

    def _entries(self, of_loaders: bool) -> list[Entry]:
        entries = [entry for entry in self._waiting if entry["of_loader"] == of_loaders]
        for cursor in self._live(of_loaders):
            who = cursor.identity
            lasts = who.lap is not None or _kind(who) in self._lasting
            # Of one that the run's first iteration made, it will only show in the second.
            until = math.inf if lasts else 2 if cursor.last_tick == 1 else 0
            # One that has told its holder of its end is of no use to a new one.
            about = {
                "until": 0 if cursor.has_ended else until,
                "of_loader": of_loaders,
                "is_for_an_old_one": False,
                "count": cursor.count,
            }
            entries.append(vars(who) | about | {"tick": cursor.last_tick, "state": cursor.state()})
        return entries

    def _restore(self, entries: list[Entry], of_loaders: bool) -> None:
        self._waiting = [entry for entry in self._waiting if entry["of_loader"] != of_loaders]
        live, left = self._live(of_loaders), dict(enumerate(entries))
        for key in ("birth", "source"):
            for cursor in list(live):
                own = getattr(cursor.identity, key)
                if found := [index for index, entry in left.items() if entry[key] == own]:
                    live.remove(cursor)
                    # A generator that is laps behind has to hurry on, and finds the entry later.
                    lap, saved_lap = cursor.identity.lap or 0, left[found[0]]["lap"] or 0
                    cursor.is_spent = (
                        of_loaders and cursor.identity.lap is not None and lap < saved_lap
                    )
                    if not cursor.is_spent:
                        _put_back(cursor, left.pop(found[0]))
        self._waiting += left.values()


def _kind(identity: Identity) -> tuple[str, str]:
    """Alike for the cursors that one line of the script makes in each epoch."""
    return identity.source.partition(" at ")[0], identity.maker


def _put_back(cursor: Cursor, entry: Entry) -> None:
    cursor.restore(entry["state"])
    cursor.count, cursor.last_tick = entry["count"], entry["tick"]
