"""Which stored tensors a new checkpoint may point to, in place of writing them again."""

import contextlib
from collections.abc import Sequence

from traind.core.catalog import Catalog, Checkpoint, read_manifest
from traind.core.errors import DamageError
from traind.core.manifest import LARGE_BYTES, Manifest, Piece, StoredFile, stored_sizes
from traind.core.store import Store

_SOURCES = 2


class Reuse:
    """Remembers the large tensors of recent checkpoints. Only the store's thread uses it."""

    def __init__(self, store: Store, catalog: Catalog) -> None:
        self._store, self._catalog = store, catalog
        self._large: dict[str, list[tuple[str, Piece, StoredFile]]] = {}

    def offers(self, staying: Sequence[Checkpoint]) -> dict[str, list[tuple[Piece, StoredFile]]]:
        """The stored pieces that the next checkpoint may point to, by tensor name.

        `staying` are the checkpoints that will outlast the next commit. The new one shares no file
        with the newest of those. So checkpoints take turns between two copies of a frozen weight,
        and one damaged file cannot take both of the last two.
        """
        barred = set(staying[-1].files if staying else ())
        for identifier in self._catalog.damaged:
            barred.update(piece.file for _, piece, _ in self._pieces(identifier))
        sources = [checkpoint.id for checkpoint in self._catalog.checkpoints[-_SOURCES:]]
        found = [each for id in sources for each in self._pieces(id) if each[1].file not in barred]
        self._large = {id: self._large[id] for id in (*sources, *self._catalog.damaged)}
        sizes = stored_sizes(self._store, {piece.file for _, piece, _ in found})
        offers: dict[str, list[tuple[Piece, StoredFile]]] = {}
        for name, piece, file in found:
            if sizes.get(piece.file) == file.bytes:
                offers.setdefault(name, []).append((piece, file))
        return offers

    def note(self, manifest: Manifest) -> None:
        self._large[manifest.id] = [
            (name, piece, manifest.files[piece.file])
            for name, tensor in manifest.tensors.items()
            for piece in tensor.pieces
            if piece.bytes >= LARGE_BYTES
        ]

    def _pieces(self, identifier: str) -> list[tuple[str, Piece, StoredFile]]:
        if identifier not in self._large:
            with contextlib.suppress(DamageError):
                self.note(read_manifest(self._store, identifier))
        return self._large.setdefault(identifier, [])
