"""The append-only log of decisions, one document an entry. It is also the fence.

Entries are numbered and created only if absent. A daemon that finds its next number taken has been
replaced by another, and must not write again.
"""

import logging
import re
import secrets
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel

from traind.core import documents
from traind.core.catalog import commit_order
from traind.core.errors import DamageError, TraindError
from traind.core.progress import Detour
from traind.core.store import Store

log = logging.getLogger("traind")

FOLDER = "journal"
_KEY = re.compile(rf"{FOLDER}/(\d+)\.json")

FailureKind = Literal[
    "config", "crash", "hang", "node", "checkpoint", "damage", "divergence", "storage"
]
Outcome = Literal["finished", "stopped", "preempted", "failed"]


class FencedError(TraindError):
    pass


class OvertakenError(FencedError):
    """The daemon before this one was still at work after this one had read the store."""


class Failure(BaseModel):
    """Something that went wrong. The run may have recovered from it."""

    kind: FailureKind
    message: str
    step: int
    time: str
    rank: int | None = None
    traceback: str | None = None


class Start(BaseModel):
    kind: Literal["start"] = "start"


class Takeover(BaseModel):
    """The last daemon recorded no end, so it may be asleep. What it commits later is void."""

    kind: Literal["takeover"] = "takeover"
    newest: str | None
    """The last of its checkpoints that counts."""


class Pause(BaseModel):
    kind: Literal["pause"] = "pause"
    release: bool = False


class Resume(BaseModel):
    kind: Literal["resume", "stop"] = "resume"


class Rollback(BaseModel):
    kind: Literal["rollback"] = "rollback"
    failed_step: int
    detour: Detour
    abandoned: list[str]


class End(BaseModel):
    kind: Literal["end"] = "end"
    state: Outcome
    restarts: int
    goodput: dict[str, float]
    error: Failure | None


Event = Start | Takeover | Pause | Resume | Rollback | End


class Entry(BaseModel):
    run_id: str
    generation: int
    daemon: str
    time: str
    event: Event


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


class Journal:
    """The event loop appends. One other thread flushes."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._daemon = secrets.token_hex(8)
        self._unwritten: deque[Entry] = deque()
        self._next_number = 1
        self.outer_fence: Callable[[], None] = lambda: None
        """Raises `FencedError` when this daemon no longer leads its cluster."""
        self.entries: list[Entry] = []
        for key in store.list(FOLDER):
            if match := _KEY.fullmatch(key):
                self._next_number = int(match[1]) + 1
                try:
                    self.entries.append(documents.read(store, key, Entry))
                except DamageError as error:
                    log.warning("%s; the decision that it recorded is lost", error)

    @property
    def pause(self) -> Pause | None:
        """The pause that is in force."""
        for entry in reversed(self.entries):
            match entry.event:
                case Pause():
                    return entry.event
                case Resume() | End(state="finished"):
                    return None
        return None

    @property
    def rollbacks(self) -> list[Rollback]:
        return [entry.event for entry in self.entries if isinstance(entry.event, Rollback)]

    def is_void(self, checkpoint: str) -> bool:
        """Whether a rollback abandoned it, or a daemon committed it after it had been replaced."""
        order = commit_order(checkpoint)
        for entry in self.entries:
            match entry.event:
                case Rollback(abandoned=abandoned) if checkpoint in abandoned:
                    return True
                case Takeover(newest=newest) if order[0] < entry.generation:
                    if newest is None or order > commit_order(newest):
                        return True
        return False

    def append(self, run_id: str, generation: int, event: Event) -> None:
        entry = Entry(
            run_id=run_id, generation=generation, daemon=self._daemon, time=now(), event=event
        )
        self.entries.append(entry)
        self._unwritten.append(entry)

    def flush(self) -> None:
        """Make all entries durable, and raise `FencedError` if another daemon has taken over."""
        if self._unwritten:
            self.outer_fence()
        while self._unwritten:
            data = documents.encode(self._unwritten[0])
            try:
                self._store.create(self._next_key, data)
            except FileExistsError:
                if self._store.get(self._next_key) != data:  # else an earlier try got through
                    raise self._fenced() from None
            self._next_number += 1
            self._unwritten.popleft()
        self.check_fence()

    def check_fence(self) -> None:
        """It only reads, so it works on a full disk."""
        self.outer_fence()
        try:
            found = self._store.get(self._next_key)
        except FileNotFoundError:
            return
        if self._daemon.encode() not in found:
            raise self._fenced()

    @property
    def _next_key(self) -> str:
        return f"{FOLDER}/{self._next_number:010d}.json"

    def _fenced(self) -> FencedError:
        return FencedError(f"another traind has taken over the store {self._store.location()}")
