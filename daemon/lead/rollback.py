"""Takes a diverged run back to where `plan_rollback` says. It deletes no checkpoint."""

from traind.core.catalog import Checkpoint
from traind.core.errors import StoreError, TraindError
from traind.core.journal import AutoRollback
from traind.core.messages import Diverged
from traind.core.retention import BASE_SPACING, furthest_first
from traind.daemon.lead.damage import is_intact
from traind.daemon.lead.leader import Leader
from traind.daemon.lead.policies import plan_rollback
from traind.daemon.lead.run import Run
from traind.daemon.records.checkpoints import go_back


async def roll_back(run: Run, leader: Leader, diverged: Diverged) -> None:
    """Set the run back after a divergence, or raise the error that ends it.

    A run that has to leave first is not rolled back. The next daemon then meets the same batch.
    """
    if diverged.action == "fail":
        raise run.lifecycle.fail("divergence", TraindError(_cause(diverged)))
    run.lifecycle.enter("recovering")
    await leader.checkpointer.settle()  # the ranks have staged how far they got
    if leader.checkpointer.retry_at:
        await leader.save_last("failure")
    while True:
        try:
            return await _roll_back_or_give_up(run, leader, diverged)
        except StoreError as error:
            await run.lifecycle.wait_for_store(str(error))
            if run.wishes.leaving:
                return None


async def _roll_back_or_give_up(run: Run, leader: Leader, diverged: Diverged) -> None:
    records, recovery, failed = run.records, run.config.settings.recovery, diverged.progress
    catalog, cause = records.catalog, _cause(diverged)
    skip = plan_rollback(failed, records.journal.auto_rollbacks, recovery)
    if skip is None:
        cause += f"; {recovery.max_rollbacks} rollbacks did not help"
        raise await _give_up(run, leader, cause)

    bases = [entry for entry in catalog.checkpoints if entry.progress.step <= skip.step]
    # The first weights can be built again, but not those of `init_from` or of an earlier config.
    needs_base = bool(bases) or 0 < failed.floor_step <= skip.step
    if skip.step >= BASE_SPACING and catalog.checkpoints:
        # One was pruned or is damaged. To start again from step 0 is for the user to decide.
        needs_base |= catalog.checkpoints[0].parent is not None
    base = await _first_intact(run, bases[::-1])
    if needs_base and base is None:
        cause += f", and no checkpoint up to step {skip.step} is intact"
        cause += ". Lower recovery.rollback_steps, or pick a checkpoint with `traind rollback`"
        raise await _give_up(run, leader, cause)

    line = records.line
    steps = catalog.unswept | {entry.id: entry.progress.step for entry in catalog.checkpoints}
    ahead = [id for id in line.checkpoints if base is None or steps.get(id, 0) > skip.step]
    records.record(AutoRollback(failed_step=failed.step, detour=skip, set_aside=ahead, line=line))
    await records.rearrange()
    leader.slots.drop_after(skip.step)
    leader.flush_soon()
    run.training.rolled_back(skip.step)
    run.lifecycle.note_failure("divergence", f"{cause}: rolling back to step {skip.step}")


async def _give_up(run: Run, leader: Leader, cause: str) -> TraindError:
    """Return the run to the furthest step that it reached. Returns the error that ends it."""
    intact = run.records.catalog.intact
    order = furthest_first([entry.progress for entry in intact])
    if furthest := await _first_intact(run, [intact[index] for index in order]):
        await go_back(run.records, furthest, undoes_detours=True)
        leader.slots.drop_after(-1)
        run.training.stands_at(furthest.progress)
        cause += (
            f". The run stands at step {furthest.progress.step}, the furthest that it got to. "
            "Mend the cause, and the same command goes on from there"
        )
    return run.lifecycle.fail("divergence", TraindError(cause))


async def _first_intact(run: Run, candidates: list[Checkpoint]) -> Checkpoint | None:
    for candidate in candidates:
        if await is_intact(run, candidate):
            return candidate
    return None


def _cause(diverged: Diverged) -> str:
    return f"after step {diverged.progress.step} {diverged.cause}"
