"""Iterable datasets, through torchdata's `StatefulDataLoader`.

Each worker of each rank is one reader. It seeds the generators from the count of micro-batches
that it has made, and that count is part of the state that the loader collects from it.
"""

import copy
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, nullcontext
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data._utils import worker as torch_worker
from torchdata.stateful_dataloader import StatefulDataLoader

from traind.core.errors import UsageError
from traind.core.progress import Progress
from traind.state.codec import has_state
from traind.trainer.data.loading import Batch, Loading, MicroBatch, start_workers
from traind.trainer.seeding import seed_at

POSITION_IS_LOST = "a stream's position cannot be carried over, so this epoch's data starts again"


@contextmanager
def _as_the_only_worker() -> Iterator[None]:
    """Hide the other loader workers. A dataset that split itself too would lose samples."""
    info, torch_worker._worker_info = torch_worker._worker_info, None
    try:
        yield
    finally:
        torch_worker._worker_info = info


def _length(dataset: Sized) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None


class _Reader:
    def __init__(self, dataset: Any, loading: Loading, epoch: int, training: bool) -> None:
        self._dataset, self._loading = dataset, loading
        self._epoch, self._training = epoch, training
        worker, group = get_worker_info(), loading.group
        workers = worker.num_workers if worker else 1
        self._index = (worker.id if worker else 0) * group.size + group.rank
        self._readers = workers * group.size
        self._samples: Iterator[Any] | None = None
        self._saved: dict[str, Any] | None = None
        self._count = 0
        self._has_ended = False

    def __iter__(self) -> "_Reader":
        return self

    def __next__(self) -> tuple[int, Any]:
        with _as_the_only_worker() if self._loading.config.split_stream else nullcontext():
            samples = self._take()
        is_short = len(samples) < self._loading.micro_batch_size
        if not samples or (is_short and self._training and self._loading.config.drop_last):
            raise StopIteration
        return len(samples), self._loading.collate(samples)

    def _take(self) -> list[Any]:
        if self._samples is None:
            self._samples = self._open()
        split, size = self._loading.config.split_stream, self._loading.micro_batch_size
        # Readers that split one stream must all see the same stream, so they share its seeds.
        place = self._epoch, -1 if split else self._index, self._count
        seed_at(self._loading.seed, self._loading.purpose("read"), *place)
        self._count += 1
        wanted = size * self._readers if split else size
        samples = [] if self._has_ended else list(itertools.islice(self._samples, wanted))
        # The dataset's own state cannot tell: at its end, it is ready for the next epoch.
        self._has_ended = len(samples) < wanted
        return samples[self._index :: self._readers] if split else samples

    def _open(self) -> Iterator[Any]:
        saved, self._saved = self._saved, None
        seed_at(self._loading.seed, self._loading.purpose("open"), self._epoch)
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(self._epoch)
        if saved and saved["dataset"] is not None:
            self._dataset.load_state_dict(saved["dataset"])
        self._samples = samples = iter(self._dataset)
        if saved and saved["iterator"] is not None:
            samples.load_state_dict(saved["iterator"])
        if saved and (saved["ended"] or has_state(self._dataset) or saved["iterator"] is not None):
            self._count, self._has_ended = saved["count"], saved["ended"]
        while saved and self._count < saved["count"]:
            self._take()
        opened: Iterator[Any] = samples
        return opened

    def state_dict(self) -> dict[str, Any]:
        own_iterator = self._samples is not self._dataset and has_state(self._samples)
        state = self._saved or {
            "count": self._count,
            "ended": self._has_ended,
            "dataset": self._dataset.state_dict() if has_state(self._dataset) else None,
            "iterator": self._samples.state_dict() if own_iterator else None,  # type: ignore[union-attr]
        }
        return {"reader": [copy.deepcopy(state)]}  # in a list, which torchdata sends whole

    def load_state_dict(self, state: dict[str, Any]) -> None:
        (self._saved,) = state["reader"]


class _Readers(IterableDataset[Any]):
    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __iter__(self) -> _Reader:
        return _Reader(*self._arguments)


