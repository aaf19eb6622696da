"""Loads micro-batches. What one holds depends on the seed and its position, and nothing else."""

import copy
import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from traind.core import process
from traind.core.config.schema import Settings
from traind.core.progress import Progress
from traind.trainer.batching import Batching
from traind.trainer.group import Group
from traind.trainer.seeding import epoch_order, seed_at


@dataclass(frozen=True)
class MicroBatch:
    epoch: int
    position: int
    size: int
    data: Any


@dataclass(frozen=True)
class Batch:
    size: int
    """Samples over all ranks."""
    count: int
    """This rank's micro-batches. It may be 0."""
    parts: Iterable[MicroBatch]


@dataclass(frozen=True)
class _Request:
    epoch: int
    position: int
    indices: list[int]


class _Fetcher(Dataset[Any]):
    def __init__(self, dataset: Any, seed: int, purpose: str) -> None:
        self._dataset = dataset
        self._seed = seed
        self._purpose = purpose
        self._epoch: int | None = None

    def __getitem__(self, request: _Request) -> tuple[int, int, int, Any]:
        dataset = self._dataset
        if request.epoch != self._epoch and hasattr(dataset, "set_epoch"):
            seed_at(self._seed, "set_epoch", request.epoch)
            dataset.set_epoch(request.epoch)
        self._epoch = request.epoch
        seed_at(self._seed, self._purpose, request.epoch, request.position)
        if getattr(dataset, "__getitems__", None):
            samples = dataset.__getitems__(request.indices)
        else:
            samples = [dataset[index] for index in request.indices]
        return request.epoch, request.position, len(request.indices), default_collate(samples)


class Data:
    def __init__(
        self, train: Any, val: Any, settings: Settings, group: Group, device: torch.device
    ) -> None:
        self._train, self._val = train, val
        self._settings, self._group, self._device = settings, group, device
        data = settings.data
        micro_batch_size = data.micro_batch_size or -(-data.batch_size // group.size)
        self.batching = Batching(len(train), data.batch_size, micro_batch_size, data.drop_last)
        self.val_samples = 0 if val is None else len(val)
        self._stream: Iterator[MicroBatch] = iter(())
        self._stream_place: tuple[int, int] | None = None
        self._stream_steps = 0

    def next_batch(self, progress: Progress) -> Batch:
        """The batch at the run's position. Its parts must all be taken before the next call."""
        place = progress.epoch, progress.position
        if place != self._stream_place or self._stream_steps == 0:
            # One stream serves all epochs, so the workers start once and prefetch across them.
            self._stream_steps = max(1, progress.total_steps - progress.step)
            requests = self._train_requests(*place, self._stream_steps)
            self._stream = self._load(self._train, "load", requests)
        self._stream_place = self._after(*place)
        self._stream_steps -= 1
        count = len(self._share(progress.position))
        parts = (next(self._stream) for _ in range(count))
        return Batch(self.batching.size_at(progress.position), count, parts)

    @property
    def validation_rounds(self) -> int:
        """The most validation batches that any rank has."""
        return len(self.batching.share(0, self.val_samples, 0, self._group.size))

    def validation_batches(self) -> Iterator[MicroBatch]:
        share = self.batching.share(0, self.val_samples, self._group.rank, self._group.size)
        requests = [_Request(0, part.start, list(part)) for part in share]
        return self._load(self._val, "load validation", requests)

    def close(self) -> None:
        """End the workers. Left to the garbage collector, their queues would close first."""
        self._stream, self._stream_place = iter(()), None

    def first_micro_batch(self) -> MicroBatch:
        """The same on every rank."""
        size = min(self.batching.micro_batch_size, self.batching.samples)
        (batch,) = self._load(self._train, "load", [_Request(0, 0, list(range(size)))])
        return batch

    def _share(self, position: int) -> list[range]:
        stop = position + self.batching.size_at(position)
        return self.batching.share(position, stop, self._group.rank, self._group.size)

    def _after(self, epoch: int, position: int) -> tuple[int, int]:
        position += self.batching.size_at(position)
        return (epoch, position) if self.batching.size_at(position) else (epoch + 1, 0)

    def _train_requests(self, epoch: int, position: int, steps: int) -> Iterator[_Request]:
        order = functools.lru_cache(1)(epoch_order)
        for _ in range(steps):
            for part in self._share(position):
                if self._settings.data.shuffle:
                    shuffled = order(self._settings.seed, epoch, self.batching.samples)
                    yield _Request(epoch, part.start, shuffled[part.start : part.stop].tolist())
                else:
                    yield _Request(epoch, part.start, list(part))
            epoch, position = self._after(epoch, position)

    def _load(
        self, dataset: Any, purpose: str, requests: Iterable[_Request]
    ) -> Iterator[MicroBatch]:
        workers = self._settings.data.num_workers
        loader = DataLoader(
            _Fetcher(dataset, self._settings.seed, purpose),
            batch_size=None,
            sampler=requests,
            collate_fn=_unchanged,
            num_workers=workers,
            pin_memory=self._device.type == "cuda",
            worker_init_fn=functools.partial(_prepare_worker, os.getpid()),
            multiprocessing_context="fork" if workers else None,
            generator=torch.Generator(),  # or the loader would draw from the global one
        )
        with process.preemption_blocked():
            loaded = iter(loader)
        for epoch, position, size, data in loaded:
            on_device = data if self._device.type == "cpu" else to_device(data, self._device)
            yield MicroBatch(epoch, position, size, on_device)


def _unchanged(value: Any) -> Any:
    return value


def _prepare_worker(rank_pid: int, _worker: int) -> None:
    process.die_with_parent(rank_pid)
    process.set_name("traind-loader")
    process.on_preemption(lambda _: None)  # the step in progress still needs its data


def to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=True)
    if callable(getattr(value, "to", None)):
        return value.to(device)
    if isinstance(value, Mapping):
        moved = copy.copy(value) if isinstance(value, MutableMapping) else {}
        moved.update({key: to_device(item, device) for key, item in value.items()})
        return moved
    if isinstance(value, list | tuple):
        items = [to_device(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(
            value, **{n: to_device(getattr(value, n), device) for n in names}
        )
    return value
