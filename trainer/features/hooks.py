"""Objects of the user's that are called around the run, each epoch and each step."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import nn

from traind.core.config.loading import Config
from traind.core.errors import suggestion
from traind.core.progress import Progress
from traind.trainer.build.instantiate import Builder
from traind.trainer.seeding import seed_at
from traind.state.codec import has_state

Event = Literal[
    "before_run", "after_run", "before_epoch", "after_epoch", "before_step", "after_step"
]
EVENTS: tuple[Event, ...] = get_args(Event)


@dataclass(frozen=True)
class Context:
    """What a hook's methods receive."""

    mode: str
    step: int
    epoch: int
    rank: int
    model: nn.Module
    optimizers: Mapping[str, torch.optim.Optimizer]
    metrics: Mapping[str, float]
    _logged: dict[str, float]

    def log(self, name: str, value: Any) -> None:
        """Record a metric under exactly this name. Rank 0's value counts."""
        self._logged[name] = float(value)


class HookState:
    """While an evaluation runs, snapshots get the state from before it, as it will start again."""

    def __init__(self, hook: Any) -> None:
        self._hook = hook
        self._held: Any = None

    def hold(self, holding: bool) -> None:
        self._held = copy.deepcopy(self._hook.state_dict()) if holding else None

    def state_dict(self) -> Any:
        return self._hook.state_dict() if self._held is None else self._held

    def load_state_dict(self, state: Any) -> None:
        self._hook.load_state_dict(state)


class Hooks:
    def __init__(
        self,
        hooks: Sequence[tuple[Any, float]],
        seed: int,
        rank: int,
        progress: Progress,
        optimizers: Mapping[str, torch.optim.Optimizer],
    ) -> None:
        self._seed, self._rank, self._progress, self._optimizers = seed, rank, progress, optimizers
        ordered = [hook for hook, _ in sorted(hooks, key=lambda pair: pair[1])]
        self._methods = {e: [getattr(h, e) for h in ordered if hasattr(h, e)] for e in EVENTS}
        self.states = {
            getattr(hook, "state_name", f"hook.{index}"): HookState(hook)
            for index, (hook, _) in enumerate(hooks)
            if has_state(hook)
        }
        self._stateful = [hook for hook in ordered if has_state(hook)]
        self.are_present = bool(hooks)
        self._logged: dict[str, float] = {}

    def call(
        self,
        event: Event,
        model: nn.Module,
        mode: str = "train",
        metrics: Mapping[str, float] | None = None,
        position: int | None = None,
    ) -> None:
        if not self._methods[event]:
            return
        progress = self._progress
        position = progress.position if position is None else position
        seed_at(self._seed, f"{mode} {event}", progress.step, progress.epoch, position)
        context = Context(
            mode,
            progress.step,
            progress.epoch,
            self._rank,
            model,
            self._optimizers,
            metrics or {},
            self._logged,
        )
        for method in self._methods[event]:
            method(context)

    def wants(self, event: Event) -> bool:
        return bool(self._methods[event])

    def may_remember(self, event: Event) -> bool:
        """Whether a call for this event may show in a hook's saved state."""
        return any(hasattr(hook, event) for hook in self._stateful)

    def take_back_batch(self) -> None:
        """Let our own hooks undo what a batch did that gave no update."""
        for hook in self._stateful:
            if hasattr(hook, "take_back_batch"):
                hook.take_back_batch()

    def peek_logged(self) -> dict[str, float]:
        return dict(self._logged)

    def take_logged(self) -> dict[str, float]:
        logged, self._logged = self._logged, {}
        return logged

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        for state in self.states.values():
            state.hold(True)
        yield
        for state in self.states.values():
            state.hold(False)


def build_hooks(config: Config, builder: Builder) -> list[tuple[Any, float]]:
    """Each with its priority."""
    hooks = []
    for index, spec in enumerate(config.settings.hooks):
        key = ("hooks", index)
        hook = builder.build(key, {name: v for name, v in spec.items() if name != "_priority_"})
        for name in dir(hook):
            if (
                name.startswith(("before_", "after_"))
                and name not in EVENTS
                and callable(getattr(hook, name))
            ):
                cause = f"{name} would never be called{suggestion(name, EVENTS)}"
                raise config.source.error(key, cause)
        builder.expect(
            key,
            hook,
            any(hasattr(hook, e) for e in EVENTS),
            f"a hook with any of {', '.join(EVENTS)}",
        )
        priority = spec.get("_priority_", getattr(hook, "priority", 0))
        if not isinstance(priority, int | float):
            raise config.source.error((*key, "_priority_"), f"should be a number, not {priority!r}")
        hooks.append((hook, priority))
    return hooks
