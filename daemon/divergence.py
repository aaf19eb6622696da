"""Takes a diverged run back to where `plan_rollback` says."""

from traind.core.errors import StoreError, TraindError
from traind.core.journal import Diversion
from traind.core.messages import Diverged
from traind.core.retention import BASE_SPACING
from traind.daemon.damage import is_intact
from traind.daemon.leader import Leader
from traind.daemon.rollback import plan_rollback
from traind.daemon.run import Run


async def roll_back(run: Run, leader: Leader, diverged: Diverged) -> None:
    """A run that has to leave first is not rolled back. The next daemon meets the same batch."""
    records, recovery, failed = run.records, run.config.settings.recovery, diverged.progress
    cause = f"after step {failed.step} {diverged.cause}"
    if diverged.action == "fail":
        raise run.fail("divergence", TraindError(cause))
    detour = plan_rollback(failed, records.journal.diversions, recovery)
    if detour is None:
        cause += f"; {recovery.max_rollbacks} rollbacks did not help"
        raise run.fail("divergence", TraindError(cause))
    run.phase = "recovering"
    run.goodput.switch("recovering")
    await leader.checkpointer.settle()

    bases = [entry for entry in records.catalog.checkpoints if entry.progress.step <= detour.step]
    # The first weights can be built again, but not those of `init_from` or of an earlier config.
    needs_base = bool(bases) or 0 < failed.floor_step <= detour.step
    if detour.step >= BASE_SPACING and records.catalog.checkpoints:
        # One was pruned or is damaged. To start again from step 0 is for the user to decide.
        needs_base |= records.catalog.checkpoints[0].parent is not None
    while bases:
        try:
            if await is_intact(run, bases[-1]):
                break
            bases.pop()
        except StoreError as error:
            await run.wait_for_store(str(error))
            if run.leaving:
                return
    if needs_base and not bases:
        cause += f", and no checkpoint up to step {detour.step} is intact"
        cause += ". Lower recovery.rollback_steps, or pick a checkpoint with `traind rollback`"
        raise run.fail("divergence", TraindError(cause))

    catalog = records.catalog
    abandoned = [entry.id for entry in catalog.checkpoints if entry.progress.step > detour.step]
    abandoned += [id for id, step in catalog.unswept.items() if step > detour.step]
    abandoned += [] if bases else list(catalog.damaged)
    records.record(Diversion(failed_step=failed.step, detour=detour, abandoned=abandoned))
    await records.in_thread(lambda: catalog.abandon(abandoned))
    run.has_rolled_back = True
    leader.slots.drop_after(detour.step)
    leader.flush_soon()
    run.furthest_step = detour.step
    run.note_failure("divergence", f"{cause}: rolling back to step {detour.step}")
