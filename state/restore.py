"""Reads saved state back, from a checkpoint or from the buffers. It needs no torchsnapshot."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

import torch

from traind.core.buckets.address import is_url
from traind.core.errors import StoreError
from traind.core.manifest import (
    Manifest,
    Origin,
    Piece,
    check_piece,
    new_scratch,
    read_piece,
    verify,
)
from traind.core.progress import Progress
from traind.core.store import Store
from traind.state import codec
from traind.state.buffer import Buffer, Placed
from traind.state.destinations import Destination, Destinations

T = TypeVar("T")

_ANYWHERE = Destinations()
_READERS = 8
_BROADCAST_BYTES = 64 << 20
_OPTIMIZER_STATE = "/state."


class Group(Protocol):
    """The ranks that restore together."""

    rank: int
    size: int

    def gather(self, value: T) -> list[T]: ...

    def broadcast(self, tensor: torch.Tensor, source: int) -> None: ...


class Saved(Protocol):
    """A checkpoint or a snapshot in memory, opened but not yet read."""

    progress: Progress
    origin: Origin

    def optimizer_sizes(self, group: Group, is_sharded: bool) -> list[int]:
        """The bytes of each tensor of optimizer state that this rank is known to need."""

    def load(self, rank: int, to: Destinations = _ANYWHERE) -> dict[str, Any]:
        """The state that this rank had, by component. Every rank must call this."""

    def load_private(self, names: Collection[str], rank: int, to: Destinations) -> dict[str, Any]:
        """Some components that share no tensor with other ranks. A rank may call this alone."""


class SavedCheckpoint:
    """It does not matter how many ranks saved it, or how they shared the work."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store, self._manifest = store, manifest
        self.progress, self.origin = manifest.progress, manifest.origin
        self.components = set(manifest.state)

    def optimizer_sizes(self, group: Group, is_sharded: bool) -> list[int]:
        tensors = self._manifest.tensors
        found = [tensors[name].pieces for name in tensors if _OPTIMIZER_STATE in name]
        if is_sharded:
            return [pieces[group.rank].bytes for pieces in found if len(pieces) == group.size]
        return [sum(piece.bytes for piece in pieces) for pieces in found]

    def load(self, rank: int, to: Destinations = _ANYWHERE) -> dict[str, Any]:
        with reading():
            verify(self._store, self._manifest, tensors=False)
            return self.load_components(self._manifest.state, rank, to)

    def load_private(self, names: Collection[str], rank: int, to: Destinations) -> dict[str, Any]:
        with reading():
            return self.load_components(names, rank, to)

    def load_components(
        self, names: Collection[str], rank: int = 0, to: Destinations = _ANYWHERE
    ) -> dict[str, Any]:
        trees = self._manifest.state | self._manifest.rank_state.get(rank, {})
        # A bucket's client is another process, and reads each object in parallel parts anyway.
        readers = 1 if is_url(self._store.location()) else _READERS
        wanted, tensors = {name: trees[name] for name in names}, self._manifest.tensors
        to = to.for_state(wanted)
        return _decode(
            wanted, lambda n: self._tensor(n, to), lambda n: math.prod(tensors[n].shape), readers
        )

    def _tensor(self, name: str, to: Destinations) -> Destination:
        stored = self._manifest.tensors[name]
        found = to.find(name, codec.dtype_named(stored.dtype), stored.shape)
        row_bytes = math.prod(stored.shape[1:]) * found.memory.itemsize
        for piece in stored.pieces:
            first_row = piece.offset[0] if piece.offset else 0
            self._read(piece, found.bytes, at=(first_row - found.rows.start) * row_bytes)
        return found

    def _read(self, piece: Piece, into: torch.Tensor, at: int) -> None:
        """The piece belongs at this offset of `into`, and may reach beyond either of its ends."""
        if at + piece.bytes <= 0 or at >= len(into):
            return
        if into.is_cpu and at >= 0 and at + piece.bytes <= len(into):
            read_piece(self._store, piece, into[at : at + piece.bytes].numpy().data)
            return

        def keep_overlap(offset: int, part: memoryview) -> None:
            first = at + offset
            start, stop = max(first, 0), min(first + len(part), len(into))
            if start < stop:
                overlap = part[start - first : stop - first]
                _copy(into[start:stop], torch.frombuffer(overlap, dtype=torch.uint8))

        # Through a window of fixed size. All of the piece is read, since its checksum is of all.
        check_piece(self._store, piece, new_scratch(self._store), keep_overlap)


