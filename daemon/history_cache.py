"""A SQLite index of the history segments in the store. It can always be built again."""

import logging
import math
import sqlite3
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from traind.core import documents
from traind.core.errors import DamageError
from traind.core.store import Store
from traind.daemon.segments import Segment, Series, segment_key

log = logging.getLogger("traind")
T = TypeVar("T")

_SCHEMA = """
CREATE TABLE IF NOT EXISTS points (
    name TEXT, step INTEGER, value REAL, PRIMARY KEY (name, step)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS names (name TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS applied (run_id TEXT, segment INTEGER);
"""


class HistoryCache:
    """It catches up with the store when asked, and starts again whenever it is in doubt."""

    def __init__(self, store: Store, run_id: str, file: Path | None) -> None:
        self._store, self._run_id, self._file = store, run_id, file
        self._database: sqlite3.Connection | None = None
        self._lock = threading.Lock()

    def series(self, segments: int, name: str, since_step: int) -> Series:
        def select(database: sqlite3.Connection) -> Series:
            query = "SELECT step, value FROM points WHERE name = ? AND step > ? ORDER BY step"
            rows = database.execute(query, (name, since_step)).fetchall()
            # SQLite stores NaN as NULL.
            return Series([row[0] for row in rows], [math.nan if v is None else v for _, v in rows])

        return self._use(segments, select) if segments else Series()

    def _use(self, segments: int, query: Callable[[sqlite3.Connection], T]) -> T:
        with self._lock:
            for keep_file in (True, False):
                try:
                    return query(self._current(segments))
                except sqlite3.Error as error:
                    log.warning("rebuilding the metrics cache %s: %s", self._file, error)
                    self._discard(keep_file)
            return query(self._current(segments))

    def _discard(self, keep_file: bool) -> None:
        if self._database:
            self._database.close()
        self._database = None
        try:
            if self._file:
                self._file.unlink(missing_ok=True)
        except OSError:
            keep_file = False
        if not keep_file:  # the disk is full or failing, so the cache moves into memory
            self._file = None

    def _current(self, segments: int) -> sqlite3.Connection:
        if self._database is None:
            self._database = sqlite3.connect(self._file or ":memory:", check_same_thread=False)
            self._database.executescript("PRAGMA synchronous = OFF;" + _SCHEMA)
            if self._database.execute("PRAGMA quick_check").fetchone() != ("ok",):
                raise sqlite3.DatabaseError("it is damaged")
        database = self._database
        run_id, applied = database.execute("SELECT * FROM applied").fetchone() or (self._run_id, 0)
        if run_id != self._run_id:
            raise sqlite3.DatabaseError("it belongs to another run")
        for number in range(applied + 1, segments + 1):
            with database:
                self._apply(database, number)
                database.execute("DELETE FROM applied")
                database.execute("INSERT INTO applied VALUES (?, ?)", (run_id, number))
        return database

    def _apply(self, database: sqlite3.Connection, number: int) -> None:
        try:
            segment = documents.read(self._store, segment_key(number), Segment)
        except DamageError as error:
            log.warning("%s; the metric history has a gap there", error)
            return
        database.execute(
            "DELETE FROM points WHERE name IN (SELECT name FROM names) AND step > ?",
            (segment.keep_through,),
        )
        for name, series in segment.series.items():
            database.execute("INSERT OR IGNORE INTO names VALUES (?)", (name,))
            rows = ((name, *point) for point in zip(series.steps, series.values, strict=True))
            database.executemany("INSERT OR REPLACE INTO points VALUES (?, ?, ?)", rows)
