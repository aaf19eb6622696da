"""Checks a checkpoint that the run is about to rely on, and takes a damaged one out of use."""

from traind.core.catalog import Checkpoint, verify_checkpoint
from traind.core.errors import DamageError, StoreError
from traind.daemon.lead.run import Run


async def is_intact(run: Run, checkpoint: Checkpoint) -> bool:
    try:
        await run.records.in_thread(lambda: verify_checkpoint(run.records.store, checkpoint.id))
    except DamageError as error:
        await note_damage(run, checkpoint.id, str(error))
        return False
    except OSError as error:
        raise StoreError(f"cannot read checkpoint {checkpoint.id}: {error}") from None
    return True


async def note_damage(run: Run, identifier: str, cause: str) -> None:
    await run.records.in_thread(lambda: run.records.catalog.found_damaged(identifier, cause))
    message = f"checkpoint {identifier} is damaged, and is not used: {cause}"
    run.lifecycle.note_failure("damage", message)
