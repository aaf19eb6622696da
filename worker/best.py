"""Keeps the record for each metric in `checkpoint.best`."""

import math
from collections.abc import Mapping

from traind.core.config.features import BestConfig
from traind.core.config.loading import Config
from traind.core.errors import suggestion
from traind.core.progress import Progress


def note_records(config: Config, progress: Progress, metrics: Mapping[str, float]) -> bool:
    """Returns whether one of `metrics` is a new best. A tie is not."""
    improved = False
    for index, best in enumerate(config.settings.checkpoint.best):
        value = metrics.get(best.metric)
        if value is None:
            family = best.metric.partition("/")[0]
            had_its_chance = "epoch/loss" in metrics and not family.startswith(("val", "test"))
            had_its_chance |= family.startswith("val") and any(n.startswith("val") for n in metrics)
            if had_its_chance and best.metric not in (known := {**progress.metrics, **metrics}):
                hint = suggestion(best.metric, known) or f"; there are {', '.join(known)}"
                cause = f"there is no metric '{best.metric}'{hint}"
                raise config.source.error(("checkpoint", "best", index, "metric"), cause)
        else:
            improved |= note_record(best, progress, value)
    return improved


def note_record(best: BestConfig, progress: Progress, value: float) -> bool:
    """Returns whether `value` is a new best, and then notes it as that of the present step."""
    sign = 1 if best.mode == "max" else -1
    record = progress.best.get(best.key, (0, -sign * math.inf))[1]
    if is_better := math.isfinite(value) and sign * value > sign * record:
        progress.best[best.key] = progress.step, value
    return is_better
