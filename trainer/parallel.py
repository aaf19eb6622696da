"""Forward and backward over a batch, with gradients summed over the ranks."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from traind.trainer.conventions import Step
from traind.trainer.data.loading import Batch, MicroBatch
from traind.trainer.group import Group
from traind.trainer.metrics import Tally
from traind.trainer.seeding import seed_at
from traind.trainer.task import Task

T = TypeVar("T")
Scale = Callable[[torch.Tensor], torch.Tensor]

_CUDA_GRAPHS = "torch._inductor.cudagraph_trees"
"""torch imports this when `torch.compile` first makes a CUDA graph, whoever asked for it."""


class Passes:
    """Those of one rank alone. With more, every rank must make the same calls."""

    def __init__(self, task: Task, group: Group, device: torch.device, seed: int) -> None:
        self._task, self._group, self._device, self._seed = task, group, device, seed

    def backpropagate(self, step: Step, turn: int, batch: Batch, scale: Scale) -> Tally:
        """Leave the gradient of the batch's mean loss in `.grad`.

        `turn` counts the optimizers that have used this batch before.
        """
        tally = Tally()
        for part in self._accumulating(batch.parts):
            scale(self._loss(step, turn, batch, part, tally)).backward()
        return tally

    def rounds(self, parts: Iterable[MicroBatch | None]) -> Iterator[tuple[MicroBatch, bool]]:
        """The micro-batches to run, and whether each counts. `None` is a round without one."""
        return ((part, True) for part in parts if part)

    def with_weights(self, model: nn.Module, compute: Callable[[], T]) -> T:
        """Call `compute`, which may use the weights of `model`."""
        return compute()

    def _accumulating(self, parts: Iterable[T]) -> Iterator[T]:
        """A CUDA graph leaves a gradient in memory that its next replay overwrites. So before each
        further micro-batch, a new gradient moves to memory of its own."""
        moved: set[nn.Parameter] = set()
        for index, part in enumerate(parts):
            for weight in self._task.parameters() if index and _CUDA_GRAPHS in sys.modules else ():
                if weight.grad is not None and weight not in moved:
                    weight.grad = weight.grad.clone()
                    moved.add(weight)
            yield part

    def _loss(
        self, step: Step, turn: int, batch: Batch, part: MicroBatch, tally: Tally
    ) -> torch.Tensor:
        seed_at(self._seed, "step", part.epoch, part.position, turn)
        output = self._task(step, part)
        tally.add(output.logged, output.weight)
        loss: torch.Tensor = output.returned[step.loss]
        share = part.size * self._group.size / batch.size  # torch divides by the ranks
        return loss if share == 1 else loss * share


class _Replica(nn.Module):
    """What DDP wraps. `anchor` gives a rank with no samples something to call backward on."""

    def __init__(self, task: Task, device: torch.device) -> None:
        super().__init__()
        self.task = task
        self.anchor = nn.Parameter(torch.zeros((), device=device))

    def forward(self, compute: Callable[[], torch.Tensor] | None) -> torch.Tensor:
        # Always in use: for an unused weight, DDP makes the host wait for the GPU.
        return self.anchor * 0 if compute is None else compute() + self.anchor * 0


class ReplicatedPasses(Passes):
    def __init__(self, task: Task, group: Group, device: torch.device, seed: int) -> None:
        super().__init__(task, group, device, seed)
        self._replica = _Replica(task, device)
        self._ddp: DistributedDataParallel | None = None
        self._trainable: list[bool] = []

    def backpropagate(self, step: Step, turn: int, batch: Batch, scale: Scale) -> Tally:
        ddp, tally = self._wrapped(), Tally()
        for index, part in enumerate(self._accumulating(batch.parts), start=1):
            with contextlib.nullcontext() if index == batch.count else ddp.no_sync():
                scale(ddp(functools.partial(self._loss, step, turn, batch, part, tally))).backward()
        if batch.count == 0:
            scale(ddp(None)).backward()
        self._follow_freezing()
        return tally

    def _follow_freezing(self) -> None:
        """A step may freeze and thaw weights itself. DDP knows nothing of those that it thawed,
        and a rank with no samples of any of it."""
        weights = list(self._task.parameters())
        flags = [weight.requires_grad for weight in weights]
        missed = {
            index: weight.grad.is_sparse
            for index, weight in enumerate(weights)
            if weight.grad is not None and not self._trainable[index]
        }
        reports = self._group.exchange((flags if flags != self._trainable else None, missed))
        if changed := next((flags for flags, _ in reports if flags), None):
            for weight, flag in zip(weights, changed, strict=True):
                weight.requires_grad_(flag)
        anywhere = {index: is_sparse for _, own in reports for index, is_sparse in own.items()}
        for index, is_sparse in sorted(anywhere.items()):
            weight = weights[index]
            own = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
            total = (own / self._group.size).contiguous()
            dist.all_reduce(total)
            weight.grad = total.to_sparse(1) if is_sparse else torch.empty_like(weight).copy_(total)

    def _wrapped(self) -> DistributedDataParallel:
        """DDP knows only the weights that were trainable when it was made."""
        trainable = [weight.requires_grad for weight in self._task.parameters()]
        if self._ddp is None or trainable != self._trainable:
            if self._ddp:
                self._ddp._remove_autograd_hooks()
            # Without this flag DDP regroups its buckets after each process's first step. On three
            # ranks or more that changes the order of the sums, and a resume would not be exact.
            # It also leaves a gradient that no rank touched at None, as a plain loop does.
            self._ddp = DistributedDataParallel(self._replica, find_unused_parameters=True)
            self._trainable = trainable
        return self._ddp
