"""Finds the place in our data that stands for where another run was."""

import math

from traind.core.config.schema import TrainConfig
from traind.core.errors import UsageError
from traind.core.progress import Progress
from traind.trainer.build.pretrained.layouts import Counters
from traind.trainer.data.loading import Feed, align_length
from traind.trainer.data.stream import POSITION_IS_LOST, StreamFeed


def foreign_progress(
    counters: Counters, feed: Feed, train: TrainConfig, notes: list[str]
) -> Progress:
    per_epoch = feed.steps_per_epoch or 0
    step, epoch, inside = _interpret(counters, per_epoch, notes)
    progress = Progress(step=step, epoch=epoch)
    if inside and pass_over(feed, progress, train, notes, steps=inside):
        notes.append(
            f"it was saved in mid-epoch, so the run goes on after {inside} of that epoch's steps. "
            "Its order of data is not known: samples of this epoch may be repeated or left out"
        )
    align_length(progress, feed)
    return progress


def _interpret(counters: Counters, per_epoch: int, notes: list[str]) -> tuple[int, int, int]:
    """The step, the completed epochs, and how many of our steps of the next are behind it."""
    epoch, step, inside = counters.epoch, counters.step, counters.steps_in_epoch
    likely = counters.likely_step
    if step is None and likely is not None and (epoch is None or _agree(likely, epoch, per_epoch)):
        step = likely
    if step is None:
        if epoch is None:
            raise UsageError("it has no counters to resume from; leave out init_from.resume")
        if inside is None or not per_epoch:
            notes.append(
                f"it counts only epochs, so the run goes on after {epoch} whole ones, "
                f"at step {epoch * per_epoch}"
            )
        return epoch * per_epoch, epoch, 0
    if epoch is not None and inside is not None:
        theirs = counters.steps_per_epoch
        if theirs and per_epoch and theirs != per_epoch:
            notes.append(f"its epochs had {theirs:g} steps, and this run's have {per_epoch}")
            inside = round(inside * per_epoch / theirs)
        return step, epoch, min(inside, per_epoch or inside)
    if not per_epoch:
        if epoch:
            notes.append(f"the stream has no length, so the run goes on after {epoch} whole epochs")
        return step, epoch or 0, 0 if epoch else step
    if epoch is not None and not _agree(step, epoch, per_epoch):
        notes.append(
            f"its step {step} does not fit {epoch} epochs of {per_epoch} steps. It is taken to "
            "have had another batch size or dataset, and to stand at an epoch's end"
        )
        return step, epoch, 0
    if epoch is None or step != epoch * per_epoch:
        notes.append(
            f"its place is taken from its step, {step}, as if its epochs had {per_epoch} steps too"
        )
    return step, step // per_epoch, step % per_epoch


def _agree(step: int, epoch: int, per_epoch: int) -> bool:
    """Trainers count the epoch under way from 0 or from 1, so it may be off by one either way."""
    ahead = step - epoch * per_epoch
    may_end_a_shorter_epoch = epoch > 0 and step % epoch == 0
    return 0 <= ahead <= per_epoch or (-per_epoch < ahead < 0 and not may_end_a_shorter_epoch)


def pass_over(
    feed: Feed,
    progress: Progress,
    train: TrainConfig,
    notes: list[str],
    *,
    steps: float = math.inf,
    samples: float = math.inf,
) -> bool:
    """Moves from the epoch's start past this many steps or samples. Every rank must call this.

    A stream has to be read that far, which may take very long. So it is left at its start, and the
    result is False, unless the run's length depends on it.
    """
    if isinstance(feed, StreamFeed) and train.epochs is None:
        notes.append(POSITION_IS_LOST)
        return False
    while steps > 0 and progress.position < samples and (size := feed.pass_over(progress)):
        progress.position += size
        steps -= 1
    return True
