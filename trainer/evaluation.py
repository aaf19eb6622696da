"""One pass over the validation set."""

from collections.abc import Callable

import torch

from traind.trainer.job import Job
from traind.trainer.metrics import Tally, means, merge
from traind.trainer.seeding import seed_at


def evaluate(job: Job, between_batches: Callable[[], None]) -> dict[str, float]:
    """Each sample counts once, on any number of ranks. Every rank must call this.

    Between batches the state is that from before the evaluation, so a snapshot may be taken there;
    a run that resumes from it evaluates again from the start.
    """
    job.group.broadcast_buffers(job.task)
    job.buffers.save()
    tally = Tally()
    job.task.eval()
    batches = job.data.validation_batches()
    for _ in range(job.data.validation_rounds):
        between_batches()
        if batch := next(batches, None):
            seed_at(job.settings.seed, "evaluate", batch.position)
            with torch.no_grad():
                output = job.task(batch)
            tally.add(output.values, output.weight)
            job.buffers.restore()
    job.task.train()
    return means(merge(job.group.exchange(tally.sums())), "val")
