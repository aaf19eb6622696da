"""User code with a bug that a test can put in and mend, with no change to the config."""

import extras
import faults
import toy

_steps_done = 0


class Clock:
    """A hook, without which the steps here would not know their number."""

    def before_step(self, context):
        global _steps_done
        _steps_done = context.step


def _harm(model):
    """NaN, once as many steps are done as the file `bug` says."""
    bug = faults.folder() / "bug"
    has_struck = model.training and bug.exists() and _steps_done >= int(bug.read_text())
    return float("nan") if has_struck else 1.0


def step(model, batch):
    values = toy.step(model, batch)
    return values | {"loss": values["loss"] * _harm(model)}


def pair_step(model, batch):
    losses = extras.pair_step(model, batch)
    return losses | {"settle": losses["settle"] * _harm(model)}


class Forger:
    """A hook that fails once, at step 3, with a text that looks like a line of the log."""

    def after_step(self, context):
        if context.step == 3 and (faults.folder() / "forge").exists():
            (faults.folder() / "forge").unlink()
            raise RuntimeError("oops\n2026-01-01 00:00:00,000 ERROR forged")
