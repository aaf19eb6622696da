"""Finds the tensors that are stored already. Only their bytes can tell: even a frozen weight may
have been changed through `.data`."""

from collections import defaultdict, deque

import torch

from traind.core.documents import checksum
from traind.core.errors import DamageError
from traind.core.manifest import LARGE_BYTES, Piece, Shard, read_piece
from traind.core.messages import Write
from traind.core.store import Store
from traind.trainer.seeding import derive
from traind.trainer.snapshot.buffer import Buffer, Index, Placed
from traind.trainer.snapshot.memory import allocate
from traind.trainer.snapshot.shards import Reused

_GLIMPSE_BYTES = 4096
_REMEMBERED = 3
_SCRUB_ONE_IN = 16


class Changes:
    """A glimpse of a tensor shows most changes, which spares hashing it before the write begins."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._glimpses: dict[tuple[int, str], deque[tuple[str, str]]] = defaultdict(
            lambda: deque(maxlen=_REMEMBERED)
        )

    def unchanged(self, buffer: Buffer, index: Index, order: Write) -> dict[str, Reused]:
        offers = order.offers
        reused = {}
        for name in index.tensors.keys() & offers.keys():
            place = index.tensors[name]
            glimpse, earlier = _glimpse(buffer, place), dict(self._glimpses[index.rank, name])
            possible = [
                (piece, file)
                for piece, file in offers[name]
                if (piece.offset, piece.shape) == (place.offset, place.shape)
                if piece.bytes == place.bytes and earlier.get(piece.checksum, glimpse) == glimpse
            ]
            own = checksum(buffer.memory(place)) if possible else None
            same = [offer for offer in possible if offer[0].checksum == own]
            is_due = order.is_final or derive(0, order.checkpoint + name) % _SCRUB_ONE_IN == 0
            if same and (not is_due or self._is_intact(same[0][0])):
                reused[name] = same[0]
        return reused

    def _is_intact(self, piece: Piece) -> bool:
        """Or a file that has rotted would be handed on for ever."""
        try:
            read_piece(self._store, piece, allocate([piece.bytes], torch.uint8).numpy().data)
        except DamageError as error:
            print(f"warning: {error}, so the tensor in it is written again")
            return False
        return True

    def note(self, buffer: Buffer, index: Index, shard: Shard) -> None:
        for name, place in index.tensors.items():
            if place.bytes >= LARGE_BYTES:
                whole = shard.tensors[name].pieces[0].checksum
                self._glimpses[index.rank, name].append((whole, _glimpse(buffer, place)))


def _glimpse(buffer: Buffer, place: Placed) -> str:
    return checksum(buffer.memory(place)[:_GLIMPSE_BYTES])
