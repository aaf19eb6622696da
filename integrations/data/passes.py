"""One pass through a `DataLoader`, which can be saved and taken up again.

A pass makes the calls that torch's own iterator makes, in the same order, so every generator is
drawn from as it would be without traind.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

from traind.integrations.data.parts import Parts
from traind.integrations.data.reading import Reading, Recipe
from traind.integrations.data.tape import Tape
from traind.integrations.data.workers import Workers
from traind.integrations.generators import get_state, global_generators, undrawn

Warn = Callable[[str], None]


class Order:
    """What decides a pass's order in the training process: its sampler, or a stream read there.

    To restore it, it is gone through again from the state in which it began.
    """

    def __init__(self, make: Callable[[], Iterator[Any]], parts: Parts, warn: Warn) -> None:
        self._make, self._parts, self._began = make, parts, parts.state()
        self._tape = Tape(global_generators() | parts.generators, warn)
        self._starts = 0
        self.draws_only_at_first = False
        """From the global generators. That is so of torch's samplers, and spares watching them."""

    def start(self) -> None:
        self._starts += 1
        self._items = self._tape.call(self._make)

    def __next__(self) -> Any:
        item = self._tape.call(self._items.__next__)
        if self.draws_only_at_first:
            self._tape.generators = self._parts.generators
        return item

    def state(self) -> dict[str, Any]:
        return {"began": self._began, "starts": self._starts, "tape": self._tape.state()}

    def restore(self, state: Mapping[str, Any], keep: int = 0) -> deque[Any]:
        """Returns the last `keep` items. No generator and no attribute is left changed."""
        now, self._began = self._parts.state(), state["began"]
        last: deque[Any] = deque(maxlen=keep)
        with undrawn(global_generators()):
            self._parts.load(self._began)
            self._tape.cue(state["tape"])
            for _ in range(state["starts"]):
                self.start()
            while self._tape.calls < state["tape"]["calls"]:
                with contextlib.suppress(StopIteration):
                    last.append(next(self))
        self._parts.load(now)
        return deque(last)


def _sampler_order(loader: DataLoader[Any], parts: Parts, warn: Warn) -> Order:
    sampler = loader._index_sampler
    order = Order(lambda: iter(sampler), parts, warn)
    kinds = (type(each) for each in (sampler, getattr(sampler, "sampler", sampler)))
    order.draws_only_at_first = all(k.__module__.startswith("torch.utils.data.") for k in kinds)
    return order


def _draw_base_seed(loader: DataLoader[Any]) -> bytes:
    """As torch does for each new iterator. Returns the state that it was drawn from."""
    state = get_state(loader.generator or torch.default_generator)
    torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
    return state


class LocalPass:
    """A pass with no workers. Call either `begin` or `restore`."""

    def __init__(self, loader: DataLoader[Any], parts: Parts, warn: Warn) -> None:
        self._loader = loader
        self._recipe = recipe = Recipe(loader)
        self._pins = loader.pin_memory and torch.accelerator.is_available()
        self._order: Order | None = None
        if not recipe.is_stream:
            self._order, self._reading = _sampler_order(loader, parts, warn), Reading(recipe)
        elif not recipe.tells_position:
            self._order = Order(lambda: Reading(recipe), parts, warn)

    def begin(self) -> None:
        if self._order and not self._recipe.is_stream:
            self._order.start()
        _draw_base_seed(self._loader)
        if self._order is None:
            self._reading = Reading(self._recipe)
        elif self._recipe.is_stream:
            self._order.start()

    def __next__(self) -> Any:
        batch = next(self._order or self._reading)
        if not self._recipe.is_stream:
            batch = self._reading.read(batch)
        return pin_memory(batch) if self._pins else batch

    def state(self) -> dict[str, Any]:
        return self._order.state() if self._order else self._reading.position()

    def restore(self, state: Mapping[str, Any]) -> None:
        if self._order:
            self._order.restore(state)
            return
        with undrawn(global_generators()):
            self._reading = Reading(self._recipe, state)


