"""Forward and backward on a sharded model, where every pass is a collective."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from traind.core.config.loading import Config
from traind.trainer.buffer_guard import BufferGuard
from traind.trainer.data.loading import MicroBatch, to_device
from traind.trainer.fsdp.recasts import Recasts
from traind.trainer.fsdp.units import shard
from traind.trainer.fsdp.usage import Usage
from traind.trainer.losses import Losses
from traind.trainer.parallel import Passes, Scale, broadcast_buffers
from traind.trainer.task import Task
from traind.worker.group import Group

T = TypeVar("T")


class ShardedPasses(Passes):
    """The passes under FSDP2, where all ranks must run the same number of micro-batches.

    A rank that is short of one repeats another, and takes nothing from it.
    """

    def __init__(
        self,
        task: Task,
        averaged: nn.Module | None,
        config: Config,
        group: Group,
        device: torch.device,
    ) -> None:
        super().__init__(task, group, device, config.settings.seed)
        scalars = [name for name, weight in task.named_parameters() if weight.ndim == 0]
        if scalars and config.settings.train.precision == "fp16":
            cause = f"with fsdp, fp16 cannot have a weight of no dimensions, as {scalars[0]} is"
            raise config.source.error(("train", "precision"), f"{cause}. Use bf16")
        mesh = init_device_mesh(device.type, (group.size,))
        self._root = shard(task, task.model, config, mesh, device)
        self._averaged = averaged and shard(averaged, averaged, config, mesh, device)
        self._usage = Usage(self._root)
        is_mixed = config.settings.train.precision != "fp32"
        self._saving = Recasts(task).instead_of_copies if is_mixed else contextlib.nullcontext
        self._buffers = BufferGuard(task, task.steps.objects.values())

    def _backpropagate(self, losses: Losses, scale: Scale) -> None:
        broadcast_buffers(self._task, self._group)
        missing = max(self._group.exchange(losses.count)) - losses.count
        for part, is_own in self.rounds(itertools.chain(losses.parts, [None] * missing)):
            used = set(self._usage.used)
            if not is_own:
                self._buffers.save()
            with self._saving():
                loss = self._root(functools.partial(losses.of, part, counts=is_own))
            scale(loss if is_own else loss * 0).backward()
            if not is_own:
                self._buffers.restore()
                self._usage.used = used
        self._average_scalars()
        self._usage.clear_unused(self._group)

    def rounds(self, parts: Iterable[MicroBatch | None]) -> Iterator[tuple[MicroBatch, bool]]:
        latest = None
        for part in parts:
            latest = part or latest
            if not all(have := self._group.exchange(latest is not None)):
                latest = self._lend(latest, lender=have.index(True))
            assert latest is not None
            yield part or dataclasses.replace(latest, is_filler=True), part is not None

    def with_weights(self, model: nn.Module, compute: Callable[[], T]) -> T:
        if self._averaged and model is self._averaged.inner:
            compute = functools.partial(self._averaged, compute)
        result: T = self._root(compute)
        return result

    def _lend(self, own: MicroBatch | None, lender: int) -> MicroBatch | None:
        def moved(part: MicroBatch | None, device: torch.device) -> MicroBatch | None:
            return part and dataclasses.replace(part, data=to_device(part.data, device))

        offer = moved(own, torch.device("cpu")) if self._group.rank == lender else None
        lent = self._group.gather(offer)[lender]
        return own or moved(lent, self._device)

    def _average_scalars(self) -> None:
        """Average the gradients of weights with no dimensions, which FSDP2 cannot shard."""
        if scalars := [weight for weight in self._task.parameters() if weight.ndim == 0]:
            own = [None if weight.grad is None else weight.grad.item() for weight in scalars]
            for weight, *gradients in zip(scalars, *self._group.exchange(own), strict=True):
                if known := [gradient for gradient in gradients if gradient is not None]:
                    weight.grad = weight.new_tensor(sum(known) / self._group.size)
