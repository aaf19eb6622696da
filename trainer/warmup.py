"""Warm-ups, as functions of the step and the scheduled rates. They have no state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from traind.core.config.features import GroupWarmupConfig, WarmupConfig


@dataclass(frozen=True)
class Warmup:
    """Lowers the scheduled rates in the first steps, for all groups or for some."""

    overall: WarmupConfig | None = None
    by_group: Sequence[GroupWarmupConfig | None] = ()

    @property
    def steps(self) -> int:
        """For how long the scheduler waits."""
        return self.overall.steps if self.overall else 0

    def is_active(self, step: int) -> bool:
        return any(part and step < part.steps for part in (self.overall, *self.by_group))

    def apply(self, rates: list[float], step: int) -> list[float]:
        if self.overall and step < self.overall.steps:
            share, low = step / self.overall.steps, self.overall.eta_min
            if self.overall.kind == "cosine":
                share = (1 - math.cos(math.pi * share)) / 2
            rates = [low + (rate - low) * share for rate in rates]
        for index, group in enumerate(self.by_group):
            if group and step < group.steps:
                rates[index] *= 0.0 if group.frozen else ((step + 1) / group.steps) ** 4
        return rates
