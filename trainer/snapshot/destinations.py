"""Where restored tensors go."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch.distributed.tensor import DTensor

from traind.trainer.fsdp.tensors import from_rows, local, own_rows
from traind.trainer.snapshot.memory import Reserve


@dataclass(frozen=True)
class Destination:
    tensor: torch.Tensor
    """What the state will hold, once `memory` is filled."""
    memory: torch.Tensor
    """Contiguous, and on the CPU."""
    rows: range
    like: DTensor | None = None

    def filled(self) -> torch.Tensor:
        return self.tensor if self.like is None else from_rows(self.memory, self.like)


@dataclass(frozen=True)
class Destinations:
    weights: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The live ones, by the name that each is saved under."""
    owners: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The weights whose optimizer state is saved under these names and one more part."""
    reserve: Reserve = field(default_factory=Reserve)
    device: torch.device | None = None

    def back_on_device(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """For one that was on a GPU. Torch moves weights and optimizer state as it loads them, but
        the user's code takes its own state as it comes."""
        is_moved_later = name in self.weights or name.rpartition(".")[0] in self.owners
        return tensor if is_moved_later or self.device is None else tensor.to(self.device)

    def find(self, name: str, dtype: torch.dtype, shape: Sequence[int]) -> Destination:
        """A weight is filled where it is. Optimizer state is sharded as its weight is."""
        weight = self.weights.get(name, self.owners.get(name.rpartition(".")[0]))
        fits = weight is not None and list(weight.shape) == list(shape)
        like = weight if fits and isinstance(weight, DTensor) else None
        rows = range(shape[0] if shape else 1) if like is None else own_rows(like)
        if weight is not None and fits and name in self.weights:
            own = local(weight).detach()
            if own.dtype == dtype and own.is_cpu and own.is_contiguous():
                return Destination(weight.detach(), own, rows)
        own_shape = [len(rows), *shape[1:]] if shape else []
        # The user's code may count on other tensors having a storage to themselves.
        make = self.reserve.take if fits else functools.partial(torch.empty, device="cpu")
        memory = make(own_shape, dtype=dtype)
        return Destination(memory, memory, rows, like)
