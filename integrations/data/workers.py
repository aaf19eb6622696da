"""A loader's worker processes. They run ahead, so each batch brings its worker's state along."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from traind.core import process
from traind.integrations.data.parts import Parts
from traind.integrations.data.reading import Reading, Recipe
from traind.integrations.generators import (
    States,
    get_states,
    global_generators,
    set_state,
    set_states,
)

Request = tuple[int, Any] | None
"""The number of the pass, and the indices. `None` only uses up a worker's turn."""


@dataclass
class WorkerState:
    """A worker as it was after the last of its batches that the loop has taken."""

    generators: States = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    """Those that a stream had changed by the end of its last pass."""
    position: Any = None
    """In a stream that can tell it. Any other is read again for `reads` batches."""
    reads: int = 0


@dataclass(frozen=True)
class _Answer:
    """What goes back with a batch. It is no container, so that torch does not pin it."""

    generators: States
    position: bytes | None
    attributes: bytes | None
    """Only when the stream has ended, and so there is no batch."""


class _Reader(Dataset[Any]):
    """Stands in a worker for the user's dataset, collate function and `worker_init_fn`."""

    def __init__(self, loader: DataLoader[Any], parts: Parts, states: list[dict[str, Any]]) -> None:
        self._recipe, self._parts, self._states = Recipe(loader), parts, states
        self._own_start = loader.worker_init_fn
        self._pass: int | None = None
        self._sent: States = {}

    def start(self, worker: int) -> None:
        process.set_name("traind-loader")
        process.on_preemption(lambda _: None)  # the step in progress still needs its data
        object.__setattr__(get_worker_info(), "dataset", self._recipe.dataset)
        if self._own_start:
            self._own_start(worker)
        self._parts.look_again()
        self._state = WorkerState(**self._states[worker])
        self._generators = global_generators() | self._parts.generators
        if self._state.attributes:
            self._parts.attributes.load(self._state.attributes)

    def __getitem__(self, request: Request) -> tuple[Any, _Answer] | None:
        if request is None:
            return None
        batch = attributes = None
        if request[0] != self._pass:
            self._begin_pass(request[0])
        try:
            batch = self._reading.read(request[1])
        except StopIteration:
            attributes = pickle.dumps(self._parts.attributes.changes())
        states = get_states(self._generators)
        news = {name: state for name, state in states.items() if state != self._sent.get(name)}
        self._sent, tells = states, self._recipe.tells_position
        position = pickle.dumps(self._reading.position()) if tells else None
        return batch, _Answer(news, position, attributes)

    def _begin_pass(self, number: int) -> None:
        state, self._state, self._pass = self._state, WorkerState(), number
        set_states(self._generators, state.generators)
        self._reading = Reading(self._recipe, state.position)
        if state.position:  # `iter` may have drawn again
            set_states(self._generators, state.generators)
        for _ in range(state.reads):
            next(self._reading, None)


class _Requests:
    """The sampler of the loader that does the work. It hands on those of the pass under way."""

    source: Iterator[Request]

    def __iter__(self) -> Iterator[Request]:
        return self.source


def _as_it_is(answer: Any) -> Any:
    return answer


class Workers:
    """The processes of one pass, or of all passes if they are persistent.

    They are those of a second `DataLoader` with the settings of the user's. It draws their seeds
    from `seeding`, the state that the user's would have drawn them from.
    """

    def __init__(
        self, loader: DataLoader[Any], parts: Parts, seeding: bytes, saved: Any = None
    ) -> None:
        self._loader, self._parts, self._seeding = loader, parts, seeding
        self.states = [WorkerState(**each) for each in saved or [{}] * loader.num_workers]
        self._requests = _Requests()
        self._inner: DataLoader[Any] | None = None
        self._passes = 0

    def state(self) -> dict[str, Any]:
        states = [vars(each) | {"position": _opened(each.position)} for each in self.states]
        return {"seeding": self._seeding, "saved": states}

    def open(
        self, indices: Iterator[Any], first: int, start: list[dict[str, Any]]
    ) -> Iterator[Any]:
        """Send the indices to the workers in turn, from number `first` on. Pass each result to
        `take`. If the processes have yet to start, they do so in the states `start`."""
        self._passes = number = self._passes + 1

        def requests() -> Iterator[Request]:
            yield from [None] * first
            yield from ((number, each) for each in indices)

        self._requests.source = requests()
        if self._inner is None:
            self._inner = self._make_loader(start)
        results = iter(self._inner)
        for _ in range(first):
            next(results)
        return results

    def take(self, worker: int, result: tuple[Any, _Answer]) -> tuple[bool, Any]:
        """Note the worker's state. Returns whether there is a batch, and the batch."""
        (batch, answer), state = result, self.states[worker]
        state.generators, state.position = state.generators | answer.generators, answer.position
        if answer.attributes is not None:
            state.attributes = pickle.loads(answer.attributes)
        return answer.attributes is None, batch

    def _make_loader(self, start: list[dict[str, Any]]) -> DataLoader[Any]:
        loader, generator = self._loader, torch.Generator()
        set_state(generator, self._seeding)
        reader = _Reader(loader, self._parts, start)
        return DataLoader(
            reader,
            batch_size=None,
            sampler=self._requests,
            collate_fn=_as_it_is,
            worker_init_fn=reader.start,
            generator=generator,
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=loader.persistent_workers,
        )


def _opened(position: Any) -> Any:
    """A position stays as our own worker has pickled it, until a snapshot needs it."""
    return pickle.loads(position) if isinstance(position, bytes) else position
