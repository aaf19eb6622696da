"""User code that changes the model where a loop does not expect it to."""

import extras
import faults
import torch
import toy
from torch import nn


class Adapted(toy.Net):
    """Folds a low-rank term into a weight in `eval()`, as LoRA layers do."""

    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Parameter(torch.randn(1, 4)), nn.Parameter(torch.zeros(16, 1))
        self.is_folded = False

    def train(self, mode=True):
        super().train(mode)
        if self.is_folded == mode:
            self.first.weight.data += (-1 if mode else 1) * self.up.data @ self.down.data
            self.is_folded = not mode

    def forward(self, x):
        return self.last(
            (self.first(x) + (not self.is_folded) * x @ self.down.T @ self.up.T).relu()
        )


class Plateau:
    """After each validation it halves the LR, and trains the first layer from then on."""

    def before_run(self, context):
        context.model.first.requires_grad_(False)

    def before_step(self, context):
        faults.reach(context.mode)

    def after_epoch(self, context):
        if context.mode == "val":
            context.optimizers["default"].param_groups[0]["lr"] *= 0.5
            context.model.first.requires_grad_(True)


def toggling_step(model, batch, learner):
    for name, half in model.named_children():
        half.requires_grad_(name == learner)
    return extras.pair_step(model, batch)


class Reformed(toy.Net):
    """Once the file `upgraded` exists, it keeps its last bias negated, and converts older state."""

    def __init__(self):
        super().__init__()
        self._version = 2 if (faults.folder() / "upgraded").exists() else 1

    def forward(self, x):
        return super().forward(x) - (self._version - 1) * 2 * self.last.bias

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata["version"] < self._version:
            state["last.bias"] = -state["last.bias"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Queue(toy.Net):
    """Keeps a tensor of its own on the model's device, and takes it back as it is given."""

    last_mean = None

    def forward(self, x):
        earlier, self.last_mean = self.last_mean, x.mean(0)
        return super().forward(x if earlier is None else x + earlier)

    def get_extra_state(self):
        return self.last_mean

    def set_extra_state(self, state):
        self.last_mean = state


def scores(model, batch):
    return {"outputs": model(batch[0]).softmax(1), "targets": batch[1]}


def counting_module():
    import lightning
    import torchmetrics

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.seen = toy.Net(), torchmetrics.SumMetric()

        def training_step(self, batch):
            return self.net.loss(*batch)

        def validation_step(self, batch):
            self.seen.update(len(self.net(batch[0])))
            self.log("seen", self.seen)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    return Module()
