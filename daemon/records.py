"""All that the store says about a run: its journal, its checkpoints and its history."""

import asyncio
import logging
import uuid
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from traind.core import documents, journal
from traind.core.catalog import Catalog, commit_order
from traind.core.config.loading import Config
from traind.core.errors import DamageError, StoreError, TraindError, UsageError
from traind.core.journal import (
    Decision,
    End,
    Journal,
    Line,
    LostEntries,
    OvertakenError,
    Start,
    Takeover,
)
from traind.core.manifest import DeviceKind
from traind.core.probes import ProbeSet, probe_key, stored_probes
from traind.core.rundir import RunDirectory, StoreLink
from traind.core.store import Store, open_store
from traind.daemon import events
from traind.daemon.events import Events
from traind.daemon.history.history import History
from traind.daemon.tensorboard import TensorBoard

log = logging.getLogger("traind")
T = TypeVar("T")

_MAX_UNWRITTEN_PROBES = 1000
# In the order in which a run is copied: once its last manifest and its journal are there, all is.
_FOLDERS = ("history", "probes", events.FOLDER, "checkpoints", "index", journal.FOLDER)


class Records:
    """Nothing is written until the first `record`, so a start that fails changes nothing."""

    def __init__(self, directory: RunDirectory, store: Store, cache_file: Path | None) -> None:
        self.directory, self.store = directory, store
        self.journal = Journal(store)
        self.catalog = self.journal.catalog()

        entries, checkpoints = self.journal.entries, self.catalog.intact
        self.is_empty = not (entries or checkpoints or self.catalog.damaged)
        link = directory.store_link()
        known = [*(e.run_id for e in entries), *(c.run_id for c in checkpoints)]
        self.run_id = known[0] if known else link.run_id if link else uuid.uuid4().hex
        generations = [entry.generation for entry in entries]
        generations += commit_order(self.catalog.last_seen or "0")[:1]
        self.generation = max(generations) + 1
        self.history = History(store, self.run_id, cache_file)
        self.events = Events(store, self.generation)
        self.tensorboard: TensorBoard | None = None
        self.unwritten_probes: dict[tuple[int, str], ProbeSet] = {}
        self.is_claimed = False
        self.is_stored = not self.is_empty
        self._may_be_shadowed = bool(entries) and self.last_end is None
        self._is_settled = self._is_tidy = False
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="store")

    @property
    def last_end(self) -> End | None:
        return self.journal.last_end

    @property
    def last_generation(self) -> int:
        return self.journal.entries[-1].generation if self.journal.entries else 0

    @property
    def device(self) -> DeviceKind | None:
        """What the run has trained on. A journal of format version 1 does not say."""
        newest = self.catalog.newest
        return self.journal.device or (newest.origin.device if newest else None)

    @property
    def goodput(self) -> dict[str, float]:
        """The latest totals that an earlier daemon left."""
        ends = [e.event.goodput for e in self.journal.entries if isinstance(e.event, End)]
        totals = [*ends, *(checkpoint.goodput for checkpoint in self.catalog.intact)]
        totals.append(self.directory.shown_goodput(self.run_id))
        return {name: max(each.get(name, 0.0) for each in totals) for name in set().union(*totals)}

    @property
    def line(self) -> Line:
        """The checkpoints that the next daemon would take for usable, or for damaged."""
        catalog = self.catalog
        found = {*(each.id for each in catalog.checkpoints), *catalog.damaged, *catalog.unswept}
        checkpoints = sorted(found - self.journal.set_aside.keys(), key=commit_order)
        return Line(checkpoints=checkpoints, history=self.history.written)

    async def rearrange(self) -> None:
        """After a rollback: set aside what the journal now says, and nothing else."""
        await self.in_thread(lambda: self.catalog.arrange(self.journal.set_aside.keys()))

    def refuse_losses(self, accept: bool = False) -> None:
        """A lost entry may have been an acknowledged command, or a rollback."""
        if not (losses := self.losses()):
            return
        if not accept:
            raise TraindError(
                f"{_describe(losses)}. To go on without what is lost could change the result: "
                "restore the files, or add --accept-changes to `traind run`"
            )
        log.warning("%s. The run goes on without what is lost", _describe(losses))
        self.record(LostEntries(numbers=list(losses)))

    def losses(self) -> dict[int, DamageError]:
        lengths = (checkpoint.journal_length for checkpoint in self.catalog.intact)
        return self.journal.losses(max(lengths, default=0))

    def claim(self) -> None:
        if not self.is_claimed:
            self.is_claimed = True
            self.journal.append(self.run_id, self.generation, Start())

    def record(self, event: Decision) -> None:
        """It holds at once. It is durable after the next `flush`."""
        self.claim()
        self.journal.append(self.run_id, self.generation, event)

    def rewind(self, step: int) -> None:
        self.history.rewind(step)
        if self.tensorboard:
            self.tensorboard.rewind(step)

    def add_metrics(self, step: int, metrics: dict[str, float]) -> None:
        self.history.add(step, metrics)
        if self.tensorboard:
            self.tensorboard.add_metrics(step, metrics)

    def add_probes(self, probes: ProbeSet) -> None:
        if len(self.unwritten_probes) >= _MAX_UNWRITTEN_PROBES:
            log.warning("storage is behind, so the probes of step %d are dropped", probes.step)
            return
        self.unwritten_probes[probes.step, probes.mode] = probes
        if self.tensorboard:
            self.tensorboard.add_probes(probes)

    async def flush(self) -> None:
        self.claim()
        self.history.seal()
        await self.in_thread(self._flush)

    async def in_thread(self, work: Callable[[], T]) -> T:
        """All changes to the store, except the writer's, are made in one thread and in order."""
        return await asyncio.wrap_future(self._thread.submit(work))

    def link_directory(self) -> None:
        link = StoreLink(self.run_id, self.store.location(), self.last_generation)
        if self.directory.path.is_dir():  # or it has been moved away from under this daemon
            self.directory.link_store(link)

    def tidy(self) -> None:
        """Remove what failed or interrupted writes left. The writer must be at rest."""
        self._is_tidy = False  # if the store is away, the flush before the next write does it
        self.journal.check_fence()
        for folder in _FOLDERS:
            self.store.discard_partial(folder)
        self.catalog.sweep(self.generation)
        self._is_tidy = True

    def drop_probes_after(self, step: int) -> None:
        for place in stored_probes(self.store):
            if place[0] > step:
                self.store.delete(probe_key(*place))

    def sweep(self) -> None:
        self.journal.check_fence()
        self.catalog.sweep(self.generation)

    def _settle_in(self) -> None:
        """Fence the last daemon out, and only then trust that what was read is all there is."""
        try:
            self.journal.flush()
        except OSError:  # its remains may be what fills the disk
            self._refuse_if_overtaken()
            self.tidy()
            self.journal.flush()
        self._refuse_if_overtaken()
        self.tidy()
        if self._may_be_shadowed:
            takeover = Takeover(newest=self.catalog.last_seen)
            self.journal.append(self.run_id, self.generation, takeover)
        self._is_settled = self.is_stored = True

    def _refuse_if_overtaken(self) -> None:
        if self._may_be_shadowed and (self.catalog.has_news() or self.history.has_news()):
            raise OvertakenError("another daemon was still training; going on from where it got to")

    def _flush(self) -> None:
        if not self._is_settled:
            self._settle_in()
        elif not self._is_tidy:
            self.tidy()
        self.journal.flush()
        self.link_directory()
        self.history.flush(self.journal.check_fence)
        self.events.flush()
        for place, probes in self.unwritten_probes.copy().items():
            self.store.put(probe_key(*place), documents.encode(probes))
            if self.unwritten_probes[place] is probes:
                del self.unwritten_probes[place]
        if self.tensorboard:
            self.tensorboard.flush()


