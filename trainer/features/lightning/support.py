"""What a `LightningModule` is, and which of its methods traind calls or refuses."""

import inspect
import types
from typing import Any

from torch import nn

from traind.core.config.loading import Config
from traind.core.errors import UsageError

STAGES = {"train": "train", "val": "validation", "test": "test"}
_CALLED = {
    "training_step",
    "validation_step",
    "test_step",
    "configure_optimizers",
    "setup",
    "on_fit_start",
    "on_fit_end",
    "on_train_start",
    "on_train_end",
    *(f"on_{stage}_epoch_{edge}" for stage in STAGES.values() for edge in ("start", "end")),
}
# These do not bear on training here: data comes from the config, and nothing predicts.
_HARMLESS = (
    "forward",
    "predict",
    "on_predict",
    "prepare_data",
    "teardown",
    "to_onnx",
    "to_torchscript",
)


def lightning_base(model: object) -> type | None:
    return next((kind for kind in type(model).__mro__ if kind.__name__ == "LightningModule"), None)


def family(module: nn.Module) -> list[Any]:
    """Lightning gives its trainer to the module, to its children of that kind, and to theirs."""
    children = (child for child in module.children() if lightning_base(child))
    return [module, *(member for child in children for member in family(child))]


def overrides(module: nn.Module, name: str) -> bool:
    own, base = type(module), lightning_base(module)
    return inspect.getattr_static(own, name) is not inspect.getattr_static(base, name)


def refusal(config: Config, what: str) -> UsageError:
    cause = f"traind does not support this in a LightningModule: {what}"
    return config.source.error(("model",), cause)


def refuse_unsupported(module: Any, config: Config) -> None:
    if not module.automatic_optimization:
        raise refusal(config, "manual optimization (use `optimizers` and step functions)")
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        raise refusal(config, "a training_step that takes dataloader_iter")
    base = lightning_base(module)
    unsupported = [
        name
        for name in sorted(set(dir(base)) - set(dir(nn.Module)) - _CALLED)
        if not name.startswith(("_", *_HARMLESS))
        and not name.endswith("_dataloader")
        and isinstance(getattr(base, name), types.FunctionType)
        and overrides(module, name)
    ]
    if unsupported:
        raise refusal(config, ", ".join(unsupported))
