"""Where restored tensors go."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from traind.state.codec import plain_tensors
from traind.state.memory import Reserve
from traind.state.optimizers import HOST_SCALARS
from traind.state.tensors import from_rows, local, own_rows

_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Destination:
    """The memory that one restored tensor is read into."""

    tensor: torch.Tensor
    """What the state will hold, once `memory` is filled."""
    memory: torch.Tensor
    """Contiguous, and on the device where it will be used."""
    rows: range
    mesh: DeviceMesh | None = None
    """If `memory` is this rank's rows of a tensor of `shape`: the ranks that share it."""
    shape: Sequence[int] = ()

    @property
    def bytes(self) -> torch.Tensor:
        return self.memory.view(-1).view(torch.uint8)

    def filled(self) -> torch.Tensor:
        return self.tensor if self.mesh is None else from_rows(self.memory, self.mesh, self.shape)


@dataclass(frozen=True)
class Destinations:
    """Each tensor is made on its device at once, so the host never holds a GPU's whole state."""

    weights: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The live ones, by the name that each is saved under."""
    owners: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The weights whose optimizer state is saved under these names and one more part."""
    reserve: Reserve = field(default_factory=Reserve)
    device: torch.device = _HOST
    mesh: DeviceMesh | None = None
    sharded: frozenset[str] = frozenset()
    """The tensors that are cut over `mesh`, beside those that follow a sharded weight."""
    for_device: frozenset[str] = frozenset()
    """The tensors that go to `device`. All others stay on the host."""

    def for_state(self, trees: Mapping[str, Any]) -> "Destinations":
        """Tensors go back to where they were. A run that moves from the CPU to a GPU takes its
        optimizer's state along."""
        notes = dict(plain_tensors(list(trees.values())))
        sharded = self.sharded | {name for name in notes if "sharded" in notes[name]}
        names = {name for name in notes if "gpu" in notes[name]} or {
            name
            for name in notes
            if name.rpartition(".")[0] in self.owners
            if name.rpartition(".")[2] not in HOST_SCALARS
        }
        return dataclasses.replace(self, sharded=sharded, for_device=frozenset(names))

    def find(self, name: str, dtype: torch.dtype, shape: Sequence[int]) -> Destination:
        """A weight is filled where it is. Optimizer state is sharded as its weight is."""
        weight = self.weights.get(name, self.owners.get(name.rpartition(".")[0]))
        has_shape = weight is not None and not torch.nn.parameter.is_lazy(weight)
        fits = weight is not None and has_shape and list(weight.shape) == list(shape)
        mesh = self.mesh if name in self.sharded else None
        mesh = weight.device_mesh if fits and isinstance(weight, DTensor) else mesh
        rows = range(shape[0] if shape else 1) if mesh is None else own_rows(mesh, shape[0])
        if weight is not None and fits and name in self.weights:
            own = local(weight).detach()
            if own.dtype == dtype and own.is_contiguous():
                return Destination(weight.detach(), own, rows)
        own_shape = [len(rows), *shape[1:]] if shape else []
        device = self.device if name in self.for_device else _HOST
        # The user's code may count on other tensors having a storage to themselves.
        if fits and device == _HOST:
            memory = self.reserve.take(own_shape, dtype)
        else:
            memory = torch.empty(own_shape, dtype=dtype, device=device)
        return Destination(memory, memory, rows, mesh, shape)
