"""The answers to reading requests. The routes and the offline client share them."""

from collections.abc import Callable
from dataclasses import dataclass

from pydantic import BaseModel

from traind.daemon.history import downsample
from traind.daemon.records import Records
from traind.daemon.status import CheckpointRecord, Number, Status


class LearningRates(BaseModel):
    lr: dict[str, list[Number]]
    scale: float = 1.0


class MetricHistory(BaseModel):
    name: str
    steps: list[int]
    values: list[Number]


class Checkpoints(BaseModel):
    checkpoints: list[CheckpointRecord]


@dataclass(frozen=True)
class Views:
    records: Records
    status: Callable[[], Status]

    def lr(self) -> LearningRates:
        return LearningRates(lr=self.status().lr)

    def checkpoints(self) -> Checkpoints:
        newest_first = reversed(self.records.catalog.checkpoints)
        return Checkpoints(checkpoints=[CheckpointRecord.of(entry) for entry in newest_first])

    async def history(self, name: str, since_step: int, max_points: int | None) -> MetricHistory:
        series = await self.records.history.series(name, since_step)
        if max_points is not None:
            series = downsample(series, max_points)
        return MetricHistory(name=name, steps=series.steps, values=series.values)
