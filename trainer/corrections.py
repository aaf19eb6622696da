"""Tells a resumed run where traind now computes other numbers than the release that began it."""

from traind.core.manifest import ARITHMETIC, Origin
from traind.trainer.job import Job


def correction_notes(job: Job, saved: Origin) -> list[str]:
    if saved.arithmetic >= ARITHMETIC:
        return []
    settings = job.settings
    is_sharded = settings.cluster.shards_weights(job.group.size)
    corrections = {
        "with fsdp, the gradients of a weight that one pass uses twice are added in float32": (
            is_sharded and settings.train.precision != "fp32"
        ),
    }
    return [
        f"an earlier traind began this run, and its numbers may differ from here on: {correction}"
        for correction, applies in corrections.items()
        if applies
    ]
