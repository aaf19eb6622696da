"""What stays on this machine from one attempt to the next: buffers, children and open orders."""

import asyncio
import logging
import time

from traind.core.manifest import Reason
from traind.core.messages import SLOTS, FromCheckpoint, FromMemory, Staged
from traind.daemon.checkpointer import Checkpointer, Saving
from traind.daemon.forker import Forker
from traind.daemon.journal import FencedError
from traind.daemon.orders import Answer, Orders
from traind.daemon.policies import SnapshotClock
from traind.daemon.run import Run
from traind.daemon.slots import Slots, available_memory, create_buffers, fits_in_memory

log = logging.getLogger("traind")

_FLUSH_SECONDS = 60.0


class Node:
    def __init__(self, run: Run) -> None:
        self._run = run
        settings = run.config.settings
        self.forker = Forker()
        self.buffers = create_buffers(settings.cluster.ranks_per_node)
        self.slots = Slots()
        self.orders = Orders()
        self.clock = SnapshotClock(settings.checkpoint.interval_seconds, time.monotonic())
        self.checkpointer = Checkpointer(run, self.slots, self.buffers, self.forker)
        self._slots_are_sized = False
        self._flush_soon = asyncio.Event()

    def resume_point(self) -> FromMemory | FromCheckpoint | None:
        snapshot, checkpoint = self.slots.newest, self._run.records.catalog.newest
        if snapshot and (checkpoint is None or snapshot.progress.step >= checkpoint.progress.step):
            return FromMemory(snapshot.slot, snapshot.origin)
        if checkpoint:
            return FromCheckpoint(self._run.records.store.location(), checkpoint.id)
        return None

    def ask_for_due_snapshot(self) -> None:
        now, retry_at = time.monotonic(), self.checkpointer.retry_at
        if self.orders.open:
            return
        wants_checkpoint = self.clock.checkpoint_is_due(now) or (retry_at and now >= retry_at)
        if wants_checkpoint and not self.checkpointer.is_busy:
            self.orders.issue("snapshot", "time")
        elif self.clock.snapshot_is_due(now):
            self.orders.issue("snapshot")

    def take_snapshot(self, staged: Staged) -> None:
        """The ranks have staged it."""
        self.slots.filled(staged)
        self.clock.staged(time.monotonic(), staged.seconds, staged.reason)
        saving = self.checkpointer.save(staged, staged.reason) if staged.reason else None
        self.orders.answer(staged.orders, Answer(staged.progress.step, saving))
        if staged.progress.step > 0 and not self._slots_are_sized:  # now the optimizer has state
            self._size_slots(staged.bytes)

    def save_from_memory(self, reason: Reason) -> Saving | None:
        """With no ranks alive: save the newest snapshot, and answer the orders that wanted one."""
        snapshot = self.slots.newest if isinstance(self.resume_point(), FromMemory) else None
        saving = self.checkpointer.save(snapshot, reason) if snapshot else None
        saved = snapshot or self._run.records.catalog.newest
        answered = [order.id for order in self.orders.open if order.action != "resume"]
        self.orders.answer(answered, Answer(saved.progress.step if saved else 0, saving, not saved))
        return saving

    def flush_soon(self) -> None:
        self._flush_soon.set()

    async def keep_flushing(self) -> None:
        """Between checkpoints too, so that the history in memory stays small."""
        run, records = self._run, self._run.records
        while True:
            try:
                async with asyncio.timeout(_FLUSH_SECONDS):
                    await self._flush_soon.wait()
            except TimeoutError:
                if not records.is_claimed:
                    continue
            self._flush_soon.clear()
            try:
                await records.flush()
                # Only once an older one has loaded. Until then the user may yet mend them.
                if run.phase in ("running", "paused"):
                    await records.in_thread(records.catalog.set_damaged_aside)
                run.clear_failure("storage")
            except OSError as error:
                run.note_failure("storage", f"cannot write to the store: {error}")
            except FencedError as error:
                run.abort(error)

    def _size_slots(self, size: int) -> None:
        self._slots_are_sized = True
        available = available_memory()
        if fits_in_memory(size, available):
            self.slots.usable = SLOTS
        else:
            log.warning(
                "using one snapshot buffer, not two: each takes %d MiB, and %d MiB are free. "
                "A crash during a snapshot will go back to the last checkpoint",
                size >> 20,
                available >> 20,
            )
