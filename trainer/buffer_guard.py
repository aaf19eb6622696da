"""Undoes what a forward pass did to the model's buffers, such as BatchNorm's statistics."""

import torch
from torch import nn


class BufferGuard:
    def __init__(self, root: nn.Module) -> None:
        self._owners = [(name, module) for name, module in root.named_modules() if module._buffers]
        self._saved: list[tuple[str, nn.Module, str, torch.Tensor, torch.Tensor]] = []

    def save(self) -> None:
        self._saved = [
            (prefix, module, name, buffer, buffer.detach().clone())
            for prefix, module in self._owners
            for name, buffer in module._buffers.items()
            # The others are caches, which their module may track in attributes that we cannot undo.
            if buffer is not None and name not in module._non_persistent_buffers_set
        ]

    def restore(self) -> None:
        for _, module, name, buffer, copy in self._saved:
            module._buffers[name] = buffer  # the forward pass may have put another in its place
            if buffer.shape == copy.shape and buffer.is_contiguous():
                buffer.detach().copy_(copy)
            else:
                buffer.data = copy.clone()

    def poisoned(self) -> str | None:
        """The name of a buffer that was finite when saved and no longer is."""
        floats = [
            (f"{prefix}.{name}", now, copy)
            for prefix, module, name, _, copy in self._saved
            if (now := module._buffers[name]) is not None and now.is_floating_point()
        ]
        if not floats or nn.utils.get_total_norm([now for _, now, _ in floats]).isfinite():
            return None
        spoilt = (
            name for name, now, copy in floats if copy.isfinite().all() > now.isfinite().all()
        )
        return next(spoilt, None)
