"""Adapters that put a framework's loop on the same engine as a script's own.

Each one names the framework's objects, and tells the engine where its loops' tops are. It is
imported only when a script attaches that framework.
"""

import importlib

from traind.core.errors import UsageError
from traind.integrations.engine import Engine

_ADAPTERS = {
    ("transformers", "Trainer"): "hugging_face",
    ("lightning", "Trainer"): "lightning",
    ("pytorch_lightning", "Trainer"): "lightning",
    ("accelerate", "Accelerator"): "accelerator",
}


def attach_framework(engine: Engine, framework: object) -> None:
    kinds = ((each.__module__.partition(".")[0], each.__name__) for each in type(framework).__mro__)
    if (name := next((_ADAPTERS[kind] for kind in kinds if kind in _ADAPTERS), None)) is None:
        raise UsageError(
            f"traind.attach takes a {type(framework).__name__} only by name, as in "
            "attach(model=model). With no name it takes a Trainer of transformers or Lightning, "
            "or an Accelerator"
        )
    engine.has_framework = True
    importlib.import_module(f"{__name__}.{name}").adapt(engine, framework)
