"""Cuts a model into the units whose weights are gathered together, and shards them."""

import re
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from traind.core.config.loading import Config
from traind.trainer.fsdp.meta import materialise

T = TypeVar("T")


class Root(nn.Module):
    """The outermost unit. Its weights are whole for all of a call, so `model.loss(...)` works."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, compute: Callable[[], T]) -> T:
        return compute()


def choose_units(model: nn.Module, config: Config) -> list[nn.Module]:
    """The modules that `cluster.wrap` names, with the inner ones first.

    A module that shares a weight with one outside it stays with its parent.
    """
    if not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
        cause = f"fsdp needs torch 2.13 or later, and this is {torch.__version__}"
        raise config.source.error(("cluster", "strategy"), f"{cause}. Upgrade it, or use ddp")
    modules = [(name, module) for name, module in model.named_modules() if name]
    chosen = set()
    for pattern in config.settings.cluster.wrap:
        found = {
            module
            for name, module in modules
            if re.fullmatch(pattern, name) or re.fullmatch(pattern, type(module).__name__)
            if type(module).forward is not nn.Module.forward  # a container is never called
        }
        if not found:
            classes = ", ".join(sorted({type(module).__name__ for _, module in modules}))
            cause = f"'{pattern}' is the whole name or class of no module that has a forward; "
            raise config.source.error(("cluster", "wrap"), f"{cause}the classes are {classes}")
        chosen |= found
    uses = _uses(model)
    return [
        module
        for _, module in reversed(modules)
        if module in chosen and all(uses[key] == count for key, count in _uses(module).items())
    ]


def shard(
    inner: nn.Module, model: nn.Module, config: Config, mesh: DeviceMesh, device: torch.device
) -> Root:
    """Shard `inner`, which is `model` or contains it. Every rank must call this."""
    root = Root(inner)
    names = {module: name for name, module in model.named_modules()}
    for unit in (*choose_units(model, config), root):
        own = [(names.get(module, ""), module) for module in unit.modules()]
        materialise(own, model, config, device)
        # Unit by unit, since the whole model may not fit. FSDP2 would move only the weights and
        # buffers, and not what a module moves in an `_apply` or a `to` of its own.
        if unit is root:
            model.to(device)
        nn.Module.to(unit, device)
        scalars = {weight for weight in unit.parameters() if weight.ndim == 0}  # they have no rows
        for weight in unit.parameters():
            if not weight.is_contiguous():
                weight.data = weight.data.contiguous()
        # Resharded after every forward pass, so that between two the state is the sharded one.
        sharded = fully_shard(unit, mesh=mesh, reshard_after_forward=True, ignored_params=scalars)
        # Or ranks that used different weights of a unit would mix up their gradients.
        sharded.set_reduce_scatter_unused_params(True, recurse=False)
    return root


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))