class _Ahead:
    """The indices that torch would have sent to the workers by now, and then the rest."""

    def __init__(self, order: Order | None) -> None:
        self.order, self.waiting, self.drawn = order, deque[Any](), 0
        self.is_closed = False

    def draw(self) -> None:
        """A stream needs no indices, so it has no order here."""
        with contextlib.suppress(StopIteration):
            self.waiting.append(next(self.order) if self.order else None)
            self.drawn += 1

    def __iter__(self) -> "_Ahead":
        return self

    def __next__(self) -> Any:
        if not (self.waiting or self.is_closed):
            self.draw()
        if not self.waiting:
            raise StopIteration
        return self.waiting.popleft()


class WorkerPass:
    """A pass whose batches are made in workers. Call either `begin` or `restore`.

    Request number n goes to worker n modulo their count. A worker whose stream has ended answers
    with no batch, which gives the order that torch gets by passing over it.
    """

    def __init__(self, loader: DataLoader[Any], parts: Parts, warn: Warn) -> None:
        self._loader, self._parts, self._recipe = loader, parts, Recipe(loader)
        self._count = loader.num_workers
        self._ahead = _Ahead(
            None if self._recipe.is_stream else _sampler_order(loader, parts, warn)
        )
        self._taken = 0
        self._ended: set[int] = set()
        self._began: list[dict[str, Any]] = []
        """The workers' states at the start, from which they read a stream again."""
        self._results: Iterator[Any] | None = None
        self.workers: Workers

    def begin(self, workers: Workers | None, may_be_skipped: bool) -> None:
        """`workers` are persistent ones. A pass that `may_be_skipped` reads nothing yet."""
        order, loader = self._ahead.order, self._loader
        if workers is None:
            if order:
                order.start()  # torch asks the sampler twice, and uses the second answer
            workers = Workers(loader, self._parts, _draw_base_seed(loader))
        if order:
            order.start()
        for state in workers.states:
            state.position = None
        self.workers = workers
        if self._recipe.is_stream and not self._recipe.tells_position:
            self._began = workers.state()["saved"]
        for _ in range((loader.prefetch_factor or 1) * self._count):
            self._ahead.draw()
        self._is_needed = not may_be_skipped
        if self._is_needed:
            self._open()

    def __next__(self) -> Any:
        while self._has_more:
            has_batch, batch = self._take()
            if has_batch:
                return batch
        self.settle()
        raise StopIteration

    def settle(self) -> None:
        """End the pass. Persistent workers do what they were sent, and that moves their state."""
        self._ahead.is_closed = True
        while self._loader.persistent_workers and self._is_needed and self._has_more:
            self._take()
        self._taken, self._results = self._ahead.drawn, None

    @property
    def is_over(self) -> bool:
        return self._ahead.is_closed

    def state(self) -> dict[str, Any]:
        order = self._ahead.order
        return {
            "order": order.state() if order else None,
            "drawn": self._ahead.drawn,
            "taken": self._taken,
            "ended": sorted(self._ended),
            "is_over": self.is_over,
            "began": self._began,
            "workers": self.workers.state(),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        ahead, self._is_needed = self._ahead, True
        self._taken, self._ended, self._began = state["taken"], set(state["ended"]), state["began"]
        ahead.drawn, ahead.is_closed = state["drawn"], state["is_over"]
        count = ahead.drawn - self._taken
        ahead.waiting = deque([None] * count)
        if ahead.order:
            ahead.waiting = ahead.order.restore(state["order"], keep=count)
        self.workers = Workers(self._loader, self._parts, **state["workers"])

    @property
    def _has_more(self) -> bool:
        return len(self._ended) < self._count and self._taken < self._ahead.drawn

    def _open(self) -> Iterator[Any]:
        start = self.workers.state()["saved"]
        for worker, began in enumerate(self._began):
            start[worker] = began | {"reads": len(range(worker, self._taken, self._count))}
        self._is_needed = True
        self._results = self.workers.open(self._ahead, self._taken % self._count, start)
        return self._results

    def _take(self) -> tuple[bool, Any]:
        results = self._open() if self._results is None else self._results
        worker, self._taken = self._taken % self._count, self._taken + 1
        has_batch, batch = self.workers.take(worker, next(results))
        if not has_batch:
            self._ended.add(worker)
        return has_batch, batch
