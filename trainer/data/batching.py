"""Which positions of an epoch go into which step, micro-batch and rank. Pure arithmetic."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class EvenBatches:
    """An epoch that is cut into batches of one size."""

    samples: int
    batch_size: int
    drop_last: bool

    def size_at(self, position: int) -> int:
        """The samples in the batch that starts here, over all ranks: 0 at the epoch's end."""
        size = max(0, min(self.batch_size, self.samples - position))
        return 0 if self.drop_last and size < self.batch_size else size

    def steps_from(self, position: int) -> int:
        whole, rest = divmod(max(0, self.samples - position), self.batch_size)
        return whole + (rest > 0 and not self.drop_last)


@dataclass(frozen=True)
class ListedBatches:
    """An epoch whose batches a batch sampler has chosen."""

    ends: Sequence[int]
    """The position just after each batch."""

    def size_at(self, position: int) -> int:
        index = bisect.bisect_right(self.ends, position)
        return self.ends[index] - position if index < len(self.ends) else 0

    def steps_from(self, position: int) -> int:
        return len(self.ends) - bisect.bisect_right(self.ends, position)


def share(start: int, stop: int, size: int, rank: int, ranks: int) -> list[range]:
    """One rank's micro-batches. They are cut first and dealt in turn, so the cut, and with it each
    one's seed, is the same for any number of ranks."""
    return [range(at, min(at + size, stop)) for at in range(start, stop, size)[rank::ranks]]
