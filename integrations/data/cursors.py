"""The iterators that a script holds, each of which can be put back where it was."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from traind.integrations.data.loaders import Loader
from traind.integrations.data.tape import Tape
from traind.integrations.generators import (
    Generators,
    get_states,
    global_generators,
    set_states,
    undrawn,
)

if TYPE_CHECKING:
    from traind.integrations.data.tracker import Tracker


@dataclass
class Identity:
    """What a resume recognises an iterator by."""

    source: str
    """What it goes through."""
    birth: str
    """Where in the loops it was made."""
    maker: str
    """The name of the function that made it."""
    lap: int | None
    """If that is a generator: how many it had made before, as one that cycles a loader does."""


class Cursor(ABC):
    """An iterator whose place is saved. The tracker makes it, and calls `begin` or `restore`."""

    def __init__(self, tracker: "Tracker", identity: Identity) -> None:
        self._tracker, self.identity = tracker, identity
        self.count = 0
        """The items that it has given."""
        self.last_tick: int | None = None
        self.has_ended = False
        self.is_spent = False
        """Whether it is to end at once, since the saved one belongs to a later lap."""
        self.stands_for_a_new_one = False
        """Whether it was restored for a function that takes it to be at the start."""
        self.is_inner = False
        """Whether a replay of another cursor moves this one along."""

    def __iter__(self) -> "Cursor":
        return self

    def __next__(self) -> Any:
        if self.is_spent:
            raise StopIteration
        self._tracker.note_fetch(self)
        is_unasked, self.stands_for_a_new_one = self.stands_for_a_new_one, False
        try:
            item = self._fetch()
        except StopIteration:
            if not is_unasked:
                self.has_ended = True
                raise
            self.begin()  # as its maker would have, had it known that this one is used up
            item, self.count = self._fetch(), 0
        self.count += 1
        return item

    @abstractmethod
    def _fetch(self) -> Any: ...

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def state(self) -> Any: ...

    @abstractmethod
    def restore(self, state: Any) -> None:
        """In place of `begin`, or after it. It leaves every generator as it is."""


class LoaderCursor(Cursor):
    """What `iter(loader)` gives under traind."""

    def __init__(
        self, tracker: "Tracker", identity: Identity, loader: Loader, is_read_ahead: bool
    ) -> None:
        """If it `is_read_ahead`, its holder has yet to hand out the last batch that it took."""
        super().__init__(tracker, identity)
        self.loader, self._is_read_ahead = loader, is_read_ahead
        self._before_last: dict[str, Any] | None = None
        self._held: list[Any] = []

    def __len__(self) -> int:
        return len(self.loader.settings._index_sampler)

    def _fetch(self) -> Any:
        if self._held:
            return self._held.pop()
        if self._is_read_ahead:
            generators = get_states(self._generators)
            self._before_last = {"pass": self._pass.state(), "generators": generators}
        return next(self._pass)

    def begin(self) -> None:
        self._pass = self.loader.begin_pass(self, self._tracker.is_catching_up)

    def state(self) -> Any:
        return self._before_last or {"pass": self._pass.state()}

    def restore(self, state: Any) -> None:
        self._pass, self._held = self.loader.restore_pass(self, state["pass"]), []
        if "generators" in state:
            with undrawn(self._generators), contextlib.suppress(StopIteration):
                set_states(self._generators, state["generators"])
                self._held = [self._fetch()]

    @property
    def _generators(self) -> Generators:
        return global_generators() | self.loader.parts.generators


class CountingCursor(Cursor):
    """Goes through a loader, or a `zip` of them, whose own cursors keep their places."""

    def __init__(self, tracker: "Tracker", identity: Identity, iterable: Iterable[Any]) -> None:
        super().__init__(tracker, identity)
        self._iterable = iterable
        self._items: Iterator[Any] | None = None

    def _fetch(self) -> Any:
        assert self._items is not None
        return next(self._items)

    def begin(self) -> None:
        self._items = iter(self._iterable)

    def state(self) -> Any:
        return None

    def restore(self, state: Any) -> None:
        if self._items is None:
            self.begin()


class ReplayingCursor(CountingCursor):
    """Goes through any other iterable. A restore reads that again, up to the same item."""

    def __init__(self, tracker: "Tracker", identity: Identity, iterable: Iterable[Any]) -> None:
        super().__init__(tracker, identity, iterable)
        self._tape = Tape(tracker.generators(), tracker.warn)
        self._began: Mapping[str, Any] | None = None
        """The loaders before the first item, since the iterable may wrap some."""

    def _fetch(self) -> Any:
        self._began = self._began or self._tracker.passes_state()
        with self._tracker.replayable():
            return self._tape.call(super()._fetch)

    def begin(self) -> None:
        with self._tracker.replayable():
            self._tape.call(super().begin)

    def state(self) -> Any:
        return {"began": self._began, "tape": self._tape.state()}

    def restore(self, state: Any) -> None:
        with undrawn(self._tape.generators):
            self._tape.cue(state["tape"])
            super().restore(state)
            if state["began"] and not self._began:
                self._began = state["began"]
                self._tracker.load_passes(state["began"])
            while self._tape.calls < state["tape"]["calls"]:
                with contextlib.suppress(StopIteration):
                    self._fetch()
