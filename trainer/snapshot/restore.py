"""Reads saved state back, from a checkpoint or from the buffers. It needs no torchsnapshot."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import torch
from torch.distributed.tensor import DTensor

from traind.core.catalog import read_manifest
from traind.core.manifest import Manifest, Origin, Piece, read_piece, verify
from traind.core.messages import FromCheckpoint, FromMemory, Launch, RankFiles
from traind.core.object_store_process import open_store_apart
from traind.core.progress import Progress
from traind.core.store import Store
from traind.trainer.fsdp.tensors import from_rows, own_rows
from traind.trainer.group import Group
from traind.trainer.snapshot import codec
from traind.trainer.snapshot.buffer import Buffer, Placed

ShardedLike = Callable[[str], DTensor | None]
"""By a saved tensor's name: the weight that it is to be sharded like, if it has that shape."""


def _never(_name: str) -> None:
    return None


class Saved(Protocol):
    progress: Progress
    origin: Origin

    def load(self, rank: int, sharded_like: ShardedLike = _never) -> dict[str, Any]:
        """The state that this rank had, by component. Every rank must call this."""


def open_saved(launch: Launch, node: Sequence[RankFiles], group: Group) -> Saved | None:
    source = launch.plan.resume
    if isinstance(source, FromCheckpoint):
        store = open_store_apart(launch.store)
        return SavedCheckpoint(store, read_manifest(store, source.id))
    if isinstance(source, FromMemory):
        buffers = [Buffer(files.buffers[source.slot]) for files in node]
        return SavedSnapshot(buffers, source.origin, group)
    return None


class SavedCheckpoint:
    """It does not matter how many ranks saved it, or how they shared the work."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store, self._manifest = store, manifest
        self.progress, self.origin = manifest.progress, manifest.origin
        self.components = set(manifest.state)

    def load(self, rank: int, sharded_like: ShardedLike = _never) -> dict[str, Any]:
        verify(self._store, self._manifest, tensors=False)
        return self.load_components(self._manifest.state, rank, sharded_like)

    def load_components(
        self, names: Collection[str], rank: int = 0, sharded_like: ShardedLike = _never
    ) -> dict[str, Any]:
        trees = self._manifest.state | self._manifest.rank_state.get(rank, {})
        tensor = functools.cache(lambda name: self._tensor(name, sharded_like(name)))
        return {name: codec.decode(trees[name], tensor) for name in names}

    def _tensor(self, name: str, like: DTensor | None) -> torch.Tensor:
        stored = self._manifest.tensors[name]
        dtype = codec.dtype_named(stored.dtype)
        if not stored.shape:
            return self._piece(stored.pieces[0], dtype)
        if like is not None and list(like.shape) == stored.shape:
            return from_rows(self._rows(name, own_rows(like), dtype), like)
        return self._rows(name, range(stored.shape[0]), dtype)

    def _rows(self, name: str, rows: range, dtype: torch.dtype) -> torch.Tensor:
        stored = self._manifest.tensors[name]
        wanted = torch.empty([len(rows), *stored.shape[1:]], dtype=dtype, device="cpu")
        for piece in stored.pieces:
            first = piece.offset[0]
            start, stop = max(first, rows.start), min(first + piece.shape[0], rows.stop)
            place = wanted[start - rows.start : stop - rows.start]
            if stop - start == piece.shape[0]:
                read_piece(self._store, piece, place.view(-1).view(torch.uint8).numpy().data)
            elif start < stop:  # its checksum is of the whole piece
                place.copy_(self._piece(piece, dtype)[start - first : stop - first])
        return wanted

    def _piece(self, piece: Piece, dtype: torch.dtype) -> torch.Tensor:
        raw = torch.empty(piece.bytes, dtype=torch.uint8, device="cpu")
        read_piece(self._store, piece, raw.numpy().data)
        return raw.view(dtype).view(piece.shape)


class SavedSnapshot:
    """The very ranks that staged it load it, each on the node where it was."""

    def __init__(self, buffers: Sequence[Buffer], origin: Origin, group: Group) -> None:
        indices = ((buffer, buffer.read_index()) for buffer in buffers)
        self._shares = {index.rank: (buffer, index) for buffer, index in indices}
        self._group = group
        self.progress = Progress(**self._shares[group.rank][1].progress)
        self.origin = origin

    def load(self, rank: int, sharded_like: ShardedLike = _never) -> dict[str, Any]:
        buffer, index = self._shares[rank]
        shared = self._shared_tensors()

        @functools.cache
        def tensor(name: str) -> torch.Tensor:
            if name in shared:
                return shared[name]
            own, like = buffer.tensor(index.tensors[name]).clone(), sharded_like(name)
            return own if like is None or not index.tensors[name].whole else from_rows(own, like)

        return {name: codec.decode(tree, tensor) for name, tree in index.state.items()}

    def _shared_tensors(self) -> dict[str, torch.Tensor]:
        """Those that one rank staged for all. The other nodes' come over the network."""
        group = self._group
        tensors = {
            name: buffer.tensor(index.tensors[name]).clone()
            for buffer, index in self._shares.values()
            for name in index.shared
        }
        if len(self._shares) < group.size:
            index = self._shares[group.rank][1]
            offers: list[dict[str, Placed]] = group.gather(
                {name: index.tensors[name] for name in index.shared}
            )
            for owner, places in enumerate(offers):
                for name, place in places.items():
                    if name not in tensors:
                        dtype = codec.dtype_named(place.dtype)
                        tensors[name] = torch.empty(place.shape, dtype=dtype, device="cpu")
                    if place.bytes:
                        group.broadcast(tensors[name].view(-1).view(torch.uint8), owner)
        return tensors
