"""A script's `DataLoader`, as traind keeps track of it."""

import copy
import weakref
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe

from traind.integrations.data.parts import Parts
from traind.integrations.data.passes import LocalPass, Warn, WorkerPass
from traind.integrations.data.workers import Workers
from traind.integrations.loops import length_of


def can_follow(loader: DataLoader[Any]) -> bool:
    """Whether a pass of ours gives what the loader's own iterator would."""
    is_pipe = isinstance(loader.dataset, IterDataPipe | MapDataPipe)
    has_own_iterator = type(loader)._get_iterator is not DataLoader._get_iterator
    return not (is_pipe or has_own_iterator) and (loader.in_order or not loader.num_workers)


class Loader:
    """What a loader remembers between passes: its parts' state, and its persistent workers."""

    def __init__(self, key: str, loader: DataLoader[Any], warn: Warn) -> None:
        """`key` says where the script made it, and is the same after a resume."""
        self.key, self._warn = key, warn
        self.settings = copy.copy(loader)  # a copy does not keep the loader itself alive
        self.parts = Parts(loader)
        self._workers: Workers | None = None
        self._last: tuple[WorkerPass, weakref.ref[object]] | None = None
        """The newest pass on persistent workers, and the iterator that the script has of it."""

    def follow(self, loader: DataLoader[Any]) -> None:
        """Take its settings as they are now."""
        self.settings = copy.copy(loader)
        self.parts.look_again()

    @property
    def remembers(self) -> bool:
        return self.settings.persistent_workers or bool(self.parts.generators)

    def describe(self) -> str:
        """What has to stay the same for a pass to be taken up again."""
        loader = self.settings
        is_stream = isinstance(loader.dataset, IterableDataset)
        size = "a stream" if is_stream else f"{length_of(loader.dataset)} samples"
        return f"{size}, batch_size={loader.batch_size}, num_workers={loader.num_workers}"

    def begin_pass(self, holder: object, may_be_skipped: bool) -> LocalPass | WorkerPass:
        if not self.settings.num_workers:
            local = LocalPass(self.settings, self.parts, self._warn)
            local.begin()
            return local
        if self._last:
            self._last[0].settle()
        made = WorkerPass(self.settings, self.parts, self._warn)
        made.begin(self._workers, may_be_skipped)
        self._keep(made, holder)
        return made

    def restore_pass(self, holder: object, state: Mapping[str, Any]) -> LocalPass | WorkerPass:
        kind = WorkerPass if self.settings.num_workers else LocalPass
        made = kind(self.settings, self.parts, self._warn)
        made.restore(state)
        if isinstance(made, WorkerPass) and not made.is_over:
            self._keep(made, holder)
        return made

    def state(self) -> dict[str, Any]:
        if self._last and self._last[1]() is None:  # the script has left it
            self._last[0].settle()
        return {"parts": self.parts.state(), "workers": self._workers and self._workers.state()}

    def load(self, state: Mapping[str, Any]) -> None:
        self.parts.load(state["parts"])
        workers, self._workers, self._last = state["workers"], None, None
        if workers and len(workers["saved"]) == self.settings.num_workers:
            self._workers = Workers(self.settings, self.parts, **workers)

    def _keep(self, made: WorkerPass, holder: object) -> None:
        if self.settings.persistent_workers:
            self._workers, self._last = made.workers, (made, weakref.ref(holder))
