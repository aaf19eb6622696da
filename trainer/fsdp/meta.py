"""Builds a model without its weights, and makes them later, a few at a time."""

import contextlib
import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from traind.core.config.loading import Config
from traind.trainer.seeding import seed_at


@contextlib.contextmanager
def weights_on_meta() -> Iterator[None]:
    """Only weights that their module can make again go there. Buffers and all else stay real."""

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter | None) -> Any:
        is_new = type(weight) is nn.Parameter and name not in module._parameters
        is_new = is_new and weight is not None and weight.is_floating_point()
        if weight is None or weight.is_meta or not (is_new and hasattr(module, "reset_parameters")):
            return None
        return nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)

    with register_module_parameter_registration_hook(to_meta), warnings.catch_warnings():
        # Weights that the model loads by itself would be dropped with only a warning.
        warnings.filterwarnings("error", message=r"(?s).*copying from a non-meta parameter")
        yield


def materialise(
    modules: Iterable[tuple[str, nn.Module]], model: nn.Module, config: Config, device: torch.device
) -> None:
    """Each module's weights depend on the seed and its name alone, and so not on the ranks."""
    hollow = [
        (name, module)
        for name, module in modules
        if any(weight.is_meta for weight in module.parameters(recurse=False))
    ]
    for _, module in hollow:
        for weight in module.parameters(recurse=False):
            if weight.is_meta:  # swapped and not replaced, so that ties hold
                unset = torch.full_like(weight, math.nan, device=device)
                torch.utils.swap_tensors(weight, nn.Parameter(unset, weight.requires_grad))
    with torch.no_grad():
        for name, module in hollow:
            seed_at(config.settings.seed, f"initialise {name}")
            if callable(reset := getattr(module, "reset_parameters", None)):
                reset()
            if callable(initialise := getattr(model, "_init_weights", None)):
                initialise(module)
    for name, module in hollow:
        for key, weight in module.named_parameters(recurse=False):
            if weight.isnan().any():
                cause = f"neither reset_parameters nor the model's _init_weights sets {name}.{key}"
                raise config.source.error(("cluster", "meta_init"), cause)