class StreamFeed:
    """The `Feed` of an iterable dataset. Its state is that of each of this rank's readers."""

    def __init__(self, dataset: Any, loading: Loading) -> None:
        self.dataset, self._loading = dataset, loading
        per_round = loading.micro_batch_size * loading.group.size
        self._rounds = loading.config.batch_size // per_round
        self.samples = _length(dataset)
        self.steps_per_epoch = self.samples and self._steps_if_split_evenly(self.samples)
        self._loader: StatefulDataLoader | None = None
        self._batches: Iterator[Any] = iter(())
        self._saved: dict[str, Any] | None = None
        self._ran_out_in: int | None = None
        """The last epoch in which this rank ran out. `_ended_epoch` is when all ranks had."""
        self._ended_epoch: int | None = None

    @property
    def replays(self) -> bool:
        """Whether a resume has to read up to its position again."""
        return not has_state(self.dataset)

    def next_batch(self, progress: Progress) -> Batch:
        if self._loader is None and self._ran_out_in != progress.epoch:
            self._loader = self._make_loader(progress.epoch, training=True)
            if self._saved:
                self._loader.load_state_dict(self._saved)
            self._batches, self._saved = start_workers(self._loader), None
        own = list(itertools.islice(self._batches, self._rounds))
        if len(own) < self._rounds:
            self.close()  # a finished loader, saved and restored, would start again
            self._ran_out_in = progress.epoch
        sizes, group = self._loading.group.exchange([size for size, _ in own]), self._loading.group
        position = progress.position + sum(map(sum, sizes[: group.rank]))
        parts = []
        for size, data in own:
            parts.append(self._loading.on_device(progress.epoch, position, size, data))
            position += size
        total = sum(map(sum, sizes))
        if total == 0:
            if progress.position == 0:
                raise UsageError(
                    f"data.train gave no batch in epoch {progress.epoch}. Its __iter__ must start "
                    "from the beginning again once it has reached the end"
                )
            self._ended_epoch = progress.epoch
        return Batch(total, len(parts), parts, leaves_ranks_idle=not all(sizes))

    def pass_over(self, progress: Progress) -> int:
        return self.next_batch(progress).size

    def is_used_up(self, progress: Progress) -> bool:
        return self._ended_epoch == progress.epoch

    def steps_left(self, progress: Progress) -> int:
        left = max(0, (self.samples or 0) - progress.position)
        return -(-left // self._loading.config.batch_size)

    def evaluation_batches(self, before_each: Callable[[], None]) -> Iterator[MicroBatch | None]:
        before_each()
        batches, position = start_workers(self._make_loader(0, training=False)), 0
        while True:
            size, data = next(batches, (0, None))
            sizes = self._loading.group.exchange(size)
            if not any(sizes):
                return
            before_each()
            own_position = position + sum(sizes[: self._loading.group.rank])
            yield self._loading.on_device(0, own_position, size, data) if size else None
            position += sum(sizes)

    def sample(self) -> MicroBatch:
        before = copy.deepcopy(self.dataset.state_dict()) if has_state(self.dataset) else None
        size, data = next(_Reader(self.dataset, self._loading, 0, False))
        if before is not None:
            self.dataset.load_state_dict(before)
        return self._loading.on_device(0, 0, size, data)

    def close(self) -> None:
        self._loader, self._batches = None, iter(())

    def state_dict(self) -> dict[str, Any]:
        between_epochs = self._loader is None and self._saved is None and has_state(self.dataset)
        return {
            "loader": self._saved if self._loader is None else self._loader.state_dict(),
            "dataset": self.dataset.state_dict() if between_epochs else None,
            "ran_out_in": self._ran_out_in,
            "ended_epoch": self._ended_epoch,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved, self._ended_epoch = state["loader"], state["ended_epoch"]
        self._ran_out_in = state["ran_out_in"]
        if state["dataset"] is not None:
            self.dataset.load_state_dict(state["dataset"])

    def _steps_if_split_evenly(self, samples: int) -> int:
        """Each reader ends on a short micro-batch of its own."""
        loading, workers = self._loading, max(1, self._loading.config.num_workers)
        per_reader = math.ceil(samples / (workers * loading.group.size)) / loading.micro_batch_size
        whole = math.floor(per_reader) if loading.config.drop_last else math.ceil(per_reader)
        return math.ceil(whole * workers / self._rounds)

    def _make_loader(self, epoch: int, training: bool) -> StatefulDataLoader:
        readers = _Readers(self.dataset, self._loading, epoch, training)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "'set_vital' is deprecated")
            return StatefulDataLoader(readers, **self._loading.loader_options())
