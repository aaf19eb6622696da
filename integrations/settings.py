"""The settings that a script gives its optimizers and schedulers, which saved state would undo."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

_MOVING = ("last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i")
"""State of torch's schedulers, which a script's own resume may have loaded before `attach`."""


def settings_of(name: str, thing: object) -> dict[str, Any]:
    """As facts of the run, such as `optimizer.0.lr`. Call this when the object is new."""
    found: dict[str, Any] = {}
    # One that has state has been loaded by the script, and its rates have moved since.
    if isinstance(thing, Optimizer) and not thing.state:
        for index, group in enumerate(thing.param_groups):
            # A scheduler has set the rate of the first step already.
            own = {**group, "lr": group.get("initial_lr", group.get("lr")), "initial_lr": {None}}
            found |= {f"{name}.{index}.{key}": value for key, value in own.items()}
    elif isinstance(thing, LRScheduler):
        own = {k: v for k, v in thing.state_dict().items() if k[0] != "_" and k not in _MOVING}
        found = {f"{name}.{key}": value for key, value in own.items()}
    facts = {}
    for key, value in found.items():
        with contextlib.suppress(TypeError, ValueError):  # only plain values are compared
            facts[key] = json.loads(json.dumps(value, allow_nan=False))
    return facts


def keep_new_settings(
    things: Mapping[str, Any], state: dict[str, Any], old: Mapping[str, Any], new: Mapping[str, Any]
) -> None:
    """Edit the saved `state`, so that loading it leaves what the script has changed."""
    for name in things.keys() & state.keys():
        thing = things[name]
        if isinstance(thing, Optimizer):
            groups = zip(thing.param_groups, state[name]["param_groups"], strict=False)
            pairs = [(f"{name}.{index}", live, saved) for index, (live, saved) in enumerate(groups)]
        else:
            pairs = (
                [(name, thing.state_dict(), state[name])] if isinstance(thing, LRScheduler) else []
            )
        for prefix, live, saved in pairs:
            for key in live.keys() & saved.keys():
                before, after = old.get(f"{prefix}.{key}"), new.get(f"{prefix}.{key}")
                if before == after or f"{prefix}.{key}" not in old.keys() & new.keys():
                    continue
                if key == "lr" and before:  # the schedule goes on from where it is
                    saved["lr"] *= after / before
                    saved |= {"initial_lr": after} if "initial_lr" in saved else {}
                else:
                    saved[key] = _like(saved[key], after)


def _like(old: Any, new: Any) -> Any:
    """A fact is JSON, which has no tuples, and only text for the keys of `milestones`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return type(old)({int(key) if key.isdecimal() else key: v for key, v in new.items()})
    return tuple(new) if isinstance(old, tuple) else new
