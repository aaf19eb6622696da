"""Finds the tensors that are stored already. Only their bytes can tell: even a frozen weight may
have been changed through `.data`."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

from traind.core.documents import checksum
from traind.core.manifest import LARGE_BYTES, Shard
from traind.trainer.snapshot.buffer import Buffer, Index, Placed
from traind.trainer.snapshot.shards import Reused

_GLIMPSE_BYTES = 4096
_REMEMBERED = 3


class Changes:
    """A glimpse of a tensor shows most changes, which spares hashing it before the write begins."""

    def __init__(self) -> None:
        self._glimpses: dict[tuple[int, str], deque[tuple[str, str]]] = defaultdict(
            lambda: deque(maxlen=_REMEMBERED)
        )

    def unchanged(
        self, buffer: Buffer, index: Index, offers: Mapping[str, Sequence[Reused]]
    ) -> dict[str, Reused]:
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
            if same := [offer for offer in possible if offer[0].checksum == own]:
                reused[name] = same[0]
        return reused

    def note(self, buffer: Buffer, index: Index, shard: Shard) -> None:
        for name, place in index.tensors.items():
            if place.bytes >= LARGE_BYTES:
                whole = shard.tensors[name].pieces[0].checksum
                self._glimpses[index.rank, name].append((whole, _glimpse(buffer, place)))


def _glimpse(buffer: Buffer, place: Placed) -> str:
    return checksum(buffer.memory(place)[:_GLIMPSE_BYTES])
