"""Keeps a script that is catching up from overwriting its own files with untrained weights."""

import functools
import os
from pathlib import Path
from typing import Any

import torch

from traind.integrations.saving import SavingEngine


def guard_saves(engine: SavingEngine) -> None:
    """A line such as `torch.save(model, "phase1.pt")` between two loops is run again on a resume,
    before any weight is loaded. The file from the first time is the right one."""
    save = torch.save

    @functools.wraps(save)
    def guarded(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        if engine.is_lost:
            raise engine.loops.lost()
        if engine.is_catching_up and isinstance(f, str | os.PathLike):
            if Path(f).exists():
                print(f"traind: the resume has not loaded the weights yet, so {f} stays as it is")
                return
            if engine.progress.step:
                print(f"traind: {f} is missing, and is written before the weights are loaded")
        save(obj, f, *args, **kwargs)

    if engine.is_catching_up:
        torch.save = guarded
