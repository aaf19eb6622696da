"""Which modules are in eval mode and which weights are frozen, where user code has changed that."""

import contextlib
from collections.abc import Iterator

from torch import nn

State = dict[str, dict[str, bool]]


class Modes:
    """Only differences from the model as it was built are saved, so a new config still applies."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._built = self._flags()
        self._held: State | None = None

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Puts all in eval mode, then each module back in the mode that it had."""
        self._held = self.state_dict()
        self._root.eval()
        yield
        self._root.train()  # a module may do more in there than set its flag
        self.load_state_dict(self._held)
        self._held = None

    @property
    def has_own_switch(self) -> bool:
        """Whether a module may do more than set its flag when its mode changes."""
        return any(type(module).train is not nn.Module.train for module in self._root.modules())

    @contextlib.contextmanager
    def freezing_for_good(self) -> Iterator[None]:
        """Within `evaluating`: what is frozen or thawed meanwhile stays so."""
        before = self._flags()["requires_grad"]
        yield
        assert self._held is not None
        after = self._flags()["requires_grad"]
        self._held["requires_grad"] |= dict(after.items() - before.items())

    def state_dict(self) -> State:
        return self._held or {
            kind: {
                name: flag for name, flag in flags.items() if flag != self._built[kind].get(name)
            }
            for kind, flags in self._flags().items()
        }

    def load_state_dict(self, state: State) -> None:
        training = self._built["training"] | state["training"]
        for name, module in self._root.named_modules():
            module.training = training.get(name, module.training)
        trainable = self._built["requires_grad"] | state["requires_grad"]
        for name, weight in self._root.named_parameters():
            weight.requires_grad_(trainable.get(name, weight.requires_grad))

    def _flags(self) -> State:
        return {
            "training": {name: module.training for name, module in self._root.named_modules()},
            "requires_grad": {name: w.requires_grad for name, w in self._root.named_parameters()},
        }