def run_apart(work: Coroutine[Any, Any, T]) -> T:
    """With no daemon. In a thread of its own, since the caller's may have a loop, as Jupyter's."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, work).result()


def read_records(path: Path) -> Records:
    """For looking at a run. A daemon may be running there, so its cache is left alone."""
    directory = RunDirectory(path)
    link = directory.store_link()
    if not path.is_dir():
        usual = path.parent / "runs" / path.stem
        hint = f"; did you mean {usual}?" if path.is_file() and usual.is_dir() else ""
        raise UsageError(f"{path} is not a run directory{hint}")
    records = _open(directory, link.store if link else directory.default_store, None)
    if records.is_empty:
        inside = sorted(str(found.parent) for found in path.glob("runs/*/run.json"))
        hint = f"; did you mean {inside[0]}?" if inside else ""
        where = f"its store {link.store} is missing or empty" if link else "it holds no run"
        raise UsageError(f"{path}: {where}{hint}")
    if losses := records.losses():  # its checkpoints can still be exported
        log.warning("%s, so what is shown may be out of date", _describe(losses))
    return records


def _describe(losses: dict[int, DamageError]) -> str:
    more = f", and {len(losses) - 1} more of its entries are lost" if len(losses) > 1 else ""
    return f"the run's journal has a gap: {losses[min(losses)]}{more}"


def find_records(config: Config) -> Records | None:
    """For looking at a config's run, if it has begun. On a new machine only the store knows."""
    directory = RunDirectory(config.run_dir)
    if directory.store_link():
        return read_records(config.run_dir)
    records = _open(directory, config.store or directory.default_store, None)
    return None if records.is_empty else records


