"""Forward and backward over a batch, with gradients summed over the ranks."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from traind.trainer.conventions import Step
from traind.trainer.data.loading import Batch, MicroBatch
from traind.trainer.group import Group
from traind.trainer.metrics import Sums, Tally
from traind.trainer.seeding import seed_at
from traind.trainer.task import Task


class _Replica(nn.Module):
    """What DDP wraps. `anchor` gives a rank with no samples something to call backward on."""

    def __init__(self, task: Task, device: torch.device) -> None:
        super().__init__()
        self.task = task
        self.anchor = nn.Parameter(torch.zeros((), device=device))

    def forward(self, compute: Callable[[], torch.Tensor] | None) -> torch.Tensor:
        return self.anchor * 0 if compute is None else compute()


class Backprop:
    def __init__(self, task: Task, group: Group, device: torch.device, seed: int) -> None:
        self._task, self._ranks, self._seed = task, group.size, seed
        self._replica = _Replica(task, device)
        self._ddp: DistributedDataParallel | None = None
        self._trainable: list[bool] = []

    def _wrap(self) -> None:
        """DDP knows only the weights that were trainable when it was made."""
        trainable = [weight.requires_grad for weight in self._task.parameters()]
        if trainable != self._trainable:
            if self._ddp:
                self._ddp._remove_autograd_hooks()
            # Without this flag DDP regroups its buckets after each process's first step. On three
            # ranks or more that changes the order of the sums, and a resume would not be exact.
            # It also leaves a gradient that no rank touched at None, as a plain loop does.
            self._ddp = DistributedDataParallel(self._replica, find_unused_parameters=True)
            self._trainable = trainable

    def run(
        self, step: Step, turn: int, batch: Batch, scale: Callable[[torch.Tensor], torch.Tensor]
    ) -> Sums:
        """Leave the gradient of the batch's mean loss in `.grad`. Every rank must call this.

        `turn` counts the optimizers that have used this batch before.
        """
        if self._ranks > 1:
            self._wrap()
        tally = Tally()

        def weighted_loss(part: MicroBatch) -> torch.Tensor:
            seed_at(self._seed, "step", part.epoch, part.position, turn)
            output = self._task(step, part)
            tally.add(output.logged, output.weight)
            loss: torch.Tensor = output.returned[step.loss].reshape(())
            return loss * (part.size * self._ranks / batch.size)  # DDP divides by the ranks

        for index, part in enumerate(batch.parts, start=1):
            with self._synchronised(index == batch.count):
                scale(self._forward(functools.partial(weighted_loss, part))).backward()
        if batch.count == 0:
            scale(self._forward(None)).backward()
        return tally.sums()

    def _forward(self, compute: Callable[[], torch.Tensor] | None) -> torch.Tensor:
        if self._ddp is None:
            assert compute is not None
            return compute()
        loss: torch.Tensor = self._ddp(compute)
        return loss

    @contextlib.contextmanager
    def _synchronised(self, synchronise: bool) -> Iterator[None]:
        with contextlib.nullcontext() if synchronise or not self._ddp else self._ddp.no_sync():
            yield
