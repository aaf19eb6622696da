"""The append-only log of decisions, one document an entry. It is also the fence.

Entries are numbered and created only if absent. A daemon that finds its next number taken has been
replaced by another, and must not write again.
"""

import logging
import re
import secrets
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, Field

from traind.core import documents
from traind.core.catalog import commit_order
from traind.core.errors import DamageError, TraindError
from traind.core.manifest import DeviceKind
from traind.core.steering import Detour, Place, Steering
from traind.core.store import Store

log = logging.getLogger("traind")

FOLDER = "journal"
_READERS = 8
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


CommandKind = Literal[
    "checkpoint", "pause", "resume", "stop", "lr", "evaluate", "rollback", "pin", "unpin"
]


class Command(BaseModel):
    id: str
    kind: CommandKind
    time: str
    state: Literal["pending", "done", "failed"] = "pending"
    step: int | None = None
    error: str | None = None
    scale: float | None = None
    checkpoint: str | None = None


class Start(BaseModel):
    kind: Literal["start"] = "start"


class Takeover(BaseModel):
    """The last daemon recorded no end, so it may be asleep. What it commits later is void."""

    kind: Literal["takeover"] = "takeover"
    newest: str | None
    """The last of its checkpoints that counts."""


class UsesDevice(BaseModel):
    """What the run trains on from here. `train.device: auto` keeps to it."""

    kind: Literal["device"] = "device"
    device: DeviceKind


class Pause(BaseModel):
    kind: Literal["pause"] = "pause"
    release: bool = False


class Resume(BaseModel):
    kind: Literal["resume", "stop"] = "resume"


class Diversion(BaseModel):
    """The daemon's own rollback, after a divergence."""

    kind: Literal["divergence"] = "divergence"
    failed_step: int
    detour: Detour
    abandoned: list[str]


class Rollback(BaseModel):
    """One on request."""

    kind: Literal["rollback"] = "rollback"
    checkpoint: str
    step: int
    lr_scale: float
    abandoned: list[str]


class Rescale(BaseModel):
    kind: Literal["scale"] = "scale"
    step: int
    scale: float


class Evaluate(BaseModel):
    kind: Literal["evaluate"] = "evaluate"
    place: Place


class Pin(BaseModel):
    kind: Literal["pin"] = "pin"
    checkpoint: str
    pinned: bool


class CommandEnded(BaseModel):
    kind: Literal["command"] = "command"
    command: Command


class End(BaseModel):
    kind: Literal["end"] = "end"
    state: Outcome
    restarts: int
    goodput: dict[str, float]
    error: Failure | None
    newest: str | None = None
    """The last checkpoint at that time."""


Decision = (
    Start
    | Takeover
    | UsesDevice
    | Pause
    | Resume
    | Diversion
    | Rollback
    | Rescale
    | Evaluate
    | Pin
    | CommandEnded
    | End
)


class Entry(BaseModel):
    run_id: str
    generation: int
    daemon: str
    time: str
    event: Decision = Field(discriminator="kind")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


class Journal:
    """The event loop appends. One other thread flushes."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._daemon = secrets.token_hex(8)
        self._unwritten: deque[Entry] = deque()
        self.outer_fence: Callable[[], None] = lambda: None
        """Raises `FencedError` when this daemon no longer leads its cluster."""
        self.entries: list[Entry] = []
        self.pause: Pause | None = None
        """The pause that is in force."""
        self.device: DeviceKind | None = None
        self.steering = Steering()
        self.diversions: list[Diversion] = []
        self.pins: frozenset[str] = frozenset()
        self.last_end: End | None = None
        """How the last daemon ended, unless it was killed."""
        self.known_checkpoint: str | None = None
        """If it is set, the store must have this checkpoint or another."""
        self._abandoned: set[str] = set()
        self._takeovers: list[tuple[int, tuple[int, ...]]] = []

        matches = [match for match in map(_KEY.fullmatch, store.list(FOLDER)) if match]
        self._next_number = int(matches[-1][1]) + 1 if matches else 1
        with ThreadPoolExecutor(_READERS) as readers:
            for entry in readers.map(self._read, (match[0] for match in matches)):
                if entry:
                    self._apply(entry)

    def _read(self, key: str) -> Entry | None:
        try:
            return documents.read(self._store, key, Entry)
        except DamageError as error:
            log.warning("%s; the decision that it recorded is lost", error)
            return None

    def _apply(self, entry: Entry) -> None:
        self.entries.append(entry)
        match event := entry.event:
            case Start():
                self.last_end = None
            case Takeover():
                self._takeovers.append((entry.generation, commit_order(event.newest or "0")))
            case UsesDevice():
                self.device = event.device
            case Pause() | Resume():
                self.pause = event if isinstance(event, Pause) else None
            case Diversion():
                self._abandoned.update(event.abandoned)
                self.diversions.append(event)
                self.known_checkpoint = None
                self.steering = self.steering.diverted(event.detour)
            case Rollback():
                self._abandoned.update(event.abandoned)
                self.diversions = [
                    each for each in self.diversions if each.detour.step <= event.step
                ]
                self.steering = self.steering.returned(event.step, event.lr_scale)
            case Rescale():
                self.steering = self.steering.scaled(event.step, event.scale)
            case Evaluate():
                self.steering = self.steering.evaluated(event.place)
            case Pin():
                named = {event.checkpoint}
                self.pins = self.pins | named if event.pinned else self.pins - named
            case End():
                self.last_end, self.known_checkpoint = event, event.newest or self.known_checkpoint
                self.pause = None if event.state == "finished" else self.pause

    def is_void(self, checkpoint: str) -> bool:
        """Whether a rollback abandoned it, or a daemon committed it after it had been replaced."""
        order = commit_order(checkpoint)
        return checkpoint in self._abandoned or any(
            order[0] < generation and order > newest for generation, newest in self._takeovers
        )

    def append(self, run_id: str, generation: int, event: Decision) -> None:
        entry = Entry(
            run_id=run_id, generation=generation, daemon=self._daemon, time=now(), event=event
        )
        self._apply(entry)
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
