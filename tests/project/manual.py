"""A job that has all the names which the manual's samples use."""

import faults
import torch
from torch import nn
from torch.nn import functional
from toy import Block


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, 16), Block())
        self.norm = nn.LayerNorm(16)
        self.embedding = nn.Linear(16, 2)


def step(model, batch):
    x, labels = batch
    exec((faults.folder() / "probe.py").read_text(), {"images": x[None].sigmoid()})
    logits = model.embedding(model.norm(model.backbone(x)))
    return {
        "loss": functional.cross_entropy(logits, labels),
        "accuracy": (logits.argmax(1) == labels).float().mean(),
        "logits": logits[:, 1],
        "labels": labels,
        "recalled": torch.tensor(1.0),
        "ground_truth": torch.tensor(4.0),
    }


class Hook:
    def after_step(self, context):
        context.log("hooked", context.step)
