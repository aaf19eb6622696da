"""The daemon's main line: keep ranks training until the run ends, then end it with a checkpoint."""

import asyncio
import contextlib
import logging
import time

from traind.core.catalog import Checkpoint, read_manifest
from traind.core.config.changes import config_changes, refusal
from traind.core.errors import (
    EXIT_FAILED,
    EXIT_OK,
    EXIT_PREEMPTED,
    DamageError,
    TraindError,
    UsageError,
)
from traind.core.manifest import Reason, verify
from traind.core.messages import Diverged, FromCheckpoint, Launch
from traind.daemon.attempt import Attempt, Broke
from traind.daemon.checkpointer import PoisonedError, SaveError
from traind.daemon.journal import End, Failure, FailureKind, FencedError, Outcome, Rollback, now
from traind.daemon.link import ChildDied
from traind.daemon.node import Node
from traind.daemon.policies import Restarts
from traind.daemon.rollback import plan_rollback
from traind.daemon.run import Run

log = logging.getLogger("traind")

_LAST_WRITE_RETRY_SECONDS = 15.0
_LAST_ENTRY_SECONDS = 2.0
_EXIT_CODES = {"finished": EXIT_OK, "stopped": EXIT_OK, "preempted": EXIT_PREEMPTED}


class Supervisor:
    def __init__(self, run: Run, node: Node) -> None:
        self._run, self._node, self._records = run, node, run.records
        self._recovery = run.config.settings.recovery
        self._restarts = Restarts(self._recovery.max_restarts)
        self._has_trained = self._has_rolled_back = False
        self._cut: str | None = None

    async def run(self) -> int:
        """Returns the exit code."""
        run = self._run
        flushing = asyncio.create_task(self._node.keep_flushing())
        work = asyncio.create_task(self._train_and_save())
        while not work.done() and not self._cut:
            await asyncio.wait([work], timeout=0.05)
            grace = self._recovery.grace_seconds
            if grace and run.preempted_at and time.monotonic() > run.preempted_at + grace:
                self.cut_short("recovery.grace_seconds ran out")
        flushing.cancel()
        if work.done():
            outcome, code = work.result()
        else:
            work.cancel()
            await asyncio.wait([work])
            log.error("%s: exiting before the last checkpoint is written", self._cut)
            outcome, code = "preempted", EXIT_PREEMPTED
        await self._node.forker.close()
        await self._record_end(outcome)
        run.outcome = outcome
        run.wake()
        return code

    def cut_short(self, cause: str) -> None:
        self._cut = cause

    async def _train_and_save(self) -> tuple[Outcome, int]:
        run, error = self._run, None
        try:
            if await self._is_finished_already():
                log.info(
                    "the run finished at step %d; raise its length to go on", run.progress.step
                )
                return "finished", EXIT_OK
            await self._train()
        except TraindError as raised:
            error = raised
        snapshot = self._node.slots.newest
        outcome: Outcome = "stopped" if run.leaving == "stop" else "preempted"
        if error or (snapshot and snapshot.progress.finished):
            outcome = "failed" if error else "finished"

        run.goodput.switch("blocked")
        run.leaving = run.leaving or "stop"
        reasons: dict[Outcome, Reason] = {"finished": "final", "failed": "failure"}
        unsaved = None if run.fatal else await self._save_last(reasons.get(outcome, run.leaving))
        if unsaved and outcome != "preempted":
            outcome = "preempted" if run.preempted_at and not error else "failed"
        self._say_how_it_ended(outcome, error, unsaved)
        return outcome, _EXIT_CODES.get(outcome, error.exit_code if error else EXIT_FAILED)

    async def _train(self) -> None:
        """Start ranks, again and again, until they finish or the run is to leave."""
        run, node = self._run, self._node
        while await self._wait_for_work():
            launch = self._plan_launch()
            attempt = Attempt(run, node, launch)
            ending = await attempt.run()
            if run.fatal:
                raise run.fatal
            if isinstance(ending, Diverged):
                await self._roll_back(ending)
            elif node.slots.newest and node.slots.newest.progress.finished:
                return
            elif isinstance(ending, Broke):
                await self._recover(ending, launch, attempt.was_ready)
            self._has_trained |= attempt.was_ready

    async def _wait_for_work(self) -> bool:
        """Sit out a pause that freed the device, and the import of torch. False means: leave."""
        run, node = self._run, self._node
        while run.is_released and not run.leaving:
            if run.fatal:
                raise run.fatal
            run.phase = "paused"
            run.goodput.switch("paused")
            retry_at = node.checkpointer.retry_at
            is_retry_due = (
                retry_at and time.monotonic() > retry_at and not node.checkpointer.is_busy
            )
            if node.orders.open or is_retry_due:
                node.save_from_memory("pause")
            run.wake()
            await run.changed(1.0)
        if run.phase != "recovering":
            run.phase = "starting"
            run.goodput.switch("starting")
        await self._unless_leaving(asyncio.create_task(self._warm_up()))
        return not run.leaving

    async def _warm_up(self) -> None:
        with contextlib.suppress(ChildDied):  # the attempt will meet this too, and report it
            if not self._run.leaving:
                await self._node.forker.warm()

    async def _unless_leaving(self, task: asyncio.Task[None]) -> None:
        task.add_done_callback(lambda _: self._run.wake())
        await self._run.until(lambda: task.done() or self._run.leaving)
        task.cancel()

    def _plan_launch(self) -> Launch:
        run, records = self._run, self._records
        resume = self._node.resume_point()
        if resume is None:
            self._refuse_to_start_over()
        return Launch(
            run_id=records.run_id,
            config=run.config,
            # A rollback's base may be from before a change that was accepted since.
            accept_changes=run.accept_changes or self._has_rolled_back,
            resume=resume,
            paused=records.journal.pause is not None,
            detours=tuple(rollback.detour for rollback in records.journal.rollbacks),
        )

    async def _recover(self, broke: Broke, launch: Launch, was_ready: bool) -> None:
        run = self._run
        run.phase = "recovering" if self._has_trained or was_ready else "starting"
        run.goodput.activity = "recovering"
        if broke.kind == "damage" and isinstance(launch.resume, FromCheckpoint):
            self._note_damage(launch.resume.id, broke.message)
            return
        # What built once and fails now is no mistake in the config, but a fault that may pass.
        if broke.kind == "usage" and (was_ready or not self._has_trained):
            raise self._failure("config", UsageError(broke.message))
        kind: FailureKind = "hang" if broke.kind == "hang" else "crash"
        run.note_failure(kind, broke.message, broke.rank, broke.traceback)
        if run.leaving:
            return
        delay = self._restarts.delay(run.progress.step)
        if delay is None:
            count = self._restarts.without_progress
            raise TraindError(f"{broke.message} ({count} restarts made no progress)")
        run.restarts += 1
        log.info("restarting the ranks" + (f" in {delay:g} s" if delay else ""))
        await self._unless_leaving(asyncio.create_task(asyncio.sleep(delay)))

    async def _roll_back(self, diverged: Diverged) -> None:
        run, records, failed = self._run, self._records, diverged.progress
        cause = f"after step {failed.step} {diverged.cause}"
        if diverged.action == "fail":
            raise self._failure("divergence", TraindError(cause))
        detour = plan_rollback(failed, records.journal.rollbacks, self._recovery)
        if detour is None:
            tries = self._recovery.max_rollbacks
            raise self._failure(
                "divergence", TraindError(f"{cause}; {tries} rollbacks did not help")
            )
        run.phase = "recovering"
        run.goodput.switch("recovering")
        await self._node.checkpointer.settle()
        checkpoints = records.catalog.checkpoints
        bases = [entry for entry in checkpoints if entry.progress.step <= detour.step]
        while bases and not await self._is_intact(bases[-1]):
            bases.pop()
            if not bases:
                cause += f", and no checkpoint up to step {detour.step} is intact"
                raise self._failure("divergence", TraindError(cause))

        abandoned = [entry.id for entry in checkpoints if entry.progress.step > detour.step]
        abandoned += [] if bases else list(records.catalog.damaged)
        records.record(Rollback(failed_step=failed.step, detour=detour, abandoned=abandoned))
        await records.in_thread(lambda: records.catalog.abandon(abandoned))
        self._has_rolled_back = True
        self._node.slots.drop_after(detour.step)
        self._node.flush_soon()
        self._restarts = Restarts(self._recovery.max_restarts)
        run.furthest_step = detour.step
        run.note_failure("divergence", f"{cause}: rolling back to step {detour.step}")

    async def _is_finished_already(self) -> bool:
        """It also refuses a changed config, before anything slow is started."""
        run, catalog = self._run, self._records.catalog
        for identifier in catalog.damaged.keys() - catalog.set_aside:
            self._note_damage(identifier, catalog.damaged[identifier])
        if (newest := catalog.newest) is None:
            self._refuse_to_start_over()
            return False
        changes = config_changes(newest.origin.config, run.config.recorded())
        if changes and not run.accept_changes:
            raise refusal(run.config.source.file, newest.progress.step, changes)
        done = newest.progress.finished and newest.progress.has_reached(run.config.settings.train)
        return done and not changes and await self._is_intact(newest)

    async def _is_intact(self, checkpoint: Checkpoint) -> bool:
        store = self._records.store
        try:
            await self._records.in_thread(
                lambda: verify(store, read_manifest(store, checkpoint.id))
            )
        except DamageError as error:
            self._note_damage(checkpoint.id, str(error))
            return False
        except OSError as error:
            raise TraindError(f"cannot read checkpoint {checkpoint.id}: {error}") from None
        return True

    def _note_damage(self, identifier: str, cause: str) -> None:
        self._records.catalog.found_damaged(identifier, cause)
        self._run.note_failure(
            "damage", f"checkpoint {identifier} is damaged and set aside: {cause}"
        )

    def _refuse_to_start_over(self) -> None:
        if self._records.catalog.damaged:
            raise TraindError(
                f"every checkpoint in {self._records.store.location()} is damaged, so the run "
                "cannot resume. Restore the files, or start a new run with another run_dir."
            )

    def _failure(self, kind: FailureKind, error: TraindError) -> TraindError:
        run = self._run
        run.last_error = Failure(kind=kind, message=str(error), step=run.progress.step, time=now())
        return error

    async def _save_last(self, reason: Reason) -> TraindError | None:
        """Returns why it could not be done."""
        give_up_at = (
            time.monotonic() + (self._recovery.grace_seconds or _LAST_WRITE_RETRY_SECONDS) / 2
        )
        while True:
            await self._node.checkpointer.settle()
            try:
                if saving := self._node.save_from_memory(reason):
                    await saving
                return None
            except (SaveError, FencedError) as error:
                if isinstance(error, PoisonedError | FencedError) or time.monotonic() > give_up_at:
                    return error
                await asyncio.sleep(0.5)

    def _say_how_it_ended(
        self, outcome: Outcome, error: TraindError | None, unsaved: TraindError | None
    ) -> None:
        newest = self._records.catalog.newest
        saved = f"step {newest.progress.step} is saved" if newest else "there is no checkpoint yet"
        if unsaved:
            log.error("the last checkpoint could not be written: %s", unsaved)
        if isinstance(error, UsageError):
            log.error("%s", error)
        elif outcome == "failed":
            log.error("the run failed (%s): %s", saved, error or "its last steps are not saved")
        elif outcome == "finished":
            log.info("finished: %s in %s", saved, self._records.directory.path)
            if skipped := self._run.progress.skipped_batches:
                log.info("%d batches were skipped, or passed over by rollbacks", skipped)
            if self._run.progress.bad_streak:
                log.warning("the run ended on batches whose loss or gradient was not finite")
        else:
            log.info("%s: %s. Run the same command to resume", outcome, saved)

    async def _record_end(self, outcome: Outcome) -> None:
        run, records = self._run, self._records
        crashed = run.last_error is not None and run.last_error.kind in ("crash", "hang")
        if run.fatal or not (records.is_claimed or crashed):
            return
        goodput, error = run.goodput.totals(), run.last_error
        records.record(End(state=outcome, restarts=run.restarts, goodput=goodput, error=error))
        try:
            await asyncio.wait_for(records.flush(), _LAST_ENTRY_SECONDS)
        except (OSError, FencedError) as failure:
            log.warning("cannot record how the run ended: %s", str(failure) or "the store is slow")
