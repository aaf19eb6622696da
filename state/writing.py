"""Turns the buffers of a snapshot into durable files."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

from traind.core.catalog import checkpoint_folder
from traind.core.errors import TraindError
from traind.core.manifest import Shard
from traind.core.store import Store
from traind.state.buffer import Buffer, Index
from traind.state.shards import write_shard
from traind.state.tensors import all_finite
from traind.state.unchanged import Changes, Offers


class NotFiniteError(TraindError):
    """The snapshot holds weights that are not finite, and must not become a checkpoint."""


class Writer:
    """Writes one node's shards. They count only once the daemon has committed a manifest."""

    def __init__(self, store: Store) -> None:
        self._store, self._changes = store, Changes(store)

    def write(
        self, checkpoint: str, buffers: Sequence[Buffer], offers: Offers, checks_all: bool = False
    ) -> list[Shard]:
        """Every file is durable on return."""
        shards, folder = [], checkpoint_folder(checkpoint)
        with ThreadPoolExecutor(1) as checker:
            for buffer in buffers:
                index = buffer.read_index()
                reused = self._changes.unchanged(buffer, index, offers, checkpoint, checks_all)
                checking = checker.submit(_first_not_finite, buffer, index, reused)
                place = f"{folder}/rank-{index.rank}"
                shards.append(write_shard(self._store, place, buffer, index, reused))
                if name := checking.result():
                    raise NotFiniteError(f"the weights in {name} are not finite")
                self._changes.note(buffer, index, shards[-1])
        return shards


def _first_not_finite(buffer: Buffer, index: Index, checked: Collection[str]) -> str | None:
    names = (name for name in index.must_be_finite if name not in checked)
    return next(
        (name for name in names if not all_finite(buffer.tensor(index.tensors[name]))), None
    )
