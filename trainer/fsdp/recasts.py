"""Keeps autocast's 16-bit copies of the weights from staying in memory, unsharded.

Autograd saves such a copy for the backward pass, so by the end of a forward pass each rank would
hold one of every weight. Here it saves a note instead, and the copy is made again from the weight,
which FSDP2 gathers for the backward pass anyway.

FSDP2's `MixedPrecisionPolicy` would give the model 16-bit weights. That breaks BatchNorm and code
that turns autocast off, and the model would not compute what it does under DDP.
"""

import contextlib
from dataclasses import dataclass

import torch
from torch import nn


@dataclass(frozen=True)
class _Recast:
    """What autograd saves in place of a view of a weight's 16-bit copy."""

    weight: torch.Tensor
    dtype: torch.dtype
    view: tuple[torch.Size, tuple[int, ...], int]

    def unpack(self) -> torch.Tensor:
        return self.weight.detach().to(self.dtype).as_strided(*self.view)


@dataclass(frozen=True)
class _Kept:
    """Any other tensor. Under these hooks, autograd leaves the check for changes to us."""

    tensor: torch.Tensor
    version: int

    def unpack(self) -> torch.Tensor:
        if self.tensor._version != self.version:
            raise RuntimeError(
                f"a tensor of shape {list(self.tensor.shape)} that the backward pass needs has "
                "been modified by an inplace operation"
            )
        return self.tensor


class Recasts:
    """Drops the copies of all trainable weights, and of the frozen ones of `nn.Linear` layers."""

    def __init__(self, root: nn.Module) -> None:
        self._in_use: torch.Tensor | None = None
        """The weight of the linear layer that is running."""
        for module in root.modules():
            if type(module).forward is nn.Linear.forward:
                module.register_forward_pre_hook(lambda layer, _: self._note(layer))
                module.register_forward_hook(
                    lambda *_: self._note(None), prepend=True, always_call=True
                )

    def instead_of_copies(self) -> contextlib.AbstractContextManager[None]:
        """Hooks that the model installs within, as activation checkpointing does, come first."""
        return torch.autograd.graph.saved_tensors_hooks(self._pack, lambda saved: saved.unpack())

    def _note(self, layer: nn.Module | None) -> None:
        if not torch.compiler.is_compiling():
            self._in_use = None if layer is None else layer._parameters.get("weight")

    def _pack(self, tensor: torch.Tensor) -> _Recast | _Kept:
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        if is_plain and tensor.element_size() == 2 and not tensor.is_nested:
            weight = self._weight_behind(tensor if tensor._base is None else tensor._base)
            if weight is not None:
                view = tensor.shape, tensor.stride(), int(tensor.storage_offset())
                return _Recast(weight, tensor.dtype, view)
        return _Kept(tensor.detach(), tensor._version)

    def _weight_behind(self, copy: torch.Tensor) -> torch.Tensor | None:
        """The weight that this is an unchanged copy of, in another type."""
        made_by, weight = copy.grad_fn, None
        if made_by is not None and made_by.name() == "ToCopyBackward0":
            weight = getattr(made_by.next_functions[0][0], "variable", None)
        elif not copy.requires_grad and self._in_use is not None and not self._in_use.requires_grad:
            weight = self._in_use  # a frozen linear layer saves nothing else
        if not isinstance(weight, nn.Parameter) or copy._version or copy.dtype == weight.dtype:
            return None
        layouts = ((each.shape, each.stride(), each.device) for each in (copy, weight))
        return weight if len(set(layouts)) == 1 else None
