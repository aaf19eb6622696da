"""Reads saved state back, from a checkpoint or from the buffers. It needs no torchsnapshot."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, Protocol

import torch

from traind.core.catalog import read_manifest
from traind.core.manifest import Manifest, Origin, Piece, read_piece, verify
from traind.core.messages import FromCheckpoint, FromMemory, RankFiles
from traind.core.object_store_process import open_store_apart
from traind.core.progress import Progress
from traind.core.store import Store
from traind.trainer.snapshot import codec
from traind.trainer.snapshot.buffer import Buffer


class Saved(Protocol):
    progress: Progress
    origin: Origin

    def load(self, rank: int) -> dict[str, Any]:
        """The state that this rank had, by component, with its tensors on the CPU."""


def open_saved(
    source: FromCheckpoint | FromMemory | None, node: Sequence[RankFiles]
) -> Saved | None:
    if isinstance(source, FromCheckpoint):
        store = open_store_apart(source.store)
        return SavedCheckpoint(store, read_manifest(store, source.id))
    if isinstance(source, FromMemory):
        return SavedSnapshot([Buffer(files.buffers[source.slot]) for files in node], source.origin)
    return None


class SavedCheckpoint:
    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store, self._manifest = store, manifest
        self.progress, self.origin = manifest.progress, manifest.origin
        self.components = set(manifest.state)

    def load(self, rank: int) -> dict[str, Any]:
        verify(self._store, self._manifest, tensors=False)
        return self.load_components(self._manifest.state, rank)

    def load_components(self, names: Collection[str], rank: int = 0) -> dict[str, Any]:
        trees = self._manifest.state | self._manifest.rank_state.get(rank, {})
        tensor = functools.cache(self._tensor)
        return {name: codec.decode(trees[name], tensor) for name in names}

    def _tensor(self, name: str) -> torch.Tensor:
        stored = self._manifest.tensors[name]
        dtype = codec.dtype_named(stored.dtype)
        if len(stored.pieces) == 1 and stored.pieces[0].shape == stored.shape:
            return self._piece(stored.pieces[0], dtype)
        whole = torch.empty(stored.shape, dtype=dtype, device="cpu")
        for piece in stored.pieces:
            block = [slice(at, at + n) for at, n in zip(piece.offset, piece.shape, strict=True)]
            whole[tuple(block)] = self._piece(piece, dtype)
        return whole

    def _piece(self, piece: Piece, dtype: torch.dtype) -> torch.Tensor:
        raw = torch.empty(piece.bytes, dtype=torch.uint8, device="cpu")
        read_piece(self._store, piece, raw.numpy().data)
        return raw.view(dtype).view(piece.shape)


class SavedSnapshot:
    def __init__(self, buffers: Sequence[Buffer], origin: Origin) -> None:
        self._shares = [(buffer, buffer.read_index()) for buffer in buffers]
        self.progress = Progress(**self._shares[0][1].progress)
        self.origin = origin

    def load(self, rank: int) -> dict[str, Any]:
        places = {
            name: (buffer, place)
            for buffer, index in self._shares
            for name, place in index.tensors.items()
        }

        @functools.cache
        def tensor(name: str) -> torch.Tensor:
            buffer, place = places[name]
            return buffer.tensor(place).clone()

        state = next(index.state for _, index in self._shares if index.rank == rank)
        return {name: codec.decode(tree, tensor) for name, tree in state.items()}
