"""`traind.attach(accelerator)`: all that it has prepared or registered, in the script's loop."""

from collections.abc import Mapping
from typing import Any

from traind.integrations.engine import Engine
from traind.integrations.frameworks.common import numbered, refuse_unsupported, require_names
from traind.integrations.objects import Counters
from traind.integrations.saving import SavingEngine

_PREPARED = {
    "model": "_models",
    "optimizer": "_optimizers",
    "scheduler": "_schedulers",
    "registered": "_custom_objects",
}
_LOADERS = "_dataloaders"


def adapt(engine: Engine, accelerator: Any) -> None:
    require_names(accelerator, [*_PREPARED.values(), _LOADERS, "step"], "accelerate")
    if isinstance(engine, SavingEngine):
        refuse_other_backends(accelerator)
    counters = _Counters(accelerator)

    def attach_prepared() -> None:
        """Again before a loop, since the script may prepare more after `attach`."""
        objects = {"scaler": accelerator.scaler, "@accelerator": counters}
        for name, private in _PREPARED.items():
            objects |= numbered(name, getattr(accelerator, private))
        counters.loaders = list(getattr(accelerator, _LOADERS))
        engine.attach(objects)

    attach_prepared()
    engine.before_loops.append(attach_prepared)


def refuse_other_backends(accelerator: Any) -> None:
    kind, layout = (
        accelerator.distributed_type.value,
        getattr(accelerator, "parallelism_config", None),
    )
    sizes = {
        name: getattr(layout, f"{name}_size", 1) or 1
        for name in ("tp", "cp", "sp", "dp_shard", "dp_replicate")
    }
    refuse_unsupported(
        {
            "DeepSpeed": kind == "DEEPSPEED",
            "Megatron-LM": kind == "MEGATRON_LM",
            "XLA": kind == "XLA",
            "FSDP1; set its version to 2": kind == "FSDP" and not accelerator.is_fsdp2,
            "tensor, context or sequence parallelism": sizes["tp"] * sizes["cp"] * sizes["sp"] > 1,
            "hybrid sharding": min(sizes["dp_shard"], sizes["dp_replicate"]) > 1,
        }
    )


class _Counters(Counters):
    """Where it is in an accumulation, and each loader's epoch, which seeds its shuffling."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self.loaders: list[Any] = []

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._accelerator.step, "epochs": [each.iteration for each in self.loaders]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._accelerator.step = state["step"]
        for loader, epoch in zip(self.loaders, state["epochs"], strict=False):
            loader.iteration = epoch