def open_records(directory: RunDirectory, location: str) -> Records:
    """For the daemon that leads the run."""
    link = directory.store_link()
    records = _open(directory, location, directory.history_cache)
    if link is None:
        if records.is_empty and directory.link_file.exists():
            raise TraindError(
                f"{directory.link_file} cannot be read, and there is no run in {location}. Set "
                f"checkpoint.store to where the run is, or delete {directory.path} to start again."
            )
        if records.is_empty and (found := [k for f in _FOLDERS for k in records.store.list(f)]):
            raise UsageError(
                f"checkpoint.store: {location} has files that are not traind's: {found[0]}. "
                "Name a new or empty folder."
            )
        return records
    if records.run_id != link.run_id:
        raise UsageError(
            f"checkpoint.store: {location} holds another run than {directory.path} does. "
            "Give each run a store and a run_dir of its own."
        )
    if link.store != location and _carry_over(open_store(link.store), records.store):
        records = _open(directory, location, directory.history_cache)
    if records.is_empty:
        raise TraindError(
            f"the run in {directory.path} kept its checkpoints in {link.store}, which is missing "
            f"or empty. Bring it back to resume, or delete {directory.path} to start again."
        )
    is_stale = records.generation <= link.generation
    if is_stale and link.store == location:
        log.warning("%s has been put back to an older copy; the run goes on from that", location)
    elif is_stale:
        raise TraindError(
            f"{location} has an older copy of the run, which went on in {link.store}. That is "
            f"missing or empty: bring it back, or delete {directory.link_file} to use the copy."
        )
    return records


def _open(directory: RunDirectory, location: str, cache_file: Path | None) -> Records:
    try:
        records = Records(directory, open_store(location), cache_file)
        if cache_file:  # only a daemon serves them
            records.events.load()
        return records
    except OSError as error:
        raise StoreError(f"cannot read the store {location}: {error}") from None


def _carry_over(old: Store, new: Store) -> bool:
    """Copy a run to the store that its config now names. It can be interrupted and repeated."""
    try:
        old_entries, new_entries = old.list(journal.FOLDER), new.list(journal.FOLDER)
        if any(old.get(key) != new.get(key) for key in old_entries.keys() & new_entries.keys()):
            raise UsageError(
                f"checkpoint.store: the run has gone on separately in {old.location()} and in "
                f"{new.location()}. To use the second, give it a run_dir of its own."
            )
        if (len(old_entries), _last_commit(old)) <= (len(new_entries), _last_commit(new)):
            return False
        log.info("copying the run from %s to %s", old.location(), new.location())
        for folder in _FOLDERS:
            for key in sorted(old.list(folder), key=lambda key: key.endswith("manifest.json")):
                new.put(key, old.get(key))
    except OSError as error:
        raise TraindError(f"cannot copy the run to {new.location()}: {error}") from None
    return True


def _last_commit(store: Store) -> tuple[int, ...]:
    return commit_order(Catalog(store).last_seen or "0")