class SavedSnapshot:
    """The very ranks that staged it load it, each on the node where it was."""

    def __init__(self, buffers: Sequence[Buffer], origin: Origin, group: Group) -> None:
        indices = ((buffer, buffer.read_index()) for buffer in buffers)
        self._shares = {index.rank: (buffer, index) for buffer, index in indices}
        self._group = group
        self.progress = Progress(**self._shares[group.rank][1].progress)
        self.origin = origin

    def optimizer_sizes(self, group: Group, is_sharded: bool) -> list[int]:
        places = self._places(group.rank)
        return [places[name][1].bytes for name in places if _OPTIMIZER_STATE in name]

    def load(self, rank: int, to: Destinations = _ANYWHERE) -> dict[str, Any]:
        trees = self._shares[rank][1].state
        to = to.for_state(trees)
        return self._load(trees, rank, to, self._from_other_nodes(to))

    def load_private(self, names: Collection[str], rank: int, to: Destinations) -> dict[str, Any]:
        trees = {name: self._shares[rank][1].state[name] for name in names}
        return self._load(trees, rank, to.for_state(trees), {})

    def _load(
        self, trees: Mapping[str, Any], rank: int, to: Destinations, far: dict[str, Destination]
    ) -> dict[str, Any]:
        places = self._places(rank)

        def tensor(name: str) -> Destination:
            if name in far:
                return far[name]
            buffer, place = places[name]
            found = to.find(name, codec.dtype_named(place.dtype), place.whole or place.shape)
            _copy(found.bytes, buffer.raw(place))
            return found

        def size(name: str) -> int:
            return 0 if name in far else places[name][1].bytes

        return _decode(trees, tensor, size, _READERS)

    def _places(self, rank: int) -> dict[str, tuple[Buffer, Placed]]:
        """Of the rank's tensors that are on this node."""
        own = self._shares[rank]
        places = {name: (own[0], place) for name, place in own[1].tensors.items()}
        for buffer, index in self._shares.values():
            places |= {name: (buffer, index.tensors[name]) for name in index.shared}
        return places

    def _from_other_nodes(self, to: Destinations) -> dict[str, Destination]:
        """Tensors that one rank staged for all have to come over the network."""
        group, far = self._group, {}
        if len(self._shares) == group.size:
            return {}
        index = self._shares[group.rank][1]
        offers: list[dict[str, Placed]] = group.gather({n: index.tensors[n] for n in index.shared})
        for owner, places in enumerate(offers):
            for name, place in places.items():
                far[name] = found = to.find(name, codec.dtype_named(place.dtype), place.shape)
                if owner == group.rank:
                    found.memory.copy_(self._shares[owner][0].tensor(place))
                for part in found.bytes.split(_BROADCAST_BYTES) if place.bytes else []:
                    on_host = part.cpu() if owner == group.rank else _on_host_like(part)
                    group.broadcast(on_host, owner)
                    part.copy_(on_host)
        return far


@contextlib.contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"cannot read the checkpoint: {error}") from None


def _decode(
    trees: Mapping[str, Any],
    load: Callable[[str], Destination],
    size: Callable[[str], int],
    threads: int,
) -> dict[str, Any]:
    # The largest first, or one thread is left with a large one at the end.
    names = sorted(dict(codec.plain_tensors(list(trees.values()))), key=size, reverse=True)
    with ThreadPoolExecutor(threads) as pool:
        loaded = dict(zip(names, pool.map(load, names), strict=True))

    @functools.cache
    def tensor(name: str) -> torch.Tensor:
        return (loaded.pop(name, None) or load(name)).filled()

    return {name: codec.decode(tree, tensor) for name, tree in trees.items()}


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Of bytes on the host. libc's copy is the quicker, and starts no threads of torch's."""
    if target.is_cpu and target.shape == source.shape:
        ctypes.memmove(target.data_ptr(), source.data_ptr(), len(target))
    else:
        target.copy_(source)


def _on_host_like(part: torch.Tensor) -> torch.Tensor:
    return part if part.is_cpu else torch.empty_like(part, device="cpu")
